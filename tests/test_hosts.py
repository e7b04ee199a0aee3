"""afe inside another program."""

import numpy as np

from afe_onnx import annotate_model, compare_models
from tests.helpers import mlp, parse, sample


def test_a_mapping_as_the_list_keeps_its_precisions():
    plan = annotate_model(mlp(), "qdq", {"m0": "float32", "m2": None}, sample(mlp())).plan
    assert [plan.precision(name) for name in ("r0", "r2")] == ["float32", "int16"]


def test_the_host_may_raise_on_floating_point_flags():
    weight = np.float32([[1e-7, 1], [0.5, 1]])
    model = parse("g (float[2,2] x) => (float[2,2] y) { y = MatMul(x, w) }", w=weight)
    feeds = sample(model)
    with np.errstate(all="raise"):
        result = annotate_model(model, "fp16", data=feeds)
        assert compare_models(model, result.to_proto(), feeds).sqnr_db > 50
        assert np.geterr()["under"] == "raise"

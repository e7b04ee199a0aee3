import json

import pytest

from afe_onnx import annotate_model, compare_models
from afe_onnx.targets import load_target
from tests.networks import IMAGES, network

BODY = "m = MatMul(x, matrix) a = Add(m, bias) s = Softmax(a) p = MatMul(s, x) y = Sin(p)"


def test_each_products_result_has_an_encoding():
    document = annotate_model(network(BODY), "encodings", data=IMAGES).sidecars[".encodings"]
    names = {entry["name"] for entry in json.loads(document)["activation_encodings"]}
    assert {"a", "p"} <= names


def test_the_older_format_holds_the_same_grids(tmp_path):
    model, figures = network(BODY), []
    for version in ("1.0.0", "0.6.1"):
        settings = [f"quantization.encodings_version={version}", "precisions=int8,float16,float32"]
        result = annotate_model(
            model, load_target("encodings", settings=settings), ["y float16"], IMAGES
        )
        figures.append(compare_models(model, result.save(tmp_path / "out.onnx")[0], IMAGES).sqnr_db)
    document = json.loads(result.sidecars[".encodings"])
    assert figures[0] == figures[1] and document["version"] == "0.6.1"
    assert document["activation_encodings"]["y"] == [{"bitwidth": 16, "dtype": "float"}]
    first, *others = document["param_encodings"]["matrix"]
    assert len(others) == 3 and (first["is_symmetric"], first["offset"]) == ("True", -128)
    assert (first["min"], first["max"]) == pytest.approx(
        (-128 * first["scale"], 127 * first["scale"])
    )

"""On the real compiler. `make test-sophgo` installs it, and runs these."""

from pathlib import Path

import numpy as np
import pytest
from afe_sophgo import TARGET, TpuMlirRunner
from onnx import numpy_helper, parser

from afe_onnx import annotate_model, check_target, compare_models

MODEL, SAMPLES = (Path(__file__).parents[1] / name for name in ("float.onnx", "residual.npz"))
LISTED = {"/layer1_0_conv1_bn/layer/Conv", "/layer1_1_conv2_bn/layer/Conv"}


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    result = annotate_model(MODEL, TARGET, sorted(LISTED), SAMPLES)
    return result.save(tmp_path_factory.mktemp("sophgo") / "out.onnx")[0]


def test_the_listed_layers_and_no_others_compile_as_fp16(output):
    precisions = TpuMlirRunner(output).precisions
    assert {name for name, precision in precisions.items() if precision != "int8"} == LISTED
    assert len(precisions) == 11 and {precisions[name] for name in LISTED} == {"float16"}


def test_the_chips_simulator_gives_a_good_result(output):
    assert compare_models(MODEL, output, SAMPLES, target=TARGET, on=TpuMlirRunner).on.sqnr_db > 25


def test_the_kit_sees_the_compiler_obey():
    assert "TpuMlirRunner obeys the list (residual)" in check_target(TARGET)


def test_token_ids_and_an_attention_mask_are_not_rounded():
    model = parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        g (int64[1,8] ids, int64[1,8] mask) => (float[1,8,16] y)
        <float one = {1}, float fill = {-1e9}, int64[1] axis = {1}> {
            x = Gather(table, ids)  keys = Transpose<perm=[0,2,1]>(x)  scores = MatMul(x, keys)
            row = Unsqueeze(mask, axis)  kept = Cast<to=1>(row)  padding = Sub(one, kept)
            bias = Mul(padding, fill)  masked = Add(scores, bias)  p = Softmax(masked)
            y = MatMul(p, x) }""")
    random = np.random.default_rng(0)
    table = random.normal(0, 0.4, (1000, 16)).astype(np.float32)
    model.graph.initializer.append(numpy_helper.from_array(table, "table"))
    mask = np.array([[1] * 5 + [0] * 3])
    samples = [{"ids": random.integers(1000, size=(1, 8)), "mask": mask} for _ in range(8)]
    result = annotate_model(model, TARGET, data=samples)
    assert compare_models(model, result, samples, on=TpuMlirRunner).on.sqnr_db > 20

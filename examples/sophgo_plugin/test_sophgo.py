"""On the real compiler. `make test-sophgo` installs it, and runs these."""

from pathlib import Path

import pytest
from afe_sophgo import TARGET, TpuMlirRunner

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

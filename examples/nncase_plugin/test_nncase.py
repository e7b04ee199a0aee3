"""On the real compiler. `make test-nncase` installs it, and runs these."""

from pathlib import Path

import numpy as np
import pytest
from afe_nncase import TARGET, NncaseRunner
from onnx import numpy_helper, parser

from afe_onnx import annotate_model, check_target, compare_models, search_list

MODEL, SAMPLES = (Path(__file__).parents[1] / name for name in ("float.onnx", "residual.npz"))
LISTED = {"/layer1_0_conv1_bn/layer/Conv", "/layer1_1_conv2_bn/layer/Conv"}


def saved(folder, lines):
    return annotate_model(MODEL, TARGET, lines, SAMPLES).save(folder / "out.onnx")[0]


def raised(runner):
    assert len(runner.precisions) == 11
    return {name for name, precision in runner.precisions.items() if precision != "int8"}


def test_the_listed_layers_and_no_others_compile_as_int16(tmp_path):
    assert raised(NncaseRunner(saved(tmp_path, sorted(LISTED)))) == LISTED


def test_the_kit_sees_the_compiler_obey():
    assert "NncaseRunner obeys the list (residual)" in check_target(TARGET)


def test_a_searched_list_reaches_its_goal_on_the_simulator(tmp_path):
    goal, sample = 33, dict(np.load(SAMPLES))
    next(iter(sample.values())).flat[0] = 100  # an outlier, which 8 bits cannot hold
    found = search_list(MODEL, TARGET, sample, goal, on=NncaseRunner)
    result = annotate_model(MODEL, TARGET, found.lines, sample)
    output, plan = result.save(tmp_path / "out.onnx")[0], result.plan
    on = compare_models(MODEL, output, sample, target=TARGET, on=NncaseRunner).on
    products = (node.name for node in plan.graph.nodes_of("Conv", "Gemm"))
    planned = {name for name in products if plan.precision(name).bits > 8}
    assert found.lines and on.sqnr_db >= goal and raised(NncaseRunner(output)) == planned


def test_the_bias_makes_up_for_the_bits_that_the_chip_cuts_off(tmp_path):
    model = parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        g (float[1,2,32,32] x) => (float[1,2,32,32] y) { c = Conv(x, w, b) y = Relu(c) }""")
    weight = np.float32([[0.5, -0.25], [-0.25, 0.5]]).reshape(2, 2, 1, 1)
    for name, values in {"w": weight, "b": np.zeros(2, np.float32)}.items():
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    x = np.random.default_rng(0).uniform(-2, 2, (1, 2, 32, 32)).astype(np.float32)
    output = annotate_model(model, TARGET, data={"x": x}).save(tmp_path / "out.onnx")[0]
    exact = np.einsum("oi,bihw->bohw", weight[..., 0, 0], x)
    error = (NncaseRunner(output).run({"x": x})["y"] - exact)[exact > 0]
    assert error.mean() == pytest.approx(0, abs=4e-4)  # without it, -15e-4

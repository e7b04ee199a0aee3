import os
from unittest.mock import patch

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from afe_onnx import AfeError, annotate_model, compare_models, search_list
from afe_onnx.driver.search.real_errors import Aim
from afe_onnx.driver.search.search import Search
from afe_onnx.runtime.execute.simulator import Simulation
from tests.helpers import mlp, normal, parse, run


def samples(count, width=16):
    return [{"x": normal(8, width, seed=seed)} for seed in range(100, 100 + count)]


def classifier():
    text = """g (float[N,16] x) => (float[N,10] y) {
      a = MatMul(x, u) r = Relu(a) b = MatMul(r, v) s = Tanh(b) y = MatMul(s, w) }"""
    return parse(text, u=normal(16, 32), v=normal(32, 32, seed=1), w=normal(32, 10, seed=2))


def stack(depth, harmful):
    """A residual stack in which one layer gets an input with a huge channel that it ignores."""
    lines, weights = [], {"spike": np.float32([3000] + [1] * 15)}
    for i in range(depth):
        weights[f"w{i}"] = normal(16, 16, scale=0.05, seed=i)
        lines.append(f"t{i} = Mul(x{i}, spike)" if i == harmful else f"t{i} = Tanh(x{i})")
        lines.append(f"m{i} = MatMul(t{i}, w{i}) x{i + 1} = Add(x{i}, m{i})")
    weights[f"w{harmful}"][0] = 0
    header = f"g (float[N,16] x0) => (float[N,16] x{depth})"
    return parse(f"{header} {{ {' '.join(lines)} }}", **weights)


@pytest.mark.parametrize(("metric", "goal"), [("kl", 2e-5), ("top1", 1), ("cosine", 0.99999)])
def test_each_metric_reaches_its_goal_on_the_held_back_samples_too(metric, goal):
    model, data = classifier(), [{"x": normal(64, 16, seed=seed)} for seed in range(8)]
    found = search_list(model, "bf16", data, goal, metric=metric)
    result = annotate_model(model, "bf16", found.lines)
    assert found.reached and found.lines and found.held_back == 2
    for part, score in ((data, found.score), (data[3::4], found.held_back_score)):
        compared = compare_models(model, result, part, metric=metric, goal=goal)
        assert compared.reached and compared.score == pytest.approx(score)


def test_a_mean_that_only_just_reaches_its_goal_gets_a_margin():
    model, data = classifier(), samples(16)
    unlisted = search_list(model, "bf16", data, 1, metric="kl")
    goal = 1.001 * max(unlisted.score, unlisted.held_back_score)
    found = search_list(model, "bf16", data, goal, metric="kl")
    assert unlisted.lines == [] and found.lines and found.reached
    assert max(found.score, found.held_back_score) < goal / 1.05


def test_an_impossible_goal_is_refused():
    with pytest.raises(AfeError, match="top1 cannot be 99; give a goal of at most 1"):
        search_list(classifier(), "qdq", samples(1), 99, metric="top1")


def test_a_list_that_fails_on_a_held_back_sample_is_mended():
    w, data = normal(16, 16), samples(4)
    w[1] = w[0]
    data[3]["x"][:, :2] += [1000, -1000]  # these cancel, but for their rounding
    model = parse("g (float[N,16] x) => (float[N,16] y) { y = MatMul(x, w) }", w=w)
    assert search_list(model, "fp16", data[:3], 50).lines == []
    found = search_list(model, "fp16", data, 50)
    assert found.lines and found.held_back_score >= 50 and "a first list gave" in found.warnings[0]


def test_the_command_reports_the_held_back_samples_and_warns_of_few(afe):
    onnx.save(classifier(), "model.onnx")
    os.mkdir("data")
    for index, feeds in enumerate(samples(16)):
        np.savez(f"data/{index:02}.npz", **feeds)
    text = afe("search model.onnx -t bf16 -d data --metric kl --goal 1e-5")
    assert "on 4 held-back samples" in text and "too few" not in text
    assert "too few samples" in afe("search model.onnx -t bf16 -d data/00.npz --goal 45")
    assert "give a goal" in afe("search model.onnx -d data --metric kl", code=2)
    assert "not both" in afe("search model.onnx -d data --goal 3 --min-sqnr 3", code=2)


def test_the_list_holds_in_the_default_session():
    model, data = mlp(32, 4), samples(2, 32)
    found = search_list(model, "qdq", data, 60)
    output = annotate_model(model, "qdq", found.lines, data).to_proto()
    session = ort.InferenceSession(output.SerializeToString(), providers=["CPUExecutionProvider"])
    expected, actual = run(model, data[0])[0], session.run(None, data[0])[0]
    assert np.square(expected - actual).sum() <= 1e-6 * np.square(expected).sum()


def test_a_large_table_is_not_free():
    text = "g (int64[64] i) => (float[64,16] y) { e = Gather(table, i) y = MatMul(e, w) }"
    model = parse(text, table=normal(4096, 16), w=normal(16, 16, seed=1))
    data = {"i": np.arange(64)}
    start = search_list(model, "encodings", data, 0)
    found = search_list(model, "encodings", data, start.score + 0.5)
    assert [line.split()[0] for line in found.lines] == ["y"]
    assert start.weight_bytes == 4096 * 16 + 16 * 16 <= found.weight_bytes < 4200 * 16


def test_one_harmful_layer_is_found_among_many_with_few_simulations():
    data = [{"x0": normal(32, 16)}]
    found = search_list(stack(120, 77), "encodings", data, 20)
    assert found.reached and found.simulations < 120
    assert [line.split()[:2] for line in found.lines] == [["m77", "w8a16"]]


def test_a_composite_is_one_layer():
    text = """g (float[N,16] x) => (float[N,16] y) {
      m = MatMul(x, w) s = Sigmoid(m) silu = Mul(m, s) y = MatMul(silu, w) }"""
    units = Search.of(parse(text, w=normal(16, 16)), "bf16", samples(1)).problem.units
    assert [unit.nodes for unit in units] == [("m",), ("s", "silu"), ("y",)]


def test_the_aim_follows_the_real_model_down_and_back():
    aim = Aim(1.0)
    assert aim.correct(simulated=1.0, real=2.0) and aim.error == pytest.approx(1 / 2.1)
    assert aim.correct(simulated=0.4, real=0.5) and aim.error == pytest.approx(0.58)
    assert not aim.correct(simulated=0.58, real=0.95)


@pytest.mark.parametrize("depth", [2, 6])
def test_a_residual_net_of_any_depth_loads_its_simulation_at_most_twice(depth):
    block = """c{0} = Conv(x{0}, w{0}) r{0} = Relu(c{0}) d{0} = Conv(r{0}, w{0})
        s{0} = Add(x{0}, d{0}) x{1} = Relu(s{0}) """
    body = "".join(block.format(i, i + 1) for i in range(depth))
    text = f"""g (float[1,8,4,4] x) => (float[1,8,4,4] y) {{
        x0 = Conv(x, w0) {body} y = Conv(x{depth}, w0) }}"""
    model = parse(text, **{f"w{i}": normal(8, 8, 1, 1, scale=0.2, seed=i) for i in range(depth)})
    data = [{"x": normal(1, 8, 4, 4, seed=seed)} for seed in range(3)]
    with patch.object(Simulation, "load", autospec=True, side_effect=Simulation.load) as load:
        result = annotate_model(model, "qdq", data=data, goal=40, plain=True)
    assert result.verdict.reached and 1 <= load.call_count <= 2

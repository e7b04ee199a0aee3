"""A model that is run piece by piece gives what the whole gives."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings

from afe_onnx import annotate_model
from afe_onnx.frontend import load_graph
from afe_onnx.runtime.execute import pieces, taps
from afe_onnx.runtime.execute.outputs import simulated_outputs
from afe_onnx.runtime.execute.ranges import measure, measure_beside
from afe_onnx.runtime.execute.runs import Runs, Split
from afe_onnx.runtime.execute.session import Session
from tests.generator import models
from tests.helpers import in_float, mlp, normal, parse, run
from tests.networks import network

SAMPLES = [{"x": normal(2, 4, seed=seed), "flag": np.array(seed < 2)} for seed in range(4)]


@settings(max_examples=30)
@given(models())
def test_outputs_and_ranges_do_not_depend_on_the_cuts(model):
    graph = load_graph(model)
    runs = Runs(SAMPLES, Split.of(4))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(pieces, "PIECE_BYTES", 0)
        ranges, _ = measure_beside(graph, [], runs, id)
        outputs = list(simulated_outputs(graph, runs))[3].values()
    for got, want in zip(outputs, run(in_float(model), SAMPLES[3]), strict=True):
        np.testing.assert_allclose(got, want, atol=2e-3)
    whole = measure(graph, runs)
    assert ranges.keys() == whole.keys()
    np.testing.assert_allclose(
        [ranges[n][:2] for n in whole], [e[:2] for e in whole.values()], atol=2e-3
    )


def test_a_sample_overrides_an_inputs_default():
    graph = load_graph(
        parse("g (float[2] x, float[2] w) => (float[2] y) { y = Mul(x, w) }", w=[2, 3])
    )
    x = {"x": np.float32([1, 1])}
    runs = Runs.over([x, x | {"w": np.float32([5, 7])}])
    assert [each["y"].tolist() for each in simulated_outputs(graph, runs)] == [[2, 3], [5, 7]]
    assert measure(graph, runs)["w"][:2] == (2, 7)


def test_a_piece_holds_only_its_own_weights(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 5 * 64 * 64 * 2)
    graph = load_graph(mlp(64, 6))
    cut = pieces.stages(graph, {graph.tensors["y"]: 0})
    assert [len(piece.model.proto.graph.initializer) for (piece,) in cut] == [2, 2, 2]


def test_a_large_head_gets_a_stage_of_its_own_and_keeps_its_bias(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 64 * 1024)
    model = network(
        "a = MatMul(x, u) b = MatMul(a, w) y = Add(b, bias)",
        u=normal(64, 64),
        w=normal(64, 512),
        bias=normal(512),
    )
    graph = load_graph(model)
    cut = pieces.stages(graph, {graph.tensors["y"]: 0})
    assert [piece.outputs for (piece,) in cut] == [["a"], ["y"]]


def test_no_cut_takes_an_integer_kernel_apart(monkeypatch):
    model = network("a = Conv(x, w) r = Relu(a) b = Conv(r, w) y = Relu(b)", w=normal(4, 4, 1, 1))
    samples = [{"x": normal(1, 4, 4, 4)}]
    graph = load_graph(annotate_model(model, "qdq", data=samples, plain=True).to_proto())
    monkeypatch.setattr(pieces, "PIECE_BYTES", 0)
    cut = pieces.stages(graph, dict.fromkeys(graph.main.outputs, 0))
    ops = [[node.op_type for node in piece.model.proto.graph.node] for (piece,) in cut]
    kernels = [each for each in ops if "Conv" in each]
    assert len(kernels) == 2
    assert all(each[-1] == "QuantizeLinear" for each in kernels)
    assert all(each.count("DequantizeLinear") == 2 for each in kernels)


def test_outputs_of_several_stages_keep_the_models_order(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 0)
    text = """g (float[1] x) => (float[1] late, float[1] x, float[1] early) {
        early = Neg(x) twice = Add(early, early) late = Add(twice, early) }"""
    runs = Runs.over([{"x": np.float32([value])} for value in (1, 2)])
    found = simulated_outputs(load_graph(parse(text)), runs)
    assert [[(name, *values) for name, values in each.items()] for each in found] == [
        [("late", -3), ("x", 1), ("early", -1)],
        [("late", -6), ("x", 2), ("early", -2)],
    ]


def test_variants_that_differ_only_in_a_later_stage_share_the_first(monkeypatch):
    monkeypatch.setattr(pieces, "_WORTH_A_STAGE", 0)
    text = "g (float[1] x, float[1] late) => (float[1] y) { a = Neg(x) y = Add(a, late) }"
    values = (1, 10), (1, 20), (2, 20)
    samples = [{"x": np.float32([x]), "late": np.float32([late])} for x, late in values]
    with (
        patch.object(taps, "worker_count", return_value=1),
        patch.object(Session, "run", autospec=True, side_effect=Session.run) as session_run,
    ):
        runs = replace(Runs.over(samples), are_variants=True)
        found = list(simulated_outputs(load_graph(parse(text)), runs))
    assert [each["y"].item() for each in found] == [9, 19, 18]
    assert [call.args[1] for call in session_run.call_args_list] == [["a"]] * 2 + [["y"]] * 3


def test_a_simulation_dequantizes_a_weight_once(monkeypatch):
    monkeypatch.setattr(pieces, "_WORTH_KEEPING", 0)
    text = """g (float[1,2] x) => (float[1,2] y, int64[2] dims) {
        w = DequantizeLinear(steps, scale) t = Transpose(w) a = MatMul(x, w) y = MatMul(a, t)
        more = Add(x, t) dims = Shape(more) }"""
    graph = load_graph(parse(text, steps=np.int8([[2, 4], [6, 8]]), scale=np.float32(0.5)))
    samples = [{"x": np.float32([[value, 0]])} for value in (1, 2, 3)]
    with patch.object(Session, "run", autospec=True, side_effect=Session.run) as session_run:
        found = [each["y"].tolist() for each in simulated_outputs(graph, Runs.over(samples))]
    assert found == [[[5, 11]], [[10, 22]], [[15, 33]]]
    outputs = [call.args[1] for call in session_run.call_args_list]
    assert outputs == [["w", "t"]] + [["y", "dims"]] * 3

"""With samples, afe mends what it can, reaches a goal, and says truly how good the result is."""

from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

from afe_onnx import DataError, Images, TargetError, annotate_model, compare_models
from afe_onnx.driver.search import fitting
from afe_onnx.frontend import load_graph
from afe_onnx.runtime.execute.outputs import simulated_outputs
from afe_onnx.runtime.execute.runs import Runs, Split
from afe_onnx.runtime.execute.spool import Spool
from afe_onnx.runtime.samples import Samples
from afe_onnx.targets import load_target
from tests.helpers import mlp, nodes, normal, parse

SAMPLES = [{"x": normal(16, 256, scale=1, seed=seed)} for seed in range(8)]
NARROW = normal(256, 8, scale=0.06)
# The last steps magnify the error of two small products, which no rule knows.
FRAGILE = parse(
    """g (float[16,256] x) => (float[16,8] features) { a = MatMul(x, wide) r = Relu(a)
        bulk = MatMul(r, last) p = MatMul(x, one) q = MatMul(x, other) d = Sub(p, q)
        detail = Mul(d, gain) features = Add(bulk, detail) }""",
    wide=normal(256, 256, scale=0.06),
    last=normal(256, 8, scale=0.06, seed=1),
    one=NARROW,
    other=NARROW + normal(256, 8, scale=2e-4, seed=2),
    gain=300.0,
)


def test_the_few_layers_at_fault_are_raised():
    result = annotate_model(FRAGILE, "qdq", data=SAMPLES)
    assert [line.split()[0] for line in result.lines] == ["p", "q"]
    assert "of the measured error" in result.plan.nodes[result.plan.graph.tensors["p"].producer][1]
    assert (result.plan.precision("a"), result.verdict.grade) == ("int8", "good")
    assert result.verdict.is_unseen and not any("accuracy" in line for line in result.warnings)
    checked = compare_models(FRAGILE, result, SAMPLES[4]).default_session_sqnr_db
    assert result.verdict.score == pytest.approx(checked, abs=0.1)


@pytest.mark.parametrize(
    ("options", "lines"),
    [({"plain": True}, None), ({"without": "raise_worst"}, None), ({}, ["p int8"])],
)
def test_what_may_not_be_raised_gets_a_warning(options, lines):
    result = annotate_model(FRAGILE, load_target("qdq", **options), lines, SAMPLES)
    assert (result.plan.precision("p"), result.verdict.grade) == ("int8", "poor")
    assert "the accuracy is poor" in result.warnings[-1]


def test_a_good_model_gets_no_search(monkeypatch):
    monkeypatch.delattr("afe_onnx.driver.search.mending.CandidateScorer")
    assert annotate_model(mlp(256, 1), "qdq", data=SAMPLES).verdict.grade == "good"


@pytest.mark.parametrize("target", ["fp16", "modalix", "encodings", "weights"])
def test_every_format_gets_the_figure_of_compare(target):
    result = annotate_model(model := mlp(256, 1), target, data=SAMPLES[0], metric="sqnr")
    assert not result.verdict.is_unseen
    worst = compare_models(model, result, SAMPLES[0]).worst_sqnr_db
    assert result.verdict.score == pytest.approx(worst, abs=0.3)


def test_a_goal_is_reached_and_its_list_gives_the_same_model(afe):
    onnx.save(mlp(256, 2), "m.onnx")
    np.savez("x.npz", x=[feeds["x"] for feeds in SAMPLES])
    afe("annotate m.onnx -t qdq -d x.npz --metric sqnr --goal 50 --write-list l.txt -o a.onnx")
    afe("compare m.onnx a.onnx -d x.npz --min-sqnr 50")
    afe("annotate m.onnx -t qdq -d x.npz -p l.txt -o b.onnx")
    assert onnx.load("a.onnx").graph == onnx.load("b.onnx").graph
    printed = afe("annotate m.onnx -t qdq -d x.npz --set precisions=[int8] --goal 90", code=3)
    assert "misses the goal of 90 dB" in printed and Path("m.qdq.onnx").exists()
    assert "needs samples" in afe("annotate m.onnx -t fp16 --goal 30", code=1)


def test_a_metric_from_a_file(afe):
    onnx.save(mlp(256, 1), "m.onnx")
    np.savez("x.npz", x=[feeds["x"] for feeds in SAMPLES])
    Path("my.py").write_text("def near(a, b):\n    return -abs(a[0]['y'] - b[0]['y']).max()\n")
    common = "-d x.npz --metric my.py:near --goal"
    afe(f"annotate m.onnx -t fp16 {common} -0.1")
    afe(f"compare m.onnx m.fp16.onnx {common} -1e-9", code=3)
    afe(f"search m.onnx -t fp16 {common} -1e-9")
    assert "did you mean 'near'" in afe("compare m.onnx m.onnx -d x.npz --metric my.py:nea", code=1)
    assert "FileNotFound" in afe("compare m.onnx m.onnx -d x.npz --metric no.py:f", code=1)


@pytest.mark.parametrize("op", ["RandomNormalLike", "RandomUniformLike", "Bernoulli"])
def test_both_models_draw_the_same_noise(op):
    text = f"s = Sigmoid(x) n = {op}(s) a = Add(x, n) features = MatMul(a, w)"
    model = parse(f"g (float[16,256] x) => (float[16,8] features) {{ {text} }}", w=NARROW)
    result = annotate_model(model, "qdq", data=SAMPLES)
    assert min(result.verdict.score, compare_models(model, result, SAMPLES).worst_sqnr_db) > 30
    assert not nodes(result.to_proto(), op)[0].attribute


@pytest.mark.parametrize("settings", [[], ["quantization.percentile=99.9"]])
def test_calibration_does_not_depend_on_onnxruntimes_seed(settings):
    text = "n = RandomNormalLike(x) a = Add(x, n) features = MatMul(a, w)"
    model = parse(f"g (float[16,256] x) => (float[16,8] features) {{ {text} }}", w=NARROW)
    target, outputs = load_target("qdq", settings=settings), []
    for seed in (1, 2):
        onnxruntime.set_seed(seed)
        outputs.append(annotate_model(model, target, data=SAMPLES).to_proto())
    assert outputs[0] == outputs[1]


def test_a_model_run_in_pieces_draws_the_same_noise_under_another_name():
    text = "g (float[16,256] x) => (float[16,256] y) {{ {0} = RandomNormalLike(x) y = Neg({0}) }}"
    # At this opset the draws cannot be stored, so both models depend on one seed.
    graphs = [load_graph(parse(text.format(name), opset=10)) for name in ("one", "other")]
    runs = Runs(feeds := Spool(SAMPLES), Split.of_samples(feeds), (), None)
    one, other = ([outputs["y"] for outputs in simulated_outputs(graph, runs)] for graph in graphs)
    np.testing.assert_array_equal(one, other)


def test_outputs_that_prove_nothing():
    model = parse("g (float[16,256] x) => (float[16,256] y) { a = Abs(x) n = Neg(a) y = Sqrt(n) }")
    with pytest.raises(DataError, match="empty or NaN"):
        compare_models(model, model, SAMPLES)
    result = annotate_model(model, "fp16", data=SAMPLES)
    assert result.verdict is None and "cannot check the accuracy" in result.warnings[-1]


def test_a_goal_does_not_pass_over_a_ruined_output():
    text = """g (float[16,256] x) => (float[16,256] logits, float[16,256] size) {{
        logits = Neg(x) size = {}(x) }}"""
    found = compare_models(
        parse(text.format("Abs")), parse(text.format("Neg")), SAMPLES, metric="kl", goal=1
    )
    assert (found.score, found.reached) == (
        0,
        False,
    ) and "'size', which is ruined" in found.warnings[-1]


def test_a_state_that_is_always_zero_is_named_and_not_rounded_away():
    text = """g (float[16,256] x, float[16,8] h) => (float[16,8] next) {
        a = MatMul(x, w) b = MatMul(h, r) s = Add(a, b) next = Tanh(s) }"""
    model, zero = parse(text, w=NARROW, r=normal(8, 8)), {"h": np.zeros((16, 8), "f")}
    result = annotate_model(model, "qdq", data=[feeds | zero for feeds in SAMPLES])
    assert "the state 'h' is zero in all samples" in " ".join(result.warnings)
    assert compare_models(model, result, SAMPLES[0] | {"h": normal(16, 8)}).sqnr_db > 30


def test_a_preview_does_not_hide_the_folders_beside_it(tmp_path):
    for name in ("cats/1", "cats/2", "dogs/1", "preview"):
        (path := tmp_path / f"{name}.png").parent.mkdir(exist_ok=True)
        Image.new("RGB", (4, 4)).save(path)
    graph = load_graph(parse("g (float[1,3,8,8] x) => (float[1,3,8,8] y) { y = Neg(x) }"))
    assert Samples(Images(tmp_path, mean=0, std=255), graph).count == 3


def test_compare_starts_with_an_empty_past_as_annotate_does():
    text = """g (float[1,16,256] x, float[1,P,8] past) => (float[1,16,T] y, float[1,T,8] keys) {
        k = MatMul(x, w) keys = Concat<axis = 1>(past, k) t = Transpose<perm = [0, 2, 1]>(keys)
        y = MatMul(k, t) }"""
    result = annotate_model(model := parse(text, w=NARROW), "qdq", data=SAMPLES)
    found = compare_models(model, result, SAMPLES)
    assert found.samples == 8 and found.time_ratio > 0


def test_a_poor_result_is_written_and_exits_with_3(afe):
    onnx.save(FRAGILE, "m.onnx")
    np.savez("x.npz", x=[feeds["x"] for feeds in SAMPLES])
    printed = afe("annotate m.onnx -t qdq -d x.npz --plain", code=3)
    assert "--goal 20 to raise" in printed and Path("m.qdq.onnx").exists()
    afe("annotate m.onnx -t qdq -d x.npz --plain --goal -100")


def test_a_poor_result_is_mended_first():
    target = replace(load_target("bf16"), rules=())
    assert annotate_model(FRAGILE, load_target(target, plain=True), data=SAMPLES).verdict.score < 14
    result = annotate_model(FRAGILE, target, data=SAMPLES)
    assert result.verdict.grade == "good" and result.plan.precision("a") == "bfloat16"


def test_a_result_that_stays_poor_has_its_layers_ranked_once():
    # The list keeps one of the two fragile products in int8.
    with patch.object(fitting, "rank", side_effect=fitting.rank) as rank:
        result = annotate_model(FRAGILE, "qdq", ["p int8"], SAMPLES)
    assert (result.verdict.grade, rank.call_count) == ("poor", 1)


def test_equal_samples_count_once():
    model = mlp(256, 2)
    one, copies = (annotate_model(model, "qdq", data=SAMPLES[:1] * count) for count in (1, 16))
    assert one.to_proto() == copies.to_proto() and one.verdict == copies.verdict
    assert "equal samples count once, so afe leaves out 15" in copies.warnings


def test_a_plugin_is_judged_by_what_it_wrote():
    def zeros(rewrite, plan, target):
        for node in plan.graph.nodes_of("MatMul"):
            rewrite.rewire((node, 1), rewrite.add_weight("zeros", np.zeros((256, 256), "f")))
        return {".txt": plan.to_json()}

    faulty = replace(load_target("rknn"), lowering=zeros)
    result = annotate_model(model := mlp(256, 1), faulty, data=SAMPLES)
    assert result.verdict.grade == "poor"
    assert not compare_models(model, result, SAMPLES, goal=10).reached
    sound = replace(faulty, lowering=lambda rewrite, plan, target: {".txt": plan.to_json()})
    assert annotate_model(model, sound, data=SAMPLES).verdict is None


@pytest.mark.parametrize("target", ["qdq", "weights", "fp16"])
def test_a_large_output_gets_the_same_verdict_a_piece_at_a_time(target, monkeypatch):
    whole = annotate_model(model := mlp(256, 3), target, data=SAMPLES).verdict
    monkeypatch.setattr("afe_onnx.driver.reading._WHOLE_BYTES", 0)
    monkeypatch.setattr("afe_onnx.runtime.execute.pieces.PIECE_BYTES", 0)
    monkeypatch.delattr("afe_onnx.driver.reading.default_session")
    in_pieces = annotate_model(model, target, data=SAMPLES).verdict
    assert in_pieces.score == pytest.approx(whole.score, abs=0.5)


@pytest.mark.parametrize(("data", "whole_bytes"), [(None, 1e9), (SAMPLES, 1e9), (SAMPLES, 0)])
def test_an_output_that_does_not_load_is_refused(data, whole_bytes, monkeypatch):
    monkeypatch.setattr("afe_onnx.driver.reading._WHOLE_BYTES", whole_bytes)

    def misfit(rewrite, plan, target):
        (node,) = plan.graph.nodes_of("MatMul")
        rewrite.rewire((node, 1), rewrite.add_weight("wide", np.zeros((256, 256), "d")))

    target = replace(fp16 := load_target("fp16"), lowering=fp16.format.then(misfit))
    with pytest.raises(TargetError, match="fails in onnxruntime's default session"):
        annotate_model(mlp(256, 1), target, data=data)


def test_no_goal_is_met_by_a_model_that_was_not_checked(afe):
    Path("m").mkdir()
    onnx.save(mlp(256, 1), "m/a.onnx")
    onnx.save(parse("g (float[4] z) => (float[4] y) { y = Neg(z) }"), "m/b.onnx")
    np.savez("x.npz", **SAMPLES[0])
    assert "could not be checked" in afe("annotate m -t fp16 -d x.npz --goal 20 -o out", code=3)
    assert "b.onnx is not compared" in afe("compare m out -d x.npz --goal 20", code=3)


@pytest.mark.parametrize(
    ("target", "precision"),
    [("fp16", "float16"), ("weights", "int4"), ("dynamic", "int8"), ("qdq", "int8")],
)
def test_inspect_says_what_a_finished_file_holds(afe, target, precision):
    annotate_model(mlp(256, 2), load_target(target, plain=True), data=SAMPLES).save("out.onnx")
    assert f"products: 2 in {precision}\n" in afe("inspect out.onnx")


def test_the_default_target_says_who_reads_a_float_model(afe):
    onnx.save(mlp(), "m.onnx")
    assert "only SiMa's compiler reads; --target chooses" in afe("annotate m.onnx")
    assert "SiMa" not in afe("annotate m.onnx -t sima")

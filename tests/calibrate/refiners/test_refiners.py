"""Refiners, measured rules, and the check on held-back samples."""

import json
from unittest.mock import patch

import numpy as np
import onnx
import pytest

from afe_onnx import annotate_model, compare_models
from afe_onnx.annotate.chooser import Chooser, Ranking
from afe_onnx.calibrate import refiners
from afe_onnx.calibrate.holdout import Holdout
from afe_onnx.calibrate.matrices import OnGrid
from afe_onnx.calibrate.refiners.gptq import HessianFactor
from afe_onnx.ir.grid import Grid
from afe_onnx.ir.weight import Extent
from afe_onnx.runtime.execute import probes
from afe_onnx.targets import load_target
from tests.helpers import mlp, normal, parse, run

STEPS = [step.name for step in load_target("qdq").steps if step.learns]


def only(*steps, **options):
    return load_target("qdq", without=[step for step in STEPS if step not in steps], **options)


def dense(weight):
    k, n = weight.shape
    text = f"g (float[N,{k}] x) => (float[N,{n}] y) {{ y = Gemm(x, w, b) }}"
    return parse(text, w=weight, b=np.zeros(n, np.float32))


def unseen_db(model, target, samples):
    result = annotate_model(model, target, data=samples[:-2])
    return compare_models(model, result, samples[-2:]).sqnr_db


def correlated(seed, rows=256):
    """32 channels that are mostly 4."""
    return normal(rows, 4, seed=seed) @ normal(4, 32) + normal(rows, 32, scale=0.02, seed=seed + 99)


def test_a_range_is_clipped_where_a_long_tail_wastes_steps():
    samples = [{"x": np.random.default_rng(s).exponential(1, (16384, 16)) ** 1.2} for s in range(8)]
    model = dense(normal(16, 4))
    scales = [
        annotate_model(model, target, data=samples).plan.grids.values()
        for target in (
            only(),
            only("mse_ranges"),
            only("mse_ranges", settings=["quantization.percentile=100"]),
        )
    ]
    plain, clipped, explicit = (float(next(iter(grids)).scale) for grids in scales)
    assert 0.5 * plain < clipped < 0.95 * plain and explicit == plain


def test_a_histogram_counts_every_rare_extreme_and_no_zero():
    values = np.random.default_rng(0).uniform(-1, 1, 1 << 18).astype(np.float32)
    values[::2], values[[1, 3, 5]] = 0, (10, 9, -8)
    histogram = refiners.ranges.Histogram(None, Extent(-8, 10))
    histogram.add(values, False)
    counts = histogram.counts[0]
    assert (counts[:100].sum(), counts[-500:].sum()) == (1, 2)
    assert counts.sum() == pytest.approx(values.size / 2, rel=0.01)


def test_gptq_makes_up_for_rounding_where_inputs_go_together():
    weight, rows, unseen = normal(32, 16), correlated(1), correlated(2)
    grid = Grid.symmetric(np.abs(weight).max(0), 7, 1)
    scale = grid.scale[None]
    steps = HessianFactor(rows).round(OnGrid(weight.copy(), scale, np.zeros_like(scale), grid))
    nearest, refined = (
        np.square(unseen @ (weight - each * scale)).sum()
        for each in (np.rint(weight / scale), steps)
    )
    assert refined < nearest / 4 and np.abs(steps).max() <= 7


def test_gptq_reaches_the_output():
    weight = normal(32, 16)
    weight[0] *= 12  # so that the weights' steps are coarse
    samples = [{"x": correlated(seed) * np.float32([0] + [1] * 31)} for seed in range(10)]
    model = dense(weight)
    assert unseen_db(model, only("gptq"), samples) > unseen_db(model, only(), samples) + 5


@pytest.mark.parametrize("target", ["qdq", "encodings"])
def test_bias_correction_removes_the_mean_error(target):
    model = dense(normal(32, 16))
    samples = [{"x": 10 + normal(256, 32, scale=0.1, seed=seed)} for seed in range(10)]
    own = [step.name for step in load_target(target).steps if step.learns]
    others = [step for step in own if step != "bias_correction"]
    plain, corrected = (load_target(target, without=steps) for steps in (own, others))
    assert unseen_db(model, corrected, samples) > unseen_db(model, plain, samples) + 6


def test_steps_that_harm_the_held_back_samples_are_dropped(monkeypatch):
    def ruinous(histogram, scheme):
        return Extent(-0.01, 0.01)

    monkeypatch.setattr(refiners.ranges, "best_range", ruinous)
    model, samples = mlp(16), [{"x": normal(64, 16, seed=seed)} for seed in range(8)]
    result = annotate_model(model, "qdq", data=samples)
    assert "mse_ranges" in result.job.calibration.record.dropped
    assert compare_models(model, result, samples[:4] + samples[5:]).sqnr_db > 33


def test_with_three_samples_nothing_is_refined():
    samples = [{"x": 10 + normal(16, 32, seed=seed)} for seed in range(3)]
    model = dense(normal(32, 16))
    targets = only(), load_target("qdq", without=["raise_worst"])
    plain, cautious = (annotate_model(model, t, data=samples).to_proto() for t in targets)
    assert plain.graph == cautious.graph


def test_equal_runs_write_equal_bytes_from_a_generator_too():
    samples = [{"x": correlated(seed)} for seed in range(8)]
    one, other = (
        annotate_model(mlp(32), "qdq", data=data).to_proto() for data in (samples, iter(samples))
    )
    assert one.SerializeToString() == other.SerializeToString()


def test_the_summary_gives_the_accuracy_on_a_sample_that_changes_nothing(afe):
    text = "g (float[N,32] x) => (float[N,32] y) { m = MatMul(x, w) y = Tanh(m) }"
    onnx.save(model := parse(text, w=normal(32, 32, scale=0.2)), "model.onnx")
    arrays = [correlated(seed) for seed in range(8)]
    for index, x in enumerate(arrays):
        np.save(f"{index}.npy", x)
    said = afe("annotate model.onnx -t qdq -d . -o out.onnx")
    want, got = (run(m, {"x": arrays[4]})[0] for m in (model, "out.onnx"))
    db = 10 * np.log10(np.square(want).sum() / np.square(want - got).sum())
    assert "samples:  8 read, 2 held back" in said and f"accuracy: {db:.1f} dB" in said
    assert json.loads(afe("inspect model.onnx -t qdq -d . --json"))["calibration"]["held_back"] == 2
    assert "samples:" not in afe("annotate model.onnx -t qdq -d . --plain")
    np.save("4.npy", arrays[4] * 8)
    assert "warning: the accuracy is poor" in afe(
        "annotate model.onnx -t qdq -d . -o again.onnx", code=3
    )
    assert onnx.load("again.onnx") == onnx.load("out.onnx")


def test_a_concat_of_boxes_and_scores_is_not_rounded():
    text = """g (float[1,4,8,8] x) => (float[1,8,8,8] y) {
        boxes = Conv(x, large) scores = Conv(x, small) y = Concat<axis = 1>(boxes, scores) }"""
    model = parse(text, large=normal(4, 4, 1, 1, scale=200), small=normal(4, 4, 1, 1))
    feeds = {"x": normal(1, 4, 8, 8)}
    result = annotate_model(model, "qdq", data=feeds)
    assert [result.plan.precision(n) for n in ("boxes", "scores", "y")] == [
        "int8",
        "int8",
        "float32",
    ]
    want, got = (run(m, feeds)[0][:, 4:] for m in (model, result.to_proto()))
    assert np.abs(want - got).max() < 0.02 * np.abs(want).max()


@pytest.mark.parametrize(("length", "precision"), [(16, "int8"), (512, "w8a16")])
def test_the_probabilities_of_a_long_softmax_get_16_bits(length, precision):
    text = f"""g (float[{length},{length}] x, float[{length},4] v) => (float[{length},4] y) {{
        s = Add(x, mask) p = Softmax(s) y = MatMul(p, v) }}"""
    model = parse(text, mask=np.float32((np.tri(length) - 1) * 1e9))
    feeds = {"x": normal(length, length), "v": normal(length, 4)}
    target = load_target("qdq", without="cpu_steps")
    assert annotate_model(model, target, data=feeds).plan.precision("y") == precision


def test_a_huge_first_token_gives_its_product_16_bits():
    samples = [{"x": normal(64, 32, seed=seed)} for seed in range(8)]
    for feeds in samples:
        feeds["x"][0] *= 1000
    model = dense(normal(32, 16))
    plan = annotate_model(model, "qdq", data=samples).plan
    assert (plan.precision("y"), plan.precision("w")) == ("w8a16", "int8")
    assert annotate_model(model, only(), data=samples).plan.precision("y") == "int8"


def test_each_row_of_a_table_has_its_own_scale():
    table = normal(600, 16) * np.geomspace(1e-3, 1, 600, dtype=np.float32)[:, None]
    model = parse("g (int64[3] ids) => (float[3,16] y) { y = Gather(table, ids) }", table=table)
    feeds = {"ids": np.array([0, 300, -1])}
    output = annotate_model(model, "qdq", data=feeds).to_proto()
    want, got = (run(m, feeds)[0] for m in (model, output))
    assert (np.abs(want - got).max(1) <= np.abs(want).max(1) / 250).all()
    assert "DequantizeLinear" not in {node.op_type for node in output.graph.node}


def test_the_cholesky_factor_in_place():
    rows = normal(900, 600)
    gram = rows.T @ rows
    assert np.allclose(
        refiners.gptq._cholesky_in_place(gram.copy()), np.linalg.cholesky(gram), atol=1e-3
    )


def test_eight_bits_go_where_the_output_gains_most():
    """The three products lose alike, but the result hardly depends on two of them."""
    text = """g (float[64,64] x) => (float[64,64] features) { a = MatMul(x, u) b = MatMul(x, v)
        c = MatMul(x, w) d = Add(a, c) e = Mul(d, faint) features = Add(b, e) }"""
    stored = {name: normal(64, 64, seed=seed) for seed, name in enumerate("uvw")}
    target = load_target("weights", settings=["quantization.size_budget=0.4"])
    samples = [{"x": normal(64, 64, seed=seed)} for seed in range(8)]
    plan = annotate_model(parse(text, faint=0.1, **stored), target, data=samples).plan
    assert [plan.precision(name) for name in "abc"] == ["int4", "int8", "int4"]


@pytest.mark.parametrize(("count", "scored"), [(16, 2), (32, 1)])
def test_plain_rounding_competes_unless_enough_samples_show_a_good_result(count, scored):
    samples = [{"x": 10 + correlated(seed)} for seed in range(count)]
    with patch.object(Holdout, "score", autospec=True, side_effect=Holdout.score) as score:
        annotate_model(dense(normal(32, 16)), only("bias_correction"), data=samples)
    assert score.call_count == scored


@pytest.mark.parametrize(
    ("target", "rows", "passes"),
    [
        ("weights", 512, {65}),
        ("weights", 50, {65, 83}),
        ("weights", 2, {65, 112}),
        ("qdq", 512, {112, 78}),
        ("qdq", 2, {112}),
    ],
)
def test_refiners_learn_from_as_many_samples_as_give_enough_rows(target, rows, passes):
    samples = [{"x": correlated(seed, rows)} for seed in range(128)]
    with patch.object(probes, "tapped_stages", side_effect=probes.tapped_stages) as tapped:
        annotate_model(dense(normal(32, 160)), target, data=samples)
    assert {len(call.args[2]) for call in tapped.call_args_list} == passes


@pytest.mark.parametrize("place", [0, 2, 7, 11])
def test_one_loud_sample_among_many_is_not_clipped(place):
    samples = [{"x": normal(256, 16, seed=seed)} for seed in range(256)]
    samples[place] = {"x": np.sign(samples[place]["x"]) * 40}
    result = annotate_model(dense(normal(16, 4)), only("smooth", "mse_ranges"), data=samples)
    assert float(next(iter(result.plan.grids.values())).scale) == pytest.approx(80 / 255, rel=0.3)


def test_many_held_back_samples_give_a_score_on_some():
    samples = [{"x": 10 + correlated(seed, 16)} for seed in range(400)]
    result = annotate_model(dense(normal(32, 16)), only("bias_correction"), data=samples)
    assert (result.job.calibration.accuracy.count, result.verdict.samples) == (32, 32)


@pytest.mark.parametrize(("large", "taken"), [(11, ["large", "a"]), (5, ["a", "b", "c", "d"])])
def test_the_budget_makes_room_for_a_large_weight_that_is_worth_it(large, taken):
    gains = {"a": 4, "b": 3, "c": 1.5, "d": 1.4, "large": large}
    prices = {(index, "int8"): price for index, price in enumerate([1, 1, 1, 1, 4])}
    chooser = Chooser(Ranking(list(gains.values()), dict.fromkeys(prices, 0)), prices)
    lines = chooser.within(lambda lines: sum(map(prices.get, lines)) <= 5)
    assert [list(gains)[index] for index, _ in lines] == taken


def test_a_sink_token_does_not_raise_the_damping_of_its_channels():
    rows, weight = normal(256, 256, scale=1), normal(256, 64, seed=1)
    rows[::32, :16] = 1000 * np.sign(normal(16, seed=2))
    grid = Grid.symmetric(np.abs(weight).max(), 7)
    scale, zero_point = np.full((1, 1), grid.scale), np.zeros((1, 1), np.float32)
    steps = HessianFactor(rows).round(OnGrid(weight, scale, zero_point, grid))
    refined, nearest = (rows[0] @ (weight - s * scale) for s in (steps, np.rint(weight / scale)))
    assert np.square(refined).sum() < np.square(nearest).sum() / 35


@pytest.mark.parametrize("rank", [8, 256])
def test_channels_that_are_rounded_together_lose_almost_nothing(monkeypatch, rank):
    mixing, weight = normal(rank, 256, seed=1), normal(256, 512, seed=2)
    rows = normal(2048, rank) @ mixing + normal(2048, 256, scale=0.3, seed=3)
    rows[:, 1::16] = rows[:, ::16]  # twins have one energy, and so come one after the other
    grid = Grid.symmetric(np.abs(weight).max(0), 7, 1)
    laid_out = OnGrid(weight, grid.scale[None], np.zeros((1, 1), np.float32), grid)

    def error():
        return np.square(rows @ (weight - HessianFactor(rows).round(laid_out) * grid.scale)).sum()

    together = error()
    monkeypatch.setattr(refiners.gptq, "_NEGLIGIBLE", 0)
    assert together < 1.03 * error()


@pytest.mark.parametrize(("bias", "is_refined"), [(0, True), (3000, False)])
def test_gptq_spares_a_layer_whose_result_is_rounded_far_more_coarsely(bias, is_refined):
    weight = normal(16, 32, 1, 1)
    weight[:, 0] *= 12
    text = "g (float[256,32,1,1] x) => (float[256,16,1,1] y) { c = Conv(x, w, b) y = Add(c, c) }"
    model = parse(text, w=weight, b=np.float32([bias] + [0] * 15))
    rows = (correlated(seed) * np.float32([0] + [1] * 31) for seed in range(8))
    target = only("gptq", settings=["quantization.size_budget=0"])
    result = annotate_model(model, target, data=[{"x": each[..., None, None]} for each in rows])
    record = result.job.calibration.record
    assert ("gptq" in [*dict(record.applied), *record.dropped]) is is_refined

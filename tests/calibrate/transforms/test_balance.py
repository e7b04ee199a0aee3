"""Equalization and smoothing: the float result stays, and 8 bits then do better."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings

from afe_onnx import annotate_model, compare_models
from afe_onnx.analysis.linear import Linear
from afe_onnx.calibrate.transforms import balance
from afe_onnx.calibrate.transforms.equalize import equalize
from afe_onnx.calibrate.transforms.smooth import smooth
from afe_onnx.frontend import load_graph
from afe_onnx.frontend.fold import folded
from afe_onnx.ir.rescaled import Rescaled, rescaled_tensors, round_to_bf16
from afe_onnx.ir.rewrite import Rewrite
from afe_onnx.ir.storage.stream import to_proto
from afe_onnx.ir.weight import Extent
from afe_onnx.runtime.execute.ranges import measure, measure_beside
from afe_onnx.runtime.execute.runs import Runs, Split
from afe_onnx.targets import load_target
from tests.helpers import named_in, nodes, normal, parse, run
from tests.networks import IMAGES, networks

WILD = np.geomspace(0.05, 20, 8).astype(np.float32)
CONVS = {
    "relu": "r = Relu(a)",
    "pooled": "p = LeakyRelu(a) r = MaxPool<kernel_shape = [1, 1]>(p)",
    "residual": "b = Conv(x, other) s = Add(a, b) r = Relu(s)",
    "affine": "p = Relu(a) m = Mul(p, two) r = Add(m, two)",
    "gated": "p = GlobalAveragePool(a) c = Conv(p, last) g = Sigmoid(c) r = Mul(a, g)",
    "shifted_gate": "g = HardSigmoid<alpha = 0.16666667>(a) h = Mul(a, g) r = Add(h, two)",
    "hard_swish": "h = HardSwish(a) r = Mul(two, h)",
}
ROWS = {
    "norm": "n = LayerNormalization(x, wild, offset) y = Gemm(n, w, bias)",
    "affine": "m = Mul(x, wild) n = Add(m, offset) p = MatMul(n, w) y = Add(p, bias)",
    "no_bias": "m = Mul(x, wild) n = Add(m, offset) y = MatMul(n, w)",
    "also_returned": "m = Mul(x, wild) n = Add(m, offset) p = MatMul(n, w) y = Add(p, n)",
    "gate": "u = MatMul(x, up) s = Sigmoid(x) n = Mul(s, u) y = MatMul(n, w)",
    "transposed": "m = Mul(x, wild) n = Abs(m) t = Transpose(w) y = Gemm<transB = 1>(n, t)",
}


def with_used(text, **weights):
    return parse(text, **named_in(text, weights))


def convs(kind):
    gain = WILD.reshape(8, 1, 1, 1)
    body = f"a = Conv<group = 8>(x, first) {CONVS[kind]} y = Conv(r, last)"
    model = with_used(
        f"g (float[1,8,8,8] x) => (float[1,8,8,8] y) {{ {body} }}",
        first=gain,
        other=normal(8, 8, 1, 1, seed=1) * gain,
        last=normal(8, 8, 1, 1) / gain.reshape(1, 8, 1, 1),
        two=np.float32([2]),
    )
    return model, [{"x": normal(1, 8, 8, 8, scale=1, seed=seed)} for seed in range(10)]


def rows(kind):
    model = with_used(
        f"g (float[64,8] x) => (float[64,8] y) {{ {ROWS[kind]} }}",
        wild=WILD,
        offset=WILD[::-1] * np.float32(0.2),
        up=normal(8, 8, seed=1) * WILD,
        w=normal(8, 8) / WILD[:, None],
        bias=normal(8),
    )
    return model, [{"x": normal(64, 8, scale=1, seed=seed)} for seed in range(10)]


CASES = [pytest.param(convs, kind, id=f"convs-{kind}") for kind in CONVS]
CASES += [pytest.param(rows, kind, id=f"rows-{kind}") for kind in ROWS]


def rescale_everything(model, samples):
    """With arbitrary factors and shifts in every region, whether or not they would help."""

    def arbitrary(graph, region, measured, is_checked, may_add):
        random = np.random.default_rng(len(region.constants))
        factor, shift = round_to_bf16(random.uniform(0.3, 3, (2, region.size)))
        return Rescaled(region.axis, factor, shift * region.can_shift)

    graph = folded(load_graph(model))
    runs = Runs(samples, Split.of(len(samples)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(balance, "choose", arbitrary)
        patch.setattr(balance, "live_range", lambda *_: Extent(-np.inf, np.inf))  # whole ranges
        step = balance.Balance(graph, [*equalize(graph), *smooth(graph)], runs)
        ranges, _ = measure_beside(graph, step.probes, runs, step.take)
    return step.finish(ranges)[:2]


def check_equivalent(model, samples):
    graph, changed = rescale_everything(model, samples)
    output = to_proto(Rewrite(graph).finish())
    for want, got in zip(run(model, samples[0]), run(output, samples[0]), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4 * np.abs(want).max() + 1e-6)
    for name, true in measure(replace(graph, ranges=None), Runs.over(samples)).items():
        derived, slack = graph.ranges[name], 1e-3 * true.peak + 1e-6
        assert derived.low <= true.low + slack and derived.high >= true.high - slack, name
        assert "unbiased" in name or derived.peak <= true.peak + slack, name
    return changed


@pytest.mark.parametrize(("make", "kind"), CASES)
def test_the_float_result_stays_and_the_ranges_follow(make, kind):
    assert check_equivalent(*make(kind))


@settings(max_examples=60)
@given(networks())
def test_any_network_keeps_its_float_result(model):
    check_equivalent(model, IMAGES)


@pytest.mark.parametrize(("make", "kind"), CASES)
def test_unlike_channels_gain_on_unseen_samples(make, kind):
    model, samples = make(kind)
    plain, best = (
        compare_models(model, annotate_model(model, target, data=samples[:8]), samples[8:]).sqnr_db
        for target in (load_target("qdq", plain=True), "qdq")
    )
    assert best > plain + 6


@pytest.mark.parametrize(("make", "kind"), [(convs, "residual"), (rows, "norm"), (rows, "gate")])
def test_what_can_be_folded_adds_no_node(make, kind):
    model, samples = make(kind)
    result = annotate_model(model, "qdq", data=samples)
    assert rescaled_tensors(result.plan.graph)
    added = {node.name for node in nodes(result.to_proto(), "Mul")} - {"n", "m"}
    assert all(name.startswith("y_") for name in added)  # an output gets its values back


@pytest.mark.parametrize(
    ("body", "is_smoothed"),
    [("n = LayerNormalization(x, gain)", True), ("m = Mul(x, gain) n = Relu(m)", False)],
)
def test_on_few_rows_that_nothing_checks_only_a_norm_is_trusted(body, is_smoothed):
    gain = np.where(np.arange(128) == 3, 100, 1).astype(np.float32)
    text = f"g (float[64,128] x) => (float[64,8] y) {{ {body} y = MatMul(n, w) }}"
    model = parse(text, gain=gain, w=normal(128, 8) / gain[:, None])
    result = annotate_model(model, "qdq", data={"x": normal(64, 128, scale=1)})
    assert bool(rescaled_tensors(result.plan.graph)) is is_smoothed


def test_a_head_keeps_room_for_the_classes_that_a_hundred_samples_lack():
    text = "g (float[1,512] x) => (float[1,64] y) { r = Relu(x) y = MatMul(r, w) }"
    model = parse(text, w=normal(512, 64))
    seen = np.where(np.arange(512) % 64 == 0, 30, 1).astype(np.float32)
    samples = [{"x": normal(1, 512, scale=1, seed=seed) * seen} for seed in range(100)]
    other = [{"x": np.roll(sample["x"], 1) / 2} for sample in samples[:4]]
    result = annotate_model(model, "qdq", data=samples, without=["rotate", "scale_rows"])
    assert compare_models(model, result, other).sqnr_db > 20


def test_like_channels_are_left_alone():
    model = parse("g (float[64,8] x) => (float[64,8] y) { y = MatMul(x, w) }", w=normal(8, 8))
    samples = [{"x": np.random.default_rng(seed).uniform(-1, 1, (64, 8))} for seed in range(8)]
    assert [n.op for n in annotate_model(model, "qdq", data=samples).plan.graph.nodes] == ["MatMul"]


@pytest.mark.parametrize(
    "options", [{"without": ["smooth"]}, {"settings": ["quantization.percentile=100"]}]
)
def test_it_can_be_turned_off(options):
    model, samples = rows("norm")
    result = annotate_model(model, load_target("qdq", **options), data=samples)
    assert not rescaled_tensors(result.plan.graph)


def test_a_name_in_a_list_survives():
    model, samples = rows("affine")
    plan = annotate_model(model, "qdq", ["w int16"], samples).plan
    assert plan.precision("p") == "int16"


def test_a_target_may_forbid_added_nodes():
    model, samples = convs("hard_swish")

    def added(*settings):
        target = load_target("qdq", settings=["transforms=[equalize]", *settings])
        return len(annotate_model(model, target, data=samples[:16]).plan.graph.nodes) - len(
            nodes(model)
        )

    assert added() > 0 == added("quantization.added_nodes=false")


@pytest.mark.parametrize("is_transposed", [0, 1])
@pytest.mark.parametrize("outlier", [3, 500])
def test_a_sample_of_a_weights_columns_keeps_its_energy_wherever_the_outlier_is(
    outlier, is_transposed
):
    weight = normal(600, 1000)
    weight[:, outlier] *= 100
    text = f"g (float[4,600] x) => (float[4,1000] y) {{ y = Gemm<transB = {is_transposed}>(x, w) }}"
    graph = load_graph(parse(text, w=weight.T.copy() if is_transposed else weight))
    some = Linear.of(graph, graph.nodes[0]).some_columns(64)
    assert some.shape[1] <= 64
    assert np.square(some).sum() == pytest.approx(np.square(weight).sum(), rel=0.02)

"""Rules for 16-bit floats: they keep float32 where values outgrow the range or the digits."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from afe_onnx.analysis.attention import queries_and_keys, score_path
from afe_onnx.analysis.estimate import HEADROOM, ORDINARY, Basis, Estimates, estimated_peaks
from afe_onnx.analysis.masks import float_literals, masks
from afe_onnx.analysis.ops import (
    ALL_PRODUCTS,
    ARITHMETIC,
    ATTENTIONS,
    MOVES,
    NORMS,
    OPS,
    SKIP_NORMS,
    Use,
)
from afe_onnx.analysis.sensitivity import amplified, only_saturates, partly_vanishing
from afe_onnx.analysis.walks import downstream, holding, is_float, source, upstream, users
from afe_onnx.ir.constants import literal
from afe_onnx.ir.graph import Graph, Node, Tensor
from afe_onnx.ir.plan import Pin, Subject, pin
from afe_onnx.ir.precision import Precision
from afe_onnx.ir.weight import Extent, Ranges
from afe_onnx.targets.target import Target

# Keep constants that are too large or too small for the low type in float32.


def constant_out_of_range(graph: Graph, target: Target) -> Iterator[Pin]:
    """Keep float32 where a constant overflows or vanishes."""
    low = target.lowest
    if low.has_grid:
        return
    clamped = graph.fact(masks).masked
    for tensor, peak in _constant_peaks(graph):
        if tensor not in clamped and (peak > low.largest or 0 < peak < low.smallest):
            # A tiny term changes a sum little, unless it is an epsilon: see tiny_guard.
            readers = [n for n in users(tensor) if peak > 1 or n.op not in ("Add", "Sub")]
            reason = f"it reads a constant too {'large' if peak > 1 else 'small'} for {low}"
            yield from pin(readers if tensor.weight else [tensor, *readers], reason)
    yield from pin(partly_vanishing(graph, low), f"part of a constant is too small for {low}")


def _constant_peaks(graph: Graph) -> Iterator[tuple[Tensor, float]]:
    """The peak of each stored constant, and of each that is computed from those."""
    for tensor in graph.fact(float_literals):
        if weight := literal(tensor):
            yield tensor, weight.extent.peak
    for tensor in (node.output for node in graph.nodes_of(*ARITHMETIC)):
        if tensor.is_static and is_float(tensor):
            yield tensor, graph.fact(Estimates).of(tensor).peak


# Keep activations that leave the low type's range in float32, by estimate or by measurement.

_RESIDUAL = MOVES | SKIP_NORMS | {"Add", "Clip", "ReduceMean", "Sub"}


def activation_out_of_range(graph: Graph, target: Target) -> Iterator[Pin]:
    """Keep float32 where values may overflow, or vanish before they are scaled up again."""
    low = target.lowest
    if graph.ranges is not None:
        limit = target.casts.data_max
        limit = low.largest / HEADROOM if math.isinf(limit) else limit
        yield from _measured_out_of_range(graph, graph.ranges, limit)
    if low is not Precision.FLOAT16:  # no weights reach the ends of BF16's range
        return
    if graph.ranges is None:
        peaks = graph.fact(estimated_peaks)
        large = [t for t, peak in peaks.items() if peak > low.largest and not only_saturates(t)]
        stream = downstream(graph, large, lambda node: node.op in _RESIDUAL)
        yield from pin(stream, f"its weights allow values beyond {low}")
    yield from pin(_vanishing(graph, low), f"some of its channels are too small for {low}")


def _vanishing(graph: Graph, low: Precision) -> Iterator[Subject]:
    """All that holds tiny channels on their way to a large factor or to an output."""
    estimates = graph.fact(Estimates)

    def is_tiny(tensor: Tensor) -> bool:
        if not tensor.is_activation or not is_float(tensor):
            return False
        seen = graph.ranges and graph.ranges.get(tensor.name)
        if seen and 0 < seen.peak < low.smallest:
            return True
        sizes = estimates.of(tensor).sizes / ORDINARY  # as they are for inputs of size one
        return bool(((sizes > 0) & (sizes < low.smallest)).any())

    # A tiny gain in a last norm marks a dead channel, and no unit.
    outputs = enumerate(graph.main.outputs)
    exits = ((graph.main.exit, i) for i, t in outputs if estimates.of(t).basis is not Basis.NORM)
    ends = [(node, i) for node, i in (*amplified(graph), *exits) if is_tiny(node.inputs[i])]
    yield from (node for node, _ in ends)
    yield from holding(graph, (node.inputs[index] for node, index in ends), is_tiny)


def _measured_out_of_range(graph: Graph, ranges: Ranges, limit: float) -> Iterator[Pin]:
    """Pin each tensor that the samples take beyond `limit`, and its readers."""
    masked = graph.fact(masks).masked
    for name, extent in ranges.items():
        tensor = graph.tensors.get(name)
        if tensor is None or (extent.finite and extent.peak <= limit):
            continue
        if source(tensor) not in masked and not only_saturates(tensor):
            yield from pin([tensor, *users(tensor)], f"the samples take it beyond {limit:.5g}")


# Keep float32 where values differ little from a large level, and those differences matter.

LARGE_LEVEL = 8  # times a channel's estimated spread, which is several times its deviation
MEASURED_LEVEL = 64  # times a measured spread: six bits are lost


def small_changes(graph: Graph, target: Target) -> Iterator[Pin]:
    """Keep float32 where a large level leaves too few digits for the changes around it."""
    if not target.lowest.has_grid:
        reason = "its values differ little from a large level"
        yield from pin(_around_levels(graph), reason)
        yield from pin(_cancelling(graph), "the samples show that its large terms cancel")


def _around_levels(graph: Graph) -> Iterator[Subject]:
    """All that carries a large level to an output, or to where it is taken off."""
    estimates, masked = graph.fact(Estimates), graph.fact(masks).masked

    def has_level(tensor: Tensor) -> bool:
        if not tensor.is_activation or not is_float(tensor) or tensor in masked:
            return False
        spread, level, _ = estimates.of(tensor)
        if spread.size != level.size and 1 not in (spread.size, level.size):
            spread = spread.max(keepdims=True)
        # A channel without any spread is dead. A level below one comes of the same cause.
        return bool(((np.abs(level) > np.maximum(LARGE_LEVEL * spread, 1)) & (spread > 0)).any())

    ends = [tensor for tensor in graph.main.outputs if has_level(tensor)]
    for node in graph.nodes_of("Add", "Sub", "BatchNormalization"):
        if _reads_large_constant(node) and not has_level(node.output):
            operands = [tensor for tensor in node.inputs if has_level(tensor)]
            ends += operands
            if operands:
                yield node
    yield from holding(graph, ends, has_level)


def _reads_large_constant(node: Node) -> bool:
    """It spares most graphs an estimate."""
    weights = (source(tensor).weight for tensor in node.inputs if tensor.is_static)
    return is_float(node.output) and any(w and w.extent.peak > LARGE_LEVEL for w in weights)


def _cancelling(graph: Graph) -> Iterator[Subject]:
    """Each sum that the samples show to be far smaller than its terms, with what makes those."""
    if not (ranges := graph.ranges):
        return iter(())
    masked = graph.fact(masks).masked

    def peak(tensor: Tensor) -> float:
        return seen.peak if (seen := ranges.get(tensor.name)) and tensor not in masked else 0

    sums = [
        node
        for node in graph.nodes_of("Add", "Sub")
        if 0 < MEASURED_LEVEL * peak(node.output) < max(map(peak, node.inputs))
    ]
    results = (node.output for node in sums)
    return upstream(graph, results, lambda n: n.op not in ALL_PRODUCTS and n.op not in NORMS)


# Rules for attention scores.
#
# Softmax needs their differences, which rounding erases if they are large.

LARGE_SCORE = 1024  # from here on FP16's steps are 1, which is a factor of e
LARGE_BIAS = 16  # on queries or keys, whose values are otherwise about 1


def large_scores(graph: Graph, target: Target) -> Iterator[Pin]:
    """Keep large attention scores in float32.

    They are found on the samples, or else by a large bias on the queries or the keys, which lifts
    all the scores of a row far above their spread.
    """
    ranges = graph.ranges
    biased = {node for node in graph.nodes_of(*ATTENTIONS) if _bias_peak(node) > LARGE_BIAS}
    for tensor in graph.fact(float_literals):
        if tensor.weight and tensor.weight.extent.peak > LARGE_BIAS:
            biased.update(node for node in users(tensor) if node.op == "Add")
    if not biased and not ranges:
        return
    for end in graph.nodes_of("Softmax", *ATTENTIONS):
        path = score_path(end)
        is_unseen = ranges is None or end.op in ATTENTIONS  # no sample shows fused scores
        if is_unseen and not biased.isdisjoint(path.operands + path.products):
            yield from pin(path.nodes, "a large bias makes attention scores too coarse")
        elif ranges and any(_score_peak(node, ranges) >= LARGE_SCORE for node in path.products):
            yield from pin(path.nodes, "the samples make attention scores too coarse")


def _bias_peak(node: Node) -> float:
    index = OPS[node.op].first(Use.BIAS)
    if index is None or not (bias := source(node.input(index)).weight):
        return 0
    values = node.attribute("qkv_hidden_sizes", [bias.size // 3])[-1]
    return Extent.of(bias.read(0, max(bias.size - values, 0))).peak


def _score_peak(product: Node, ranges: Ranges) -> float:
    """The greatest measured score.

    A fused attention hides its scores, so the peak of its queries times that of its keys is used.
    """
    is_fused = product.op in ATTENTIONS
    tensors = queries_and_keys(product) if is_fused else product.outputs
    peaks = [ranges[tensor.name].peak for tensor in tensors if tensor.name in ranges] or [0]
    return peaks[0] * peaks[-1] if is_fused else peaks[0]

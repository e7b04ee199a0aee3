"""Rules for attention scores.

Softmax needs their differences, which rounding erases if they are large.
"""

from __future__ import annotations

from collections.abc import Iterator

from afe_onnx.analysis.masks import float_literals
from afe_onnx.analysis.ops import ATTENTIONS, OPS, Use
from afe_onnx.analysis.scores import queries_and_keys, score_path
from afe_onnx.analysis.walks import source, users
from afe_onnx.ir.graph import Graph, Node
from afe_onnx.ir.plan import Pin, pin
from afe_onnx.ir.weight import Extent, Ranges
from afe_onnx.targets.target import Target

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
    for end in graph.nodes_of("Softmax", *ATTENTIONS) if biased or ranges else ():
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

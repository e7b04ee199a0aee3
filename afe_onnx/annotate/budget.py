"""Spend a budget of bytes on the weights that lose most at the lowest precision."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from afe_onnx.analysis.linear import weight_readers
from afe_onnx.ir.graph import Graph
from afe_onnx.ir.plan import Choice, Pin, Rank
from afe_onnx.targets.target import Target


def budget_pins(graph: Graph, target: Target, losses: Mapping[str, float]) -> Iterator[Pin]:
    """`losses` holds each weight's measured error. The greatest for each byte are raised first."""
    if not losses or len(target.precisions) < 2:
        return
    low, high = target.precisions[:2]
    sizes = {name: weight.size for name in losses if (weight := graph.tensors[name].weight)}
    left = target.quantization.size_budget * sum(sizes.values()) * low.bits
    choice = Choice(
        high, f"it is among the layers that lose most in {low}", "size_budget", Rank.RULE
    )
    for name in sorted(sizes, key=lambda name: -losses[name] / sizes[name]):
        if (price := sizes[name] * (high.bits - low.bits)) <= left:
            left -= price
            yield from (Pin(n, choice) for n, _ in weight_readers(graph, graph.tensors[name]))

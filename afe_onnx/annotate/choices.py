"""Choices that several solvers make, so that all give the same reason for them."""

from __future__ import annotations

from afe_onnx.frontend.mct import activation_holders
from afe_onnx.ir.graph import Graph, Node
from afe_onnx.ir.plan import Choice, Rank
from afe_onnx.ir.precision import Precision
from afe_onnx.targets.target import Target

INHERITS = "it inherits it"  # the reason of a node or tensor that passes its input's precision on
INHERITED = {precision: Choice(precision, INHERITS, rank=Rank.INHERITED) for precision in Precision}


def lowest_by_default(target: Target) -> Choice:
    """The choice for a layer about which nothing asks."""
    reason = f"{target.lowest} is the default of the target {target.name}"
    return Choice(target.lowest, reason, "target")


def holder_choices(graph: Graph, target: Target) -> dict[Node, Choice]:
    """What each of MCT's activation holders asks for: the nearest precision that has its bits."""
    by_bits: dict[int, Choice] = {}
    found = {}
    for node, holder in graph.fact(activation_holders).items():
        if holder.bits not in by_bits:
            precision, reason = target.fit(holder.precision), f"its holder has {holder.bits} bits"
            by_bits[holder.bits] = Choice(precision, reason, "holder", Rank.MODEL)
        found[node] = by_bits[holder.bits]
    return found

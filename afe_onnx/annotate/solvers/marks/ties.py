"""Layers that are not fused into one, but must share a precision."""

from __future__ import annotations

from collections.abc import Iterator

from afe_onnx.analysis.flow import Flow
from afe_onnx.analysis.operands import bias_of
from afe_onnx.analysis.ops import BARE_PRODUCTS
from afe_onnx.analysis.roles import Role, nodes_by_role
from afe_onnx.annotate.solvers.groups import Groups, held_groups
from afe_onnx.frontend.mct import has_activation_holders
from afe_onnx.ir.graph import Node, Tensor


def tied_sites(groups: Groups) -> dict[Tensor, list[Tensor]]:
    """For each site that shares its precision, all the sites that share it."""
    tied: dict[Tensor, list[Tensor]] = {}
    for one, other in _pairs(groups):
        for site in (*groups.sites.get(one, ()), *groups.sites.get(other, ())):
            tied.setdefault(site, [site])
        if groups.sites.get(one) and groups.sites.get(other):
            parts = (tied[groups.sites[node][0]] for node in (one, other))
            smaller, larger = sorted(parts, key=len)
            if smaller is not larger:
                larger += smaller
                tied.update(dict.fromkeys(smaller, larger))
    return tied


def _pairs(groups: Groups) -> Iterator[tuple[Node, Node]]:
    """Pairs of nodes that must share a precision.

    These are the nodes behind one holder, a MatMul and its bias, and the steps of a fused
    attention.
    """
    graph, target = groups.graph, groups.target
    if has_activation_holders(graph):
        for node, held in held_groups(graph, target, groups.holders).sites.items():
            yield from ((node, site.producer) for site in held if site.producer)
    for node in graph.nodes_of(*BARE_PRODUCTS):
        if bias := bias_of(graph, node):
            yield node, bias[0]
    if target.fuses_attention:
        attention = graph.fact(nodes_by_role).get(Role.ATTENTION, [])
        members, flow = set(attention), graph.fact(Flow)
        for node in attention:
            steps = flow.after([node], lambda step: step in members and step not in groups.sites)
            yield from ((node, step) for step in sorted(steps & members, key=_position))


def _position(node: Node) -> int:
    return node.position

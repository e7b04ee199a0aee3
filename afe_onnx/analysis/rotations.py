"""The products that afe has added to rotate channels. They stay float, and count as no layer."""

from __future__ import annotations

from collections.abc import Iterable

from afe_onnx.analysis.ops import ALL_PRODUCTS, BARE_PRODUCTS
from afe_onnx.ir.graph import Graph, Node

ROTATION = "afe_rotation"  # starts the name of each one's matrix


def rotations(graph: Graph) -> set[Node]:
    """Ask with `graph.fact(rotations)`."""
    return {n for n in graph.nodes_of(*BARE_PRODUCTS) if n.inputs[1].name.startswith(ROTATION)}


def own_products(graph: Graph, ops: Iterable[str] = ALL_PRODUCTS) -> list[Node]:
    """The model's own nodes of these operators."""
    return [node for node in graph.nodes_of(*ops) if node not in graph.fact(rotations)]

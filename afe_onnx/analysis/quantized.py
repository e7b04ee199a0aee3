"""Tell a model that is already quantized from a float one that holds a DequantizeLinear."""

from __future__ import annotations

from afe_onnx.analysis.ops import MOVES, PRODUCTS
from afe_onnx.analysis.rotations import own_products
from afe_onnx.analysis.walks import origin
from afe_onnx.ir.graph import Graph, Node, Tensor

DEQUANTIZED = "_dequantized"  # ends the name of each tensor that afe makes of integers
_KEEP_STEPS = MOVES - {"Concat", "Where"} | {"MaxPool"}


def is_quantized(graph: Graph) -> bool:
    """Whether afe wrote its integers, or most of its products read nothing but integers."""
    if graph.brings_scales:
        return False
    for node in graph.nodes_of("DequantizeLinear", "Mul"):
        if DEQUANTIZED in node.name and node.name.endswith(f"/{node.op}"):
            return True
    if not any(graph.nodes_of("DequantizeLinear")):
        return False
    products = own_products(graph, PRODUCTS)
    integer = sum(all(map(dequantizer, node.inputs[:2])) for node in products)
    return 2 * integer >= len(products)


def dequantizer(tensor: Tensor) -> Node | None:
    """The DequantizeLinear that a tensor comes from, through any layout operators; or None."""
    node = origin(
        tensor, lambda n: n.op in _KEEP_STEPS and n.inputs[0].type == tensor.type
    ).producer
    return node if node and node.op == "DequantizeLinear" else None

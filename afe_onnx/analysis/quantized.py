"""What an earlier conversion has left in a model: integers, rotations and copies in other types."""

from __future__ import annotations

from collections.abc import Iterable

from afe_onnx.analysis.ops import (
    ALL_PRODUCTS,
    BARE_PRODUCTS,
    INTEGER_PRODUCTS,
    MOVES,
    PRODUCTS,
    contrib,
)
from afe_onnx.analysis.walks import origin
from afe_onnx.ir.graph import Graph, Node, Tensor
from afe_onnx.ir.precision import Precision
from afe_onnx.ir.types import FLOAT32, precision_of, tensor_type

# The products that afe has added to rotate channels. They stay float, and count as no layer.

ROTATION = "afe_rotation"  # starts the name of each one's matrix


def rotations(graph: Graph) -> set[Node]:
    """Ask with `graph.fact(rotations)`."""
    return {n for n in graph.nodes_of(*BARE_PRODUCTS) if n.inputs[1].name.startswith(ROTATION)}


def own_products(graph: Graph, ops: Iterable[str] = ALL_PRODUCTS) -> list[Node]:
    """The model's own nodes of these operators."""
    added = graph.fact(rotations)
    return [node for node in graph.nodes_of(*ops) if node not in added]


# Tell a model that is already quantized from a float one that holds a DequantizeLinear.

DEQUANTIZED = "_dequantized"  # ends the name of each tensor that afe makes of integers
FOR_KERNEL = "_for_kernel"  # and that of a weight which afe has laid out for a kernel
PACKED = contrib("GatherBlockQuantized MatMulNBits")  # they read floats, and integer weights
_KEEP_STEPS = MOVES - {"Concat", "Where"} | {"MaxPool"}


def is_quantized(graph: Graph) -> bool:
    """Whether afe wrote its integers, or most of its products read nothing but integers."""
    if graph.brings_scales:
        return False
    for node in graph.nodes_of("DequantizeLinear", "Mul"):
        if DEQUANTIZED in node.name and node.name.endswith(f"/{node.op}"):
            return True
    has_kernels = any(graph.nodes_of(*INTEGER_PRODUCTS, *PACKED))
    if has_kernels and any(FOR_KERNEL in name for name in graph.tensors):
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


# Tensors that hold one value in different float types.


def has_halves(graph: Graph) -> bool:
    """Whether any activation is a 16-bit float. Ask with `graph.fact`."""
    types = {tensor.type for tensor in graph.tensors.values() if tensor.is_activation}
    return any(precision and precision.is_half for precision in map(precision_of, types))


def originals(graph: Graph, low: Precision) -> dict[Tensor, Tensor]:
    """For each result of a Cast between float32 and the low type, the tensor that it copies.

    The solver treats both as one value, and so may move or remove the model's own Casts. An
    Identity of a weight counts as a copy too, so that the weight is converted instead of cast.
    """
    types = (FLOAT32, tensor_type(low.element))
    found: dict[Tensor, Tensor] = {}
    for node in sorted(graph.nodes_of("Cast", "CastLike", "Identity"), key=lambda n: n.position):
        original = found.get(node.inputs[0], node.inputs[0])
        is_copy = node.op != "Identity" or original.weight is not None
        if is_copy and node.inputs[0].type in types and node.output.type in types:
            found[node.output] = original
    return found

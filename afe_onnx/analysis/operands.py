"""What each input of an operator is to an integer kernel: data, a weight, a bias or a setting."""

from __future__ import annotations

from afe_onnx.analysis.linear import axes_of
from afe_onnx.analysis.ops import (
    ALL_DATA,
    BARE_PRODUCTS,
    CONVOLUTIONS,
    WEIGHTED,
    Use,
    row_of,
)
from afe_onnx.ir.constants import View, view_of
from afe_onnx.ir.graph import Graph, Node, Operand, Tensor
from afe_onnx.ir.types import precision_of


def signals(node: Node) -> list[tuple[int, Tensor]]:
    """The index and tensor of each float input that is data, and no bias, bound or scale."""
    floats = [
        (index, tensor)
        for index, tensor in enumerate(node.inputs)
        if tensor.type.startswith("tensor") and precision_of(tensor.type)
    ]
    if node.op in ALL_DATA:
        return floats
    if node.op in WEIGHTED:
        return [(index, tensor) for index, tensor in floats if index < 2]
    return [
        (i, t) for i, t in floats if i == 0 or (t.is_activation and i != 2) or is_weight(node, i)
    ]


def is_weight(node: Node, index: int) -> bool:
    """Whether a kernel takes this input as a weight. Other constants are rounded as data is."""
    uses = (Use.WEIGHT, Use.TABLE, Use.GAIN) if node.op in WEIGHTED else (Use.WEIGHT, Use.TABLE)
    return node.inputs[index].is_static and index in row_of(node.op).indices(*uses)


def bias_of(graph: Graph, node: Node) -> Operand | None:
    """Where a layer's bias is read: as its third input, or by the Add after a MatMul."""
    if node.op not in BARE_PRODUCTS:
        return (node, 2) if node.op in WEIGHTED and node.input(2).name else None
    uses = node.output.uses
    if len(uses) != 1 or uses[0][0].op != "Add":
        return None
    add, index = uses[0]
    weight, bias = view_of(graph, node.inputs[1]), view_of(graph, add.inputs[1 - index])
    if weight is None or weight.rank != 2 or bias is None:
        return None
    is_row = bias.weight.size == weight.shape[1] == (1, *bias.weight.shape)[-1]
    return (add, 1 - index) if is_row and add.scope is node.scope else None


def result_of(graph: Graph, product: Node) -> Tensor:
    """A product's result, with its bias added."""
    bias = bias_of(graph, product)
    return bias[0].output if bias else product.output


def channel_axis(node: Node, index: int, view: View) -> int | None:
    """The axis of a stored weight along which an integer kernel takes several scales."""
    axes = axes_of(node, index, view.rank) if is_weight(node, index) else None
    has_scales = view.rank == 2 or node.op in CONVOLUTIONS
    return view.stored_axis(axes.outputs) if axes and has_scales else None

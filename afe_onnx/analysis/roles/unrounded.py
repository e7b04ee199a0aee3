"""A copy of a graph without its rounding, so that holders, marks and Q/DQ hide no pattern."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from onnx import TensorProto

from afe_onnx.analysis.walks import scalar
from afe_onnx.ir.graph import ABSENT, Graph, Node, Scope, Tensor
from afe_onnx.ir.types import FLOAT32
from afe_onnx.ir.weight import ArrayWeight

_QDQ = ("QuantizeLinear", "DequantizeLinear")


def is_rounding(graph: Graph, node: Node) -> bool:
    """Whether it is a holder, half of a Q/DQ pair, or a mark.

    Targets name their marks freely, so any vendor's operator from one tensor to one counts,
    except those of onnxruntime, which compute.
    """
    if graph.fixes_scale(node) or (node.proto.op_type in _QDQ and node.inputs):
        return True
    is_unknown = node.signature is None and not node.op.startswith("com.microsoft.")
    return is_unknown and len(node.inputs) == len(node.outputs) == 1 and not node.bodies


def unrounded(graph: Graph) -> Graph:
    """A copy in which each node that rounds is an Identity. Nodes keep their positions."""
    roundings = {node for node in graph.nodes if is_rounding(graph, node)}
    if not roundings:
        return graph
    scopes = {scope: Scope(scope.proto, None) for scope in graph.scopes}
    tensors = {  # an unknown operator hides the types after it
        tensor: replace(tensor, producer=None, uses=[], type=tensor.type or FLOAT32)
        for tensor in graph.tensors.values()
    }
    nodes = {node: _copy(node, node in roundings, scopes, tensors) for node in graph.nodes}
    for scope, copy in scopes.items():
        copy.owner = scope.owner and nodes[scope.owner]
        copy.inputs = [tensors[tensor] for tensor in scope.inputs]
        copy.exit = _copy(scope.exit, False, scopes, tensors)
    for node in roundings:
        result = tensors.get(node.output, ABSENT)
        if result is not ABSENT:
            result.type = FLOAT32
            if (value := _dequantized_scalar(node)) is not None:
                result.weight = ArrayWeight(TensorProto.FLOAT, np.array(value))
                result.producer = None
    named = {tensor.name: tensor for tensor in tensors.values()}
    return Graph(graph.model, graph.opset, [*scopes.values()], [*nodes.values()], named)


def _copy(
    node: Node, rounds: bool, scopes: dict[Scope, Scope], tensors: dict[Tensor, Tensor]
) -> Node:
    copy = replace(
        node,
        op="Identity" if rounds else node.op,
        scope=scopes[node.scope],
        inputs=[tensors.get(t, ABSENT) for t in (node.inputs[:1] if rounds else node.inputs)],
        outputs=[tensors.get(t, ABSENT) for t in node.outputs],
        bodies=tuple(scopes[body] for body in node.bodies),
    )
    for index, tensor in enumerate(copy.inputs):
        if tensor is not ABSENT:
            tensor.uses.append((copy, index))
    for tensor in copy.outputs:
        if tensor is not ABSENT:
            tensor.producer = copy
    return copy


def _dequantized_scalar(node: Node) -> float | None:
    """The real value of a quantized scalar constant, by which a pattern may be recognized."""
    stored = node.inputs[0].weight
    if node.proto.op_type != "DequantizeLinear" or not stored or stored.size != 1:
        return None
    value, scale, zero_point = (scalar(node.input(index)) for index in range(3))
    return None if value is None or scale is None else (value - (zero_point or 0)) * scale

"""Turn the integer weights of a float model back into floats."""

from __future__ import annotations

from functools import partial

import numpy as np
from onnx import TensorProto

from afe_onnx.frontend.rebuild import rebuilt
from afe_onnx.ir.graph import Graph, Node
from afe_onnx.ir.grid import spread_over
from afe_onnx.ir.rewrite import Rewrite
from afe_onnx.ir.types import element_of
from afe_onnx.ir.weight import Array, ConvertedWeight, dtype_of


def with_weights_dequantized(graph: Graph) -> Graph:
    """Fold each DequantizeLinear that reads stored values alone. The weights still stream."""
    nodes = [
        node
        for node in graph.nodes_of("DequantizeLinear")
        if all(tensor.weight for tensor in node.inputs if tensor.name)
    ]
    if not nodes:
        return graph
    rewrite = Rewrite(graph)
    rewrite.remove(*nodes)
    for node in nodes:
        element, steps = element_of(node.output.type) or TensorProto.FLOAT, node.inputs[0].weight
        assert steps
        rewrite.store(node.output, ConvertedWeight(element, steps, partial(_real, node, element)))
    return rebuilt(rewrite)


def _real(node: Node, element: int, steps: Array, start: int) -> Array:
    scale, zero_point = (_for_each(node, index, start, steps.size) for index in (1, 2))
    return np.asarray((steps.astype(np.float32) - zero_point) * scale, dtype_of(element))


def _for_each(node: Node, index: int, start: int, count: int) -> Array:
    """The scale (input 1) or zero point (input 2) of each of `count` values, from `start` on."""
    stored, parameter = node.inputs[0].weight, node.input(index).weight
    if stored is None or parameter is None:
        return np.zeros((), np.float32)
    values = parameter.array()
    if values.size == 1:
        return values.reshape(()).astype(np.float32)
    axis, block = node.attribute("axis", 1) % len(stored.shape), node.attribute("block_size", 0)
    return spread_over(stored.shape, axis, block, start, count, values)

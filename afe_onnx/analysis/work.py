"""Estimate each product's share of the work without using shapes, which may be open."""

from __future__ import annotations

import math

from afe_onnx.analysis.ops import CONVOLUTIONS, UPSAMPLING
from afe_onnx.analysis.rotations import own_products
from afe_onnx.analysis.walks import source
from afe_onnx.ir.constants import view_of
from afe_onnx.ir.graph import Graph, Node, Tensor

_STRIDING = ("AveragePool", "MaxPool", *CONVOLUTIONS)
_FASTEST = 1e12  # keeps a long chain of upsampling finite


def relative_macs(graph: Graph) -> dict[Node, float]:
    """Each product's MACs for one position of the input, such as a pixel or a token.

    That is the size of its weight, times the rate at which strides and resizing let it be applied.
    """
    rates: dict[Tensor, float] = {}  # those that are not one
    macs: dict[Node, float] = {}
    products = set(own_products(graph))
    for node in graph.nodes:
        before = (
            max((rates.get(t, 1) for t in node.inputs if not t.is_static), default=1)
            if rates
            else 1
        )
        after = min(before * _change_of_rate(node), _FASTEST)
        if after != 1:
            rates.update(dict.fromkeys(node.outputs, after))
        if node in products:
            views = (view_of(graph, source(tensor)) for tensor in node.inputs[:2])
            size = max((view.weight.size for view in views if view), default=1)
            macs[node] = size * min(before, after)
    return macs


def _change_of_rate(node: Node) -> float:
    if node.op in _STRIDING:
        stride = max(math.prod(node.attribute("strides", [])), 1)
        return stride if node.op in UPSAMPLING else 1 / stride
    if node.op == "Resize" and (scales := node.input(2).weight):
        return float(scales.array().prod())
    return 1

"""A tensor's live range: the values that its readers tell apart. A grid need span no more."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import reduce

from afe_onnx.analysis.composites import Kind, composites
from afe_onnx.ir.graph import SHAPE_READERS, Graph, Operand, Tensor
from afe_onnx.ir.weight import Extent

_ALL = Extent(-math.inf, math.inf)
_MARGIN = 1.05  # a grid's end moves by up to half a step, to bring zero onto the grid


def with_live_ranges(graph: Graph) -> Graph:
    """The graph with each measured range cut to its live part."""
    if graph.ranges is None:
        return graph
    ranges = dict(graph.ranges)
    for name, extent in graph.ranges.items():
        if extent.finite and (tensor := graph.tensors.get(name)) and tensor.is_activation:
            live = live_range(graph, tensor)
            low, high = (min(max(end, live.low), live.high) for end in extent[:2])
            ranges[name] = extent._replace(low=low, high=high)
    return replace(graph, ranges=ranges)


def live_range(graph: Graph, tensor: Tensor) -> Extent:
    """To clip a tensor to this changes no result. It always holds zero."""
    uses = [use for use in tensor.uses if use[0].op not in SHAPE_READERS]
    if not uses or tensor in tensor.scope.outputs:
        return _ALL
    live = reduce(Extent.join, (_of_use(graph, use) for use in uses), Extent(0, 0))
    return Extent(live.low * _MARGIN, live.high * _MARGIN)


def _of_use(graph: Graph, use: Operand) -> Extent:
    node, index = use
    composite = graph.fact(composites).get(node)
    is_start = composite and composite.is_exact and composite.input is node.inputs[index]
    if (composite.kind if composite and is_start else node.op) == Kind.HARD_SWISH:
        return Extent(-3, math.inf)
    if node.op == "HardSigmoid" and (alpha := node.attribute("alpha", 0.2)) > 0:
        beta = node.attribute("beta", 0.5)
        return Extent(-beta / alpha, (1 - beta) / alpha)
    if node.op == "Add" and node.output not in node.scope.outputs:
        other = (graph.ranges or {}).get(node.inputs[1 - index].name)
        if other and other.finite and {each.op for each in node.output.readers} == {"Relu"}:
            return Extent(-other.high, math.inf)  # below it, the Relu gives zero in any case
    return _ALL

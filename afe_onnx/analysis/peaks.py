"""The greatest magnitude of each tensor, measured on samples or else estimated from the weights."""

from __future__ import annotations

import math

from afe_onnx.analysis.estimate import estimated_peaks, largest_gain
from afe_onnx.analysis.masks import masks
from afe_onnx.analysis.ops import BARE_PRODUCTS, DENSE_PRODUCTS, MOVES, SKIP_NORMS
from afe_onnx.analysis.walks import is_float, scalar, source
from afe_onnx.ir.constants import literal
from afe_onnx.ir.graph import Graph, Node, Tensor

HEADROOM = 4  # above a measured peak, for inputs that the samples do not cover
ORDINARY = 16.0  # the size assumed for a tensor about which nothing is known


def peaks(graph: Graph) -> dict[Tensor, float]:
    """Each tensor's greatest magnitude. One that is unknown, infinite or masked is left out."""
    masked = graph.fact(masks).masked
    if graph.ranges is None:
        found = graph.fact(_along_streams)
    else:
        measured = ((t, graph.ranges.get(name)) for name, t in graph.tensors.items())
        found = {tensor: extent.peak for tensor, extent in measured if extent and extent.finite}
    return {t: peak for t, peak in found.items() if math.isfinite(peak) and source(t) not in masked}


def _along_streams(graph: Graph) -> dict[Tensor, float]:
    """The range estimate, carried on through attention and along the sums of residual streams."""
    found = dict(graph.fact(estimated_peaks))
    attended: set[Tensor] = set()  # means of an attention's values
    for node in graph.nodes:
        result = node.outputs[-1] if node.op in SKIP_NORMS and node.outputs[3:] else node.output
        if result in found or result.is_static or not is_float(result):
            continue
        first, peak = node.input(0), 0.0
        if node.op in MOVES or node.op in ("Clip", "Neg", "Relu"):
            data = [first] if node.op in ("CastLike", "Clip") else node.inputs
            peak = max(_peak(tensor, found) for tensor in data)
            attended.update(node.outputs if first in attended else ())
        elif node.op in ("Add", "Sub", "Sum") or result is not node.output:
            terms = node.inputs[:2] if node.op in SKIP_NORMS else node.inputs
            peak = math.hypot(*(_peak(term, found) for term in terms))  # they seldom peak together
        elif node.op == "Mul":
            peak = _scaled_peak(node, found)
        elif node.op in BARE_PRODUCTS and first in attended:
            peak = _peak(first, found) * largest_gain(graph, node)
        elif (
            node.op in BARE_PRODUCTS and (maker := source(first).producer) and maker.op == "Softmax"
        ):
            peak = _peak(node.inputs[1], found)
            attended.add(result)
        elif node.op in DENSE_PRODUCTS:
            peak = ORDINARY * largest_gain(graph, node)
        if peak:
            found.update(dict.fromkeys(node.outputs if node.op in MOVES else [result], peak))
    return found


def _peak(tensor: Tensor, found: dict[Tensor, float]) -> float:
    if weight := is_float(tensor) and literal(source(tensor)):
        return weight.extent.peak
    return found.get(tensor, ORDINARY) if is_float(tensor) else 0


def _scaled_peak(product: Node, found: dict[Tensor, float]) -> float:
    """The peak of a Mul by a scalar, or 0 for any other Mul.

    With gates and gains, a product of peaks would soon be far too large to be of use.
    """
    for factor, other in (product.inputs, product.inputs[::-1]):
        if factor.is_static and (value := scalar(factor)):
            return abs(value) * _peak(other, found)
    return 0

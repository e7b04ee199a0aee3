"""Follow constants that are too large or too small for the low type, and what they make so."""

from __future__ import annotations

import math
from collections.abc import Iterator

from afe_onnx.analysis.masks import float_literals, masks
from afe_onnx.analysis.ops import BOUNDED, NORMS, PRODUCTS
from afe_onnx.analysis.peaks import HEADROOM, ORDINARY
from afe_onnx.analysis.vanishing import partly_vanishing
from afe_onnx.analysis.walks import crossings, is_float, scalar, users
from afe_onnx.ir.constants import literal
from afe_onnx.ir.graph import SHAPE_READERS, Graph, Node, Tensor
from afe_onnx.ir.plan import Pin, pin
from afe_onnx.ir.precision import Precision
from afe_onnx.targets.target import Target

_NOTABLE = 256.0  # sizes beyond this, or below its inverse, are followed

Sizes = dict[Tensor, float]


def constant_out_of_range(graph: Graph, target: Target) -> Iterator[Pin]:
    """Keep float32 after a constant that overflows or vanishes, until values are in range again."""
    low = target.lowest
    if low.has_grid:
        return
    for tensor, size in _notable_sizes(graph, low).items():
        if _is_out_of_range(size, low):
            how = "large" if size > 1 else "small"
            if tensor.weight:
                # A tiny term changes a sum little, unless it is an epsilon: see tiny_guard.
                readers = (n for n in users(tensor) if size > 1 or n.op not in ("Add", "Sub"))
                yield from pin(readers, f"it reads a constant too {how} for {low}")
            elif size < 1 or not _is_seen_to_fit(graph, tensor, low):
                yield from pin([tensor, *users(tensor)], f"a constant makes it too {how} for {low}")
    yield from pin(partly_vanishing(graph, low), f"part of a constant is too small for {low}")


def _is_seen_to_fit(graph: Graph, tensor: Tensor, low: Precision) -> bool:
    extent = graph.ranges.get(tensor.name) if graph.ranges else None
    return extent is not None and extent.peak <= low.largest / HEADROOM


def _is_out_of_range(size: float, low: Precision) -> bool:
    return size > low.largest or 0 < size < low.smallest


def _notable_sizes(graph: Graph, low: Precision) -> Sizes:
    """The estimated magnitude of each tensor that a constant makes very large or very small."""
    clamped, crossing = graph.fact(masks).constants, graph.fact(crossings)
    sizes: Sizes = {}

    def note(tensor: Tensor, size: float) -> None:
        if size > _NOTABLE or 0 < size < 1 / _NOTABLE:
            sizes[tensor] = size
            for operand in tensor.uses if crossing else ():
                sizes.update(dict.fromkeys(crossing.get(operand, ()), size))

    for tensor in graph.fact(float_literals):
        if tensor not in clamped:
            note(tensor, _size(tensor, sizes))
    for node in graph.nodes if sizes else ():
        if not node.bodies and not sizes.keys().isdisjoint(node.inputs):
            size = _result_size(node, sizes, clamped, low)
            for output in filter(is_float, node.outputs):
                note(output, size)
    return sizes


def _size(tensor: Tensor, sizes: Sizes) -> float:
    if weight := literal(tensor):
        return weight.extent.peak
    is_bounded = tensor.producer is not None and tensor.producer.op in BOUNDED
    return sizes.get(tensor, 1.0 if is_bounded else ORDINARY)


def _result_size(node: Node, sizes: Sizes, clamped: set[Tensor], low: Precision) -> float:
    operands = [t for t in node.inputs if is_float(t) and t not in clamped]
    each = [_size(tensor, sizes) for tensor in operands]
    if node.op in BOUNDED or node.op in NORMS or node.op in SHAPE_READERS or not each:
        return 1.0
    if node.op == "Mul":
        return math.prod(each)
    if node.op == "Div" and len(each) == 2:
        is_known = operands[1] in sizes or operands[1].is_static
        return each[0] / each[1] if is_known and each[1] else each[0]
    if node.op in ("Pow", "Sqrt", "Reciprocal"):
        power = {"Sqrt": 0.5, "Reciprocal": -1.0}.get(node.op) or scalar(node.input(1))
        is_known = power is not None and operands[0] in sizes
        return math.exp(min(power * math.log(each[0]), 700)) if power and is_known else 1.0
    if node.op in ("Exp", "Log"):
        return 1.0
    if node.op in PRODUCTS:  # taken to have a gain of one
        extreme = [size for size in each[:2] if _is_out_of_range(size, low)]
        return max([*(extreme or [1.0]), *each[2:]])
    if node.op in ("Clip", "Max", "Min"):  # a far bound is seldom reached
        data = [size for t, size in zip(operands, each, strict=True) if not literal(t)]
        bounds = [size for t, size in zip(operands, each, strict=True) if literal(t)]
        size = max(data or each)
        return min(size, max(bounds)) if node.op == "Clip" and len(bounds) == 2 else size
    return max(each)

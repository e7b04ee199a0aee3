"""Estimate activations from the weights alone, starting at each norm.

After a norm over d channels a row's L2 norm is at most √d, so column j of the next product is at
most √d·‖gain ⊙ W[:, j]‖₂. That bound is carried through the activation function, and the product
after it is estimated by root-sum-square.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from afe_onnx.analysis.linear import Axes, axes_of
from afe_onnx.analysis.ops import (
    ATTENTIONS,
    BARE_PRODUCTS,
    FUSED_GELUS,
    MATRIX_PRODUCTS,
    OPS,
    RECTIFIERS,
    ROW_NORMS,
    SATURATING,
    Use,
)
from afe_onnx.analysis.squares import sums_of_squares
from afe_onnx.analysis.walks import scalar, source
from afe_onnx.ir.constants import View, view_of
from afe_onnx.ir.graph import ABSENT, Graph, Node, Tensor
from afe_onnx.ir.weight import CHUNK, Array

_KEEP_COLUMNS = RECTIFIERS | {"Cast", "Dropout", "Flatten", "Identity", "Reshape"}
_ONE = np.ones(1, np.float32)
_ZERO = np.zeros(1, np.float32)


class _Normed(NamedTuple):
    """gain ⊙ row + bias, where the row's root mean square is at most one."""

    gain: Array = _ONE
    bias: Array = _ZERO


class _Columns(NamedTuple):
    """The greatest magnitude in each column, and the number of products since the norm."""

    sizes: Array
    products: int


def estimated_peaks(graph: Graph) -> dict[Tensor, float]:
    """The largest size of each tensor that lies at most two products behind a norm."""
    known: dict[Tensor, _Normed | _Columns] = {
        result: _Normed()
        for norm in graph.fact(sums_of_squares)
        if norm.is_mean
        for result in norm.results
    }
    for node in graph.nodes_of(*ROW_NORMS):
        indices = map(OPS[node.op].first, (Use.GAIN, Use.BIAS))
        gain, bias = (_vector(node.input(i) if i else ABSENT) for i in indices)
        known[node.output] = _Normed(
            _ONE if gain is None else gain, _ZERO if bias is None else bias
        )
    with np.errstate(all="ignore"):
        for node in graph.nodes if known else ():
            if node.output not in known and not known.keys().isdisjoint(node.inputs):
                try:
                    result = _step(graph, node, [known.get(tensor) for tensor in node.inputs])
                except ValueError:  # lengths differ: a Reshape has moved the columns
                    continue
                if result is not None:
                    known[node.output] = result
    columns = {t: c.sizes for t, c in known.items() if isinstance(c, _Columns)}
    starts = np.cumsum([0, *map(len, columns.values())])[:-1]
    peaks = np.maximum.reduceat(np.concatenate([*columns.values(), _ZERO]), starts)  # all at once
    return dict(zip(columns, peaks.tolist(), strict=True))


def is_anchored(graph: Graph) -> bool:
    """Whether the graph has a norm for the estimate to start at."""
    written_out = (norm for norm in graph.fact(sums_of_squares) if norm.is_mean and norm.results)
    return any(graph.nodes_of(*ROW_NORMS)) or any(written_out)


def largest_gain(graph: Graph, product: Node) -> float:
    """By how much a MatMul enlarges a row of values of one size; 0 if it has no weight."""
    columns = _product(graph, product, _Columns(_ONE, products=1))
    return float(columns.sizes.max()) if columns else 0


def _step(
    graph: Graph, node: Node, operands: list[_Normed | _Columns | None]
) -> _Normed | _Columns | None:
    first = operands[0]
    if node.op in MATRIX_PRODUCTS and node.op != "Einsum":
        return first and _product(graph, node, first)
    if node.op in ATTENTIONS:
        return _attended(graph, node, operands)
    if node.op in FUSED_GELUS and isinstance(first, _Columns):
        bias = _vector(node.input(1))
        return first if bias is None else first._replace(sizes=first.sizes + np.abs(bias))
    if node.op in _KEEP_COLUMNS:
        return None if node.op in RECTIFIERS and isinstance(first, _Normed) else first
    if node.op in SATURATING and isinstance(first, _Columns):
        return first._replace(sizes=_ONE)
    if node.op == "Pow" and isinstance(first, _Columns) and (power := scalar(node.inputs[1])):
        return first._replace(sizes=first.sizes**power) if power > 0 else None
    if node.op == "Div" and isinstance(first, _Columns) and (divisor := scalar(node.inputs[1])):
        return first._replace(sizes=first.sizes / abs(divisor))
    if node.op not in ("Add", "Mul"):
        return None
    combine = np.add if node.op == "Add" else np.multiply
    left, right = operands
    if isinstance(left, _Columns) and isinstance(right, _Columns):
        is_inside = left.products == right.products == 1  # of one activation function or gate
        return _Columns(combine(left.sizes, right.sizes), 1) if is_inside else None
    state, constant = (left, _vector(node.inputs[1])) if left else (right, _vector(node.inputs[0]))
    if state is None or constant is None:
        return None
    if isinstance(state, _Columns):
        return state._replace(sizes=combine(state.sizes, np.abs(constant)))
    gain = state.gain * constant if node.op == "Mul" else state.gain
    return _Normed(gain, combine(state.bias, constant))


def _attended(
    graph: Graph, node: Node, operands: list[_Normed | _Columns | None]
) -> _Columns | None:
    """The bound on a fused attention's result, which is a mean of its values.

    Splitting into heads moves the columns, so the greatest size stands for all of them.
    """
    index = OPS[node.op].first(Use.VALUES)
    if index is None:
        values: _Normed | _Columns | None = operands[0] and _product(graph, node, operands[0])
    else:  # without an operand of their own, they are packed with the queries
        values = operands[index if node.input(index).name else 0]
    if not isinstance(values, _Columns):
        return None
    return values._replace(sizes=values.sizes.max(keepdims=True))


def _product(graph: Graph, node: Node, rows: _Normed | _Columns) -> _Columns | None:
    view = view_of(graph, source(node.inputs[1]))
    is_plain = node.op in BARE_PRODUCTS  # which spares reading attributes
    if view is None or view.rank != 2 or not view.weight.size:
        return None
    axes = Axes(0, 1) if is_plain else axes_of(node, 1, 2)
    if axes is None or (not is_plain and axes_of(node, 0, 2) == (0, 1)):
        return None
    depth_axis = view.stored_axis(axes.inputs)
    depth = view.weight.shape[depth_axis]
    if isinstance(rows, _Normed):
        scales, products = np.hypot(math.sqrt(depth) * rows.gain, rows.bias), 1
    elif rows.products == 1:
        scales, products = rows.sizes, 2
    else:
        return None
    if scales.size not in (1, depth):
        return None
    sizes = _root_sum_square(view, depth_axis, scales)
    if is_plain:
        return _Columns(sizes, products)
    sizes *= abs(node.attribute("alpha", 1.0))
    bias = _vector(node.input(2))
    return _Columns(sizes if bias is None else sizes + np.abs(bias), products)


def _root_sum_square(view: View, axis: int, scales: Array) -> Array:
    """‖scales ⊙ W‖₂ along an axis of the stored matrix, read a few rows at a time."""
    weight = view.weight
    width = weight.shape[1]
    squares = scales * scales
    if squares.size != weight.shape[axis]:  # one value for all
        squares = squares.repeat(weight.shape[axis])
    if weight.size <= CHUNK:
        block = np.square(weight.array(), dtype=np.float32)
        return np.asarray(np.sqrt(block.dot(squares) if axis else squares.dot(block)))
    total = np.zeros(weight.shape[1 - axis], np.float32)
    for start, stop in weight.spans(width):
        block = np.square(weight.read(start, stop), dtype=np.float32).reshape(-1, width)
        rows = slice(start // width, stop // width)
        if axis == 0:
            total += squares[rows].dot(block)
        else:
            total[rows] = block.dot(squares)
    return np.asarray(np.sqrt(total))


def _vector(tensor: Tensor) -> Array | None:
    """The values of a constant that varies along its last axis only."""
    weight = source(tensor).weight
    if weight is None or not weight.size or weight.size != (*(1,), *weight.shape)[-1]:
        return None
    return weight.read(0, weight.size).astype(np.float32)

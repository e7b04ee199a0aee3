"""The grids that MCT's holders describe."""

from __future__ import annotations

import numpy as np

from afe_onnx.errors import ModelError
from afe_onnx.ir.constants import view_of
from afe_onnx.ir.graph import Graph, Node
from afe_onnx.ir.grid import Grid
from afe_onnx.ir.holder import Bound, Holder
from afe_onnx.ir.precision import Precision
from afe_onnx.ir.weight import Array


def holder_grid(graph: Graph, node: Node, precision: Precision | None) -> Grid:
    """The holder's own grid, or its range in the steps of another precision."""

    def refusal(fault: str) -> ModelError:
        return ModelError(f"the MCT holder {node.name!r} {fault}; export the model again with MCT")

    holder, view = graph.holders[node], view_of(graph, node.inputs[0])
    limits = list(map(_values, holder.limits))
    if not all(np.isfinite(limit).all() for limit in limits):
        raise refusal("has no constant, finite range")
    if holder.bits > 16 or (holder.table and view is None):
        raise refusal("has a grid that Q/DQ cannot express")
    sizes, axis = {limit.size for limit in limits}, holder.axis
    if view and axis is not None and not -view.rank <= axis < view.rank:
        raise refusal(f"has no axis {axis}")
    if sizes == {1} or axis is None:
        fits, axis = sizes == {1}, None
    else:
        axis = view.stored_axis(axis) if view else axis
        fits = len(sizes) == 1 and (view is None or sizes == {view.weight.shape[axis]})
    if not fits:
        raise refusal("has a range that does not fit its weight")
    return _grid(holder, precision, axis)


def _grid(holder: Holder, precision: Precision | None, axis: int | None) -> Grid:
    bits = holder.bits if precision in (None, holder.precision) else precision.bits
    limits = [_values(limit).reshape(() if axis is None else -1) for limit in holder.limits]
    if len(limits) == 2:
        least, most = _with_zero_on_grid(limits[0], limits[1], 2**holder.bits - 1)
        return Grid.spanning(least, most, 2**bits - 1, axis)
    table = None if holder.table is None else np.rint(holder.table.array()).reshape(-1)
    if table is not None:
        bits = holder.table_bits
    steps = 2 ** (bits - 1) if holder.signed else 2**bits
    even = Grid.symmetric(limits[0], steps, axis)
    low = -steps if holder.signed else 0
    return Grid(even.scale, even.zero_point, low, steps - 1, axis, table)


def _values(limit: Bound) -> Array:
    return np.asarray(limit if isinstance(limit, float) else limit.array(), np.float64)


def _with_zero_on_grid(least: Array, most: Array, steps: int) -> tuple[Array, Array]:
    step = np.where(most > least, most - least, 1) / steps
    shift = np.where((least <= 0) & (most >= 0), step * np.rint(least / step) - least, 0)
    return least + shift, most + shift

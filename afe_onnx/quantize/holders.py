"""The grids that MCT's holders describe."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from afe_onnx.analysis.operands import is_weight
from afe_onnx.errors import ModelError
from afe_onnx.ir.constants import view_of
from afe_onnx.ir.graph import Graph, Node, Operand
from afe_onnx.ir.grid import Grid
from afe_onnx.ir.precision import Precision
from afe_onnx.ir.spec import Scheme
from afe_onnx.ir.weight import Weight
from afe_onnx.targets.target import Target


def holder_grid(graph: Graph, node: Node, precision: Precision | None) -> Grid:
    """The holder's own grid, or its range in the steps of another precision."""

    def refusal(fault: str) -> ModelError:
        return ModelError(f"the MCT holder {node.name!r} {fault}; export the model again with MCT")

    holder, view = graph.holders[node], view_of(graph, node.inputs[0])
    limits = [lim.array() if isinstance(lim, Weight) else np.asarray(lim) for lim in holder.limits]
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
    return holder.grid(precision, axis)


def in_scheme(grid: Grid, scheme: Scheme, of_weight: bool) -> Grid:
    """A holder's grid for a target that has one scheme only. Its values stay where they can.

    An activation's grid is also made to fill its type, or a Clip would have to stand ahead of it.
    """
    least, most = grid.limits
    is_usable, bits = of_weight or grid.fills_storage, grid.storage_bits
    if scheme == "asymmetric":
        return grid.unsigned() if is_usable else Grid.spanning(least, most, 2**bits - 1)
    if is_usable and grid.low < 0:
        return grid
    even = Grid.symmetric(np.maximum(-least, most), 2 ** (bits - 1) - 1, grid.axis)
    return even if of_weight else replace(even, low=even.low - 1)


def keeps_grid(operand: Operand, target: Target) -> bool:
    """Whether a node can read a constant on its holder's grid. Otherwise it reads it as data."""
    return is_weight(*operand) or not target.quantization.convert_holders

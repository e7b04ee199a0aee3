"""A product's stored weight, seen as a matrix of inputs by outputs."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from afe_onnx.analysis.linear import Linear
from afe_onnx.analysis.ops import PRODUCTS, UPSAMPLING
from afe_onnx.ir.constants import View
from afe_onnx.ir.graph import Graph, Node
from afe_onnx.ir.grid import Grid
from afe_onnx.ir.weight import Array

_CHECKED_ROWS, _CHECKED_COLUMNS = 512, 256


class RoundingError(NamedTuple):
    """What rounding a weight does to its product's result."""

    relative: float  # the mean over the rows, so that a few huge ones do not decide
    typical: float  # the root mean square in the median row


class OnGrid(NamedTuple):
    """A weight as [inputs, outputs], with a row of scales and zero points for each block."""

    weight: Array
    scale: Array
    zero_point: Array
    grid: Grid

    def errors(self, rows: Array, steps: Array) -> list[RoundingError]:
        """The error of some results with these integers, and with the nearest."""
        grid, some = self.grid, slice(None, None, -(-self.weight.shape[1] // _CHECKED_COLUMNS))
        blocks = np.arange(len(self.weight)) // (grid.block or len(self.weight))
        weight, scale, zero_point = (
            np.ascontiguousarray(each[:, some]) if each.shape[1] > 1 else each for each in self[:3]
        )
        scale, zero_point = scale[blocks], zero_point[blocks]
        rows = rows[:: -(-len(rows) // _CHECKED_ROWS)]
        signal, errors = np.maximum(_energies(rows @ weight), 1e-30), []
        for each in steps[:, some].astype(np.float32), grid.integers(weight, scale, zero_point):
            noise = _energies(rows @ (weight - (each - zero_point) * scale))
            typical = math.sqrt(np.median(noise) / weight.shape[1])
            errors.append(RoundingError(float(np.mean(noise / signal)), typical))
        return errors


def _energies(rows: Array) -> Array:
    return np.asarray(np.square(rows, dtype=float).sum(1))


class Matrix(NamedTuple):
    """Reads a weight as [inputs, outputs], and turns integers back into its stored layout."""

    view: View
    axis: int  # of the channels in the product's input
    inputs: int
    is_transposed: bool  # its stored rows are outputs
    is_plain: bool  # it has no window and no groups

    @staticmethod
    def of(graph: Graph, node: Node) -> Matrix | None:
        """The matrix of a product; None if it has no such stored weight."""
        layer = (
            Linear.of(graph, node) if node.op in PRODUCTS and node.op not in UPSAMPLING else None
        )
        if (
            layer is None
            or layer.is_scaled
            or (layer.view.perm if layer.is_conv else not layer.is_matrix)
        ):
            return None
        view, inputs = layer.view, layer.channels("inputs")
        is_plain = view.weight.size == inputs * layer.channels("outputs") and layer.groups == 1
        return Matrix(view, layer.data_axis, inputs, layer.stored_axes.inputs == 1, is_plain)

    def read(self) -> Array:
        """All values, as float32 [inputs, outputs]."""
        weight = self.view.weight
        values = np.empty(weight.size, np.float32)
        for start, stop in weight.spans():
            values[start:stop] = weight.read(start, stop)
        rows = values.reshape(weight.shape[0], -1)
        return rows.T if self.is_transposed else rows

    def as_stored(self, values: Array) -> Array:
        """An array of [inputs, outputs] in the weight's own shape."""
        return np.ascontiguousarray(values.T if self.is_transposed else values).reshape(
            self.view.weight.shape
        )

    def on(self, weight: Array, grid: Grid) -> OnGrid:
        """The values that `read` gave, beside a grid's scales in the same layout."""

        def laid_out(values: Array) -> Array:
            values = values.T if grid.block and self.is_transposed else values
            return np.ascontiguousarray(values if grid.block else values.reshape(1, -1), np.float32)

        return OnGrid(weight, laid_out(grid.scale), laid_out(grid.zero_point), grid)

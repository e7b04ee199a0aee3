"""A product's stored weight, seen as a matrix of inputs by outputs."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from afe_onnx.analysis.linear import Linear
from afe_onnx.analysis.ops import PRODUCTS, UPSAMPLING
from afe_onnx.ir.constants import View
from afe_onnx.ir.graph import Graph, Node
from afe_onnx.ir.grid import Grid
from afe_onnx.ir.weight import Array

_CHECKED_ROWS, _CHECKED_COLUMNS = 512, 256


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

    def laid_out(self, values: Array, grid: Grid) -> Array:
        """A grid's scales or zero points, with a row for each block of inputs."""
        values = values.astype(np.float32)
        if grid.block:
            return np.ascontiguousarray(values.T if self.is_transposed else values)
        return values.reshape(1, -1)

    def error(self, rows: Array, weight: Array, grid: Grid, steps: Array | None = None) -> float:
        """The relative error of some results with these integers, or else with the nearest."""
        some = slice(None, None, -(-weight.shape[1] // _CHECKED_COLUMNS))
        blocks = np.arange(len(weight)) // (grid.block or len(weight))
        scale, zero_point = (
            (each[:, some] if each.shape[1] > 1 else each)[blocks]
            for each in (self.laid_out(grid.scale, grid), self.laid_out(grid.zero_point, grid))
        )
        weight = weight[:, some]
        nearest = np.clip(np.rint(weight / scale) + zero_point, grid.low, grid.high)
        integers = nearest if steps is None else steps[:, some].astype(np.float32)
        rows = rows[:: -(-len(rows) // _CHECKED_ROWS)]
        results = rows @ np.hstack([weight, weight - (integers - zero_point) * scale])
        signal, noise = np.square(results, dtype=float).reshape(len(rows), 2, -1).sum(2).T
        # Each row counts alike, or a few huge ones would decide.
        return float(np.mean(noise / np.maximum(signal, 1e-30)))

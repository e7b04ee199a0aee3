"""Round each kernel of a Conv so that its errors add up to less than half a step, as SQuant does.

Neighbouring pixels are alike, so a kernel's errors count mostly by their sum. It needs no samples.
"""

from __future__ import annotations

import math

import numpy as np
from onnx import TensorProto

from afe_onnx.analysis.linear import Linear
from afe_onnx.ir.grid import Grid, spread_over
from afe_onnx.ir.spec import ScaleSource, Spec
from afe_onnx.ir.weight import Array, Weight


def has_kernels(layer: Linear, spec: Spec) -> bool:
    """Whether it is a Conv with a window, whose weight afe itself rounds to few integers."""
    is_even = spec.bits <= 8 and not spec.minifloat and not spec.block
    has_window = layer.is_conv and not layer.view.perm and math.prod(layer.view.shape[2:]) > 1
    return spec.source is ScaleSource.STORED and is_even and has_window


class ZeroSumKernels(Weight):
    """A Conv's weight on a grid, computed as it streams."""

    __slots__ = ("_grid", "_original")

    def __init__(self, original: Weight, grid: Grid) -> None:
        super().__init__(TensorProto.FLOAT, original.shape)
        self._original, self._grid = original, grid

    def read(self, start: int, stop: int) -> Array:
        grid, window = self._grid, math.prod(self.shape[2:])
        first, last = start - start % window, stop + -stop % window
        scale, zero_point = (
            spread_over(self.shape, grid.axis or 0, 0, first, last - first, each)
            if each.ndim
            else each.astype(np.float32)
            for each in (grid.scale, grid.zero_point)
        )
        exact = self._original.read(first, last).astype(np.float32) / scale + zero_point
        steps = _rounded(exact.clip(grid.low, grid.high).reshape(-1, window)).reshape(-1)
        return np.asarray((steps - zero_point) * scale)[start - first : stop - first]


def _rounded(kernels: Array) -> Array:
    """Those values go the other way that lie nearest to halfway, which adds the least error."""
    steps = np.rint(kernels)
    errors = kernels - steps
    missing = np.rint(errors @ np.ones(kernels.shape[1], np.float32))
    rows = np.flatnonzero(missing)
    while rows.size:
        sign = np.sign(missing[rows])
        places = rows, (errors[rows] * sign[:, None]).argmax(1)
        steps[places] += sign
        errors[places] -= sign
        missing[rows] -= sign
        rows = rows[missing[rows] != 0]
    return np.asarray(steps)

"""Bias correction: rounding moves the mean of each result, and the bias moves it back."""

from __future__ import annotations

import numpy as np

from afe_onnx.analysis.linear import Linear
from afe_onnx.ir.grid import Grid
from afe_onnx.ir.weight import Array, ArrayWeight, Weight
from afe_onnx.quantize.refinements import Means


def channel_means(parts: tuple[Array, Array], grids: list[Grid]) -> Means:
    """The means of the fitted and the held-back rows: exact, and rounded to each of the grids."""

    def means(grid: Grid | None) -> Array:
        return np.stack([(grid.round(rows) if grid else rows).mean(0) for rows in parts])

    return Means(means(None), {float(grid.scale): means(grid) for grid in grids})


def corrected_bias(
    layer: Linear, rounded: Weight, bias: Weight, means: Means, scale: float | None
) -> Weight | None:
    """The bias plus the mean error of rounding; None unless that helps on held-back samples."""
    exact = layer.applied_to(means.exact)
    drift = exact - layer.applied_to(means.rounded.get(scale or 0, means.exact), rounded)
    if not np.square(drift[1] - drift[0]).sum() < np.square(drift[1]).sum():
        return None
    return ArrayWeight(bias.element, bias.array().astype(np.float32) + drift[0].reshape(bias.shape))

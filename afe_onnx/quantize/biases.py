"""An integer kernel adds its bias in int32, at the product of its operands' scales."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from afe_onnx.ir.grid import Grid
from afe_onnx.ir.weight import Weight

_INT32 = 2**31 - 1
_ROOM = _INT32 / 2  # the other half is for the sum of products


def bias_grids(data: Grid, weights: Grid, stored: Weight, power_of_two: bool) -> tuple[Grid, Grid]:
    """The grids of the weights and of the bias.

    With 16 bits, or in a nearly dead channel, the scales are so small that the bias would
    overflow. Those channels get coarser weights, which costs little beside such a bias.
    """
    bias = stored.array()
    # A grouped ConvTranspose repeats its weights' channels in each group.
    sizes = np.abs(bias).astype(np.float64).reshape(-1, weights.scale.size).max(0, initial=0)
    needed = (sizes / (data.scale.astype(np.float64) * _ROOM)).reshape(weights.scale.shape)
    scale = np.asarray(np.maximum(weights.scale, needed), np.float32)
    if not np.array_equal(scale, weights.scale):
        weights = replace(weights, scale=scale, table=None)
        weights = weights.on_powers_of_two() if power_of_two else weights
        scale = weights.scale
    product = np.asarray(np.maximum(scale * data.scale, np.finfo(np.float32).tiny))
    axis = None if weights.axis is None else bias.ndim - 1
    if axis is not None:
        product = np.resize(product, bias.size)
    return weights, Grid(product, np.zeros(product.shape, np.int64), -_INT32, _INT32, axis)

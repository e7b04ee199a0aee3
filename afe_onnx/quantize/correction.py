"""Bias correction: rounding moves the mean of each result, and the bias moves it back."""

from __future__ import annotations

import numpy as np

from afe_onnx.analysis.linear import Linear
from afe_onnx.ir.weight import ArrayWeight, Weight
from afe_onnx.quantize.refinements import Means


def corrected_bias(
    layer: Linear, rounded: Weight, bias: Weight, means: Means, scale: float | None
) -> Weight | None:
    """The bias plus the mean error of rounding; None unless that helps on held-back samples."""
    exact = layer.applied_to(means.exact)
    drift = exact - layer.applied_to(means.rounded.get(scale or 0, means.exact), rounded)
    if not np.square(drift[1] - drift[0]).sum() < np.square(drift[1]).sum():
        return None
    return ArrayWeight(bias.element, bias.array().astype(np.float32) + drift[0].reshape(bias.shape))

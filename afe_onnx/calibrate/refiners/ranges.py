"""Choose an 8-bit range by its error: clipping a few extremes gives the rest finer steps."""

from __future__ import annotations

import numpy as np

from afe_onnx.calibrate.refiners.study import Study
from afe_onnx.ir.graph import Tensor
from afe_onnx.ir.grid import ScaleSource, Scheme
from afe_onnx.ir.precision import Precision
from afe_onnx.ir.weight import Array, Extent
from afe_onnx.runtime.execute.probes import Probe, scattered

_BINS = 2048
_COUNTED = 1 << 14  # values of each sample; of the extremes, every one is counted
_TAIL = 0.6  # of the peak, where the extremes begin
_SHARES = np.linspace(1, 0.25, 25)  # of each end of the range
_CAUTION = 4  # an extreme matters more than its square, and other inputs will have larger ones
_GAIN = 1.05


def mse_ranges(study: Study) -> None:
    """Choose an 8-bit range by its error: clipping a few extremes gives the rest finer steps.

    Ask for a histogram of each tensor whose range gives an 8-bit grid.
    """
    graph = study.plan.graph

    def learn(histogram: Histogram) -> None:
        if extent := best_range(histogram, study.target.quantization.activations):
            study.clip(histogram.tensor, extent.low, extent.high)

    if study.target.quantization.percentile is not None:  # which is the user's word on ranges
        return
    specs = (s for s in study.plan.specs.values() if s.source is ScaleSource.MEASURED)
    for tensor in dict.fromkeys(
        spec.tensors[0] for spec in specs if spec.precision is Precision.INT8
    ):
        extent = None if tensor in study.estimated else (graph.ranges or {}).get(tensor.name)
        if (
            tensor.is_activation
            and tensor not in graph.main.outputs
            and extent
            and extent.peak > 1e-20
        ):
            study.ask(Histogram(tensor, extent), learn)


class Histogram(Probe):
    """Counts a tensor's values in bins. Zeros are left out, since every grid holds them."""

    def __init__(self, tensor: Tensor, extent: Extent) -> None:
        super().__init__(tensor)
        self.extent = extent
        self.low, self.high = min(extent.low, 0), max(extent.high, 0)
        self.counts = np.zeros((2, _BINS))  # to fit to, and held back

    def add(self, values: Array, is_held_back: bool) -> None:
        values, edge = values.reshape(-1), np.float32(self.extent.peak * _TAIL)
        counts, (some, stride) = self.counts[int(is_held_back)], scattered(values, _COUNTED)
        counts += stride * self._count(some, (np.abs(some) <= edge) & (some != 0))
        if self.high > edge:
            counts += self._count(values, values > edge)
        if self.low < -edge:
            counts += self._count(values, values < -edge)

    def _count(self, values: Array, where: Array) -> Array:
        values = values[np.flatnonzero(where)]  # a mask as the index would branch on each value
        bins = (values - np.float32(self.low)) * np.float32(_BINS / (self.high - self.low))
        return np.bincount(bins.clip(0, _BINS - 1).astype(np.intp), minlength=_BINS)


def best_range(histogram: Histogram, scheme: Scheme) -> Extent | None:
    """The clipped range with the least error; None unless it helps on held-back samples too."""
    low, high = histogram.low, histogram.high
    bins = np.flatnonzero(histogram.counts.any(0))
    counts, centres = histogram.counts[:, bins], low + (bins + 0.5) * (high - low) / _BINS

    def errors(lows: Array, highs: Array) -> Array:
        """[part of the samples, candidate]"""
        if scheme == "symmetric":
            highs = np.maximum(highs, -lows)
            lows = -highs
        lows, highs = lows[:, None], highs[:, None]
        clipped = np.square(centres - np.minimum(np.maximum(centres, lows), highs))
        rounded = np.minimum(
            np.square((highs - lows) / Precision.INT8.steps) / 12, np.square(centres)
        )
        return np.asarray(counts @ (rounded + _CAUTION * clipped).T)

    ones = np.ones_like(_SHARES)
    both = errors(low * _SHARES, high * _SHARES)
    least, most = (end * _SHARES[both[0].argmin()] for end in (low, high))
    most = high * _SHARES[errors(least * ones, high * _SHARES)[0].argmin()]
    last = errors(low * _SHARES, most * ones)
    best = last[0].argmin()
    helps = (last[:, best] * _GAIN < both[:, 0]).all()
    return Extent(float(low * _SHARES[best]), float(most)) if helps else None

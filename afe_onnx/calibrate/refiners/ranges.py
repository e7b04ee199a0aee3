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
_COUNTED = 1 << 14  # values of each sample; of rare extremes, every one is counted
_RARE = 0.05  # of the values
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
        self.low, self.high = min(extent.low, 0), max(extent.high, 0)
        self.counts = np.zeros((2, _BINS))  # to fit to, and held back
        edge = np.float32(extent.peak * _TAIL)
        below, self._zero, above = self._bins(np.array([-edge, 0, edge], np.float32))
        self._tails = (slice(below), np.less, -edge), (slice(above + 1, None), np.greater, edge)

    def add(self, values: Array, is_held_back: bool) -> None:
        values, (some, stride) = values.reshape(-1), scattered(values, _COUNTED)
        counts = stride * self._count(some)
        counts[self._zero] -= stride * np.count_nonzero(some == 0)
        for bins, is_beyond, edge in self._tails:
            if stride > 1 and counts[bins].size and counts[bins].sum() < _RARE * values.size:
                # A mask as the index would branch on each value.
                counts[bins] = self._count(values[np.flatnonzero(is_beyond(values, edge))])[bins]
        self.counts[int(is_held_back)] += counts

    def _count(self, values: Array) -> Array:
        return np.bincount(self._bins(values), minlength=_BINS)

    def _bins(self, values: Array) -> Array:
        places = (values - np.float32(self.low)) * np.float32(_BINS / (self.high - self.low))
        # The mask only gives NaN some bin.
        return np.asarray(places.clip(0, _BINS - 1).astype(np.int32) & (_BINS - 1))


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
        clipped = np.square(centres - np.clip(centres, lows, highs))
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

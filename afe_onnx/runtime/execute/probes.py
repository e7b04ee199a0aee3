"""Probes: statistics that a step asks for. One run over the samples serves many of them."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence, Set
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from afe_onnx.ir.graph import Graph, Tensor
from afe_onnx.ir.weight import Array, Extent
from afe_onnx.runtime.execute.runs import Runs
from afe_onnx.runtime.execute.taps import Fusion, Tap, Tapping, tapped_stages

_SIZED_ROWS, _TYPICAL_ROWS, _EXTREME_ROWS = 1024, 128, 64


class Probe:
    """Reduces a tensor, a sample at a time. With `more`, it pools the values of several."""

    takes_excerpts = False  # in a subgraph, the extremes and a few other entries are enough
    runs: Set[int] | None = None  # the only ones that it needs

    def __init__(self, tensor: Tensor, nbytes: int = 0, more: Sequence[Tensor] = ()) -> None:
        self.tensor, self.tensors, self.nbytes = tensor, (tensor, *more), nbytes
        self.stands_alone = not more  # so it can be fed while other tensors are, on any thread

    def add(self, values: Any, is_held_back: bool) -> None:
        """Take one value. A probe defines either this or `add_run`."""
        raise NotImplementedError

    def add_run(self, tap: Tap, is_held_back: bool) -> None:
        """Take all values of one run."""
        for each in tap.values:
            self.add(each, is_held_back)


P = TypeVar("P", bound=Probe)


def observe(
    graph: Graph, probes: Collection[P], runs: Runs, label: str, fusion: Fusion = Fusion.FAST
) -> Iterator[P]:
    """Run the samples through one piece of the model after another, and yield finished probes."""
    by_tensor: dict[Tensor, list[P]] = {}
    for probe in probes:
        for tensor in probe.tensors:
            by_tensor.setdefault(tensor, []).append(probe)
    costs = {tensor: sum(probe.nbytes for probe in each) for tensor, each in by_tensor.items()}
    excerpts = {t for t, each in by_tensor.items() if all(probe.takes_excerpts for probe in each)}
    rare = {t for t, each in by_tensor.items() if all(probe.runs is not None for probe in each)}
    rare_runs = {run for probe in probes for run in probe.runs or ()}
    pooled = {t for t, each in by_tensor.items() if not all(probe.stands_alone for probe in each)}

    def feed(tap: Tap, stands_alone: bool) -> None:
        for probe in by_tensor[tap.tensor]:
            if probe.stands_alone is stands_alone:
                probe.add_run(tap, runs.is_held_back[tap.run])

    def reduce(tap: Tap) -> list[Tap]:
        feed(tap, stands_alone=True)
        return [tap] if tap.tensor in pooled else []

    tapping = Tapping(costs, reduce, excerpts, fusion=fusion, rare=rare, rare_runs=rare_runs)
    for tensors, kept in tapped_stages(graph, tapping, runs, label):
        with np.errstate(all="ignore"):
            for tap in kept:
                feed(tap, stands_alone=False)
        for tensor in tensors:
            fed = by_tensor.pop(tensor)
            yield from (probe for probe in fed if by_tensor.keys().isdisjoint(probe.tensors))


def scattered(values: Array, count: int) -> tuple[Array, int]:
    """A copy of about so many entries from all over an array, and how many each stands for."""
    stride = values.size // count | 1
    while stride > 1 and math.gcd(stride, values.size) > 1:  # or it keeps to some channels
        stride += 2
    return values.reshape(-1)[::stride].copy(), stride


class Range(Probe):
    """A tensor's least and greatest value, over all samples."""

    takes_excerpts = True

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor)
        self._low, self._high = math.inf, -math.inf
        self._run = self.widest_run = 0
        self._peak, self._sum_of_peaks, self._count = 0.0, 0.0, 0

    def add_run(self, tap: Tap, is_held_back: bool) -> None:
        self._run = tap.run
        super().add_run(tap, is_held_back)

    def add(self, values: Array, is_held_back: bool) -> None:
        if values.size:
            self._widen(*self._ends(values))

    def _ends(self, values: Array) -> tuple[float, float]:
        return float(values.min()), float(values.max())

    def _widen(self, low: float, high: float) -> None:
        if math.isnan(low):
            self._low = self._high = math.nan  # which `min` and `max` keep, where it comes first
        self._low, self._high = min(self._low, low), max(self._high, high)
        if (peak := max(-low, high)) > self._peak:
            self._peak, self.widest_run = peak, self._run
        self._sum_of_peaks, self._count = self._sum_of_peaks + peak, self._count + 1

    @property
    def extent(self) -> Extent | None:
        """None until a sample gives it a value. One NaN makes both ends NaN."""
        low, high = self._low, self._high
        return None if low > high else Extent(low, high, math.isfinite(high - low))

    @property
    def excess(self) -> float:
        """The peak of `widest_run`, over that of an average run."""
        is_usual = 0 < self._sum_of_peaks < math.inf
        return self._peak * self._count / self._sum_of_peaks if is_usual else 1


class Percentile(Range):
    """The same without each sample's outermost values."""

    takes_excerpts = False

    def __init__(self, tensor: Tensor, percentile: float) -> None:
        super().__init__(tensor)
        self._tail = 1 - percentile / 100

    def _ends(self, values: Array) -> tuple[float, float]:
        ordered = np.sort(values, axis=None)  # which puts NaN last
        if np.isnan(ordered[-1]):
            return math.nan, math.nan
        count = math.ceil(ordered.size * self._tail)
        return float(ordered[count - 1]), float(ordered[-count])


class Channels(Range):
    """Also the extent of each channel within `live`, and on request its mean and mean square."""

    takes_excerpts = False

    def __init__(self, tensor: Tensor, axis: int, size: int, has_means: bool, live: Extent) -> None:
        super().__init__(tensor)
        self._has_means, self._live = has_means, live[:2]
        self.axis, self.count, self.fits = axis, 0, True
        # Of the samples to fit to, and of those held back.
        self._lows, self._highs = np.full((2, size), np.inf), np.full((2, size), -np.inf)
        self._sums = np.zeros((2, size))

    def add(self, values: Array, is_held_back: bool) -> None:
        lows, highs = self._lows[int(is_held_back)], self._highs[int(is_held_back)]
        self.fits &= values.ndim > max(self.axis, 0) and values.shape[self.axis] == len(lows)
        if not self.fits or not values.size:
            super().add(values, is_held_back)
            return
        values = _around(self.axis, values)
        low, high = _by_channel(np.minimum, values), _by_channel(np.maximum, values)
        np.minimum(lows, low, out=lows)
        np.maximum(highs, high, out=highs)
        self._widen(low.item(low.argmin()), high.item(high.argmax()))
        if not is_held_back:
            self.count += values.size // len(lows)
        if self._has_means and not is_held_back:
            self._sums += np.einsum("ocp->c", values), _squares_by_channel(values)

    @cached_property
    def low(self) -> Array:
        """Once it is fed: a row for the samples to fit to, and one for all."""
        return np.asarray(np.minimum.accumulate(self._lows).clip(*self._live))

    @cached_property
    def high(self) -> Array:
        """The same for the other end."""
        return np.asarray(np.maximum.accumulate(self._highs).clip(*self._live))

    def extent_after(self, factor: Array, shift: Array) -> Extent | None:
        """Of the whole tensor, once its channels are shifted and divided; None if it has none."""
        low, high = ((ends[1] - shift) / factor for ends in (self.low, self.high))
        extent = Extent(float(low.min()), float(high.max()))
        return extent if 0 <= extent.high - extent.low < math.inf else None

    @property
    def is_usable(self) -> bool:
        arrays = self.low, self.high, self._sums
        return self.fits and bool(self.count) and all(np.isfinite(a).all() for a in arrays)

    @property
    def mean(self) -> Array:
        return np.asarray(self._sums[0] / self.count)

    @property
    def square(self) -> Array:
        return np.asarray(self._sums[1] / self.count)


def _around(axis: int, values: Array) -> Array:
    """As [outer, channel, inner], which needs no copy."""
    outer, (channels, *inner) = values.shape[:axis], values.shape[axis:]
    return values.reshape(math.prod(outer), channels, math.prod(inner))


def _by_channel(end: np.ufunc, values: Array) -> Array:
    """Reduce [outer, channel, inner]. On a short inner axis, `reduceat` is twice as fast."""
    outer, channels, inner = values.shape
    if inner > 1:
        values = end.reduceat(values.reshape(-1), np.arange(0, values.size, inner))
    return np.asarray(end.reduce(values.reshape(outer, channels)) if outer > 1 else values.ravel())


def _squares_by_channel(values: Array) -> Array:
    if values.shape[2] == 1:
        return np.asarray(np.einsum("ocp,ocp->c", values, values))
    return np.asarray(_squared_norms(values).sum(0))


def _squared_norms(rows: Array) -> Array:
    """Along the last axis. As products they go to BLAS, which is three times as fast as einsum."""
    return np.asarray(rows[..., None, :] @ rows[..., None])[..., 0, 0]


class Rows(Probe):
    """A random choice of rows, as a product reads them. More samples give no more rows."""

    def __init__(
        self, tensors: Sequence[Tensor], axis: int, size: int, most: int, runs: Runs
    ) -> None:
        super().__init__(tensors[0], 4 * size * most // len(tensors), tensors[1:])
        self.axis, self.size = axis, size
        self._share, self._credit = most / len(runs) / len(tensors), 0.0
        self._random = np.random.default_rng(0)
        self._most = most
        self._kept, self._are_held_back = np.empty((0, size), np.float32), list[bool]()

    def add_run(self, tap: Tap, is_held_back: bool) -> None:
        for each in tap.values:
            self._credit += self._share / len(tap.values)
            self.add(each, is_held_back)

    def add(self, values: Array, is_held_back: bool) -> None:
        if values.ndim <= max(self.axis, 0) or values.shape[self.axis] != self.size:
            return
        values, total = _around(self.axis, values), values.size // self.size
        count = min(int(self._credit), total)
        self._credit -= int(self._credit)
        picked = np.sort(self._random.choice(total, count, replace=False))
        outer, inner = np.divmod(picked, values.shape[2])
        self._keep(values[outer, :, inner], is_held_back)

    def _keep(self, rows: Array, is_held_back: bool) -> None:
        """In one block, since small ones would lie among the activations and break up the heap."""
        start = len(self._are_held_back)
        if (stop := start + len(rows)) > len(self._kept):
            room = min(2 * stop, self._most)
            earlier, self._kept = self._kept[:start], np.empty((room, self.size), np.float32)
            self._kept[:start] = earlier
        self._kept[start:stop] = rows
        self._are_held_back += [is_held_back] * len(rows)

    def take(self) -> tuple[Array, Array]:
        """The rows to fit to, and those held back. The probe then forgets them."""
        is_held_back = np.array(self._are_held_back, bool)
        rows, self._kept = self._kept[: len(is_held_back)], self._kept[:0].copy()
        is_finite, self._are_held_back = np.isfinite(rows).all(1), []
        return rows[is_finite & ~is_held_back], rows[is_finite & is_held_back]


class RowSizes(Probe):
    """The root mean square of a tensor's rows, of which it keeps a bounded number."""

    def __init__(self, tensor: Tensor, runs: Runs) -> None:
        super().__init__(tensor)
        self._each, self._sizes = max(_SIZED_ROWS // len(runs), 1), [np.zeros(0)]

    def add(self, values: Array, is_held_back: bool) -> None:
        if values.size and values.ndim and len(self._sizes) <= _SIZED_ROWS:
            rows = values.reshape(-1, values.shape[-1])
            rows = rows[np.linspace(0, len(rows) - 1, min(self._each, len(rows)), dtype=int)]
            self._sizes.append(np.sqrt(np.square(rows, dtype=np.float64).mean(1)))

    @property
    def median(self) -> float:
        """Rows of zeros do not count, since every grid holds them."""
        sizes = np.concatenate(self._sizes)
        return float(np.median(sizes[sizes > 0])) if (sizes > 0).any() else 0.0


class Extremes(Rows):
    """A random choice of a tensor's rows, and from each sample those with the largest values."""

    def __init__(self, tensor: Tensor, size: int, runs: Runs) -> None:
        super().__init__([tensor], -1, size, _TYPICAL_ROWS, runs)
        self._extreme = np.zeros((0, size), np.float32)

    def add(self, values: Array, is_held_back: bool) -> None:
        super().add(values, is_held_back)
        if values.size and values.ndim and values.shape[-1] == self.size:
            rows = values.reshape(-1, self.size)
            places = [
                _squared_norms(rows).argmax(),
                rows.argmax() // self.size,
                rows.argmin() // self.size,
            ]
            rows = np.concatenate([self._extreme, rows[np.unique(places)]])
            self._extreme = rows[np.argsort(np.abs(rows).max(1))[-_EXTREME_ROWS:]]

    def take(self) -> tuple[Array, Array]:
        """The random rows, and the extreme ones."""
        extreme, self._extreme = self._extreme, self._extreme[:0].copy()
        return np.concatenate(super().take()), extreme

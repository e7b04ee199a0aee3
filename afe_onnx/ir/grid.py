"""Grids: the real values scale * (q - zero_point), for each q of a small type in low..high."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from onnx import TensorProto

from afe_onnx.ir.graph import Tensor
from afe_onnx.ir.precision import Precision
from afe_onnx.ir.weight import CHUNK, Array, ConvertedWeight, Weight, dtype_of

_LEAST_SCALE = float(np.finfo(np.float32).tiny)


@dataclass(frozen=True, eq=False)
class Grid:
    """A scale and a zero point, and the integers from `low` to `high`."""

    scale: Array  # float32: a scalar, or one for each channel along `axis`
    zero_point: Array
    low: int
    high: int
    axis: int | None = None
    table: Array | None = None  # where only some of the integers may be used
    block: int = 0  # if set, each run of this many values along `axis` has its own scale
    is_dynamic: bool = False  # each run computes a scale and a zero point in place of these
    minifloat: Precision | None = None  # if set, q takes the values of this float type

    @staticmethod
    def symmetric(peak: Array | float, high: int, axis: int | None = None) -> Grid:
        """The grid from -peak to peak, on the integers -high..high."""
        scale = _usable(np.asarray(peak, np.float64) / high)
        return Grid(scale, np.zeros(scale.shape, np.int64), -high, high, axis)

    @staticmethod
    def of_minifloat(peak: Array | float, precision: Precision, axis: int | None = None) -> Grid:
        """The grid from -peak to peak, on the values of a small float type."""
        return replace(Grid.symmetric(peak, int(precision.largest), axis), minifloat=precision)

    @staticmethod
    def from_range(
        least: Array | float, most: Array | float, high: int, axis: int | None = None
    ) -> Grid:
        """The grid from `least` to `most` on the integers 0..high, moved so that zero is on it."""
        start, end = np.minimum(least, 0, dtype=np.float64), np.maximum(most, 0, dtype=np.float64)
        scale = _usable((end - start) / high)
        zero_point = np.asarray(np.clip(np.rint(-start / scale), 0, high), np.int64)
        return Grid(scale, zero_point, 0, high, axis)

    @property
    def bits(self) -> int:
        """How many bits its integers need."""
        return self.minifloat.bits if self.minifloat else (self.high - self.low).bit_length()

    @property
    def precision(self) -> Precision:
        """The narrowest precision that stores it. A bias is wider than any."""
        return self.minifloat or Precision.integer(self.bits, bool(self.block))

    @property
    def storage_bits(self) -> int:
        """The width of the type in which its integers are stored."""
        return self.precision.bits if self.bits <= self.precision.bits else 32

    @property
    def element(self) -> int:
        """The ONNX type in which its integers are stored."""
        if self.storage_bits == 32:
            return TensorProto.INT32
        return self.precision.element if self.low < 0 else self.precision.unsigned_element

    @property
    def dtype(self) -> np.dtype[Any]:
        """The numpy type of its integers in memory, where each takes at least a byte."""
        if self.minifloat:
            return dtype_of(self.element)
        is_signed = self.low < 0 or self.storage_bits == 32
        return np.dtype(f"{'i' if is_signed else 'u'}{max(self.storage_bits // 8, 1)}")

    @property
    def fills_storage(self) -> bool:
        """Whether it uses every value of its storage type."""
        return bool(self.minifloat) or self.high - self.low + 1 == 1 << self.storage_bits

    @property
    def limits(self) -> tuple[Array, Array]:
        """The least and the greatest real value."""
        least, most = ((q - self.zero_point).astype(np.float32) for q in (self.low, self.high))
        return np.asarray(least * self.scale), np.asarray(most * self.scale)

    def signed(self) -> Grid:
        """The same real values, on a signed type."""
        return self._shifted(-(1 << self.storage_bits - 1)) if self.low >= 0 else self

    def unsigned(self) -> Grid:
        """The same real values, on integers that are not negative."""
        return self._shifted(1 << self.storage_bits - 1) if self.low < 0 else self

    def _shifted(self, by: int) -> Grid:
        zero_point = np.asarray(self.zero_point + by)
        return replace(self, zero_point=zero_point, low=self.low + by, high=self.high + by)

    def on_powers_of_two(self) -> Grid:
        """The finest grid that covers this one and whose scales are powers of two."""
        scale = np.asarray(np.exp2(np.ceil(np.log2(self.scale.astype(float)))), np.float32)
        spare = (1 - self.scale / scale) * (self.high - self.low) / 2  # steps, at each end
        is_inner = (self.low == 0) & (self.zero_point > self.low) & (self.zero_point < self.high)
        moved = np.rint(self.zero_point * (self.scale / scale) + spare).astype(np.int64)
        return replace(self, scale=scale, zero_point=np.where(is_inner, moved, self.zero_point))

    def with_scales_in(self, half: Precision) -> Grid:
        """The finest grid that covers this one with scales in a 16-bit float, where they fit."""
        with np.errstate(over="ignore"):
            near = self.scale.astype(dtype_of(half.element))
        above = np.where(near < self.scale, near.view(np.uint16) + 1, near.view(np.uint16))
        scale = above.astype(np.uint16).view(near.dtype).astype(np.float32)
        return replace(self, scale=np.where(np.isfinite(scale), scale, self.scale))

    def nearest(self, steps: Array) -> Array:
        """Each number rounded to an integer, or to the small float type."""
        if self.minifloat:
            return steps.clip(self.low, self.high).astype(self.dtype).astype(steps.dtype)
        return np.asarray(np.rint(steps))

    def round(self, values: Array) -> Array:
        """Each value moved to the nearest on the grid, whose scales must broadcast to them."""
        least, most = self.limits
        return np.asarray(self.nearest(np.clip(values, least, most) / self.scale) * self.scale)

    def dequantize(self, steps: Weight) -> Weight:
        """The float32 values that a weight's integers stand for."""
        return _Dequantized(self, steps)

    def quantized(self, weight: Weight) -> Weight:
        """The integers that stand for a weight's values."""
        if isinstance(weight, _Dequantized) and weight.grid is self:
            return ConvertedWeight(self.element, weight.steps, lambda q, _: q.astype(self.dtype))

        def convert(values: Array, start: int) -> Array:
            return self._integers(values, start, weight).astype(self.dtype)

        return ConvertedWeight(self.element, weight, convert)

    def rounded(self, weight: Weight) -> Weight:
        """The weight as float32, with each value moved onto the grid."""

        def convert(values: Array, start: int) -> Array:
            scale, zero_point = self.for_each(values.size, start, weight)
            steps = self._integers(values, start, weight) - zero_point
            return np.asarray(steps.astype(np.float32) * scale)

        return ConvertedWeight(TensorProto.FLOAT, weight, convert)

    def _integers(self, values: Array, start: int, weight: Weight) -> Array:
        return self.integers(values, *self.for_each(values.size, start, weight))

    def integers(self, values: Array, scale: Array, zero_point: Array) -> Array:
        """The nearest integers, as floats, given the grid's scales in the layout of the values."""
        with np.errstate(over="ignore"):
            steps = np.asarray(values.astype(np.float32, copy=False) / scale)
        steps[np.isnan(steps)] = 0
        if self.table is not None:
            nearest = np.abs(steps.clip(-1e6, 1e6)[..., None] - self.table).argmin(axis=-1)
            return np.asarray(self.table[nearest] + zero_point)
        if self.bits > 16:  # float32 cannot hold every such integer
            steps = steps.astype(np.float64)
        return np.asarray(np.clip(self.nearest(steps) + zero_point, self.low, self.high))

    def for_each(self, count: int, start: int, weight: Weight) -> tuple[Array, Array]:
        """The scale and the zero point of each of `count` values of a weight, from `start` on."""
        scale, zero_point = self.scale, self.zero_point
        if self.axis is None:
            return scale, zero_point.astype(np.float32)
        spread = partial(spread_over, weight.shape, self.axis, self.block, start, count)
        is_centred = not self.block and not zero_point.any()
        return spread(scale), np.zeros((), np.float32) if is_centred else spread(zero_point)


class _Dequantized(ConvertedWeight):
    """It knows its integers, so that they need not be found again."""

    __slots__ = ("grid", "steps")

    def __init__(self, grid: Grid, steps: Weight) -> None:
        def convert(values: Array, start: int) -> Array:
            scale, zero_point = grid.for_each(values.size, start, steps)
            return np.asarray((values.astype(np.float32) - zero_point) * scale)

        super().__init__(TensorProto.FLOAT, steps, convert)
        self.grid, self.steps = grid, steps


def spread_over(
    shape: tuple[int, ...], axis: int, block: int, start: int, count: int, values: Array
) -> Array:
    """A grid's scales or zero points, repeated for each of some consecutive values of a weight."""
    row = max(math.prod(shape[1:]), 1)
    if row > CHUNK:  # so wide that whole rows would cost far more than the values asked for
        places = list(np.unravel_index(np.arange(start, start + count), shape))
        places[axis] //= block or 1
        return values[tuple(places) if block else places[axis]].astype(np.float32)
    first, last = start // row, -(-(start + count) // row)
    if block and axis == 0:
        values = values[np.arange(first, last) // block]
    elif block:
        values = np.repeat(values[first:last], block, axis).take(np.arange(shape[axis]), axis)
    else:
        values = (values[first:last] if axis == 0 else values).reshape(
            -1, *[1] * len(shape[axis + 1 :])
        )
    values = values.astype(np.float32, copy=False)
    whole = np.broadcast_to(values, (last - first, *shape[1:])).reshape(-1)
    return whole[start - first * row :][:count]


def _usable(scale: Array) -> Array:
    """The scales, with 1 in place of a zero: an all-zero channel can take any other."""
    return np.where(scale < _LEAST_SCALE, 1, scale).astype(np.float32)


# A Spec says how one operand or result is rounded, and where its scale comes from.

Scheme = Literal["asymmetric", "symmetric"]
SummedAxes = tuple[int, ...]  # of a stored weight, in a kernel's order: the last runs fastest


class ScaleSource(Enum):
    """Where a scale comes from."""

    MEASURED = auto()  # the range of one tensor, which is rounded as data
    STORED = auto()  # the values of a weight
    FIXED = auto()  # the model states it
    SHARED = auto()  # the range of all that a kernel reads and gives
    DYNAMIC = auto()  # the tensor itself, at run time
    DERIVED = auto()  # for a bias: the scales of its product's operands


class Spec(NamedTuple):
    """All that a Grid is built from. Places with equal Specs get one Grid."""

    bits: int  # fewer than its type has, under reduce_range
    scheme: Scheme
    source: ScaleSource
    tensors: tuple[Tensor, ...]  # that give the scale; for FIXED, the tensor that has it
    axis: int | None = None  # of the stored weight
    block: int = 0  # how many values along that axis share a scale, if not all across it
    minifloat: Precision | None = None  # the small float type, where it is not stored as integers
    pairings: tuple[SummedAxes, ...] = ()  # along which each pair of weights has a bounded sum

    @staticmethod
    def of(precision: Precision, scheme: Scheme, source: ScaleSource, *tensors: Tensor) -> Spec:
        """With one scale in all."""
        minifloat = None if precision.is_integer else precision
        return Spec(precision.bits, scheme, source, tensors, minifloat=minifloat)

    @property
    def precision(self) -> Precision:
        """The type in which it is stored."""
        return self.minifloat or Precision.integer(self.bits, bool(self.block))

    @property
    def key(self) -> str:
        """Equal for equal Specs, even where they are about two indexes of one model."""
        return repr(self)

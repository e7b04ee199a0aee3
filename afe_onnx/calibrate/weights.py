"""The grid of a weight, from its values alone."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

import numpy as np

from afe_onnx.analysis.linear import Linear
from afe_onnx.calibrate.disk_cache import CachedGrid, CachedWeight, DiskCache
from afe_onnx.calibrate.pairs import pair_peaks
from afe_onnx.errors import ModelError
from afe_onnx.ir.constants import View
from afe_onnx.ir.grid import Grid, ScaleSource, Spec
from afe_onnx.ir.weight import Array, Extent, Weight


def weight_grid(spec: Spec) -> Grid:
    """From the least to the greatest value, of each channel or each block of the Spec."""
    view = stored_view(spec)
    least, most = _extents(view, spec) if spec.block else _channel_extents(view, spec.axis)
    if spec.minifloat:
        grid = Grid.of_minifloat(np.maximum(-least, most), spec.minifloat, spec.axis)
    elif spec.scheme == "symmetric":
        peak = _with_pairs(np.maximum(-least, most), view, spec)
        grid = Grid.symmetric(peak, 2 ** (spec.bits - 1) - 1, spec.axis)
    else:
        grid = Grid.from_range(least, most, 2**spec.bits - 1, spec.axis)
    return replace(grid, block=spec.block)


def _with_pairs(peak: Array, view: View, spec: Spec) -> Array:
    """The largest pair maps to 127 too.

    Its integers then sum to at most 128, as long as each is less than a step from its value.
    """
    for summed in spec.pairings:
        pairs = pair_peaks(view.weight, summed)
        if not spec.block:
            pairs = pairs.max(tuple(axis for axis in range(view.rank) if axis != spec.axis))
        peak = np.maximum(peak, pairs)
    return peak


def stored_view(spec: Spec) -> View:
    """The weight that a Spec is about."""
    (tensor,) = spec.tensors
    assert tensor.weight, "only a stored weight has such a Spec"
    return View(tensor, tensor.weight, None)


def finite_extent(view: View) -> Extent:
    """A weight's least and greatest value. One with infinity or NaN is refused."""
    if not view.weight.extent.finite:
        raise not_finite(view)
    return view.weight.extent


def not_finite(view: View) -> ModelError:
    """The error for a weight that holds infinity or NaN."""
    return ModelError(
        f"the weight {view.tensor.name!r} holds infinity or NaN, which no integer can;"
        " promote its readers to float32"
    )


def _channel_extents(view: View, axis: int | None) -> tuple[Array, Array]:
    weight, extent = view.weight, finite_extent(view)
    least, most = min(extent.low, 0.0), max(extent.high, 0.0)
    if axis is None or not weight.size:
        return np.asarray(least), np.asarray(most)
    lows, highs = np.zeros((2, weight.shape[axis]), np.float32)
    row = weight.size // weight.shape[0]
    others = tuple(other for other in range(view.rank) if other != axis)
    for start, stop in weight.spans(row):
        block = weight.read(start, stop).astype(np.float32, copy=False)
        block = block.reshape(-1, *weight.shape[1:])
        part = slice(start // row, stop // row) if axis == 0 else slice(None)
        lows[part] = np.minimum(lows[part], block.min(others))
        highs[part] = np.maximum(highs[part], block.max(others))
    # An all-zero channel borrows a scale, and with it a fine enough grid for its bias.
    is_dead = lows == highs
    return np.where(is_dead, least, lows), np.where(is_dead, most, highs)


def _extents(view: View, spec: Spec) -> tuple[Array, Array]:
    """The least and the greatest value along the Spec's whole axis."""
    finite_extent(view)
    weight, lows, highs = view.weight, [], []
    for start, stop in weight.spans(weight.size // weight.shape[0]):
        part = weight.read(start, stop).astype(np.float32).reshape(-1, *weight.shape[1:])
        lows.append(part.min(spec.axis, keepdims=True))
        highs.append(part.max(spec.axis, keepdims=True))
    if spec.axis == 0:
        return np.minimum.reduce(lows), np.maximum.reduce(highs)
    return np.concatenate(lows), np.concatenate(highs)


# Grids with a scale for each block of a weight's inputs, as 4 bits need.

_SHARES = (1, 0.95, 0.9)  # of a block's range; clipping its ends may cost less than it gains
_WEIGHTED_SHARES = (1.05, 1, 0.97, 0.94, 0.91, 0.88, 0.85, 0.8)
_HALF = np.finfo(np.float16)

Scales = tuple[Array, Array]  # and zero points


def block_grid(
    disk: DiskCache, spec: Spec, importance: Array | None = None, values: Weight | None = None
) -> Grid:
    """The blocked grid of a matrix with blocks of inputs. The last block may be short.

    `importance` weighs the error of each input channel in the search for a block's scale.
    A caller that holds the weight's `values` spares their being read again.
    """
    low = 0 if spec.scheme == "asymmetric" else -(1 << spec.bits - 1)
    high = low + (1 << spec.bits) - 1
    weight = values or stored_view(spec).weight
    compute = partial(_block_scales, spec, weight, low, high, importance)
    return CachedGrid(disk, compute, low=low, high=high, axis=spec.axis or 0, block=spec.block)


def _block_scales(
    spec: Spec, weight: Weight, low: int, high: int, importance: Array | None
) -> Scales:
    axis, block, width, parts = spec.axis or 0, spec.block, weight.shape[1], []
    for start, stop in weight.spans(width * (block if axis == 0 else 1)):
        values = weight.read(start, stop).astype(np.float32, copy=False).reshape(-1, width)
        if not np.isfinite(values).all():
            raise not_finite(stored_view(spec))
        values = values if axis == 0 else values.T
        first = start // width if axis == 0 else 0
        weights = None if importance is None else importance[first : first + len(values)]
        if short := -len(values) % block:
            values = np.pad(values, ((0, short), (0, 0)))
            weights = None if weights is None else np.pad(weights, (0, short))
        found = _best_scales(
            np.ascontiguousarray(values).reshape(-1, block, values.shape[1]), low, high, weights
        )
        parts.append([each if axis == 0 else each.T for each in found])
    scale, zero_point = (np.concatenate(each) for each in zip(*parts, strict=True))
    return scale, zero_point


def _best_scales(blocks: Array, low: int, high: int, weights: Array | None) -> Scales:
    """For [blocks, inputs, outputs], the range with the least squared error."""
    least, most = (
        np.minimum(blocks.min(1, keepdims=True), 0),
        np.maximum(blocks.max(1, keepdims=True), 0),
    )
    whole = (most - least) / high if low == 0 else np.maximum(most / high, least / low)
    whole = np.where(whole < np.finfo(np.float32).tiny, np.float32(1), whole)
    shares = _SHARES if weights is None else _WEIGHTED_SHARES
    scales = np.stack([whole * np.float32(share) for share in shares])
    # Both ends are clipped alike, so the middle of the range stays in the middle of the grid.
    middle = np.rint(high / 2 - (most + least) / 2 / scales).clip(low, high)
    zero_points = middle if low == 0 else np.zeros_like(scales)
    # In steps of the whole range, so that no square can overflow.
    values = blocks / whole
    weights = np.ones(blocks.shape[:2], np.float32) if weights is None else weights
    weights = weights.reshape(len(blocks), 1, -1)
    dots, powers = np.empty_like(scales), np.empty_like(scales)
    nearest, terms = np.empty_like(values), np.empty_like(values)
    each = zip(shares, low - zero_points, high - zero_points, dots, powers, strict=True)
    for share, lows, highs, dot, power in each:
        np.rint(np.multiply(values, 1 / share, out=nearest), out=nearest)
        np.minimum(np.maximum(nearest, lows, out=nearest), highs, out=nearest)
        np.matmul(weights, np.multiply(nearest, values, out=terms), out=dot)
        np.matmul(weights, np.square(nearest, out=nearest), out=power)
    # For each share's integers, the least-squares scale, and how much of the energy it keeps.
    fits = np.divide(dots, powers, out=scales / whole, where=powers > 0)
    scales, gains = fits * whole, (dots * fits)[:, :, 0]
    best = np.argmax(gains, axis=0)[None]
    scale, zero_point = (np.take_along_axis(a[:, :, 0], best, 0)[0] for a in (scales, zero_points))
    return _storable(scale), zero_point.astype(np.int8 if low else np.uint8)


def _storable(scale: Array) -> Array:
    """Scales that FP16 holds exactly take half the bytes. Any other stays as it is."""
    fits = (scale >= _HALF.smallest_normal / 16) & (scale <= _HALF.max)
    return np.where(fits, scale.clip(0, _HALF.max).astype(np.float16).astype(np.float32), scale)


def has_kernels(layer: Linear, spec: Spec) -> bool:
    """Whether it is a Conv with a window, whose weight afe itself rounds to few integers."""
    is_even = spec.bits <= 8 and not spec.minifloat and not spec.block
    has_window = layer.is_conv and not layer.view.perm and math.prod(layer.view.shape[2:]) > 1
    return spec.source is ScaleSource.STORED and is_even and has_window


def zero_sum_kernels(disk: DiskCache, weight: Weight, grid: Grid) -> Weight:
    """Round each kernel of a Conv so that its errors add up to under half a step, as SQuant does.

    Neighbouring pixels are alike, so a kernel's errors count mostly by their sum. The integers
    wait on disk, since many runs read them.
    """
    window, steps = math.prod(weight.shape[2:]), np.empty(weight.size, grid.dtype)
    for start, stop in weight.spans(window):
        scale, zero_point = grid.for_each(stop - start, start, weight)
        exact = weight.read(start, stop).astype(np.float32) / scale + zero_point
        steps[start:stop] = _rounded(exact.clip(grid.low, grid.high).reshape(-1, window)).ravel()
    return grid.dequantize(CachedWeight(disk, steps.reshape(weight.shape)))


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

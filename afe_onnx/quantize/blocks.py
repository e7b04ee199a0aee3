"""Grids with a scale for each block of a weight's inputs, as 4 bits need."""

from __future__ import annotations

import numpy as np

from afe_onnx.ir.grid import Grid
from afe_onnx.ir.spec import Spec
from afe_onnx.ir.weight import Array
from afe_onnx.quantize.on_disk import Shelf, ShelvedGrid
from afe_onnx.quantize.weights import not_finite, stored_view

_SHARES = (1, 0.95, 0.9)  # of a block's range; clipping its ends may cost less than it gains
_WEIGHTED_SHARES = (1, 0.95, 0.9, 0.85)
_HALF = np.finfo(np.float16)

Scales = tuple[Array, Array]  # and zero points


def block_grid(shelf: Shelf, spec: Spec, importance: Array | None = None) -> Grid:
    """The blocked grid of a matrix with blocks of inputs. The last block may be short.

    `importance` weighs the error of each input channel in the search for a block's scale.
    """
    view, bits, scheme, axis, block = (
        stored_view(spec),
        spec.bits,
        spec.scheme,
        spec.axis or 0,
        spec.block,
    )
    weight, width = view.weight, view.weight.shape[1]
    low = 0 if scheme == "asymmetric" else -(1 << bits - 1)
    high, parts = low + (1 << bits) - 1, []
    for start, stop in weight.spans(width * (block if axis == 0 else 1)):
        values = weight.read(start, stop).astype(np.float32, copy=False).reshape(-1, width)
        if not np.isfinite(values).all():
            raise not_finite(view)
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
    return ShelvedGrid(shelf, scale, zero_point, low=low, high=high, axis=axis, block=block)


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
    gains, steps, nearest = [], np.empty_like(blocks), np.empty_like(blocks)
    for scale, zero_point in zip(scales, zero_points, strict=True):
        np.rint(np.divide(blocks, scale, out=steps), out=nearest)
        np.maximum(nearest, low - zero_point, out=nearest)
        np.minimum(nearest, high - zero_point, out=nearest)
        # For these integers, the least-squares scale, and how much of the block's energy it keeps.
        weighted = nearest if weights is None else nearest * weights.reshape(len(blocks), -1, 1)
        dot, power = (np.einsum("bio,bio->bo", each, weighted) for each in (steps, nearest))
        fit = np.divide(dot, power, out=np.ones_like(dot), where=power > 0)
        gains.append(dot * fit * np.square(scale / whole)[:, 0])
        scale[:, 0] *= fit
    best = np.argmax(gains, axis=0)[None]
    scale, zero_point = (np.take_along_axis(a[:, :, 0], best, 0)[0] for a in (scales, zero_points))
    return _storable(scale), zero_point.astype(np.int8 if low else np.uint8)


def _storable(scale: Array) -> Array:
    """Scales that FP16 holds exactly take half the bytes. Any other stays as it is."""
    fits = (scale >= _HALF.smallest_normal / 16) & (scale <= _HALF.max)
    return np.where(fits, scale.clip(0, _HALF.max).astype(np.float16).astype(np.float32), scale)

"""Orthogonal matrices that spread each channel evenly over a block of channels."""

from __future__ import annotations

import math
from functools import cache, lru_cache, reduce
from typing import NamedTuple

import numpy as np

from afe_onnx.ir.weight import Array, Weight

BLOCK = 64
_LEAST = 8  # channels; fewer are not worth a block of their own


@cache
def spreading(size: int) -> Array:
    """Hadamard's matrix, or the cosine transform for another size than a power of two.

    Its rows get random signs, so that equal channels do not add up in one place.
    """
    places = np.arange(size)
    if size & size - 1:
        matrix = np.cos(np.pi / size * np.outer(places + 0.5, places + 0.5)) * math.sqrt(2 / size)
    else:
        matrix = reduce(
            np.kron, [np.array([[1, 1], [1, -1]])] * (size.bit_length() - 1)
        ) / math.sqrt(size)
    signs = np.random.default_rng(size).choice([-1, 1], (size, 1))
    return np.asarray(matrix * signs, np.float32)


class Blocks(NamedTuple):
    """How a width is cut: `body` channels in blocks of `size`, and the rest as one more block."""

    size: int
    body: int
    rest: int

    @staticmethod
    def of(width: int) -> Blocks | None:
        """None for a width too small to gain."""
        size = next((size for size in (BLOCK, BLOCK // 2) if width % size == 0), BLOCK)
        rest = width % size
        rest += size if 0 < rest < _LEAST else 0
        return Blocks(size, width - rest, rest) if width >= _LEAST else None

    def apply(self, values: Array, axis: int = -1) -> Array:
        """A matrix with its first or its last axis rotated."""
        if axis != 0:
            body = values[:, : self.body].reshape(-1, self.size) @ spreading(self.size)
            parts = [body.reshape(len(values), self.body)]
            parts += [values[:, self.body :] @ spreading(self.rest)] if self.rest else []
            return np.concatenate(parts, axis=1) if self.rest else parts[0]
        body = spreading(self.size).T @ values[: self.body].reshape(-1, self.size, values.shape[1])
        body = body.reshape(self.body, values.shape[1])
        return (
            np.concatenate([body, spreading(self.rest).T @ values[self.body :]])
            if self.rest
            else body
        )


class RotatedWeight(Weight):
    """A matrix with one axis rotated, computed as it streams."""

    __slots__ = ("_axis", "_blocks", "_original")

    def __init__(self, original: Weight, axis: int, blocks: Blocks) -> None:
        super().__init__(original.element, original.shape)
        self._original, self._axis, self._blocks = original, axis, blocks

    def read(self, start: int, stop: int) -> Array:
        width, (size, body, rest) = self.shape[1], self._blocks
        first, last = start // width, -(-stop // width)
        if self._axis == 0:  # whole blocks of rows
            first = min(first // size * size, body)
            last = -(-last // size) * size if last <= body else body + rest
        return _rows(self, first, last)[start - first * width : stop - first * width]

    def rows(self, first: int, last: int) -> Array:
        """Some whole rows, or whole blocks of them, as a vector."""
        width, blocks = self.shape[1], self._blocks
        values = self._original.read(first * width, last * width).reshape(-1, width)
        if self._axis == 0:
            body = min(last, blocks.body) - first
            blocks = Blocks(blocks.size, body, last - first - body)
        return blocks.apply(values, self._axis).reshape(-1)


_rows = lru_cache(maxsize=2)(RotatedWeight.rows)  # a block of wide rows serves many chunks

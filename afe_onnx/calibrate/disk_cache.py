"""Arrays that grow with the model wait on disk: scales of blocks, and refined integers."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from onnx import helper

from afe_onnx.ir.grid import Grid
from afe_onnx.ir.precision import Precision
from afe_onnx.ir.weight import Array, Weight
from afe_onnx.runtime.execute.spool import Spool

Arrays = tuple[Array, ...]


class DiskCache:
    """Holds tuples of arrays in a file, and the last two that were read in memory."""

    def __init__(self) -> None:
        self._spool = Spool[Arrays]()
        self._read = lru_cache(maxsize=2)(self._spool.__getitem__)

    def __reduce__(self) -> tuple[Any, ...]:
        """A search sends it to other processes."""
        return _filled, (list(self._spool),)

    def put(self, *arrays: Array) -> int:
        """Store some arrays, and return their index."""
        return self._spool.append(arrays)

    def __getitem__(self, index: int) -> Arrays:
        return self._read(index)


def _filled(items: list[Arrays]) -> DiskCache:
    disk = DiskCache()
    for arrays in items:
        disk.put(*arrays)
    return disk


class CachedGrid(Grid):
    """A Grid whose scales and zero points are computed on first use, and read when asked for."""

    _stored: _Deferred

    def __init__(self, disk: DiskCache, compute: Callable[[], Arrays], **fields: int) -> None:
        vars(self).update(fields, _stored=_Deferred(disk, compute))

    @property
    def scale(self) -> Array:
        return self._stored.read()[0]

    @property
    def zero_point(self) -> Array:
        return self._stored.read()[1]


class _Deferred:
    """Arrays that go to the disk when they are first read."""

    def __init__(self, disk: DiskCache, source: Callable[[], Arrays] | int) -> None:
        self._disk, self._source = disk, source

    def __reduce__(self) -> tuple[Any, ...]:
        return _Deferred, (self._disk, self._index())

    def _index(self) -> int:
        if callable(source := self._source):
            self._source = source = self._disk.put(*source())
        return source

    def read(self) -> Arrays:
        return self._disk[self._index()]


class CachedWeight(Weight):
    """Integers that are read when they are asked for."""

    __slots__ = ("_disk", "_index")

    def __init__(self, disk: DiskCache, values: Array) -> None:
        element = Precision.FLOAT8.element if values.dtype.kind not in "iu" else None
        super().__init__(element or helper.np_dtype_to_tensor_dtype(values.dtype), values.shape)
        self._disk, self._index = disk, disk.put(values.reshape(-1))

    def read(self, start: int, stop: int) -> Array:
        return self._disk[self._index][0][start:stop]

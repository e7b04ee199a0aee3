"""Keep one item for each sample on disk, so that memory does not grow with the samples."""

from __future__ import annotations

import pickle
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import IO, Generic, TypeVar

from afe_onnx.ir.storage.scratch import explained_scratch

T = TypeVar("T")


class Spool(Generic[T]):
    """A list that threads can append to and read. Its file has no name, and so no litter."""

    def __init__(self, items: Iterable[T] = ()) -> None:
        with explained_scratch():
            self._file = tempfile.TemporaryFile(prefix="afe-")  # noqa: SIM115
        weakref.finalize(self, _discard, self._file)
        self._starts, self._lock = list[int](), threading.Lock()
        for item in items:
            self.append(item)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> T:
        with self._lock:
            self._file.seek(self._starts[index])
            item: T = pickle.load(self._file)
        return item

    def __iter__(self) -> Iterator[T]:
        return (self[index] for index in range(len(self)))

    def append(self, item: T) -> int:
        """Store an item, and return its index."""
        with self._lock, explained_scratch():
            self._starts.append(self._file.seek(0, 2))
            pickle.dump(item, self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()
            return len(self._starts) - 1


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # it tries again to write what a full disk has refused
        file.close()

"""Temporary folders. Each is locked while its run lives, so that a later run can clear it."""

from __future__ import annotations

import contextlib
import shutil
import sys
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path

if sys.platform != "win32":
    import fcntl

_PREFIX, _LOCK = "afe-scratch-", ".afe-lock"


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """A new folder, which is removed when the block ends."""
    clear_scratch()
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
    try:
        with (unnamed := folder / "lock").open("wb") as file:
            if _try_lock(file.fileno()):  # only a lock that is held gets the name that others try
                unnamed.rename(folder / _LOCK)
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@cache
def clear_scratch() -> None:
    """Remove the folders of runs that have ended, once in each process."""
    with contextlib.suppress(OSError):  # there is no temporary folder
        for lock in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{_LOCK}"):
            with contextlib.suppress(OSError), lock.open("rb") as file:
                if _try_lock(file.fileno()):
                    shutil.rmtree(lock.parent)


def _try_lock(descriptor: int) -> bool:
    with contextlib.suppress(OSError):  # it is held, or the file system has no locks
        if sys.platform != "win32":
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
    return False

"""Temporary folders, and the locks by which a run tells what a killed one has left."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from afe_onnx.errors import OutputError, first_line

# Locks on files and folders. They end with their process, so they show whether a run lives.

if sys.platform != "win32":
    import fcntl


@contextlib.contextmanager
def locked(path: Path, wait: bool = False) -> Iterator[bool]:
    """Lock a file or a folder for the block, and say whether that worked.

    It does not if the path is gone, if another run holds it, or if the system has no locks.
    """
    is_held = False
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            if sys.platform != "win32":
                descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_held = True
        yield is_held


# Temporary folders. Each is locked while its run lives, so that a later run can clear it.

_PREFIX, _LOCK = "afe-scratch-", ".afe-lock"


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """A new folder that only its owner can read, which is removed when the block ends."""
    clear_scratch()
    with contextlib.ExitStack() as stack:
        with explained_scratch():
            folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            (unnamed := folder / "lock").touch()
            if stack.enter_context(locked(unnamed)):  # only then may others find it, and try it
                unnamed.rename(folder / _LOCK)
        yield folder


@contextlib.contextmanager
def explained_scratch() -> Iterator[None]:
    """Turn a failure to write a temporary file into one line."""
    try:
        yield
    except OSError as error:
        raise OutputError(
            f"cannot write to the temporary folder: {first_line(error)};"
            " free some space there, set TMPDIR, or give fewer samples"
        ) from error


@cache
def clear_scratch() -> None:
    """Remove the folders of runs that have ended, once in each process."""
    with contextlib.suppress(OSError):  # there is no temporary folder
        for lock in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{_LOCK}"):
            with locked(lock) as is_abandoned:
                if is_abandoned:
                    shutil.rmtree(lock.parent, ignore_errors=True)

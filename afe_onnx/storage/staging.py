"""Files appear whole or not at all: each is written under a hidden name, and then renamed."""

from __future__ import annotations

import contextlib
import glob
import os
import secrets
import shutil
import sys
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from afe_onnx.errors import OutputError, first_line
from afe_onnx.storage.stream import write_pieces
from afe_onnx.storage.wire import Piece

if sys.platform != "win32":
    import fcntl

LOCK = "afe-files"  # in a folder that afe writes


def destination(path: Path) -> Path:
    """The file that a write to this path replaces. A symlink is followed, so that it stays."""
    return Path(os.path.realpath(path)) if os.path.islink(path) else path


def check_output(path: Path, inputs: Collection[Path]) -> None:
    """Refuse a path that cannot become an output, or that is an input."""
    with explained(path):
        if str(path) == "-":
            raise OutputError("afe writes no file to stdout; give a file's name in place of -")
        if path.is_dir():
            raise OutputError(f"cannot write {path}: it is a folder; give a file's name in it")
        if destination(path).is_symlink():
            raise OutputError(f"cannot write {path}: its links form a circle; give another name")
        if not destination(path).parent.is_dir():
            raise OutputError(f"cannot write {path}: its folder does not exist; create it first")
        if path.exists() and not path.is_file():
            raise OutputError(f"cannot write {path}: it is not a regular file; give a file's name")
        if path.exists() and any(other.exists() and path.samefile(other) for other in inputs):
            raise OutputError(
                f"{path} is an input, which afe never overwrites; choose another output"
            )


@contextlib.contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turn a failure to write into one line."""
    try:
        yield
    except (OSError, ValueError) as error:
        advice = "free some space, or choose another place"
        if isinstance(error, PermissionError | ValueError):
            advice = "choose another place"
        raise OutputError(f"cannot write {path}: {first_line(error)}; {advice}") from error


def hidden_name(path: Path, ending: str) -> Path:
    """A random hidden name beside `path`, which `clear_leftovers` can recognize."""
    return path.with_name(f"{_hidden_prefix(path)}{secrets.token_hex(4)}{ending}")


def _hidden_prefix(path: Path) -> str:
    return f".{path.name[:60]}.afe-"


def clear_leftovers(path: Path, ending: str) -> None:
    """Remove the hidden files that killed runs left. Those of a live run are locked, and stay."""
    for leftover in path.parent.glob(f"{glob.escape(_hidden_prefix(path))}{'?' * 8}{ending}"):
        with contextlib.suppress(OSError):
            if leftover.is_dir():
                with locked_folder(leftover):
                    shutil.rmtree(leftover)
                continue
            with leftover.open("rb") as file:
                _lock(file)
            leftover.unlink()


@contextlib.contextmanager
def locked_folder(folder: Path) -> Iterator[None]:
    """Hold a folder, so that no other run takes it for a leftover."""
    with (folder / LOCK).open("ab") as file:
        _lock(file)
        yield


@contextlib.contextmanager
def one_at_a_time(folder: Path) -> Iterator[None]:
    """Wait until no other run is renaming its outputs in a folder."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            if sys.platform != "win32":
                stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def _lock(file: BinaryIO) -> None:
    if sys.platform != "win32":
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


class Staging:
    """Writes hidden files, and then renames them. Leaving the `with` block removes the rest."""

    def __init__(self) -> None:
        self._files: dict[Path, BinaryIO] = {}

    def __enter__(self) -> Staging:
        return self

    def __exit__(self, *_: object) -> None:
        for hidden, file in self._files.items():
            with contextlib.suppress(OSError):
                file.close()
            hidden.unlink(missing_ok=True)

    def write(self, path: Path, pieces: Iterable[Piece]) -> Path:
        """Write the content of `path` to a hidden file of the same mode, and return that file."""
        hidden = hidden_name(path, ".tmp")
        with explained(path):
            clear_leftovers(path, ".tmp")
            self._files[hidden] = file = hidden.open("xb")
            with contextlib.suppress(OSError):  # some file systems have no locks
                _lock(file)
            with contextlib.suppress(OSError):  # there is nothing to replace, or no mode
                hidden.chmod(path.stat().st_mode & 0o777)
            write_pieces(pieces, file)
            file.flush()
        return hidden

    def publish(self, hidden: Path, path: Path) -> None:
        """Rename a hidden file to `path`, replacing any file there."""
        with explained(path), self._files[hidden] as file:
            if sys.platform == "win32":  # which cannot rename an open file
                file.close()
            os.replace(hidden, path)


def write_text(path: Path, text: str, inputs: Collection[Path] = ()) -> None:
    """Write a text file whole, or not at all."""
    check_output(path, inputs)
    path = destination(path)
    with Staging() as staging:
        staging.publish(staging.write(path, [text.encode(errors="backslashreplace")]), path)

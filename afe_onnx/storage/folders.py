"""Find the files of a folder, and write a new folder whole or not at all."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from afe_onnx.errors import ModelError, OutputError
from afe_onnx.storage.staging import LOCK, clear_leftovers, explained, hidden_name, locked_folder

MANIFEST = LOCK  # lists what afe wrote, so that it never replaces anything else


def files_in(folder: Path) -> list[Path]:
    """All files below a folder, relative to it. Links are followed, and hidden folders left out."""
    found, seen = list[Path](), set[str]()
    for parent, folders, names in os.walk(folder, followlinks=True):
        is_new = (real := os.path.realpath(parent)) not in seen
        seen.add(real)
        folders[:] = sorted(name for name in folders if is_new and not name.startswith("."))
        found += (Path(parent, name).relative_to(folder) for name in names if is_new)
    return sorted(found)


def models_below(folder: Path) -> list[Path]:
    """The .onnx files below a folder, relative to it."""
    paths = files_in(folder)
    if models := [p for p in paths if p.suffix.lower() == ".onnx" and not p.name.startswith(".")]:
        return models
    raise ModelError(f"{folder} holds no .onnx file; give a model, or a folder that has one")


@contextmanager
def staged_folder(path: Path, inputs: Collection[Path]) -> Iterator[Path]:
    """A hidden folder to fill, which takes the place of `path` if the block ends well."""
    path = Path(os.path.realpath(path))
    _check(path, inputs)
    staged, old = hidden_name(path, ".tmp"), hidden_name(path, ".old")
    clear_leftovers(path, ".tmp")
    try:
        with explained(path):
            staged.mkdir()
        with locked_folder(staged):
            yield staged
        _check(path, inputs)  # again, since a long time may have passed
        with explained(path):
            (staged / MANIFEST).write_text(json.dumps(_state(staged), indent=1) + "\n")
            if path.exists():
                path.rename(old)
            staged.rename(path)
    finally:
        if old.exists() and not path.exists():
            old.rename(path)
        for leftover in (staged, old):
            shutil.rmtree(leftover, ignore_errors=True)


def _check(path: Path, inputs: Collection[Path]) -> None:
    for other in (Path(os.path.realpath(each)) for each in inputs):
        if path.is_relative_to(other) or other.is_relative_to(path):
            raise OutputError(f"{path} overlaps the input {other}; choose a folder beside it")
    with explained(path):
        if not path.parent.is_dir():
            raise OutputError(f"cannot write {path}: its folder does not exist; create it first")
        if not path.exists():
            return
        if not path.is_dir():
            raise OutputError(f"{path} is a file, but the model is a folder; give a folder's name")
        manifest = path / MANIFEST
        written = json.loads(manifest.read_bytes()) if manifest.is_file() else {}
        foreign = [name for name, state in _state(path).items() if written.get(name) != state]
    if foreign:
        raise OutputError(
            f"{path} holds {foreign[0]}, which afe did not write; choose another folder"
        )


def _state(folder: Path) -> dict[str, list[int]]:
    """The size and the time of each file."""
    files = (p for p in sorted(folder.rglob("*")) if not p.is_dir() and p != folder / MANIFEST)
    return {
        p.relative_to(folder).as_posix(): [p.lstat().st_size, int(p.lstat().st_mtime)]
        for p in files
    }

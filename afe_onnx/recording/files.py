"""The files of a recording: a folder for each model, and in it a file for each sequence of runs."""

from __future__ import annotations

import hashlib
import json
import os
import random
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from afe_onnx.errors import DataError, OutputError, first_line
from afe_onnx.recording.hook.recorder import MODEL_FILE, SUFFIX

if TYPE_CHECKING:  # it imports onnx, which the recorded program would wait for
    from afe_onnx.ir.weight import Array

RECORDING_FORMAT = 1
MARK = "afe-recording.json"
_LONGEST_HEADER = 1 << 20
# The last two come from a header that claims an impossible size.
_OF_DAMAGE = (
    *(OSError, ValueError, LookupError, TypeError, AttributeError, EOFError),
    *(MemoryError, OverflowError),
)

Link = tuple[int, str]  # an earlier run of the sequence, and one of its outputs


class RecordedRun(NamedTuple):
    """Where each input of one run comes from: "new", "same" as last stored, or a Link."""

    inputs: dict[str, str | Link]
    offset: int  # of its new arrays in the file

    @property
    def links(self) -> dict[str, Link]:
        """The inputs that an earlier run has given."""
        return {name: s for name, s in self.inputs.items() if not isinstance(s, str)}


class RecordedModel(NamedTuple):
    """One model's part of a recording."""

    digest: str
    name: str
    files: list[Path]  # of its sequences, in the order in which they began


def is_recording(path: Path) -> bool:
    """Whether a path is the folder of a recording."""
    return (path / MARK).is_file()


def start(folder: Path) -> Path:
    """Make a folder a recording, unless it is one. Returns its absolute path."""
    try:
        if is_recording(folder):
            models_in(folder)  # which refuses a later format
        elif folder.exists() and any(folder.iterdir()):
            raise OutputError(f"{folder} is no recording, and is not empty; choose another folder")
        else:
            folder.mkdir(exist_ok=True)
            (folder / MARK).write_text(json.dumps({"format": RECORDING_FORMAT}) + "\n")
    except OSError as error:
        raise OutputError(
            f"cannot write {folder}: {first_line(error)}; choose another place"
        ) from error
    return folder.resolve()


def models_in(folder: Path) -> list[RecordedModel]:
    """The models that the recorded programs opened."""
    with damaged(folder):
        if (version := json.loads((folder / MARK).read_bytes())["format"]) != RECORDING_FORMAT:
            raise DataError(f"{folder} is a recording of format {version}; upgrade afe to read it")
        found = []
        for path in sorted(folder.glob(f"*/{MODEL_FILE}")):
            name = json.loads(path.read_bytes() or "{}").get("name", "a model")
            found.append(
                RecordedModel(path.parent.name, str(name), sorted(path.parent.glob(f"*{SUFFIX}")))
            )
    return found


def runs_in(path: Path) -> list[RecordedRun]:
    """The whole runs of a sequence. A program that was killed may have left half of a last one."""
    runs: list[RecordedRun] = []
    with damaged(path), path.open("rb") as file:
        size = path.stat().st_size
        while (line := file.readline(_LONGEST_HEADER)).endswith(b"\n"):
            header, offset = json.loads(line), file.tell()
            if not offset <= offset + header["bytes"] <= size:
                break
            inputs = {
                n: s if s in ("new", "same") else (int(s[0]), str(s[1]))
                for n, s in header["inputs"].items()
            }
            runs.append(RecordedRun(inputs, offset))
            file.seek(header["bytes"], os.SEEK_CUR)
    return runs


def new_arrays(path: Path, run: RecordedRun) -> dict[str, Array]:
    """The arrays that are stored with a run."""
    with damaged(path), path.open("rb") as file:
        file.seek(run.offset)
        names = (name for name, source in run.inputs.items() if source == "new")
        return {name: np.lib.format.read_array(file, allow_pickle=False) for name in names}


def thin_out(folder: Path, keep: int) -> None:
    """Bring a recording under its limit, which each process could only apply to its own runs.

    Equal sequences go too: a copy among the unseen samples would flatter the verdict.
    """
    for model in models_in(folder):
        branches: dict[str, dict[bytes, Path]] = {}
        for path in model.files:
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").digest()
            if (
                branches.setdefault(path.stem.rpartition("-")[2], {}).setdefault(digest, path)
                is not path
            ):
                path.unlink()
        for _, *later in (list(paths.values()) for paths in branches.values()):
            for path in random.Random(0).sample(later, max(len(later) + 1 - keep, 0)):
                path.unlink()


@contextmanager
def damaged(path: Path) -> Iterator[None]:
    """Turn whatever a damaged recording raises into one line."""
    try:
        yield
    except _OF_DAMAGE as error:
        raise DataError(
            f"the recording {path} is damaged ({first_line(error)}); record it again"
        ) from error

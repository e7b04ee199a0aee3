"""Read a text file, however an editor or a spreadsheet saved it."""

import json
import os
from pathlib import Path
from typing import Any

from afe_onnx.errors import AfeError, first_line
from afe_onnx.ir.storage.access import note_inputs

_OWN_FILES = Path(__file__).parents[2]
_UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_SHORT = 16  # bytes, below which chardet does not consider UTF-16
_MOST_CONFIG_BYTES = 64 << 20


def read_text(path: Path, max_bytes: int, refusal: type[AfeError], is_prose: bool = False) -> str:
    """A file's text, with a line feed between its lines. Any failure raises `refusal`.

    Names may be in Windows-1252, since one that is misread matches nothing. Prose must be in
    Unicode: nothing tells Windows' code pages apart, and nothing would show the mistake.
    """
    note_inputs([path])
    data = bytearray()
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size  # 0 for a pipe, which is measured as it is read
            while size <= max_bytes and (chunk := file.read(1 << 20)):
                data += chunk
                size = len(data)
    except (OSError, ValueError) as error:
        raise refusal(f"cannot read {path}: {first_line(error)}; check the path") from error
    if size > max_bytes:
        raise refusal(f"{path} is larger than {max_bytes >> 20} MiB; is it the right file?")
    try:
        is_own = path.parent == _OWN_FILES / "targets"
        text = data.decode() if is_own else _decoded(data.removesuffix(b"\x1a"), is_prose)
    except UnicodeError as error:
        raise refusal(
            f"{path} is not a text file in an encoding that afe can be sure of; save it as UTF-8"
        ) from error
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text.replace("\n\ufeff", "\n").lstrip("\ufeff")


def read_config(path: Path, refusal: type[AfeError]) -> dict[str, Any]:
    """A JSON object that comes with a model, such as its config.json."""
    try:
        return {**json.loads(read_text(path, _MOST_CONFIG_BYTES, refusal))}
    except (ValueError, TypeError, RecursionError) as error:
        raise refusal(f"{path} is no JSON object ({error}); download it again") from error


def _decoded(data: bytearray, is_prose: bool) -> str:
    import chardet  # a run with built-in files alone never needs it

    sample = data * _SHORT if len(data) < _SHORT else data
    encoding = chardet.detect(
        sample,
        max_bytes=len(sample) + 1,
        include_encodings=_UNICODE if is_prose else [*_UNICODE, "cp1252"],
        no_match_encoding="utf-8",
    )["encoding"]
    if encoding is None or "\0" in (text := data.decode(encoding)):
        raise UnicodeError("it holds binary data")
    return text

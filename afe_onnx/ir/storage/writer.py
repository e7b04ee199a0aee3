"""Save a model, its external data and the files beside it."""

from __future__ import annotations

import os
import shutil
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path

from onnx import ModelProto

from afe_onnx.errors import OutputError, first_line
from afe_onnx.ir.model import Model
from afe_onnx.ir.storage.access import check_output, destination, explained, one_run, real
from afe_onnx.ir.storage.scratch import locked
from afe_onnx.ir.storage.staging import Staging, clear_leftovers, hidden_name
from afe_onnx.ir.storage.stream import external_pieces, inline_pieces
from afe_onnx.ir.storage.wire import Piece, length_of

MAX_INLINE_BYTES = (1 << 31) - (1 << 20)  # protobuf's limit, less a margin
# A file of afe's ends with this, and then with its true IR version. Protobuf keeps a field's last
# value, so no reader sees a difference, and any tool that saves the model again drops the stamp.
_STAMP = ModelProto(ir_version=0xAFE_AFE_AFE).SerializeToString()

Texts = Collection[tuple[Path, str | bytes]]


def is_own_model(path: Path) -> bool:
    """Whether afe has written this model, and no other tool has saved it since."""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - 2 * len(_STAMP), 0))
        return _STAMP in file.read()


def save(
    model: Model,
    path: Path,
    sidecars: Texts = (),
    *,
    texts: Texts = (),
    sources: Collection[Path] = (),
    data_files: Mapping[str, int] | None = None,
) -> list[Path]:
    """Write a model, its sidecars and other texts, and return their paths.

    All are complete before the first is renamed, so a failure leaves no partial file. All are as
    private as the model's own files and `sources`. `data_files` names new files for the weights,
    each with its share of them.
    """
    own, pieces, sources = destination(path), inline_pieces(model), {*model.files, *sources}
    if not data_files and length_of(pieces) > MAX_INLINE_BYTES:
        data_files = {f"{own.name}.data": 1}
    data: dict[Path, list[Piece]] = {}
    if data_files:
        pieces, by_name = external_pieces(model, data_files)
        data = {own.parent / name: each for name, each in by_name.items()}
    beside = [(each, t.encode() if isinstance(t, str) else t) for each, t in (*sidecars, *texts)]
    paths = [path, *data, *(each for each, _ in beside)]
    _check(paths, sources)
    with Staging(paths, sources) as staging:
        hidden_texts = {staging.write(destination(each), [text]): each for each, text in beside}
        hidden_data = {staging.write(each, content): each for each, content in data.items()}
        hidden_model = staging.write(own, _stamped(model, pieces))
        with locked(own.parent, wait=True):  # so that all of the files come from one run
            _check_strays(own, dict.fromkeys(data) | dict(beside[: len(sidecars)]))
            for hidden, each in hidden_data.items():
                _publish_data(staging, model, own, hidden, each)
            staging.publish(hidden_model, own)
            for hidden, each in hidden_texts.items():
                staging.publish(hidden, destination(each))
            staging.close()  # its locks would keep the interim data
            clear_leftovers(own, ".data")
    return paths


def file_size(model: Model) -> int:
    """That of a model that is saved as one file."""
    return length_of(_stamped(model, inline_pieces(model)))


def _stamped(model: Model, pieces: list[Piece]) -> list[Piece]:
    version = ModelProto(ir_version=model.unpacked[0].ir_version)
    return [*pieces, _STAMP + version.SerializeToString()]


def _check(paths: list[Path], sources: Collection[Path]) -> None:
    with one_run(sources):
        for each in paths:
            check_output(each)
    ((doubled, count),) = Counter(map(real, paths)).most_common(1)
    if count > 1:
        raise OutputError(f"two outputs would both be {doubled}; give them different names")


def _check_strays(model: Path, companions: Mapping[Path, bytes | None]) -> None:
    """A model's data and sidecars go with it. Without that model, they belong to another one."""
    if model.exists():
        return
    for path, content in companions.items():
        with explained(path):
            if path.exists() and (content is None or path.read_bytes() != content):
                raise OutputError(
                    f"{model} needs the name {path}, which another file has;"
                    " move that away, or choose another output"
                )


def _publish_data(
    staging: Staging, model: Model, path: Path, hidden_data: Path, data_path: Path
) -> None:
    """Wherever the process is killed, `path` is a whole model: the earlier one or the new one."""
    if not data_path.exists():
        staging.publish(hidden_data, data_path)
        return
    # The earlier model needs its data file until it is replaced. So an interim model, whose data
    # has another name, replaces it first.
    interim = hidden_name(path, ".data")
    pieces, _ = external_pieces(model, {interim.name: 1})
    interim_model = staging.write(path, _stamped(model, pieces))
    staging.publish(hidden_data, interim)
    staging.publish(interim_model, path)
    try:
        data_path.unlink()
        try:
            os.link(interim, data_path)
        except OSError:  # a file system without hard links
            shutil.copy(interim, data_path)
    except OSError as error:
        raise OutputError(
            f"cannot write {data_path}: {first_line(error)};"
            f" {path} is whole, and uses {interim.name}"
        ) from error

"""Save a model, its external data and the files beside it."""

from __future__ import annotations

import os
import shutil
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from afe_onnx.errors import OutputError, first_line
from afe_onnx.ir.model import Model
from afe_onnx.storage.staging import (
    Staging,
    check_output,
    clear_leftovers,
    destination,
    hidden_name,
    one_at_a_time,
)
from afe_onnx.storage.stream import external_pieces, inline_pieces
from afe_onnx.storage.wire import length_of

MAX_INLINE_BYTES = (1 << 31) - (1 << 20)  # protobuf's limit, less a margin


def save(
    model: Model,
    path: Path,
    texts: Collection[tuple[Path, str | bytes]] = (),
    inputs: Collection[Path] = (),
    external: bool = False,
) -> list[Path]:
    """Write a model and some other files, and return their paths.

    All are complete on disk before the first is renamed, so a failure leaves no partial file.
    """
    pieces = inline_pieces(model)
    external = external or length_of(pieces) > MAX_INLINE_BYTES
    real = destination(path)
    data_path = real.parent / f"{real.name}.data"
    paths = [path, *[data_path] * external, *(each for each, _ in texts)]
    for each in paths:
        check_output(each, [*model.files, *inputs])
    ((doubled, count),) = Counter(each.resolve() for each in paths).most_common(1)
    if count > 1:
        raise OutputError(f"two outputs would both be {doubled}; give them different names")
    with Staging() as staging:
        beside = {
            staging.write(
                destination(each), [text.encode() if isinstance(text, str) else text]
            ): each
            for each, text in texts
        }
        if external:
            pieces, data = external_pieces(model, data_path.name)
            hidden_data = staging.write(data_path, data)
        hidden_model = staging.write(real, pieces)
        with one_at_a_time(real.parent):  # so that all of the files come from one run
            if external:
                _publish_data(staging, model, real, hidden_data, data_path)
            staging.publish(hidden_model, real)
            for hidden, each in beside.items():
                staging.publish(hidden, destination(each))
            clear_leftovers(real, ".data")
    return paths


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
    interim_model = staging.write(path, external_pieces(model, interim.name)[0])
    staging.publish(hidden_data, interim)
    staging.publish(interim_model, path)
    try:
        data_path.unlink()
        try:
            os.link(interim, data_path)
        except OSError:  # a file system without hard links
            shutil.copyfile(interim, data_path)
    except OSError as error:
        raise OutputError(
            f"cannot write {data_path}: {first_line(error)};"
            f" {path} is whole, and uses {interim.name}"
        ) from error

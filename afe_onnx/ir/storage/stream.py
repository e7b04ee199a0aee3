"""Serialize a Model without holding its weights in memory."""

from __future__ import annotations

import contextlib
import heapq
import io
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import BinaryIO

from google.protobuf.message import Message
from onnx import ModelProto, TensorProto

from afe_onnx.ir.model import Model, clear_values, copy_except
from afe_onnx.ir.storage import wire
from afe_onnx.ir.storage.wire import FileSource, StoredWeight
from afe_onnx.ir.weight import Array, ComputedWeight, Weight

_RAW_DATA = wire.tag(TensorProto.RAW_DATA_FIELD_NUMBER)
_ALIGNMENT = 4096  # lets a runtime map external data into memory
_COPY_BYTES = 1 << 22
_THREADS = min(os.cpu_count() or 1, 4)
_WORTH_A_THREAD = 1 << 16  # values
_NEVER = 1 << 62


def inline_pieces(model: Model) -> list[wire.Piece]:
    """The bytes and the Weights that, written in order, make the model as one file."""

    def inline(tensor: TensorProto, weight: Weight) -> list[wire.Piece]:
        return [tensor.SerializeToString() + wire.header(_RAW_DATA, weight.nbytes), weight]

    return _spliced(model, inline)


def external_pieces(
    model: Model, shares: Mapping[str, int]
) -> tuple[list[wire.Piece], dict[str, list[wire.Piece]]]:
    """The pieces of the model's file, and those of each data file, which gets about its share."""
    data: dict[str, list[wire.Piece]] = {location: [] for location in shares}
    emptiest = sorted((0.0, location, 0) for location in shares)  # a heap, by how full each is

    def refer(tensor: TensorProto, weight: Weight) -> list[wire.Piece]:
        _, location, end = emptiest[0]
        padding = -end % (_ALIGNMENT if weight.nbytes > _ALIGNMENT * 16 else 64)
        data[location].extend((bytes(padding), weight))
        tensor.data_location = TensorProto.EXTERNAL
        entries = {"location": location, "offset": end + padding, "length": weight.nbytes}
        for key, value in entries.items():
            tensor.external_data.add(key=key, value=str(value))
        end += padding + weight.nbytes
        heapq.heapreplace(emptiest, (end / max(shares[location], 1), location, end))
        return [tensor.SerializeToString()]

    return _spliced(model, refer), data


def _spliced(
    model: Model, place: Callable[[TensorProto, Weight], list[wire.Piece]]
) -> list[wire.Piece]:
    skeleton = _serialized(*model.unpacked)
    if not model.weights:
        return [skeleton]

    def replace(start: int, end: int) -> list[wire.Piece]:
        tensor = TensorProto.FromString(skeleton[start:end])
        if tensor.data_location != TensorProto.EXTERNAL:
            return [skeleton[start:end]]
        weight = model.weight_in(tensor)
        clear_values(tensor)
        return place(tensor, weight)

    return wire.Wire(io.BytesIO(skeleton), len(skeleton)).splice(replace, _NEVER)


def _serialized(proto: ModelProto, nodes: list[bytes]) -> bytes:
    if not nodes:
        return proto.SerializeToString()
    graph = [*nodes, proto.graph.SerializeToString()]
    header = wire.header(wire.tag(ModelProto.GRAPH_FIELD_NUMBER), sum(map(len, graph)))
    return b"".join(
        [copy_except(proto, ModelProto(), ["graph"]).SerializeToString(), header, *graph]
    )


def write_pieces(pieces: Iterable[wire.Piece], file: BinaryIO) -> None:
    """Write pieces to a file. Other threads read and convert a few chunks ahead."""
    ahead: deque[bytes | Future[Array] | Array] = deque()

    def drain(keep: int) -> None:
        while len(ahead) > keep:
            item = ahead.popleft()
            if isinstance(item, bytes):
                file.write(item)
            else:
                values = item.result() if isinstance(item, Future) else item
                file.write(values.data)

    with ThreadPoolExecutor(_THREADS) as pool:
        for piece in pieces:
            if isinstance(piece, bytes):
                ahead.append(piece)
            elif isinstance(piece, StoredWeight):
                drain(0)
                _copy(piece, file)
            elif isinstance(piece, ComputedWeight):  # which each chunk's thread would compute
                ahead.append(pool.submit(piece.packed, 0, piece.size))
                drain(_THREADS)
            else:
                for span in piece.spans():
                    is_heavy = piece.size >= _WORTH_A_THREAD
                    ahead.append(
                        pool.submit(piece.packed, *span) if is_heavy else piece.packed(*span)
                    )
                    drain(4 * _THREADS)
        drain(0)


def _copy(weight: StoredWeight, file: BinaryIO) -> None:
    done = _copy_in_kernel(weight, file) if weight.nbytes >= _WORTH_A_THREAD else 0
    for start in range(done, weight.nbytes, _COPY_BYTES):
        file.write(weight.read_bytes(start, min(start + _COPY_BYTES, weight.nbytes)).data)


def _copy_in_kernel(weight: StoredWeight, file: BinaryIO) -> int:
    """Copy a weight from file to file inside the kernel, and return how many bytes it moved.

    An error only ends the attempt: the caller copies the rest, and reports it if it persists.
    """
    done = 0
    if hasattr(os, "copy_file_range") and isinstance(weight.source, FileSource):
        file.flush()
        with weight.source.open() as source, contextlib.suppress(OSError):
            while done < weight.nbytes:
                count = min(weight.nbytes - done, 16 * _COPY_BYTES)
                moved = os.copy_file_range(
                    source.fileno(), file.fileno(), count, weight.offset + done
                )
                if not moved:
                    break
                done += moved
        file.seek(0, os.SEEK_END)
    return done


def to_proto(model: Model) -> ModelProto:
    """The model with its weights.

    It is filled in tensor by tensor, since protobuf cannot parse 2 GiB at once.
    """
    proto = ModelProto()
    proto.CopyFrom(model.proto)
    if not model.weights:
        return proto
    for tensor in _tensors(proto):
        if tensor.data_location == TensorProto.EXTERNAL:
            buffer = io.BytesIO()
            write_pieces([model.weight_in(tensor)], buffer)
            clear_values(tensor)
            tensor.raw_data = buffer.getvalue()
    return proto


def _tensors(message: Message) -> Iterator[TensorProto]:
    if isinstance(message, TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type and field.message_type.name != "ValueInfoProto":
            for inner in [value] if isinstance(value, Message) else value:
                yield from _tensors(inner)

"""A model as a weightless protobuf, whose large tensors are stubs that point to Weights."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np
from google.protobuf.message import Message
from onnx import ModelProto, TensorProto, numpy_helper

from afe_onnx.ir.weight import Array, Weight, bits_of, dtype_of, unpacked

LARGE_BYTES = 1024  # smaller tensors stay in the protobuf, where shape inference can read them
_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)

M = TypeVar("M", bound=Message)


class InlineWeight(Weight):
    """A weight whose values are in the protobuf itself."""

    __slots__ = ("proto",)

    def __init__(self, proto: TensorProto) -> None:
        super().__init__(proto.data_type, proto.dims[:])
        self.proto = proto

    def read(self, start: int, stop: int) -> Array:
        if raw := self.proto.raw_data:
            if bits_of(self.element) >= 8:
                return np.frombuffer(raw, dtype_of(self.element))[start:stop]
            packed = np.frombuffer(raw, np.uint8)
            return unpacked(self.element, lambda first, last: packed[first:last], start, stop)
        if self.element in _HALVES:
            bits = np.array(self.proto.int32_data[start:stop]).astype(np.uint16)
            return bits.view(dtype_of(self.element))
        return numpy_helper.to_array(self.proto).reshape(-1)[start:stop]


@dataclass
class Model:
    """A protobuf without its large tensors, and the Weights that stand for those."""

    proto: ModelProto
    weights: list[Weight] = field(default_factory=list)
    files: frozenset[Path] = frozenset()  # what it was read from, and so must never be written

    @property
    def metadata(self) -> dict[str, str]:
        """The model's own metadata entries, by key."""
        return {entry.key: entry.value for entry in self.proto.metadata_props}

    @property
    def unpacked(self) -> tuple[ModelProto, list[bytes]]:
        """The protobuf as it is now, and any nodes that it still lacks, as a graph's bytes."""
        return self.proto, []

    def weight_in(self, tensor: TensorProto) -> Weight:
        """The values of one of this model's TensorProtos, whether it is a stub or not."""
        if tensor.data_location == TensorProto.EXTERNAL:
            return self.weights[int(tensor.external_data[0].value[1:])]
        return InlineWeight(tensor)

    def put(self, weight: Weight, tensor: TensorProto) -> None:
        """Make `weight` the content of `tensor`, which keeps its name and description."""
        if isinstance(weight, InlineWeight):
            name = tensor.name
            tensor.CopyFrom(weight.proto)
            tensor.name = name
            return
        clear_values(tensor)
        tensor.data_type = weight.element
        if tuple(tensor.dims[:]) != weight.shape:
            tensor.dims[:] = weight.shape
        if weight.nbytes < LARGE_BYTES:
            tensor.raw_data = weight.packed(0, weight.size).tobytes()
            return
        # onnx's checker does not look for external data whose location starts with "#".
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=f"#{len(self.weights)}")
        self.weights.append(weight)


class PackedModel(Model):
    """A model whose main graph's nodes are held as bytes, in a fifth of the room.

    It can be saved as it is. They join the protobuf when that is asked for.
    """

    def __init__(self, rest: Model, nodes: list[bytes]) -> None:
        self._rest, self._nodes, self.weights, self.files = rest, nodes, rest.weights, rest.files

    @cached_property
    def proto(self) -> ModelProto:  # type: ignore[override]
        while self._nodes:
            self._rest.proto.graph.MergeFromString(self._nodes.pop(0))
        return self._rest.proto

    @property
    def metadata(self) -> dict[str, str]:
        return self._rest.metadata

    @property
    def unpacked(self) -> tuple[ModelProto, list[bytes]]:
        return self._rest.proto, self._nodes


def clear_values(tensor: TensorProto) -> None:
    """Remove a tensor's values, or its reference to external data."""
    tensor.ClearField("raw_data")
    tensor.ClearField("float_data")
    tensor.ClearField("int32_data")
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def copy_except(source: M, destination: M, skipped: Container[str]) -> M:
    """Copy all fields but those named in `skipped`, and return `destination`."""
    for descriptor, value in source.ListFields():
        if descriptor.name in skipped:
            continue
        if isinstance(value, bytes) and descriptor.type == descriptor.TYPE_STRING:
            setattr(destination, descriptor.name, value.decode(errors="replace"))  # not UTF-8
        elif isinstance(value, str | bytes | int | float):
            setattr(destination, descriptor.name, value)
        else:
            getattr(destination, descriptor.name).MergeFrom(value)
    return destination

"""Types, spelled as operator schemas spell them: "tensor(float)", "seq(tensor(int64))"."""

import re
from collections.abc import Sequence
from functools import cache

from onnx import TensorProto, TypeProto

from afe_onnx.ir.precision import Precision

UNKNOWN = ""
FLOAT32 = "tensor(float)"

_NAMES = {number: name.lower() for name, number in TensorProto.DataType.items() if number}
_NUMBERS = {name: number for number, name in _NAMES.items()}
_CONTAINERS = {"sequence_type": "seq", "optional_type": "optional"}
_FLOATS = {p.element: p for p in Precision if not p.has_grid}
_TENSOR = re.compile(r"((?:seq\(|optional\()*tensor\()(\w+)(\)+)")


@cache
def tensor_type(element: int) -> str:
    """The type of a tensor of this element type, or UNKNOWN."""
    return f"tensor({_NAMES[element]})" if element in _NAMES else UNKNOWN


@cache
def element_of(spelling: str) -> int:
    """The element type of a tensor, or of the tensors in a sequence or an optional; else 0."""
    match = _TENSOR.fullmatch(spelling)
    return _NUMBERS.get(match[2], 0) if match else 0


@cache
def precision_of(spelling: str) -> Precision | None:
    """The float precision that a type holds. Doubles have none, so they are left alone."""
    return _FLOATS.get(element_of(spelling))


@cache
def with_precision(spelling: str, precision: Precision) -> str:
    """The same type, with elements of another precision."""
    return _TENSOR.sub(rf"\g<1>{_NAMES[precision.element]}\g<3>", spelling)


def spell(proto: TypeProto) -> str:
    """A TypeProto as text. A map or a sparse tensor is "other"."""
    kind = proto.WhichOneof("value")
    if kind == "tensor_type":
        return tensor_type(proto.tensor_type.elem_type)
    if kind in _CONTAINERS:
        inner = spell(getattr(proto, kind).elem_type)
        return inner and f"{_CONTAINERS[kind]}({inner})"
    return "other" if kind else UNKNOWN


def shapeless_proto(spelling: str) -> TypeProto:
    """The TypeProto of a type, without a shape."""
    proto = inner = TypeProto()
    for word in spelling.split("("):
        for kind, name in _CONTAINERS.items():
            if word == name:
                inner = getattr(inner, kind).elem_type
    inner.tensor_type.elem_type = element_of(spelling)
    return proto


def set_element(proto: TypeProto, element: int) -> None:
    """Change the element type of a tensor, or of the tensors in a sequence or an optional."""
    while (kind := proto.WhichOneof("value")) in _CONTAINERS:
        proto = getattr(proto, kind).elem_type
    if kind == "tensor_type":
        proto.tensor_type.elem_type = element


def set_shape(proto: TypeProto, dims: Sequence[int | None]) -> None:
    """Change a tensor's shape. Where `dims` has None, a declared size stays if the rank does."""
    if proto.WhichOneof("value") != "tensor_type":
        return
    shape = proto.tensor_type.shape
    shape.SetInParent()
    if len(shape.dim) != len(dims):
        del shape.dim[:]
        for _ in dims:
            shape.dim.add()
    for dim, size in zip(shape.dim, dims, strict=True):
        if size is not None:
            dim.dim_value = size

"""The precisions, with one row of facts for each."""

from __future__ import annotations

from enum import StrEnum
from functools import cache, cached_property
from typing import NamedTuple

from onnx import TensorProto


class Precision(StrEnum):
    """The number type of a tensor, or the types that a layer computes with.

    Only a layer can be W8A16: it has 8-bit weights and 16-bit activations.
    """

    INT4 = "int4"
    INT8 = "int8"
    FLOAT8 = "float8"  # E4M3
    W8A16 = "w8a16"
    INT16 = "int16"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FLOAT32 = "float32"

    @cached_property
    def bits(self) -> int:
        """The width of a value; for w8a16, of an activation."""
        return _FACTS[self].bits

    @cached_property
    def is_integer(self) -> bool:
        """Whether it is an integer precision."""
        return _FACTS[self].smallest == 1

    @cached_property
    def has_grid(self) -> bool:
        """Whether its values need a scale: those of an integer type, and of an 8-bit float."""
        return bool(_FACTS[self].opset)

    @cached_property
    def is_half(self) -> bool:
        """Whether it is a 16-bit float."""
        return self in (Precision.FLOAT16, Precision.BFLOAT16)

    @cached_property
    def activations(self) -> Precision:
        """The type of the activations of a layer at this precision."""
        return Precision.INT16 if self is Precision.W8A16 else self

    @cached_property
    def weights(self) -> Precision:
        """The type of the weights of a layer at this precision."""
        return Precision.INT8 if self is Precision.W8A16 else self

    @cached_property
    def element(self) -> int:
        """The ONNX element type."""
        return _FACTS[self].element

    @cached_property
    def largest(self) -> float:
        """The greatest finite value."""
        return _FACTS[self].largest

    @cached_property
    def smallest(self) -> float:
        """The least positive value with full accuracy; devices may flush what lies below."""
        return _FACTS[self].smallest

    @cached_property
    def unsigned_element(self) -> int:
        """The ONNX type of its integers where none is negative."""
        return _FACTS[self].unsigned

    @cached_property
    def steps(self) -> int:
        """How many steps lie between its least and its greatest integer."""
        return (1 << self.bits) - 1

    @cached_property
    def needs_blocks(self) -> bool:
        """Whether it is so coarse that it serves weights alone, with a scale for each block."""
        return self.bits < 8

    @cached_property
    def opset(self) -> int:
        """The first opset in which DequantizeLinear reads it; 0 if none does."""
        return _FACTS[self].opset

    @staticmethod
    @cache
    def integer(bits: int, in_blocks: bool = False) -> Precision:
        """The narrowest integer type with room for so many bits, or else the widest."""
        types = [p for p in Precision if p.is_integer and p is p.activations]
        fitting = (p for p in types if p.bits >= bits and (in_blocks or not p.needs_blocks))
        return next(fitting, types[-1])


class _Facts(NamedTuple):
    element: int
    bits: int
    largest: float
    smallest: float
    unsigned: int = 0
    opset: int = 0


_FACTS = {
    Precision.INT4: _Facts(TensorProto.INT4, 4, 7, 1, TensorProto.UINT4, 21),
    Precision.INT8: _Facts(TensorProto.INT8, 8, 127, 1, TensorProto.UINT8, 10),
    Precision.FLOAT8: _Facts(TensorProto.FLOAT8E4M3FN, 8, 448, 2.0**-6, opset=19),
    Precision.W8A16: _Facts(TensorProto.INT16, 16, 32767, 1, TensorProto.UINT16, 21),
    Precision.INT16: _Facts(TensorProto.INT16, 16, 32767, 1, TensorProto.UINT16, 21),
    Precision.BFLOAT16: _Facts(TensorProto.BFLOAT16, 16, (2 - 2**-7) * 2.0**127, 2.0**-126),
    Precision.FLOAT16: _Facts(TensorProto.FLOAT16, 16, 65504, 2.0**-14),
    Precision.FLOAT32: _Facts(TensorProto.FLOAT, 32, (2 - 2**-23) * 2.0**127, 2.0**-126),
}

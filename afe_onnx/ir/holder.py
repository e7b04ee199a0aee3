"""Holders: the quantizer nodes in a model that Sony's MCT has exported."""

from __future__ import annotations

from dataclasses import dataclass

from afe_onnx.ir.precision import Precision
from afe_onnx.ir.weight import Weight

MCT_DOMAIN = "mct_quantizers"
HOLDER_SUFFIX = "_activation_holder_quantizer"

Bound = float | Weight


@dataclass(slots=True)
class Holder:
    """The parameters of one holder, which rounds an activation or a weight."""

    layer: str  # what MCT calls the layer that it belongs to
    holds_weight: bool
    bits: int
    limits: tuple[Bound, ...]  # a threshold, or the ends of a range
    signed: bool = True
    axis: int | None = None
    table: Weight | None = None
    table_bits: int = 8

    @property
    def names(self) -> tuple[str, str]:
        """The names by which a promote list may call it."""
        return self.layer, self.layer + HOLDER_SUFFIX

    @property
    def precision(self) -> Precision:
        """The integer precision that has room for its bits."""
        return Precision.INT16 if self.bits > 8 else Precision.INT8

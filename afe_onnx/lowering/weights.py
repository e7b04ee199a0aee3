"""Weights that are dequantized for a float product, in the form that becomes MatMulNBits."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import TensorProto

from afe_onnx.analysis.linear import Linear
from afe_onnx.analysis.ops import OPS
from afe_onnx.analysis.quantized import DEQUANTIZED
from afe_onnx.ir.constants import View
from afe_onnx.ir.graph import Node, Tensor
from afe_onnx.ir.grid import Grid
from afe_onnx.ir.rewrite import Rewrite
from afe_onnx.ir.types import element_of
from afe_onnx.ir.weight import Array, ComputedWeight, Weight, dtype_of, transposed


@dataclass
class FloatProducts:
    """Writes each weight as inputs by outputs, with no other reader: onnxruntime fuses no other."""

    rewrite: Rewrite
    tables: dict[tuple[Grid, Node | None], str] = field(default_factory=dict)  # by grid and owner
    _last: dict[tuple[object, ...], list[str]] = field(default_factory=dict)

    def write(self, layer: Linear, weight: Weight, grid: Grid) -> None:
        """Give a MatMul or a Gemm its weight."""
        node, view = layer.node, layer.view
        rewrite, name = self.rewrite, view.tensor.name
        anchor = Tensor(name, node.scope)
        is_flipped = layer.stored_axes.inputs == 1
        key = weight, grid, is_flipped, node.scope
        if key in self._last:
            # The optimizer folds each Transpose into a copy; a chain, since it would merge twins.
            inputs = [
                self._copy(anchor, each, grid, index) for index, each in enumerate(self._last[key])
            ]
        else:
            inputs = self._stored(anchor, view, weight, grid, is_flipped)
        self._last[key] = inputs
        layout: dict[str, Any] = (
            {"axis": 0, "block_size": grid.block} if grid.block else {"axis": 1}
        )
        output = name + DEQUANTIZED
        rewrite.rewire(
            (node, 1), rewrite.insert(anchor, "DequantizeLinear", inputs, output, **layout)
        )
        if layer.axes.inputs == 1:
            rewrite.drop_attributes(node, OPS[node.op].slots[1].flipped_by)

    def _copy(self, anchor: Tensor, source: str, grid: Grid, index: int) -> str:
        perm = [0, 1] if grid.block or index == 0 else [0]
        return self.rewrite.insert(anchor, "Transpose", [source], f"{source}_copy", perm=perm)

    def _stored(
        self, anchor: Tensor, view: View, weight: Weight, grid: Grid, is_flipped: bool
    ) -> list[str]:
        rewrite, name, element = self.rewrite, anchor.name, element_of(view.tensor.type)

        def store(role: str, values: Weight) -> str:
            values = transposed(values, (1, 0)) if is_flipped and len(values.shape) == 2 else values
            return rewrite.add_weight(f"{name}_{role}", values, anchor.scope)

        if table := self.tables.get((grid, anchor.scope.owner)):
            perm = [1, 0] if is_flipped else [0, 1]
            steps = rewrite.insert(anchor, "Transpose", [table], f"{name}_transposed", perm=perm)
        else:
            steps = store("quantized", grid.quantized(weight))
        shape = grid.scale.shape
        is_half = bool(grid.block) and _is_half(grid.scale)
        kept = TensorProto.FLOAT16 if is_half else element
        scale = store(
            "scale", ComputedWeight(kept, shape, lambda: grid.scale.astype(dtype_of(kept)))
        )
        if kept != element:
            scale = rewrite.insert(anchor, "Cast", [scale], f"{name}_wide_scale", to=element)
        if not grid.zero_point.any() and grid.low < 0:
            return [steps, scale]
        zero_point = ComputedWeight(grid.element, shape, lambda: grid.zero_point.astype(grid.dtype))
        return [steps, scale, store("zero_point", zero_point)]


def _is_half(scale: Array) -> bool:
    with np.errstate(over="ignore"):
        return bool(np.array_equal(scale.astype(np.float16), scale))

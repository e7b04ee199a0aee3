"""Multiply tensors by powers of two, which changes no digit of a float but its exponent."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

import numpy as np
from onnx import helper

from afe_onnx.analysis.composites import Composite
from afe_onnx.analysis.ops import ALL_DATA, PRODUCTS
from afe_onnx.analysis.walks import is_float, scalar
from afe_onnx.frontend.rebuild import rebuilt
from afe_onnx.ir.graph import Graph, Node, Operand, Tensor
from afe_onnx.ir.rewrite import Rewrite
from afe_onnx.ir.types import FLOAT32, element_of
from afe_onnx.ir.weight import ArrayWeight, ConvertedWeight, Extent

_POWERS = {"Reciprocal": -1, "ReduceSumSquare": 2, "Sqrt": 0.5}
_LONGEST_STEP = 14  # 2 ** ±14 is a normal number in FP16


def exponent_to_fit(peak: float, limit: float) -> int:
    """The greatest n for which peak · 2ⁿ is at most the limit."""
    return math.floor(math.log2(limit / peak))


def is_rescalable(norm: Composite) -> bool:
    """Whether it is a norm that computes in float32 alone, and has its epsilon as an operand."""
    tensors = (tensor for node in norm.nodes for tensor in node.inputs + node.outputs)
    has_bounds = any(node.op == "Clip" and node.proto.attribute for node in norm.nodes)
    is_wide = all(tensor.type == FLOAT32 for tensor in tensors if is_float(tensor))
    return norm.kind.is_norm and is_wide and not has_bounds


class Rescaling:
    """Say how each tensor is made and how each operand is wanted; `finish` mends the differences.

    All are exponents of two, and zero by default. A weight is scaled where it is stored, and
    anything else by a Mul.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph, self.rewrite = graph, Rewrite(graph)
        self.made: dict[Tensor, float] = {}
        self.wanted: dict[Operand, float] = {}
        self._ranges = dict(graph.ranges or {})

    def pass_into(self, norm: Composite, exponent: float) -> None:
        """Let a written-out norm take its input at a scale, which its division cancels."""
        self.pass_through(norm.nodes, {norm.input: exponent})

    def pass_through(self, nodes: Iterable[Node], entering: Mapping[Tensor, float]) -> None:
        """Let some nodes, in running order, take tensors at a scale and pass it on."""
        scales = dict(entering)
        for node in nodes:
            each = [scales.get(tensor, 0) for tensor in node.inputs]
            result = each[0] * _POWERS.get(node.op, 1)
            if node.op in ALL_DATA - {"Div", "Mul"} or node.op in ("Clip", "Pad"):
                # An epsilon or a bound takes the scale that it meets.
                result = next((scale for scale in each if scale), 0)
                each = [result if is_float(tensor) else 0 for tensor in node.inputs]
            elif node.op in ("Div", "Mul", *PRODUCTS):
                result = each[0] - each[1] if node.op == "Div" else each[0] + each[1]
                each[2:] = [result if bias.name else 0 for bias in node.inputs[2:]]
            elif node.op == "Pow":
                result *= scalar(node.inputs[1]) or 1
            self.wanted.update(((node, index), scale) for index, scale in enumerate(each) if scale)
            for tensor in filter(is_float, node.outputs if result else ()):
                scales[tensor] = self.made[tensor] = result

    def shift(self, node: Node, by: float) -> None:
        """Add a constant to a node's result, under the same name."""
        constant = self.rewrite.add_weight(
            f"{node.name}_shift", np.array(by, np.float32), node.scope
        )
        bare = self.rewrite.follow(node, "Add", constant, "_shifted")
        if extent := self._ranges.get(node.output.name):
            self._ranges[bare] = Extent(extent.low - by, extent.high - by, extent.finite)

    def scale_epsilon(self, norm: Node, exponent: float, default: float) -> None:
        """Fit a fused norm's epsilon to the scale of its input."""
        epsilon = norm.attribute("epsilon", default) * 4.0**exponent
        self.rewrite.set_attribute(norm, helper.make_attribute("epsilon", epsilon))

    def finish(self) -> Graph:
        """The new graph, with its ranges. Scaled tensors get new names: they hold other values."""
        rewrite = self.rewrite
        names = {tensor: rewrite.fresh_name(f"{tensor.name}_scaled") for tensor in self.made}
        for node in {tensor.producer for tensor in names if tensor.producer}:
            rewrite.rename_outputs(node, [names.get(t, t.name) for t in node.outputs])
        read = (node.inputs[index] for node, index in self.wanted)
        for tensor in dict.fromkeys([*names, *read]):
            made = self.made.get(tensor, 0)
            supply = {made: names.get(tensor, tensor.name)}
            self._note(supply[made], tensor, made)
            for operand in tensor.uses:
                if (wanted := self.wanted.get(operand, 0)) not in supply:
                    supply[wanted] = self._scaled(tensor, supply[made], made, wanted)
                rewrite.rewire(operand, supply[wanted])
        graph = rebuilt(rewrite)
        if self.graph.ranges is not None:
            final = rewrite.final_namer()
            ranges = ((final(name), extent) for name, extent in self._ranges.items())
            graph.ranges = {name: extent for name, extent in ranges if name in graph.tensors}
        return graph

    def _scaled(self, tensor: Tensor, name: str, made: float, wanted: float) -> str:
        rewrite, element = self.rewrite, element_of(tensor.type)
        if tensor.weight:
            factor = np.float32(2.0**wanted)
            weight = ConvertedWeight(element, tensor.weight, lambda values, _: values * factor)
            return rewrite.copy_constant(tensor, f"{tensor.name}_scaled", weight)
        while made != wanted:
            step = max(min(wanted - made, _LONGEST_STEP), -_LONGEST_STEP)
            made += step
            output = f"{tensor.name}_{'scaled' if made else 'unscaled'}"
            scale = ArrayWeight(element, np.array(2.0**step))
            inputs = [name, rewrite.add_weight(f"{output}_factor", scale, tensor.scope)]
            name = rewrite.insert(tensor, "Mul", inputs, output)
            self._note(name, tensor, made)
        return name

    def _note(self, name: str, tensor: Tensor, exponent: float) -> None:
        if extent := self.graph.ranges and self.graph.ranges.get(tensor.name):
            factor = 2.0**exponent
            self._ranges[name] = Extent(extent.low * factor, extent.high * factor, extent.finite)

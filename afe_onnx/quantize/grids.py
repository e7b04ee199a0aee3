"""The scale and zero point of each integer tensor and operand in a Plan."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, TypeVar

from onnx import helper

from afe_onnx.analysis.linear import Linear, axes_of
from afe_onnx.analysis.operands import bias_of, channel_axis, is_weight
from afe_onnx.analysis.ops import PRODUCTS
from afe_onnx.analysis.walks import scalar
from afe_onnx.errors import DataError
from afe_onnx.ir.constants import View, view_of
from afe_onnx.ir.graph import Graph, Node, Operand, Tensor
from afe_onnx.ir.grid import Grid
from afe_onnx.ir.plan import Plan, tensor_at
from afe_onnx.ir.precision import Precision
from afe_onnx.ir.weight import ArrayWeight, Extent, Weight
from afe_onnx.quantize.biases import bias_grids
from afe_onnx.quantize.blocks import ScaleStore, block_grid
from afe_onnx.quantize.correction import corrected_bias
from afe_onnx.quantize.holders import holder_grid, in_scheme, keeps_grid
from afe_onnx.quantize.refinements import Refinements, Steps
from afe_onnx.quantize.sharing import share_scales
from afe_onnx.quantize.weights import finite_extent, weight_grid
from afe_onnx.targets.kernels import Kernel, Scheme
from afe_onnx.targets.target import Target

T = TypeVar("T")


@dataclass
class Grids:
    """Makes grids. Equal requests get the same Grid object, so that a weight is stored once."""

    graph: Graph
    target: Target
    refinements: Refinements = field(default_factory=Refinements)

    def fill(self, plan: Plan) -> None:
        """Give a grid to everything that the plan rounds."""
        for site in plan.held:
            plan.grids[site] = self.of_tensor(site, plan.tensors[site].precision, plan)
        for operand, precision in plan.operands.items():
            if precision.is_integer:
                self._fill_operand(operand, precision, plan)
        share_scales(plan, self.target, self._spanning)
        options = self.target.quantization
        for node, choice in plan.nodes.items():
            if choice.precision.is_integer:
                kernel = self.target.kernel(node.op, choice.precision)
                if node.op in PRODUCTS:
                    self._refine(node, plan)
                if kernel.bias == "int32":
                    self._fill_bias(node, plan)
                if node.op in ("Relu", "Clip") and (options.barriers or options.round_layout):
                    self._round_before_clip(node, plan)

    def can_hold(self, tensor: Tensor) -> bool:
        """Whether a tensor has a finite range, from a holder or from the samples."""
        extent = (self.graph.ranges or {}).get(tensor.name)
        return bool(self._holder_before(tensor) or (extent and extent.finite))

    def of_tensor(
        self,
        tensor: Tensor,
        precision: Precision,
        plan: Plan | None = None,
        scheme: Scheme | None = None,
    ) -> Grid:
        """An activation's grid. A Reshape or a MaxPool keeps the one that its input has."""
        usual = self.target.quantization.activations
        known = plan.grids if plan else {}
        current: Tensor | None = tensor
        while current and scheme in (None, usual):
            node, before = current.producer, self._moved_from(current)
            for grid in known.get(current), known.get((node, 0)) if node and before else None:
                if grid and grid.precision is precision:
                    return grid
            if node in self.graph.holders:
                return self.of_holder(node, precision)
            current = before
        return self._of_range(tensor, precision, scheme or usual)

    def of_holder(self, node: Node, precision: Precision | None) -> Grid:
        """An MCT holder's own grid, or its range at another precision."""
        precision = None if precision is self.graph.holders[node].precision else precision
        grid, options = self.graph.fact(holder_grid, node, precision), self.target.quantization
        if not options.convert_holders:
            return grid
        of_weight = self.graph.holders[node].holds_weight
        scheme = options.weights if of_weight else options.activations
        return self._once(in_scheme, grid, scheme, of_weight)

    def of_weight(self, operand: Operand, view: View, kernel: Kernel, precision: Precision) -> Grid:
        """The grid on which a kernel reads a stored weight."""
        axis = channel_axis(*operand, view) if kernel.has_channel_scales(operand[0]) else None
        if operand[0].op == "Gather" and axis is None:  # its rows are activations
            return self._of_range(view.tensor, precision, kernel.input_scheme)
        options = self.target.quantization
        if precision is Precision.INT4:
            axes = axes_of(*operand, view.rank)
            assert axes, "only a matrix is stored in blocks"
            inputs = view.stored_axis(axes.inputs)
            stored, store = view._replace(perm=None), self._once(ScaleStore)
            return self._once(
                block_grid, store, stored, 4, kernel.weight_scheme, inputs, options.block_size
            )
        is_reduced = options.reduce_range and precision is Precision.INT8
        bits = precision.bits - (is_reduced and operand[0].op in PRODUCTS)
        return self._once(weight_grid, view._replace(perm=None), bits, kernel.weight_scheme, axis)

    def _once(self, make: Callable[..., T], *arguments: object) -> T:
        found: T = self.graph.fact(_made, make, *arguments)
        return found

    def _fill_operand(self, operand: Operand, precision: Precision, plan: Plan) -> None:
        (node, index), tensor = operand, tensor_at(operand)
        runs_at = plan.runs_at(node)
        kernel = self.target.kernel(
            node.op, runs_at if runs_at and runs_at.is_integer else precision
        )
        scheme = kernel.scheme_at(node, index)
        view = view_of(self.graph, tensor)
        holder = self._holder_before(tensor) if tensor.is_static else None
        if holder and keeps_grid(operand, self.target):
            grid = self.of_holder(holder, None)
        elif view and is_weight(*operand):
            grid = self.of_weight(operand, view, kernel, precision)
        elif view:
            grid = self._of_range(view.tensor, precision, kernel.input_scheme)
        else:
            grid = self.of_tensor(tensor, precision, plan, scheme)
        if plan.grids.get(tensor) is not grid:
            plan.grids[operand] = grid
        rows = plan.grids.get(node.output) if node.op == "Gather" and view else None
        # Only if its rows keep a table's grid does a runtime pick them as integers.
        if rows and grid.axis is None and rows.precision is precision:
            self._replace(rows, grid, plan)

    def _replace(self, old: Grid, new: Grid, plan: Plan) -> None:
        plan.grids.update([(place, new) for place, grid in plan.grids.items() if grid is old])

    def _of_range(self, tensor: Tensor, precision: Precision, scheme: Scheme) -> Grid:
        refined = self.refinements.ranges.get(tensor.name) if precision is Precision.INT8 else None
        return self._once(_of_extent, tensor, refined or self._extent(tensor), precision, scheme)

    def refined(self, grid: Grid, plan: Plan) -> Grid:
        """The grid that replaces one of `plan`, once the refined ranges are applied."""
        owner = tensor_at(next(place for place, each in plan.grids.items() if each is grid))
        if owner.name not in self.refinements.ranges or grid.bits != 8:
            return grid
        return self._of_range(owner, Precision.INT8, "symmetric" if grid.low < 0 else "asymmetric")

    def _refine(self, product: Node, plan: Plan) -> None:
        """Give a product the weight and the bias that the refiners have found for it."""
        grid, layer = plan.grids.get((product, 1)), Linear.of(self.graph, product)
        if grid is None or layer is None:
            return
        if steps := self.refinements.weights.get((product.name, plan.operands[product, 1])):
            plan.weights[product, 1] = self._once(_real, grid, steps)
        means, operand = self.refinements.means.get(product.name), bias_of(self.graph, product)
        bias = view_of(self.graph, tensor_at(operand)) if operand else None
        # A bias that is itself rounded as data is, or to a 16-bit float, is left alone.
        if means and operand and bias and operand not in plan.operands:
            data = plan.grid((product, 0)) if (product, 0) in plan.operands else None
            exact = layer.view.weight
            rounded = plan.weights.get((product, 1)) or self._once(Grid.rounded, grid, exact)
            scale = float(data.scale) if data else None
            if corrected := self._once(corrected_bias, layer, rounded, bias.weight, means, scale):
                plan.weights[operand] = corrected

    def _extent(self, tensor: Tensor) -> Extent:
        if view := view_of(self.graph, tensor):
            return finite_extent(view)
        if holder := self._holder_before(tensor):
            least, most = self.of_holder(holder, None).limits
            return Extent(float(least), float(most))
        if self.graph.ranges is None:
            raise DataError(
                f"{self.target.name} must measure a float model; give samples with --data"
            )
        return self.graph.ranges[tensor.name]

    def _moved_from(self, tensor: Tensor) -> Tensor | None:
        node = tensor.producer
        if node and node.op in ("Identity", "Transpose"):  # of a weight, too
            return node.inputs[0]
        is_layout = node is not None and node.op in self.target.operators.layout
        return node.inputs[0] if node and is_layout and node.inputs[0].is_activation else None

    def _holder_before(self, tensor: Tensor) -> Node | None:
        current: Tensor | None = tensor if self.graph.holders else None
        while current and current.producer not in self.graph.holders:
            current = self._moved_from(current)
        return current.producer if current else None

    def _spanning(self, tensors: list[Tensor], kernel: Kernel) -> Grid:
        extent = reduce(Extent.join, map(self._extent, tensors))
        return self._once(activation_grid, extent, kernel.result, kernel.input_scheme)

    def _fill_bias(self, node: Node, plan: Plan) -> None:
        if (node, 0) not in plan.operands or (node, 1) not in plan.operands:
            return
        data, weights = plan.grid((node, 0)), plan.grid((node, 1))
        operand = bias_of(self.graph, node)
        view = view_of(self.graph, tensor_at(operand)) if operand else None
        if not (data and weights and operand and view) or data.axis is not None:
            return
        bias = plan.weights.get(operand, view.weight)
        is_fused = plan.nodes.get(operand[0]) is plan.nodes[node] and operand not in plan.operands
        if is_fused and bias.extent.finite and not bias.size % weights.scale.size and not view.perm:
            coarser, steps = self._once(_with_bias, data, weights, bias)
            # MCT leaves a bias float, and so does afe wherever a runtime could round it safely.
            if coarser is not weights or not self.graph.holders or self.graph.ranges is not None:
                plan.grids[node, 1], plan.grids[operand] = coarser, steps

    def _round_before_clip(self, node: Node, plan: Plan) -> None:
        """A runtime fuses a Relu or a Clip only if the grid after it clips just as much.

        Otherwise the kernel ahead needs its own rounding, which on that grid changes no result.
        """
        inner, result = node.inputs[0], node.output
        if len(result.uses) == 1 and result.readers[0] in self.graph.holders:
            result = result.readers[0].output
        grid = plan.grids.get(result)
        if grid is None or inner in plan.tensors or (node, 0) in plan.operands:
            return
        low = 0.0 if node.op == "Relu" else node.attribute("min", scalar(node.input(1)))
        high = None if node.op == "Relu" else node.attribute("max", scalar(node.input(2)))
        # onnxruntime's own kernels allow half a step, and its providers may not.
        (least, most), slack = grid.limits, grid.scale / 2 * self.target.quantization.barriers
        clips = (low is not None and low > least + slack) or (
            high is not None and high < most - slack
        )
        if clips and inner.producer in plan.nodes:
            plan.grids[inner] = grid


def _made(graph: Graph, make: Callable[..., Any], *arguments: object) -> Any:
    return make(*arguments)


def _of_extent(tensor: Tensor, extent: Extent, precision: Precision, scheme: Scheme) -> Grid:
    """`tensor` is only part of the cache's key, so that each tensor's scale bears its name."""
    return activation_grid(extent, precision, scheme)


def _real(grid: Grid, steps: Steps) -> Weight:
    return grid.real(ArrayWeight(helper.np_dtype_to_tensor_dtype(grid.dtype), steps.values))


def _with_bias(data: Grid, weights: Grid, bias: Weight) -> tuple[Grid, Grid]:
    return bias_grids(data, weights, bias.array())


def activation_grid(extent: Extent, precision: Precision, scheme: Scheme) -> Grid:
    """One scale for a whole tensor."""
    if scheme == "asymmetric":
        return Grid.spanning(extent.low, extent.high, 2**precision.bits - 1)
    # The peak maps to 127, and QuantizeLinear saturates at -128.
    even = Grid.symmetric(extent.peak, 2 ** (precision.bits - 1) - 1)
    return Grid(even.scale, even.zero_point, even.low - 1, even.high)

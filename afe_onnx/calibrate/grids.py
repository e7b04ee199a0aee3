"""Build the scale and the zero point of each Spec in a Plan."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from typing import Any, TypeVar

import numpy as np

from afe_onnx.analysis.linear import Linear
from afe_onnx.analysis.operands import bias_of
from afe_onnx.analysis.ops import BOUNDED, LOOKUPS, PRODUCTS, WEIGHTED
from afe_onnx.calibrate.calibration import Means, Refinements
from afe_onnx.calibrate.disk_cache import DiskCache
from afe_onnx.calibrate.fixed import fixed_grid, fixed_spec
from afe_onnx.calibrate.pairs import saturating_grids
from afe_onnx.calibrate.specs import Specs
from afe_onnx.calibrate.weights import (
    block_grid,
    finite_extent,
    has_kernels,
    weight_grid,
    zero_sum_kernels,
)
from afe_onnx.errors import NoSamplesError
from afe_onnx.ir.constants import view_of
from afe_onnx.ir.graph import Graph, Node, Operand, Tensor
from afe_onnx.ir.grid import Grid, ScaleSource, Spec
from afe_onnx.ir.plan import Place, Plan, tensor_at
from afe_onnx.ir.precision import Precision
from afe_onnx.ir.weight import ArrayWeight, Extent, Weight
from afe_onnx.runtime.execute.threads import side_by_side
from afe_onnx.targets.steps import ZERO_SUM
from afe_onnx.targets.target import Target

# An integer kernel adds its bias in int32, at the product of its operands' scales.

_INT32 = 2**31 - 1
_ROOM = _INT32 / 2  # the other half is for the sum of products


def bias_grids(data: Grid, weights: Grid, stored: Weight, power_of_two: bool) -> tuple[Grid, Grid]:
    """The grids of the weights and of the bias.

    With 16 bits, or in a nearly dead channel, the scales are so small that the bias would
    overflow. Those channels get coarser weights, which costs little beside such a bias.
    """
    bias = stored.array()
    # A grouped ConvTranspose repeats its weights' channels in each group.
    sizes = np.abs(bias).astype(np.float64).reshape(-1, weights.scale.size).max(0, initial=0)
    needed = (sizes / (data.scale.astype(np.float64) * _ROOM)).reshape(weights.scale.shape)
    scale = np.asarray(np.maximum(weights.scale, needed), np.float32)
    if not np.array_equal(scale, weights.scale):
        weights = replace(weights, scale=scale, table=None)
        weights = weights.on_powers_of_two() if power_of_two else weights
        scale = weights.scale
    product = np.asarray(np.maximum(scale * data.scale, np.finfo(np.float32).tiny))
    axis = None if weights.axis is None else bias.ndim - 1
    if axis is not None:
        product = np.resize(product, bias.size)
    return weights, Grid(product, np.zeros(product.shape, np.int64), -_INT32, _INT32, axis)


# Bias correction: rounding moves the mean of each result, and the bias moves it back.


def corrected_bias(
    layer: Linear, rounded: Weight, bias: Weight, means: Means, scale: float | None
) -> Weight | None:
    """The bias plus the mean error of rounding; None unless that helps on held-back samples."""
    exact = layer.applied_to(means.exact)
    drift = exact - layer.applied_to(means.rounded.get(scale or 0, means.exact), rounded)
    if not np.square(drift[1] - drift[0]).sum() < np.square(drift[1]).sum():
        return None
    return ArrayWeight(bias.element, bias.array().astype(np.float32) + drift[0].reshape(bias.shape))


T = TypeVar("T")
_HEADROOM = 1.5


@dataclass
class Grids:
    """Builds grids. Equal Specs get the same Grid object, so that a weight is stored once."""

    graph: Graph
    target: Target
    refinements: Refinements = field(default_factory=Refinements)

    @cached_property
    def specs(self) -> Specs:
        """Makes the Specs to build from."""
        return Specs(self.graph, self.target)

    def fill(self, plan: Plan) -> None:
        """Give a Spec and a grid to everything that the plan rounds."""
        self.specs.fill(plan)
        # With samples, each weight is read whole. Without, threads would only cost time.
        each = side_by_side if self.refinements.means or self.graph.ranges else map
        stored = (spec for spec in plan.specs.values() if spec.source is ScaleSource.STORED)
        list(each(self.of, dict.fromkeys(stored)))  # the slow ones, which are known from then on
        for place, spec in plan.specs.items():
            is_own = isinstance(place, Tensor) or plan.specs.get(tensor_at(place)) != spec
            if is_own and spec.source is not ScaleSource.DERIVED:
                plan.grids[place] = self.of_place(place, plan)
        for node in plan.nodes:
            if node.op in LOOKUPS and (table := self._refined_integers((node, 0), plan)):
                plan.weights[node, 0] = table
        weighted = [node for node in plan.nodes if node.op in WEIGHTED]
        for node, found in zip(weighted, each(partial(self._refined, plan), weighted), strict=True):
            plan.weights.update(found)
            self._fill_bias(node, plan)
        # Unsigned weights hold the same values and never saturate, but are slower with VNNI.
        if twins := {grid: grid.unsigned() for grid in saturating_grids(plan, self.target)}:
            plan.grids = {place: twins.get(grid, grid) for place, grid in plan.grids.items()}

    def of(self, spec: Spec) -> Grid:
        """The grid of a Spec. That of a bias needs a plan, and comes from `fill`."""
        if spec.source is ScaleSource.FIXED:
            return self.graph.fact(fixed_grid, spec, self.target.quantization.convert_holders)
        grid = self._chosen(spec)
        if self.target.quantization.power_of_two:
            grid = self._once(Grid.on_powers_of_two, grid)
        return grid

    def of_place(self, place: Place, plan: Plan) -> Grid:
        """The grid of a place's Spec. Its scales fit a 16-bit float if its pair works in that."""
        grid, half = self.of(plan.specs[place]), self.target.half_around_pairs
        uses = place.uses if isinstance(place, Tensor) else [place]
        if half and plan.floats and half in map(plan.floats.operands.get, uses):
            return self._once(Grid.with_scales_in, grid, half)
        return grid

    def _chosen(self, spec: Spec) -> Grid:
        tensor = spec.tensors[0]
        if spec.source is ScaleSource.STORED:
            refinement = self.refinements.weights.get(spec.key)
            if refinement and refinement.grid:
                return refinement.grid
            if spec.precision.needs_blocks:
                return self._once(block_grid, self._once(DiskCache), spec)
            return self._once(weight_grid, spec)
        if spec.source is ScaleSource.DYNAMIC:
            return self._once(_dynamic_grid, spec)
        is_refinable = spec.source is ScaleSource.MEASURED and spec.precision is Precision.INT8
        refined = self.refinements.ranges.get(tensor.name) if is_refinable else None
        extent = refined or reduce(Extent.join, map(self._extent, spec.tensors))
        if self._takes_headroom(spec):
            extent = Extent(_HEADROOM * extent.low, _HEADROOM * extent.high)
        return self._once(_data_grid, spec, extent)

    def of_fixed(self, node: Node, precision: Precision | None = None) -> Grid:
        """The grid that a node of the model fixes, or its range at another precision."""
        spec = fixed_spec(self.graph, self.target, node.output, precision)
        assert spec, "the node fixes a scale"
        return self.of(spec)

    def of_tensor(self, tensor: Tensor, precision: Precision) -> Grid | None:
        """An activation's grid; None unless the model or the samples give it a finite range."""
        extent = (self.graph.ranges or {}).get(tensor.name)
        has_range = self.specs.fixed_before(tensor) or (extent and extent.finite)
        return self.of(self.specs.of_tensor(tensor, precision)) if has_range else None

    def _takes_headroom(self, spec: Spec) -> bool:
        """With 16 bits, to clip what the samples lack costs far more than a coarser step."""
        tensor, options = spec.tensors[0], self.target.quantization
        is_open = tensor.is_activation and not (tensor.producer and tensor.producer.op in BOUNDED)
        is_own = (
            self.target.format.has_grids
            and options.percentile is None
            and not self.graph.brings_scales
        )
        return spec.bits > 8 and is_open and is_own

    def _once(self, make: Callable[..., T], *arguments: object) -> T:
        found: T = self.graph.fact(_made, make, *arguments)
        return found

    def _refined_integers(self, operand: Operand, plan: Plan) -> Weight | None:
        """The weight that a refiner has rounded, if an operand reads it on that grid."""
        if (spec := plan.specs.get(operand)) and (found := self.refinements.weights.get(spec.key)):
            return self._once(Grid.dequantize, self.of(spec), found.integers)
        return None

    def _refined(self, plan: Plan, product: Node) -> dict[Operand, Weight]:
        """The weight and the bias that the refiners have found for a product."""
        grid, layer = plan.grids.get((product, 1)), Linear.of(self.graph, product)
        if grid is None or layer is None or product.op not in PRODUCTS:
            return {}
        exact, rounded = layer.view.weight, self._refined_integers((product, 1), plan)
        is_zero_sum = ZERO_SUM in self.target.steps and has_kernels(layer, plan.specs[product, 1])
        if is_zero_sum and not rounded:
            rounded = self._once(zero_sum_kernels, self._once(DiskCache), exact, grid)
        found = {(product, 1): rounded} if rounded else {}
        means, operand = self.refinements.means.get(product.name), bias_of(self.graph, product)
        bias = view_of(self.graph, tensor_at(operand)) if operand else None
        # A bias that is itself rounded as data is, or to a 16-bit float, is left alone.
        if means and operand and bias and operand not in plan.operands:
            data = plan.grid((product, 0)) if (product, 0) in plan.operands else None
            rounded = rounded or self._once(Grid.rounded, grid, exact)
            scale = float(data.scale) if data and not data.is_dynamic else None
            if corrected := self._once(corrected_bias, layer, rounded, bias.weight, means, scale):
                found[operand] = corrected
        return found

    def _extent(self, tensor: Tensor) -> Extent:
        if view := view_of(self.graph, tensor):
            return finite_extent(view)
        if fixed := self.specs.fixed_before(tensor):
            least, most = self.of(fixed).limits
            return Extent(float(least), float(most))
        if self.graph.ranges is None:
            other = ""
            if self.target.widens_weights:
                other = ", or use the target dynamic, which needs none"
            raise NoSamplesError(
                f"{self.target.name} must measure a float model; give samples with --data,"
                f" which `afe record` can make{other}"
            )
        return self.graph.ranges[tensor.name]

    def _fill_bias(self, node: Node, plan: Plan) -> None:
        operand = bias_of(self.graph, node)
        spec = plan.specs.get(operand) if operand else None
        if not operand or not spec or spec.source is not ScaleSource.DERIVED:
            return
        data, weights = plan.grid((node, 0)), plan.grid((node, 1))
        view = view_of(self.graph, tensor_at(operand))
        assert data and weights and view, "only such a bias has a Spec"
        bias = plan.weights.get(operand, view.weight)
        if data.axis is None and not bias.size % weights.scale.size:
            coarser, steps = self._once(
                bias_grids, data, weights, bias, self.target.quantization.power_of_two
            )
            # A model with its own scales has float biases, which stay so where that is safe.
            is_as_given = self.graph.brings_scales and self.graph.ranges is None
            if coarser is not weights or not is_as_given:
                plan.grids[node, 1], plan.grids[operand] = coarser, steps
                return
        del plan.specs[operand]


def _made(graph: Graph, make: Callable[..., Any], *arguments: object) -> Any:
    return make(*arguments)


def _data_grid(spec: Spec, extent: Extent) -> Grid:
    """One scale for a whole tensor."""
    if spec.minifloat:
        return Grid.of_minifloat(extent.peak, spec.minifloat)
    if spec.scheme == "asymmetric":
        return Grid.from_range(extent.low, extent.high, spec.precision.steps)
    # The peak maps to 127, and QuantizeLinear saturates at -128.
    even = Grid.symmetric(extent.peak, spec.precision.steps // 2)
    return replace(even, low=even.low - 1)


def _dynamic_grid(spec: Spec) -> Grid:
    return replace(Grid.from_range(0, 0, spec.precision.steps), is_dynamic=True)

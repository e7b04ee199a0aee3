"""Refiners improve on min-max ranges and nearest rounding. One run over the samples serves all."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from afe_onnx.analysis.operands import bias_of, result_of
from afe_onnx.analysis.ops import DENSE_PRODUCTS, PRODUCTS
from afe_onnx.ir.constants import view_of
from afe_onnx.ir.graph import Node, Tensor
from afe_onnx.ir.grid import Grid
from afe_onnx.ir.plan import Plan, tensor_at
from afe_onnx.ir.weight import Array
from afe_onnx.quantize.correction import channel_means
from afe_onnx.quantize.grids import Grids
from afe_onnx.quantize.matrices import Matrix
from afe_onnx.quantize.refinements import Refinements, Steps
from afe_onnx.quantize.refiners.gptq import Feedback
from afe_onnx.quantize.refiners.ranges import Histogram, best_range
from afe_onnx.runtime.probes import Probe, Rows, RowSizes, Runs, observe
from afe_onnx.targets.target import Target

_ROWS_FOR_MEANS, _ROWS_FOR_GPTQ = 2048, 4096
_MOST_INPUTS = 1 << 14  # GPTQ holds a matrix of so many rows and columns
_WORTH_GPTQ = 0.25  # the weights' error, beside that of the inputs


def refine(plan: Plan, target: Target, runs: Runs) -> tuple[Refinements, dict[str, float]]:
    """The refinements for a plan, and a typical row's size in each tensor that a MatMul rounds."""
    learner = _Learner(plan, target, runs)
    for probe in observe(plan.graph, learner.probes(), runs, "refining"):
        learner.learn(probe)
    return learner.found, learner.row_sizes


@dataclass
class _Learner:
    plan: Plan
    target: Target
    runs: Runs
    found: Refinements = field(default_factory=Refinements)
    row_sizes: dict[str, float] = field(default_factory=dict)
    _readers: dict[Probe, list[Node]] = field(default_factory=dict)

    def _uses(self, refiner: str) -> bool:
        """Whether a refiner runs. None does without held-back samples to check it on."""
        return refiner in self.target.refiners and self.runs.held_back > 0

    def probes(self) -> list[Probe]:
        """What to measure. Histograms come first, since a product's means depend on its range."""
        plan, graph = self.plan, self.plan.graph
        is_explicit = self.target.quantization.percentile is not None
        probes = self._histograms() if self._uses("mse_ranges") and not is_explicit else []
        products = [n for n in graph.main.nodes if n.op in PRODUCTS]
        dense = [n for n in products if n.op in DENSE_PRODUCTS and (n, 0) in plan.operands]
        rounded = [n.inputs[0] for n in dense]
        if "coarse_results" in self.target.rules:
            rounded += (result_of(graph, n) for n in dense)
        probes += (RowSizes(t, self.runs) for t in dict.fromkeys(rounded) if t.is_activation)
        readers: dict[tuple[Tensor, int, int], list[Node]] = {}
        for node in products:
            is_rounded = (node, 1) in plan.grids and node.inputs[0].is_activation
            if is_rounded and (matrix := Matrix.of(graph, node)):
                readers.setdefault((node.inputs[0], matrix.axis, matrix.inputs), []).append(node)
        for key, nodes in readers.items():
            if any(self._is_for_gptq(node) for node in nodes):
                self._readers[Rows(*key, _ROWS_FOR_GPTQ, self.runs)] = nodes
            elif any(self._is_for_bias(node) for node in nodes):
                self._readers[Rows(*key, _ROWS_FOR_MEANS, self.runs)] = nodes
        return [*probes, *self._readers]

    def _histograms(self) -> list[Probe]:
        """One for the first tensor on each 8-bit grid; the others are moved copies of it."""
        graph, owners = self.plan.graph, dict[Grid, Tensor]()
        for place, grid in self.plan.grids.items():
            if grid.bits == 8 and tensor_at(place).is_activation:
                owners.setdefault(grid, tensor_at(place))
        ranges = graph.ranges or {}
        return [
            Histogram(tensor, extent)
            for tensor in dict.fromkeys(owners.values())
            if tensor.scope is graph.main and tensor not in graph.main.outputs
            if (extent := ranges.get(tensor.name)) and extent.peak > 1e-20
        ]

    def _is_for_gptq(self, node: Node) -> bool:
        matrix = Matrix.of(self.plan.graph, node)
        is_fit = matrix is not None and matrix.is_plain and matrix.inputs <= _MOST_INPUTS
        return self._uses("gptq") and is_fit and self.plan.grids[node, 1].bits <= 8

    def _is_for_bias(self, node: Node) -> bool:
        operand = bias_of(self.plan.graph, node)
        view = view_of(self.plan.graph, tensor_at(operand)) if operand else None
        return self._uses("bias_correction") and view is not None and not view.perm

    def learn(self, probe: Probe) -> None:
        if isinstance(probe, Histogram):
            if extent := best_range(probe, self.target.quantization.activations):
                self.found.ranges[probe.tensor.name] = extent
        elif isinstance(probe, RowSizes):
            self.row_sizes[probe.tensor.name] = probe.median
        elif isinstance(probe, Rows):
            parts, nodes = probe.take(), self._readers[probe]
            if len(parts[0]) and len(parts[1]):
                self._learn_means(parts, list(filter(self._is_for_bias, nodes)))
                with suppress(np.linalg.LinAlgError):  # then the nearest steps stay
                    self._learn_steps(parts, list(filter(self._is_for_gptq, nodes)))

    def _learn_means(self, parts: tuple[Array, Array], nodes: list[Node]) -> None:
        if not nodes:
            return
        spec = self.plan.specs.get((nodes[0], 0))
        grid = self.plan.grid((nodes[0], 0)) if spec else None
        refined = Grids(self.plan.graph, self.target, self.found).of(spec) if spec else None
        means = channel_means(parts, list(dict.fromkeys(filter(None, (grid, refined)))))
        self.found.means.update((node.name, means) for node in nodes)

    def _weights_matter(self, node: Node, rows: Array, weight: Array, grid: Grid) -> bool:
        """GPTQ is slow, and gains little where the inputs' rounding makes most of the error."""
        data = self.plan.grid((node, 0)) if (node, 0) in self.plan.operands else None
        if data is None:
            return True
        of_weights = np.square(grid.scale, dtype=np.float64).mean() * rows.var(0).sum()
        of_inputs = float(data.scale) ** 2 * np.einsum("io,io->", weight, weight) / weight.shape[1]
        return bool(of_weights >= _WORTH_GPTQ * of_inputs)

    def _learn_steps(self, parts: tuple[Array, Array], nodes: list[Node]) -> None:
        (rows, held_back), feedback = parts, None
        for node in nodes:
            matrix, precision = Matrix.of(self.plan.graph, node), self.plan.operands[node, 1]
            assert matrix, "only products with a stored weight are refined"
            grid = Grids(self.plan.graph, self.target).of(self.plan.specs[node, 1])
            weight = matrix.read()
            if not self._weights_matter(node, rows, weight, grid):
                continue
            feedback = feedback or Feedback(rows)
            scale, zero_point = (
                matrix.laid_out(grid.scale, grid),
                matrix.laid_out(grid.zero_point, grid),
            )
            steps = feedback.round(weight, scale, zero_point, grid)
            errors = [matrix.error(held_back, weight, grid, each) for each in (steps, None)]
            if errors[0] < errors[1]:
                self.found.weights[node.name, precision] = Steps(matrix.as_stored(steps))
            if precision is self.target.lowest and self._uses("size_budget"):
                self.found.losses[node.name] = min(errors)

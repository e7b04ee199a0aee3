"""Check graphs against the float model, on the samples that calibration held back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from afe_onnx.analysis.outputs import output_traits
from afe_onnx.analysis.quantized import has_halves
from afe_onnx.errors import DataError, ModelError
from afe_onnx.ir.graph import Graph
from afe_onnx.runtime.execute.noise import RANDOM
from afe_onnx.runtime.execute.outputs import HeldBackOutputs, simulated_outputs
from afe_onnx.runtime.execute.probes import Probe
from afe_onnx.runtime.execute.runs import Runs
from afe_onnx.runtime.execute.taps import Fusion
from afe_onnx.runtime.metrics.accuracy import PLAIN_SQNR, Accuracy
from afe_onnx.runtime.metrics.evaluator import Evaluator
from afe_onnx.targets.target import Target

_SAME_DB, _SAME_DB_IN_HALVES = 50, 28  # sums in another order differ by less
_CHECKED_SAMPLES = 2
_POOLED_PLAIN = replace(PLAIN_SQNR, is_pooled=True, skips_padding=True)


class Holdout:
    """The held-back samples, or the first where there are none, and the float model's outputs."""

    def __init__(self, graph: Graph, runs: Runs) -> None:
        self._graph, self.all_runs = graph, runs
        self.runs = runs.only(runs.split.held_back or runs.split.fitted[:1])
        self._expected: HeldBackOutputs | None = None
        self._is_original = False  # whether those are of this very graph

    def probes_for(self, graph: Graph) -> Sequence[Probe]:
        """Probes with which a run of an equivalent model spares a run of the float one."""
        is_exact = not any(graph.nodes_of(*RANDOM)) and not graph.fact(has_halves)
        if not is_exact or self.all_runs.has_states:
            return []
        self._expected = HeldBackOutputs(graph, self.all_runs)
        self._is_original = graph.nodes is self._graph.nodes
        return self._expected.probes

    @cached_property
    def _evaluator(self) -> Evaluator:
        if self._expected is None:
            return Evaluator.of(self._graph, self.runs, Fusion.FAST)
        return Evaluator(self._graph.fact(output_traits), self.runs.spooled(), self._expected)

    @cached_property
    def _few(self) -> Evaluator:
        few = self.runs.only(self.runs.split.fitted[:_CHECKED_SAMPLES])
        return Evaluator.of(self._graph, few, Fusion.FAST)

    def score(self, graph: Graph, target: Target) -> Accuracy:
        """The accuracy of a model with Q/DQ nodes.

        onnxruntime's integer kernels are faster, but could saturate on another device's weights.
        """
        evaluator, fusion = self._evaluator, Fusion.FAST if target.bounds_pairs else Fusion.NONE
        return evaluator.score(simulated_outputs(graph, evaluator.runs, fusion))

    def change_in(self, graph: Graph) -> str | None:
        """By how much a transformed float model differs, in words; None if it is the same."""
        if graph.nodes is self._graph.nodes:
            return None
        evaluator = self._evaluator if self._is_original else self._few
        runs = evaluator.runs.only(range(min(len(self.runs), _CHECKED_SAMPLES)))
        try:
            accuracy = evaluator.score(simulated_outputs(graph, runs, Fusion.FAST), _POOLED_PLAIN)
        except (ModelError, DataError) as error:
            return str(error)
        least = _SAME_DB_IN_HALVES if self._graph.fact(has_halves) else _SAME_DB
        return None if accuracy.value >= least else f"it agrees only to {accuracy}"

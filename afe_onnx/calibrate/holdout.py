"""Check graphs against the float model, on the samples that calibration held back."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

from afe_onnx.analysis.quantized import has_halves
from afe_onnx.errors import DataError, ModelError
from afe_onnx.ir.graph import Graph
from afe_onnx.runtime.execute.outputs import simulated_outputs
from afe_onnx.runtime.execute.probes import Probe
from afe_onnx.runtime.execute.runs import Runs
from afe_onnx.runtime.execute.taps import Fusion
from afe_onnx.runtime.metrics.accuracy import PLAIN_SQNR, Accuracy
from afe_onnx.runtime.metrics.evaluator import Evaluator
from afe_onnx.runtime.metrics.reference import Reference
from afe_onnx.targets.target import Target

_SAME_DB, _SAME_DB_IN_HALVES = 50, 28  # sums in another order differ by less
_CHECKED_SAMPLES = 2
_POOLED_PLAIN = replace(PLAIN_SQNR, is_pooled=True, skips_padding=True)


class Holdout:
    """Some held-back samples, or the first where there are none, and the float outputs."""

    def __init__(self, graph: Graph, runs: Runs, source: Reference) -> None:
        self._graph, self.all_runs, self._source = graph, runs, source
        self.runs = runs.to_score(runs.split.held_back or runs.split.fitted[:1])
        self._measured = source  # the equivalent model that the first pass has run

    def probes_for(self, graph: Graph) -> list[Probe]:
        """Probes with which a pass of an equivalent model spares a run of the float one."""
        is_source = graph.nodes is self._source.graph.nodes
        self._measured = self._source if is_source else Reference(graph)
        return self._measured.probes(self.all_runs, self.runs)

    @cached_property
    def _evaluator(self) -> Evaluator:
        if self._measured.has(self.runs):
            return self._measured.evaluator(self.runs)
        return self._original(self.runs)

    def _original(self, runs: Runs) -> Evaluator:
        try:
            return self._source.evaluator(runs)
        except (ModelError, DataError):  # the frontend may have replaced what the runtime lacks
            return Evaluator.of(self._graph, runs, Fusion.FAST)

    def score(self, graph: Graph, target: Target) -> Accuracy:
        """The accuracy of a model with Q/DQ nodes.

        onnxruntime's integer kernels are faster, but could saturate on another device's weights.
        """
        evaluator, fusion = self._evaluator, Fusion.FAST if target.bounds_pairs else Fusion.NONE
        return evaluator.score(simulated_outputs(graph, evaluator.runs, fusion))

    def change_in(self, changed: Reference, runs: Runs) -> str | None:
        """By how much a transformed float model differs, in words; None if it is the same."""
        if changed.graph.nodes is self._graph.nodes:
            return None
        evaluator = self._original(few := to_check(runs))
        try:
            accuracy = evaluator.score(changed.outputs(few), _POOLED_PLAIN)
        except (ModelError, DataError) as error:
            return str(error)
        least = _SAME_DB_IN_HALVES if self._graph.fact(has_halves) else _SAME_DB
        return None if accuracy.value >= least else f"it agrees only to {accuracy}"

    def require_same(self, changed: Reference, runs: Runs) -> None:
        """Raises a ModelError if a transformed float model differs."""
        if change := self.change_in(changed, runs):
            raise ModelError(f"the transforms change the model's result ({change})")


def to_check(runs: Runs) -> Runs:
    """The few samples on which a transformed model is checked."""
    return runs.only(runs.split.held_back[:_CHECKED_SAMPLES] or runs.split.fitted[:1])

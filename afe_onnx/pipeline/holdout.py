"""Check graphs and plans against the float model, on the samples that calibration held back."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

from afe_onnx.analysis.outputs import output_traits
from afe_onnx.errors import DataError, ModelError
from afe_onnx.frontend.index import index_model
from afe_onnx.frontend.opset import with_opset_from
from afe_onnx.ir.graph import Graph
from afe_onnx.ir.plan import Plan
from afe_onnx.ir.rewrite import Rewrite
from afe_onnx.ir.types import precision_of
from afe_onnx.runtime.accuracy import POOLED_SQNR, Accuracy, Metric
from afe_onnx.runtime.metrics import Outputs
from afe_onnx.runtime.probes import outputs_of
from afe_onnx.runtime.split import Runs
from afe_onnx.targets.format import built_in_format
from afe_onnx.targets.target import Target

_SAME_DB, _SAME_DB_IN_HALVES = 50, 28  # sums in another order differ by less
_CHECKED_SAMPLES = 2


class Holdout:
    """The held-back samples, or the first where there are none, and the float model's outputs."""

    def __init__(self, graph: Graph, runs: Runs) -> None:
        self._graph, self._all, self.traits = graph, runs, output_traits(graph)

    @cached_property
    def runs(self) -> Runs:
        """The samples to check on."""
        return self._all.only(self._all.split.held_back or self._all.split.fitted[:1])

    @cached_property
    def _expected(self) -> Iterable[Outputs]:
        return outputs_of(self._graph, self.runs)

    def change_in(self, graph: Graph) -> str | None:
        """By how much a transformed float model differs, in words; None if it is the same."""
        runs = self.runs.only(self.runs.split.fitted[:_CHECKED_SAMPLES])
        expected = self._expected
        try:
            accuracy = self._accuracy(expected, outputs_of(graph, runs), POOLED_SQNR)
        except (ModelError, DataError) as error:
            return str(error)
        types = (precision_of(tensor.type) for tensor in self._graph.tensors.values())
        least = _SAME_DB_IN_HALVES if any(p and p.is_half for p in types) else _SAME_DB
        return None if accuracy.value >= least else f"it agrees only to {accuracy}"

    def score(self, plan: Plan, target: Target) -> Accuracy:
        """A plan's accuracy, by simulating its Q/DQ form."""
        form = built_in_format("qdq")
        if (graph := with_opset_from(plan.graph, form.opset(plan))) is not plan.graph:
            plan = plan.carried_to(graph)
        form.write(rewrite := Rewrite(graph), plan, target)
        return self._accuracy(self._expected, outputs_of(index_model(rewrite.finish()), self.runs))

    def _accuracy(
        self, expected: Iterable[Outputs], actual: Iterable[Outputs], metric: Metric | None = None
    ) -> Accuracy:
        accuracy = Accuracy(self.traits, metric)
        for got, want, feeds in zip(actual, expected, self.runs, strict=False):
            accuracy.add({name: want[name] for name in want if name in got}, got, feeds)
        return accuracy

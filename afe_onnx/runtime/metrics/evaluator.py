"""Score any form of a model against the original, whose outputs are computed once."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from afe_onnx.analysis.outputs import OutputTraits, output_traits
from afe_onnx.analysis.quantized import has_halves
from afe_onnx.errors import DataError, ModelError
from afe_onnx.ir.graph import Graph
from afe_onnx.runtime.execute.outputs import TimedOutputs, default_session, simulated_outputs
from afe_onnx.runtime.execute.runs import Runs
from afe_onnx.runtime.execute.session import Feeds
from afe_onnx.runtime.execute.spool import Spool
from afe_onnx.runtime.execute.taps import Fusion
from afe_onnx.runtime.metrics.accuracy import BOXES, Accuracy, Metric
from afe_onnx.runtime.metrics.boxes import find_head
from afe_onnx.runtime.metrics.difference import Outputs


class Case(NamedTuple):
    """One sample, with the original's outputs and another model's."""

    feeds: Feeds
    expected: Outputs
    actual: Outputs


@dataclass(frozen=True)
class Evaluator:
    """Some samples, and what the float model makes of them."""

    traits: OutputTraits
    runs: Runs
    expected: Iterable[Outputs]

    @staticmethod
    def of(original: Graph, runs: Runs, fusion: Fusion = Fusion.NONE) -> Evaluator:
        """Run the float model. The samples are read once, and wait on disk with its outputs."""
        runs = runs.spooled()
        expected = Spool(simulated_outputs(original, runs, fusion))
        return Evaluator(original.fact(output_traits), runs, expected)

    @staticmethod
    def as_deployed(original: Graph, runs: Runs) -> Evaluator:
        """The same from onnxruntime's default session, which is timed, and faster.

        It sums in another order, so it is a reference only for errors as large as those of grids.
        """
        if original.fact(has_halves):
            return Evaluator.of(original, runs)  # the session would skip its roundings
        runs = runs.spooled()
        try:
            session = default_session(original, runs.providers)
            expected = TimedOutputs(session, runs, "running the original")
        except (ModelError, DataError):
            return Evaluator.of(original, runs)
        return Evaluator(original.fact(output_traits), runs, expected)

    def in_memory(self) -> Evaluator:
        """The same, for many scores, and for other processes."""
        runs = replace(self.runs, samples=list(self.runs), progress=None)
        return replace(self, runs=runs, expected=list(self.expected))

    def only(self, places: Iterable[int]) -> Evaluator:
        """For some of the samples, in their order, which it holds in memory."""
        wanted = set(places)
        samples = [feeds for place, feeds in enumerate(self.runs) if place in wanted]
        expected = [outputs for place, outputs in enumerate(self.expected) if place in wanted]
        return replace(self, runs=self.runs.of(samples), expected=expected)

    def cases(self, actual: Iterable[Outputs]) -> Iterator[Case]:
        """Each sample beside another model's outputs, which may end early."""
        for got, want, feeds in zip(actual, self.expected, self.runs, strict=False):
            yield Case(feeds, {name: want[name] for name in want if name in got}, got)

    def score(self, actual: Iterable[Outputs], metric: Metric | None = None) -> Accuracy:
        """The accuracy of another model's outputs; by default in the metric that suits them."""
        accuracy = Accuracy(self.traits, metric)
        for case in self.cases(actual):
            accuracy.add(case.expected, case.actual, case.feeds)
        return accuracy

    def task_metric(self) -> Metric | None:
        """`boxes` for a plain detector that finds objects. For others, the outputs choose."""
        if not any(map(find_head, self.expected)):
            return None
        itself = self.score(self.expected, BOXES)
        return BOXES if itself.count and itself.head and itself.head.is_plain else None

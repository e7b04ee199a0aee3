"""How far the outputs of one run of an annotated model are from the original's."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from afe_onnx.analysis.outputs import output_traits
from afe_onnx.ir.graph import Graph
from afe_onnx.runtime.accuracy import KL, PLAIN_SQNR, TOP1, Accuracy, Metric, Sums, is_void, pairs
from afe_onnx.runtime.metrics import Difference, Outputs, ratio, scored_pairs
from afe_onnx.runtime.session import Feeds


class Case(NamedTuple):
    """One sample, with the outputs of the original and of the annotated model's simulation."""

    feeds: Feeds
    expected: Outputs
    actual: Outputs


@dataclass
class OutputFigures:
    """One output's accuracy.

    SQNR, cosine and largest error are the worst over the samples. Top-1 agreement and KL are means,
    and exist for class scores only.
    """

    name: str
    sqnr_db: float | None = None
    cosine: float | None = None
    max_error: float | None = None
    top1_agreement: float | None = None
    kl: float | None = None


class Scores:
    """The headline figures: the plain SQNR, and the metric that was asked for, if any."""

    def __init__(self, reference: Graph, metric: Metric | None) -> None:
        traits = reference.fact(output_traits)
        self.plain = Accuracy(traits, PLAIN_SQNR)
        self.asked = Accuracy(traits, metric) if metric else None

    def add(self, expected: Outputs, actual: Outputs, feeds: Outputs) -> None:
        """Count one sample."""
        for accuracy in filter(None, (self.plain, self.asked)):
            accuracy.add(expected, actual, feeds)

    @property
    def sqnr_db(self) -> float:
        """The SQNR of the worst output on the worst sample."""
        return self.plain.value

    @property
    def score(self) -> float | None:
        """The value of the metric that was asked for, if any."""
        return self.asked.value if self.asked else None


class OutputTable:
    """Adds up the figures of each output, one sample at a time."""

    def __init__(self, reference: Graph) -> None:
        self._traits = reference.fact(output_traits)
        self._differences = {tensor.name: list[Difference]() for tensor in reference.main.outputs}
        self._scored: dict[str, None] = {}
        self._sums: dict[tuple[str, Metric], Sums] = {}

    def add(self, expected: Outputs, actual: Outputs, feeds: Outputs) -> None:
        """Count one sample."""
        for name, want, got in scored_pairs(expected, actual):
            self._scored[name] = None
            if want.shape != got.shape or not is_void(want):
                self._differences[name].append(Difference.between(want, got))
        # Each output is passed alone, so that an integer one is scored too, as labels.
        for name, value in expected.items():
            for _, pair in pairs(self._traits, {name: value}, actual, feeds):
                metrics = (TOP1, KL) if pair.expected.dtype.kind == "f" else (TOP1,)
                for metric in metrics if pair.are_scores else ():
                    old = self._sums.get((name, metric), (0, 0))
                    self._sums[name, metric] = metric.merged(old, metric.measure(pair))

    @property
    def warnings(self) -> list[str]:
        """About the float outputs of which no sample has shown anything."""
        names = [name for name in self._scored if not self._differences[name]]
        return [
            f"the original's {name!r} is empty or NaN on all samples, so it is not checked"
            for name in names
        ]

    def rows(self) -> list[OutputFigures]:
        """The figures of each output, in the model's order."""
        rows = []
        for name, differences in self._differences.items():
            row = OutputFigures(name, None, None, None, self._of(name, TOP1), self._of(name, KL))
            if differences:
                row.sqnr_db = min(difference.sqnr_db for difference in differences)
                row.cosine = min(difference.cosine for difference in differences)
                largest = max(difference.max_error for difference in differences)
                row.max_error = largest if math.isfinite(largest) else None
            rows.append(row)
        return rows

    def _of(self, name: str, metric: Metric) -> float | None:
        sums = self._sums.get((name, metric))
        return metric.to_value(ratio(*sums)) if sums and sums[1] else None

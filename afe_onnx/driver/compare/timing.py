"""How long an output takes to run beside its original, on this machine."""

from __future__ import annotations

import statistics
from collections.abc import Iterable
from operator import truediv

from afe_onnx.driver.reading import Annotated
from afe_onnx.errors import DataError, ModelError
from afe_onnx.ir.graph import Graph
from afe_onnx.runtime.execute.outputs import ENOUGH_SECONDS, TimedOutputs, default_session
from afe_onnx.runtime.metrics.difference import Outputs
from afe_onnx.runtime.metrics.evaluator import Evaluator


def time_ratio(
    original: Graph, output: Annotated, evaluator: Evaluator, actual: Iterable[Outputs] | None
) -> float | None:
    """None where onnxruntime cannot run the output as it is meant. Timed outputs spare a run."""

    def seconds(graph: Graph, outputs: Iterable[Outputs] | None) -> list[float]:
        if isinstance(outputs, TimedOutputs):
            return outputs.seconds
        run = default_session(graph, evaluator.runs.providers)
        return TimedOutputs(run, evaluator.runs.only([0]), "timing both models").seconds

    if output.reading.roundings or output.reading.marks:
        return None
    try:
        before, after = seconds(original, evaluator.expected), seconds(output.graph, actual)
    except (ModelError, DataError):
        return None
    ratios = list(map(truediv, after, before))
    # Of short runs, only the first is repeated often enough.
    return float(statistics.median(ratios) if sum(before) >= ENOUGH_SECONDS else ratios[0])

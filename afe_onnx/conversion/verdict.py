"""Run what was written, and say in the output's own terms how good it is."""

from __future__ import annotations

import math
from collections.abc import Iterable

from afe_onnx.analysis.outputs import output_traits
from afe_onnx.compare.reading import graph_of, read_back
from afe_onnx.errors import AfeError
from afe_onnx.frontend.float_model import float_original
from afe_onnx.frontend.inline import with_functions_inlined
from afe_onnx.ir.graph import Graph
from afe_onnx.pipeline.result import Result, Verdict
from afe_onnx.recording.hook.recorder import LONGEST
from afe_onnx.runtime.accuracy import BOXES, Accuracy, Metric
from afe_onnx.runtime.metrics import Outputs
from afe_onnx.runtime.probes import outputs_of
from afe_onnx.runtime.replay import Replay
from afe_onnx.runtime.split import Runs

_MOST_SAMPLES = 32
_FEW = 4  # samples are checked where none is unseen


def judged(result: Result, runs: Runs, metric: Metric | None, goal: float | None = None) -> Result:
    """The result with its verdict, and with a warning if that is poor or cannot be given."""
    split = runs.split
    # A sequence is run whole, so that its drift counts.
    stride, few = (
        (1, LONGEST) if runs.has_states else (math.ceil(len(split.unseen) / _MOST_SAMPLES), _FEW)
    )
    spread = split.unseen[:: stride or 1]
    others = (
        (split.held_back or split.fitted)[-few:] if goal is None else split.held_back + split.fitted
    )
    try:
        for indices in filter(None, (spread, others)):  # the first may all have empty outputs
            accuracy = _accuracy(result, runs, runs.only(indices), metric)
            if accuracy.count:
                break
        accuracy.require_evidence()
    except AfeError as error:
        if metric:
            raise
        result.warnings.append(f"afe cannot check the accuracy: {error}")
        return result
    metric, score = accuracy.metric, accuracy.value
    grade = "poor" if accuracy.ruined else _grade(metric, score)
    reached = None if goal is None else metric.reaches(score, goal) and not accuracy.ruined
    read_as = accuracy.head and accuracy.head.wording
    result.verdict = Verdict(
        metric.name,
        score,
        str(accuracy),
        grade,
        accuracy.count,
        indices is spread,
        reached,
        read_as,
    )
    if grade == "poor" and (accuracy.ruined or not reached):
        cause = f"the output {accuracy.ruined[0]!r} is ruined" if accuracy.ruined else accuracy
        result.warnings.append(f"the accuracy is poor ({cause}); {_remedy(result, metric)}")
    return result


def _grade(metric: Metric, score: float) -> str | None:
    if metric.function:  # only its author knows what is good
        return None
    return (
        "good"
        if metric.reaches(score, metric.good)
        else "fair"
        if metric.reaches(score, metric.poor)
        else "poor"
    )


def _remedy(result: Result, metric: Metric) -> str:
    job = result._job
    steps = ["check the lines that lower layers"] * any(
        m.choice.precision is job.target.lowest for m in job.matches
    )
    if len(job.target.ladder) > 1:
        steps.append(f"give --metric {metric.name} --goal {metric.good:g} to raise layers")
    return ", or ".join([*steps, "see where the error enters with `afe compare`"])


def _accuracy(result: Result, seen: Runs, runs: Runs, metric: Metric | None) -> Accuracy:
    """By the given metric; else by its objects for a detector, or by what suits the outputs."""
    source = with_functions_inlined(result._job.source)
    traits = output_traits(reference := float_original(source))
    usual, boxes = Accuracy(traits, metric), None if metric else Accuracy(traits, BOXES)
    actual = _outputs(result, source, seen, runs)
    for want, got, feeds in zip(outputs_of(reference, runs), actual, runs, strict=True):
        for accuracy in filter(None, (usual, boxes)):
            accuracy.add({name: want[name] for name in want if name in got}, got, feeds)
    return boxes if boxes and boxes.count and boxes.head and boxes.head.is_plain else usual


def _outputs(result: Result, source: Graph, seen: Runs, runs: Runs) -> Iterable[Outputs]:
    """In onnxruntime's default session where the output is meant for it, and else simulated."""
    graph, target = graph_of(result, source), result._job.target
    output = read_back(result, graph, source, target, seen, runs.providers)
    reading = output.reading
    if not (reading.roundings or reading.marks or reading.plan.limits):
        return outputs_of(output.graph, runs, optimizes=reading.fuses)
    simulator = output.simulator(runs.providers)
    settings = simulator.settings(reading.roundings)
    return map(Replay(lambda feeds: simulator.run(feeds | settings)[0]), runs)

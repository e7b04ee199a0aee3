"""Simulate the lines that `compare` might advise, and keep those that lower the error."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from afe_onnx.analysis.outputs import output_traits
from afe_onnx.annotate.lists import match_list
from afe_onnx.annotate.planner import Planner
from afe_onnx.compare.outputs import Case
from afe_onnx.compare.reading import Annotated
from afe_onnx.errors import AfeError
from afe_onnx.frontend.mct import has_activation_holders
from afe_onnx.frontend.opset import with_opset_from
from afe_onnx.ir.graph import Graph, nodes_by_name
from afe_onnx.ir.plan import Choice, Pin, Rank, Roundings
from afe_onnx.pipeline.calibration import calibrate
from afe_onnx.pipeline.job import Job
from afe_onnx.pipeline.preparation import prepare
from afe_onnx.runtime.accuracy import Accuracy, Metric
from afe_onnx.runtime.calibrate import Progress, measure
from afe_onnx.runtime.metrics import Outputs
from afe_onnx.runtime.samples import Samples
from afe_onnx.runtime.session import Feeds
from afe_onnx.runtime.simulator import SIMULATION_OPSET, Simulator

_HELPS = 0.98  # a line helps if it leaves less than this share of the error
_LIKENESS = 2  # the trial's error without new lines must be within this factor of the real one
_QUICK_BYTES = 1 << 23  # a model with more bytes of weights and samples is not calibrated in full


def helpful_lines(
    proposals: list[list[str]],
    output: Annotated,
    source: Graph,
    job: Job | None,
    samples: Samples,
    cases: list[Case],
    metric: Metric,
    providers: Sequence[str],
) -> list[str]:
    """Return the proposed lines that lower the error, both group by group and all together.

    `job` wrote the annotated model. If it is None, a job is rebuilt from the original, with the
    annotated model's precisions. Nothing is advised if the trial cannot reproduce the real error.
    """
    try:
        feeds = [case.feeds for case in cases]
        rebuilt = job or _rebuilt_job(output, source, samples, feeds[0], providers)
        trials = _Trials(rebuilt, output if job is None else None, feeds, providers)
        lists = [[], *proposals, list(chain(*proposals))]
        before, *alone, together = (_error(source, metric, cases, o) for o in trials.run(lists))
        real = _error(source, metric, cases, [case.actual for case in cases])
        if not real / _LIKENESS <= before <= real * _LIKENESS:
            return []
        kept = [g for g, error in zip(proposals, alone, strict=True) if error < _HELPS * before]
        lines = list(dict.fromkeys(chain(*kept)))
        if kept and kept != proposals:
            together = _error(source, metric, cases, trials.run([lines])[0])
    except AfeError:  # the target refuses these lines, or could not have written this model
        return []
    if together < _HELPS * before:
        return lines
    return kept[0] if kept else []


def simulation_graph(
    job: Job, samples: list[Feeds], providers: Sequence[str], progress: Progress | None = None
) -> Graph:
    """A job's graph, with the opset and the ranges that a simulation of its plans needs."""
    graph, ranges = job.graph, job.graph.ranges
    if not job.target.format.has_layers:
        return graph
    graph = with_opset_from(graph, SIMULATION_OPSET)
    if (ranges is None or graph is not job.graph) and not has_activation_holders(graph):
        # Marks need no ranges, but their simulation does.
        measured = measure(graph, samples, providers=providers, progress=progress)
        ranges = measured | dict(ranges or {})
    return replace(graph, ranges=ranges)


def _error(source: Graph, metric: Metric, cases: list[Case], outputs: list[Outputs]) -> float:
    accuracy = Accuracy(source.fact(output_traits), metric)
    for case, actual in zip(cases, outputs, strict=True):
        accuracy.add(case.expected, actual, case.feeds)
    return accuracy.error


def _rebuilt_job(
    output: Annotated, source: Graph, samples: Samples, first: Feeds, providers: Sequence[str]
) -> Job:
    """A job for the original and the output's target. A large model gets min-max ranges only."""
    target = output.target
    job, _ = prepare(source, target, [first])
    if not target.format.has_grids or not target.format.uses_samples(job.graph, target):
        return calibrate(job, None)
    size = sum(tensor.weight.nbytes for tensor in source.tensors.values() if tensor.weight)
    size += samples.count * sum(getattr(value, "nbytes", 0) for value in first.values())
    if size <= _QUICK_BYTES:
        return calibrate(job, samples, providers)
    job = calibrate(job, None)  # the transforms that need no samples
    return job.on(replace(job.graph, ranges=measure(job.graph, samples, providers=providers)))


class _Trials:
    """Simulates a job with extra lines. `shown`, if given, has the precisions to start from."""

    def __init__(
        self, job: Job, shown: Annotated | None, feeds: list[Feeds], providers: Sequence[str]
    ) -> None:
        self._feeds, self._providers = feeds, providers
        self._job = job.on(simulation_graph(job, feeds, providers))
        self._planner = Planner(self._job.graph, job.target, job.keep_io_types, job.refinements)
        self._pins = self._pins_for(shown) if shown else self._job.pins

    def run(self, lists: list[list[str]]) -> list[list[Outputs]]:
        """The outputs under each list, on each sample."""
        roundings = list(map(self._roundings, lists))
        limits = self._planner.precisions(self._pins).limits
        simulator = Simulator(self._job.graph, roundings, limits=limits, providers=self._providers)
        settings = map(simulator.settings, roundings)
        return [[simulator.run(feeds | each)[0] for feeds in self._feeds] for each in settings]

    def _roundings(self, lines: list[str]) -> Roundings:
        target = self._job.target
        added = (pin for match in match_list(lines, self._job.graph, target) for pin in match.pins)
        return target.format.roundings(self._planner.plan([*self._pins, *added]), target)

    def _pins_for(self, shown: Annotated) -> list[Pin]:
        """Pin each layer whose precision in the annotated model is not the default."""
        graph, default, pins = self._job.graph, self._planner.precisions(), []
        twins = shown.plan.graph.fact(nodes_by_name)
        for layer in self._planner.solver.layers():
            maker = layer.inputs[0].producer if graph.fixes_scale(layer) else layer
            twin = twins.get(maker.name) if maker else None
            precision = shown.plan.runs_at(twin) if twin else None
            if precision in shown.target.ladder and precision is not default.runs_at(layer):
                pins.append(Pin(layer, Choice(precision, "", "model", Rank.USER)))
        return pins

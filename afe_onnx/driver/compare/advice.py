"""Lines of a promote list that may mend a model, and a trial of whether they do."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from afe_onnx.analysis.attention import score_path
from afe_onnx.analysis.walks import users
from afe_onnx.annotate.lists import Match, match_list, quoted
from afe_onnx.annotate.planner import Planner
from afe_onnx.driver.compare.layers import LayerError, TensorErrors, worst_layers
from afe_onnx.driver.compile import compile
from afe_onnx.driver.job import Job, Options
from afe_onnx.driver.reading import Annotated
from afe_onnx.driver.search.problem import Problem, Unit
from afe_onnx.driver.search.scorer import CandidateScorer
from afe_onnx.driver.stages import calibrate, prepare
from afe_onnx.errors import AfeError
from afe_onnx.ir.graph import Graph, Tensor, nodes_by_name
from afe_onnx.ir.plan import Choice, Rank
from afe_onnx.ir.precision import Precision
from afe_onnx.lowering.backend import backend_of
from afe_onnx.runtime.execute.ranges import measure
from afe_onnx.runtime.execute.runs import Runs
from afe_onnx.runtime.execute.threads import side_by_side
from afe_onnx.runtime.metrics.accuracy import Metric
from afe_onnx.runtime.metrics.difference import Outputs
from afe_onnx.runtime.metrics.evaluator import Evaluator
from afe_onnx.runtime.samples import Samples
from afe_onnx.targets.target import Target

# Simulate the lines that `compare` might advise, and keep those that lower the error.

_HELPS = 0.98  # a line helps if it leaves less than this share of the error
_LIKENESS = 2  # the trial's error without new lines must be within this factor of the real one


class Compared(NamedTuple):
    """An annotated model that has been simulated."""

    output: Annotated
    source: Graph
    job: Job | None  # that wrote it, if that is known
    samples: Samples
    simulated: Iterable[Outputs]
    is_small: bool  # so that it can be calibrated in full


def helpful_lines(
    proposals: list[list[str]],
    case: Compared,
    few: Runs,
    judged: Evaluator,
    metric: Metric,
    real: float,
) -> list[str]:
    """Return the proposed lines that lower the error, both group by group and all together.

    They are tried on the samples of `judged`, where the annotated model has the error `real`.
    Nothing is advised if the trial cannot reproduce that.
    """
    lines = list(dict.fromkeys(chain(*proposals)))
    few.report("trying lines that may help")
    try:
        job = case.job or _with_precisions_of(case.output, _rebuilt_job(case, few))
        units = [_unit(match_list([line], job.graph, job.target)[0]) for line in lines]
        scorer = CandidateScorer(Problem.of(job, judged, metric, units))

        def error(tried: Iterable[str]) -> float:
            places = map(lines.index, tried)
            candidate = frozenset((i, step) for i in places for step in units[i].steps)
            return judged.score(scorer.outputs(candidate, judged.runs), metric).error

        if not real / _LIKENESS <= (before := error([])) <= real * _LIKENESS:
            return []
        errors = side_by_side(error, proposals)
        kept = [group for group, e in zip(proposals, errors, strict=True) if e < _HELPS * before]
        if len(kept) > 1 and error(chain(*kept)) >= _HELPS * before:
            return kept[0]
    except AfeError:  # the target refuses these lines, or could not have written this model
        return []
    return list(dict.fromkeys(chain(*kept)))


def _unit(match: Match) -> Unit:
    names, precision = tuple(subject.name for subject in match.subjects), match.choice.precision
    return Unit(match.selector, names, {precision: precision}, None, "")


def _rebuilt_job(case: Compared, few: Runs) -> Job:
    """A job for the original and the output's target. A large one gets a few samples' ranges."""
    target, options = case.output.target, Options(data=[next(iter(few))], providers=few.providers)
    job = compile(Job.of(case.source, target, options), last=prepare)
    is_measured = target.format.has_grids and backend_of(target.format).uses_samples(
        job.graph, target
    )
    job = replace(job, samples=case.samples if is_measured and case.is_small else None)
    job = compile(job, calibrate, calibrate)
    if is_measured and not case.is_small:
        job = job.on(replace(job.graph, ranges=measure(job.graph, few)))
    return job


def _with_precisions_of(shown: Annotated, job: Job) -> Job:
    """Pin each layer whose precision in the annotated model is not the default."""
    graph, planner = job.graph, Planner(job.graph, job.target, True, job.calibration.refinements)
    default, twins, matches = planner.precisions(), shown.plan.graph.fact(nodes_by_name), []
    for layer in planner.solver.layers():
        maker = layer.inputs[0].producer if graph.fixes_scale(layer) else layer
        twin = twins.get(maker.name) if maker else None
        precision = shown.plan.runs_at(twin) if twin else None
        if precision in shown.target.ladder and precision is not default.runs_at(layer):
            matches.append(Match(layer.name, Choice(precision, "", "model", Rank.USER), [layer]))
    return replace(job, matches=tuple(matches))


# Lines of a promote list that may mend an overflow, or the layers that add most error.


def proposals(errors: TensorErrors, layers: list[LayerError]) -> list[list[str]]:
    """Groups of lines to try: one group for all overflows, or else one for each bad layer."""
    overflows = _for_overflows(errors)
    groups = [overflows] if overflows else [_for_layer(errors, w) for w in worst_layers(layers)]
    return [[quoted(name) + rest for name, rest in group.items()] for group in groups if group]


def _for_overflows(errors: TensorErrors) -> dict[str, str]:
    """Ask for float32 in every node that makes or reads a value too large for its type."""
    if (overflow := errors.overflow) is None:
        return {}
    lines: dict[str, str] = {}
    for tensor in (tensor for tensor in errors.pairs if _is_too_large(errors, tensor)):
        rest = f" float32  # meets values of {errors.peaks[tensor]:.3g}"
        for node in [tensor.producer, *users(tensor)]:
            if node and node.outputs:
                lines.setdefault(node.name, rest)
    return lines or {overflow.node: f" float32  # turns {overflow.value}"}


def _is_too_large(errors: TensorErrors, tensor: Tensor) -> bool:
    """Whether a tensor overflows its own type, or that of a node that reads it."""
    around = [tensor, *(node.output for node in users(tensor))]
    held = (errors.type_of(errors.pairs[t]) for t in around if t in errors.pairs)
    limit = min((p.largest for p in held if p and not p.has_grid), default=math.inf)
    return errors.peaks[tensor] > limit and not errors.may_overflow(tensor)


def _for_layer(errors: TensorErrors, layer: LayerError) -> dict[str, str]:
    """Raise a layer by one step. A Softmax takes along the nodes that compute its scores."""
    node, lines = errors.reference.fact(nodes_by_name).get(layer.name), {}
    if node is None:
        return {}
    for each in score_path(node).nodes if node.op == "Softmax" else [node]:
        if each is node:
            now, why = layer.precision, f"adds {layer.added_error:.0%} of the error"
        else:
            now, why = errors.output.plan.runs_at(errors.planned(each)), "feeds the Softmax"
        if (step := _step_above(errors.output.target, each.op, now)) is not None:
            lines[each.name] = f"{step}  # {why}"
    return lines


def _step_above(target: Target, op: str, now: Precision | None) -> str | None:
    """What a line must say to raise an operator by one step, if the target has one for it."""
    ladder, steps = target.ladder, [p for p in target.precisions if p in target.allowed(op)]
    higher = [p for p in ladder[ladder.index(now) + 1 :] if p in steps] if now in ladder else []
    if not higher:
        return None
    is_implied = higher[0].has_grid and higher[0] is target.precisions[1]
    return "" if is_implied else f" {higher[0]}"

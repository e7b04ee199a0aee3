"""Raise layers for `annotate`: those that a goal needs, or the few that are most at fault."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from afe_onnx.annotate.chooser import Candidate, Line
from afe_onnx.annotate.lists.resolve import Match
from afe_onnx.driver.job import Job
from afe_onnx.driver.search import workers
from afe_onnx.driver.search.costs import Costs
from afe_onnx.driver.search.fitting import Fitting
from afe_onnx.driver.search.problem import Problem
from afe_onnx.driver.search.scorer import CandidateScorer
from afe_onnx.driver.search.scores import Journal, ScoreCache
from afe_onnx.driver.search.search import Search
from afe_onnx.driver.stages import annotate, matches_of, with_pairs
from afe_onnx.ir.graph import nodes_by_name
from afe_onnx.ir.plan import Choice, Rank, Subject
from afe_onnx.runtime.execute.pieces import weight_bytes
from afe_onnx.runtime.execute.runs import Runs, Split
from afe_onnx.runtime.metrics.accuracy import POOLED_SQNR, SPECTRUM, Metric
from afe_onnx.targets.steps import RAISE_WORST

_FREE_MACS, _FREE_BYTES = 1 << 20, 1 << 15  # so little does not show in any model
_FEW_LAYERS = 4  # may always be raised
_AIM = 0.1  # of the error that is just good
_LEAST_GAIN = 2
_MOST_SAMPLES = 16


class Budget(NamedTuple):
    """What raising layers may cost."""

    work: float  # a share of the MACs, and of the weights' bytes
    layers: float  # a share of those
    largest: int  # bytes of weights; the ranking holds them several times, and takes minutes


_USUAL, _IF_POOR = Budget(0.15, 0.1, 200 << 20), Budget(0.5, 0.5, 1 << 30)


def raise_for_goal(job: Job) -> Job:
    """The job, with the lines that a search finds for its goal."""
    runs, metric, goal = job.runs, job.options.metric, job.options.goal
    assert runs and metric and goal is not None, "a goal has samples and a metric"
    found = Search(job, runs, metric).run(goal, workers.threads)
    reason, origin = f"the goal for {metric.name} needs it", "goal"
    matches = matches_of(job, found.lines[len(job.matches) :])
    raised = (m._replace(choice=m.choice._replace(reason=reason, origin=origin)) for m in matches)
    shortfall = None if found.reached else found.score
    return replace(job, raised=tuple(raised), shortfall=shortfall, notes=tuple(found.notes))


def without_unseen_samples(job: Job) -> Job:
    """The job as it was calibrated, with the unseen samples among those to check on."""
    assert job.runs, "it has a verdict"
    fitted, held_back, unseen = job.runs.split
    split = Split(fitted, tuple(sorted(held_back + unseen)))
    return replace(job, runs=replace(job.runs, split=split), raised=())


def raise_worst_layers(job: Job) -> Job:
    """Where the held-back accuracy is not good, find the few layers at fault and raise them.

    A result that would stay poor gets the larger budget at once. The list's own lines stay.
    """
    target, holdout, accuracy = job.target, job.calibration.holdout, job.calibration.accuracy
    if not _may_raise(job, _USUAL) or not holdout or not accuracy:
        return job
    if job.matches:
        plan = annotate(replace(job, options=replace(job.options, with_scales=True))).plan
        accuracy = holdout.score(with_pairs(plan, target), target)
    metric = accuracy.metric
    # Narrow weights are a trade that the user has chosen, so only a poor result is mended.
    if metric.reaches(accuracy.value, metric.good if target.rounds_activations else metric.poor):
        return job
    return _raised(job, holdout.runs, metric, [_USUAL, _IF_POOR])


def rescue(job: Job) -> Job:
    """The same for a result that is poor, and so is worth more."""
    holdout = job.calibration.holdout
    if job.has_spent_all or not _may_raise(job, _IF_POOR) or not holdout:
        return job
    indices = holdout.runs.split.fitted
    runs = holdout.runs if holdout.runs.has_states else holdout.runs.only(indices[:_MOST_SAMPLES])
    # KL may be small though the answers change, so the noise itself is what must fall.
    is_heard = job.verdict and job.verdict.metric == SPECTRUM.name
    return _raised(job, runs, SPECTRUM if is_heard else POOLED_SQNR, [_IF_POOR])


def _may_raise(job: Job, budget: Budget) -> bool:
    return RAISE_WORST in job.target.steps and job.graph.fact(weight_bytes) <= budget.largest


def _raised(job: Job, runs: Runs, metric: Metric, budgets: list[Budget]) -> Job:
    """With the lines of the first budget that leaves the result better than poor."""
    plain = replace(job, raised=())
    scorer = CandidateScorer(Problem.of_all_layers(plain, runs, metric))
    if not scorer.problem.units:
        return job
    with workers.threads(scorer) as pool:
        scores, costs = ScoreCache(pool, Journal(None, ""), runs.progress), Costs(scorer)
        fitting = Fitting(scores, costs, Split(tuple(range(len(runs))), ()))
        left = before = fitting.error(Candidate())
        shares, aim = dict[Line, float](), _AIM * metric.to_error(metric.good)
        for budget in budgets:
            found = fitting.worst_within(partial(_fits, scorer, costs, budget), aim)
            if (error := fitting.error(frozenset(found))) < min(left, before / _LEAST_GAIN):
                shares, left = found, error
            if left <= metric.to_error(metric.poor):
                break
    job = replace(job, has_spent_all=budget is _IF_POOR)
    if not shares:
        return job
    nodes, lines = job.graph.fact(nodes_by_name), []
    for (index, precision), share in shares.items():
        unit, reason = scorer.problem.units[index], f"it made {share:.0%} of the measured error"
        subjects: list[Subject] = [nodes[name] for name in unit.nodes if name in nodes]
        lines.append(
            Match(unit.name, Choice(precision, reason, RAISE_WORST.name, Rank.USER), subjects)
        )
    return replace(job, raised=tuple(lines))


def _fits(scorer: CandidateScorer, costs: Costs, budget: Budget, candidate: Candidate) -> bool:
    problem = scorer.problem
    if len(candidate) > max(_FEW_LAYERS, budget.layers * len(problem.units)):
        return False
    cost, start = costs.of(candidate), costs.start
    share, added_bytes = cost.share - start.share, cost.weight_bytes - start.weight_bytes
    is_quick = share <= budget.work or share * costs.all_macs <= _FREE_MACS
    is_small = added_bytes <= max(budget.work * start.weight_bytes, _FREE_BYTES)
    return is_small and (is_quick or not problem.target.rounds_activations)

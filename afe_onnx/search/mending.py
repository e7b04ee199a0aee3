"""Where the held-back accuracy is not good, find the few layers at fault and raise them."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from afe_onnx.annotate.lists.resolve import Match
from afe_onnx.ir.graph import nodes_by_name
from afe_onnx.ir.plan import Choice, Rank, Subject
from afe_onnx.pipeline.job import Job
from afe_onnx.pipeline.stages import decide
from afe_onnx.runtime.pieces import weight_bytes
from afe_onnx.runtime.split import Split
from afe_onnx.search import workers
from afe_onnx.search.cache import Journal, ScoreCache
from afe_onnx.search.costs import Costs
from afe_onnx.search.fitting import Fitting
from afe_onnx.search.problem import build_problem
from afe_onnx.search.scorer import CandidateScorer
from afe_onnx.search.units import Candidate

STEP = "raise_worst"
_SHARE = 0.15  # of the MACs and of the weights' bytes that it may spend
_FREE_MACS, _FREE_BYTES = 1 << 20, 1 << 15  # so little does not show in any model
_FEW_LAYERS = 4  # or a tenth of them
_AIM = 0.1  # of the error that is just good
_LEAST_GAIN = 2
_LARGEST = 200 << 20  # bytes of weights; the ranking holds them several times, and takes minutes


def mended(job: Job) -> Job:
    """The job, with a line for each layer that is worth raising. The list's own lines stay."""
    target, holdout = job.target, job.holdout
    if STEP not in target.refiners or not holdout or not job.unlisted_accuracy:
        return job
    if job.graph.fact(weight_bytes) > _LARGEST:
        return job
    accuracy = holdout.score(decide(job), target) if job.matches else job.unlisted_accuracy
    metric = accuracy.metric
    # Narrow weights are a trade that the user has chosen, so only a poor result is mended.
    if metric.reaches(accuracy.value, metric.good if target.rounds_activations else metric.poor):
        return job
    runs = holdout.runs
    scorer = CandidateScorer(build_problem(job, list(runs), metric, runs.providers, None))
    if not scorer.problem.units:
        return job
    with workers.threads(scorer) as pool:
        scores, costs = ScoreCache(pool, Journal(None, ""), runs.progress), Costs(scorer)
        fitting = Fitting(scores, costs, Split(tuple(range(len(runs))), ()))
        before = fitting.error(Candidate())
        shares = fitting.worst_within(
            partial(_fits, scorer, costs), _AIM * metric.to_error(metric.good)
        )
        if not fitting.error(frozenset(shares)) * _LEAST_GAIN < before:
            return job
    nodes, lines = job.graph.fact(nodes_by_name), []
    for (index, precision), share in shares.items():
        unit, reason = scorer.problem.units[index], f"it made {share:.0%} of the measured error"
        subjects: list[Subject] = [nodes[name] for name in unit.nodes if name in nodes]
        lines.append(Match(unit.name, Choice(precision, reason, STEP, Rank.USER), subjects))
    return replace(job, raised=tuple(lines))


def _fits(scorer: CandidateScorer, costs: Costs, candidate: Candidate) -> bool:
    problem, cost, start = scorer.problem, costs.of(candidate), costs.start
    macs = (cost.share - start.share) * sum(problem.macs.values())
    is_quick = cost.share - start.share <= _SHARE or macs <= _FREE_MACS
    is_small = cost.weight_bytes - start.weight_bytes <= max(
        _SHARE * start.weight_bytes, _FREE_BYTES
    )
    is_few = len(candidate) <= max(_FEW_LAYERS, len(problem.units) / 10)
    return is_few and is_small and (is_quick or not problem.target.rounds_activations)

"""With samples: raise layers until the result is good or reaches a goal, and give the verdict."""

from __future__ import annotations

from dataclasses import replace

from afe_onnx.conversion.verdict import judged
from afe_onnx.pipeline.job import Job
from afe_onnx.pipeline.result import Result
from afe_onnx.pipeline.stages import decide, request, write
from afe_onnx.runtime.accuracy import Metric
from afe_onnx.runtime.split import Runs, Split
from afe_onnx.search import workers
from afe_onnx.search.mending import mended
from afe_onnx.search.search import Search


def measured_result(job: Job, runs: Runs, metric: Metric | None, goal: float | None) -> Result:
    """The result of a calibrated job, with its verdict."""
    if metric is None or goal is None:
        job = mended(job)
        return judged(write(job, decide(job)), runs, metric)
    result = _searched(job, runs, metric, goal)
    split = runs.split
    if split.unseen and result.verdict and not result.verdict.reached:
        # The goal comes first, though the verdict then has no unseen sample left.
        everything = Split(split.fitted, tuple(sorted(split.held_back + split.unseen)))
        result = _searched(job, replace(runs, split=everything), metric, goal)
    return result


def _searched(job: Job, runs: Runs, metric: Metric, goal: float) -> Result:
    found = Search(job, runs, metric).run(goal, workers.threads)
    reason, origin = f"the goal for {metric.name} needs it", "goal"
    matches = request(replace(job, matches=()), found.lines[len(job.matches) :]).matches
    raised = (m._replace(choice=m.choice._replace(reason=reason, origin=origin)) for m in matches)
    job = replace(job, raised=tuple(raised)).warning(*found.notes)
    result = judged(write(job, decide(job)), runs, metric, goal)
    if result.verdict and not found.reached:  # on some sample that the search has seen
        worse = max(result.verdict.score, found.score, key=metric.to_error)
        result.verdict = replace(
            result.verdict, reached=False, score=worse, figure=metric.describe(worse)
        )
    return result

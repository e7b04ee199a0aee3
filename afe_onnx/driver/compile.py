"""The compiler, as the list of its stages. Every command calls `compile`."""

from __future__ import annotations

from collections.abc import Callable

from afe_onnx.analysis.quantized import is_quantized
from afe_onnx.driver.job import Job
from afe_onnx.driver.stages import annotate, calibrate, lower, prepare, request
from afe_onnx.targets.steps import OWN_SAMPLES

Stage = Callable[[Job], Job]
# Loading a larger model in onnxruntime takes longer than converting it.
_MOST_NODES, _MOST_BYTES = 2000, 32 << 20


def compile(job: Job, first: Stage = prepare, last: Stage | None = None) -> Job:
    """Take a job through the stages, or through those from `first` to `last`."""
    stages: list[Stage] = [
        prepare,
        request,
        own_samples,
        calibrate,
        raise_layers,
        annotate,
        lower,
        evaluate,
        retry,
    ]
    for stage in stages[stages.index(first) : stages.index(last or retry) + 1]:
        job = stage(job)
    return job


# What runs a model is slow to import, and many jobs have no samples.


def own_samples(job: Job) -> Job:
    """A language model without samples writes some, if its configuration lies beside it."""
    is_wanted = OWN_SAMPLES in job.target.steps and job.options.with_scales
    if job.samples is not None or not is_wanted or is_quantized(job.graph):
        return job
    if not any(tensor.name == "logits" for tensor in job.graph.main.outputs):
        return job
    from afe_onnx.driver.own_samples import with_own_samples

    return with_own_samples(job)


def raise_layers(job: Job) -> Job:
    """Raise the layers that the goal needs, or without one the few that are most at fault."""
    if job.runs is None or (job.options.goal is None and job.calibration.accuracy is None):
        return job
    from afe_onnx.driver.search.mending import raise_for_goal, raise_worst_layers

    if job.options.goal is None:
        return raise_worst_layers(job)
    return raise_for_goal(job)


def evaluate(job: Job) -> Job:
    """Give the verdict on what was written. Without samples, load it if that is cheap."""
    size = sum(weight.nbytes for weight in job.source.model.weights)
    is_cheap = len(job.graph.nodes) <= _MOST_NODES and size <= _MOST_BYTES
    if job.runs is None and not (is_cheap and job.target.format.is_for_onnxruntime(job.target)):
        return job
    from afe_onnx.driver.verdict import require_loading, with_verdict

    return with_verdict(job, job.runs) if job.runs else require_loading(job)


def retry(job: Job) -> Job:
    """Try once more where the verdict falls short: on all samples, or with a larger budget."""
    verdict, runs = job.verdict, job.runs
    if verdict is None or runs is None:
        return job
    if verdict.reached is False and runs.split.unseen:
        from afe_onnx.driver.search.mending import without_unseen_samples

        # The goal comes first, though the verdict then has no unseen sample left.
        return compile(without_unseen_samples(job), raise_layers, evaluate)
    if verdict.reached is None and verdict.grade == "poor":
        from afe_onnx.driver.search.mending import rescue

        if (better := rescue(job)).raised != job.raised:
            return compile(better, annotate, evaluate)
    return job

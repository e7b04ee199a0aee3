"""Run what was written, and say in the output's own terms how good it is."""

from __future__ import annotations

from dataclasses import replace

from afe_onnx.driver.job import Job, Verdict
from afe_onnx.driver.reading import Annotated, graph_of, is_for_onnxruntime, read_back, real_outputs
from afe_onnx.errors import AfeError, BrokenOutputError
from afe_onnx.frontend.inline import with_functions_inlined
from afe_onnx.runtime.execute.runs import Runs, Split
from afe_onnx.runtime.metrics.accuracy import Accuracy
from afe_onnx.runtime.recording.hook.recorder import LONGEST

_FEW = 4  # samples are checked where none is unseen


def require_loading(job: Job) -> Job:
    """The same job. It raises a BrokenOutputError if only its source loads in onnxruntime."""
    if is_for_onnxruntime(graph := graph_of(job, job.source), job.target):
        real_outputs(graph, job.source, Runs([], Split((), ())))
    return job


def with_verdict(job: Job, runs: Runs) -> Job:
    """The job with its verdict, and with a warning if that is poor or cannot be given."""
    goal, warnings = job.options.goal, job.plan.warnings
    try:
        output, accuracy, is_unseen = _checked(job, runs)
    except AfeError as error:
        if job.options.metric or isinstance(error, BrokenOutputError):
            raise
        warnings.append(f"afe cannot check the accuracy: {error}")
        return job
    metric, score, grade = accuracy.metric, accuracy.value, accuracy.grade
    if output.unread:
        # The plan can show a fault, and steer a search. It cannot vouch for what afe cannot read.
        if grade != "poor" and goal is None:
            warnings.append(
                f"afe cannot read what {output.target.name} writes, and so gives no verdict;"
                " check it with `afe compare --on`"
            )
            return job
        warnings += output.warnings
    reached = None if goal is None else metric.reaches(score, goal) and not accuracy.ruined
    if grade == "poor" and not reached:
        cause = f"the output {accuracy.ruined[0]!r} is ruined" if accuracy.ruined else accuracy
        warnings.append(f"the accuracy is poor ({cause}); {_remedy(job, accuracy)}")
    figure, read_as = str(accuracy), accuracy.head and accuracy.head.wording
    if job.shortfall is not None:  # on some sample that the search has seen
        score = max(score, job.shortfall, key=metric.to_error)
        figure, reached = metric.describe(score), False
    verdict = Verdict(
        metric.name, score, figure, grade, accuracy.count, is_unseen, reached, read_as
    )
    return replace(job, verdict=verdict)


def _checked(job: Job, runs: Runs) -> tuple[Annotated, Accuracy, bool]:
    """The output, its accuracy in the worst of its runs, and whether the samples were unseen."""
    source, split = with_functions_inlined(job.source), runs.split
    output = read_back(job, graph_of(job, source), source, job.target, runs)
    assert job.reference, "it has runs"
    used = (split.held_back or split.fitted)[-(LONGEST if runs.has_states else _FEW) :]
    if job.options.goal is not None:
        used = split.held_back + split.fitted
    unseen = runs.unseen
    for some in filter(None, (unseen, runs.only(used))):  # the first may all have empty outputs
        evaluator = job.reference.evaluator(some)
        metric = job.options.metric or evaluator.task_metric()
        ways = dict.fromkeys(output.outputs(source, evaluator.runs).values())
        scores = (evaluator.score(outputs, metric) for outputs in ways)
        accuracy = max(scores, key=lambda each: each.severity)
        if accuracy.count:
            break
    accuracy.require_evidence()
    return output, accuracy, some is unseen


def _remedy(job: Job, accuracy: Accuracy) -> str:
    metric, steps = accuracy.metric_to_mend, []
    if any(match.choice.precision is job.target.lowest for match in job.matches):
        steps.append("check the lines that lower layers")
    if len(job.target.ladder) > 1:
        steps.append(f"give --metric {metric.name} --goal {metric.good:g} to raise more layers")
    return ", or ".join([*steps, "see where the error enters with `afe compare`"])

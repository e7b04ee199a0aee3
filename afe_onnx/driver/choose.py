"""Convert a model for each CPU target, run each here, and keep the best one that is good."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, get_args

from afe_onnx.driver.compile import compile, evaluate
from afe_onnx.driver.folder import FolderResult, entry_of, members, naming, unchanged
from afe_onnx.driver.job import Job, Options
from afe_onnx.driver.library import Output, PathLike, Result, metric_for
from afe_onnx.driver.reading import graph_of
from afe_onnx.driver.stages import lower
from afe_onnx.errors import AfeError, DataError, ModelError, TargetError
from afe_onnx.frontend import ModelLike, load_graph
from afe_onnx.frontend.float_model import float_original
from afe_onnx.ir.floats import usual_float_flags
from afe_onnx.ir.graph import Graph
from afe_onnx.ir.storage.access import one_run
from afe_onnx.runtime.execute.outputs import default_session
from afe_onnx.runtime.execute.replay import Replay, Run
from afe_onnx.runtime.execute.runs import Progress, Runs, Split
from afe_onnx.runtime.execute.taps import Fusion
from afe_onnx.runtime.metrics.accuracy import Metric, UserMetric
from afe_onnx.runtime.metrics.evaluator import Evaluator
from afe_onnx.runtime.samples import Data, Samples
from afe_onnx.targets.registry import load_target

CPU_TARGETS = ("dynamic", "qdq", "weights", "fp16")
Preference = Literal["speed", "size"]
_TIE = 1.05  # times or sizes that differ by less are alike
_NO_SAMPLES = "no sample is for it, so it stays float"
_SCORED, _TIMED = 8, 3  # samples
_LEAST_ROUNDS, _MOST_ROUNDS, _ENOUGH_SECONDS = 2, 200, 0.3


@dataclass
class Conversion:
    """One conversion, as it ran on this machine. Without samples, it has only a size."""

    target: str
    bytes: int | None = None
    time_ratio: float | None = None  # its run time over the float model's
    metric: str | None = None
    score: float | None = None
    figure: str | None = None  # the score with its unit
    is_good: bool = False
    refusal: str | None = None  # why there is no such conversion
    error: float = field(default=0.0, repr=False)  # the score, in a form in which less is better


class Referee:
    """Runs conversions of one model in onnxruntime's default session, all on the same samples."""

    def __init__(
        self, source: Graph, data: Data, metric: Metric | None, goal: float | None
    ) -> None:
        samples = Samples(data, source).replayable()
        runs = Runs(samples, Split.of_samples(samples, spares_some=True))
        fitted, held_back, unseen = runs.split
        if runs.has_states:  # a sequence is run whole, so that its drift counts
            indices = unseen or held_back or fitted
        else:
            indices = tuple(sorted((unseen + held_back)[:_SCORED])) or fitted[:_SCORED]
        self._source, original = source, float_original(source)
        self._evaluator = Evaluator.of(original, runs.only(indices), Fusion.FAST)
        self._metric, self._goal = metric or self._evaluator.task_metric(), goal
        self._float = default_session(original)

    def candidate(self, result: Result) -> Conversion:
        """Its size, its accuracy and its time."""
        evaluator, run = self._evaluator, default_session(graph_of(result.job, self._source))
        accuracy = evaluator.score(map(Replay(run), evaluator.runs), self._metric)
        accuracy.require_evidence()
        metric, is_good = accuracy.metric, accuracy.grade == "good"
        if self._goal is not None:
            is_good = metric.reaches(accuracy.value, self._goal) and not accuracy.ruined
        return Conversion(
            result.job.target.name,
            result.nbytes,
            self._time_ratio(run),
            metric.name,
            accuracy.value,
            str(accuracy),
            is_good,
            error=accuracy.error,
        )

    def _time_ratio(self, run: Run) -> float:
        """The two take turns, so that a busy moment falls on both. Each run's least time counts."""
        count = len(self._evaluator.runs)
        # From the end, since the first run of a sequence is often unlike the others.
        few = list(
            self._evaluator.only(range(count - 1, -1, -max(count // _TIMED, 1))[:_TIMED]).runs
        )
        least = [[float("inf")] * len(few) for _ in (self._float, run)]
        start = time.perf_counter()
        for turn in range(_MOST_ROUNDS):
            if turn >= _LEAST_ROUNDS and time.perf_counter() - start > _ENOUGH_SECONDS:
                break
            for index, feeds in enumerate(few):
                for times, each in zip(least, (self._float, run), strict=True):
                    begun = time.perf_counter()
                    each(feeds)
                    times[index] = min(times[index], time.perf_counter() - begun)
        return sum(least[1]) / sum(least[0])


@dataclass
class Selection:
    """What `choose` found for one model."""

    target: str | None  # None if nothing that is good beats the float model
    candidates: list[Conversion]
    float_bytes: int
    output: Output

    @property
    def result(self) -> Result | None:
        """The chosen conversion, if any."""
        return self.output if isinstance(self.output, Result) else None

    def save(self, path: PathLike) -> list[Path]:
        """Write the chosen model, or else the float one."""
        return self.output.save(path)


@dataclass
class FolderSelection:
    """What `choose` found for each model of a folder that has samples."""

    models: dict[Path, Selection]
    output: FolderResult

    def save(self, path: PathLike) -> None:
        """Write the folder, with each model as it was chosen."""
        self.output.save(path)


@one_run()
@usual_float_flags()
def choose(
    model: ModelLike,
    data: Data,
    *,
    prefer: Preference = "speed",
    metric: str | UserMetric | Metric | None = None,
    goal: float | None = None,
    progress: Progress | None = None,
) -> Selection | FolderSelection:
    """The fastest or the smallest conversion for this CPU that is good, or that reaches `goal`.

    `model` may be a folder. Nothing is written until the result is saved.
    """
    asked = metric_for(metric, goal)
    if prefer not in get_args(Preference):
        raise AfeError(f"prefer is speed or size, and not {prefer!r}")
    if asked and asked.function and goal is None:
        raise AfeError("afe cannot tell what is good by your own metric; give a goal")
    if not isinstance(model, str | os.PathLike) or not (folder := Path(model)).is_dir():
        return _choice(model, data, prefer, asked, goal, progress)
    models, choices, entries = members(folder, None, data), {}, {}
    for member in models:
        with naming(member.name):
            if member.data is None:
                entries[member.name] = entry_of(folder, member, None, [_NO_SAMPLES])
                continue
            found = _choice(folder / member.name, member.data, prefer, asked, goal, progress)
            choices[member.name], entries[member.name] = (
                found,
                entry_of(folder, member, found.result),
            )
    replaced = (path for member in models for path in member.files)
    return FolderSelection(choices, FolderResult(folder, entries, replaced))


def _choice(
    model: ModelLike,
    data: Data,
    prefer: Preference,
    metric: Metric | None,
    goal: float | None,
    progress: Progress | None,
) -> Selection:
    source, data = load_graph(model), list(data) if isinstance(data, Iterator) else data
    referee, plain = Referee(source, data, metric, goal), unchanged(model)
    results: dict[str, Result] = {}
    candidates: dict[str, Conversion] = {}
    for name in CPU_TARGETS:
        job = Job.of(source, load_target(name), Options(data=data, progress=_named(name, progress)))
        try:
            results[name] = Result(compile(job, last=lower))
            candidates[name] = referee.candidate(results[name])
        except (ModelError, TargetError, DataError) as error:
            candidates[name] = Conversion(name, refusal=str(error))
    best = _best(list(candidates.values()), prefer, plain.nbytes)
    if best is None:
        return Selection(None, list(candidates.values()), plain.nbytes, plain)
    # Only the winner goes through the last stages, after which it is just what `annotate` writes.
    draft = results[best.target].job
    result = Result(compile(draft, evaluate))
    if result.job.written is not draft.written:
        candidates[best.target] = referee.candidate(result)
    return Selection(best.target, list(candidates.values()), plain.nbytes, result)


def _named(target: str, progress: Progress | None) -> Progress | None:
    if progress is None:
        return None
    progress(f"{target}: converting", 0, 0)
    return lambda label, done, total: progress(f"{target}: {label}", done, total)


def _best(
    candidates: Sequence[Conversion], prefer: Preference, float_bytes: int
) -> Conversion | None:
    """Of those that are good and beat the float model, the most accurate among the cheapest."""

    def cost(each: Conversion) -> float:
        return (each.bytes or 0) / float_bytes if prefer == "size" else each.time_ratio or 0

    better = [each for each in candidates if each.is_good and cost(each) * _TIE < 1]
    least = min(map(cost, better), default=0)
    ties = (each for each in better if cost(each) <= least * _TIE)
    return min(ties, key=lambda each: each.error, default=None)

"""Check a list on the model that is really written, and correct the search's aim by that."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from afe_onnx.driver.compare.toolchain import open_runner
from afe_onnx.driver.compile import compile
from afe_onnx.driver.job import Job
from afe_onnx.driver.reading import graph_of, read_back
from afe_onnx.driver.search.patterns import (
    Entry,
)
from afe_onnx.driver.search.problem import Problem
from afe_onnx.driver.stages import annotate, lower, matches_of
from afe_onnx.runtime.execute.replay import Replay
from afe_onnx.runtime.metrics.difference import Outputs
from afe_onnx.runtime.runners import RunnerLike

_NEAR = 0.15  # a real error this far below the allowed one is worth no further search


class RealErrors(NamedTuple):
    """Each is the worst of the simulation, onnxruntime's default session and any runner."""

    overall: float
    held_back: float | None
    spread: float  # the relative standard error of that

    @property
    def worst(self) -> float:
        """The one that the goal applies to."""
        return self.overall if self.held_back is None else max(self.overall, self.held_back)


def real_errors(
    job: Job, problem: Problem, on: RunnerLike | None, entries: tuple[Entry, ...]
) -> RealErrors:
    """Write the model as `afe annotate` would, and run it as `afe compare` would."""
    evaluator, metric, runs = problem.evaluator, problem.metric, problem.evaluator.runs
    job = replace(job, matches=(*job.matches, *matches_of(job, list(map(str, entries)))))
    job = compile(job, annotate, lower)
    output = read_back(job, graph_of(job, job.source), job.source, job.target, runs)
    ways = [list(outputs) for outputs in output.outputs(job.source, runs).values()]
    if on:
        ways.append(list(map(Replay(open_runner(on, job).run), runs)))

    def error(outputs: list[Outputs], places: Sequence[int]) -> float:
        picked = [outputs[place] for place in places]
        return evaluator.only(places).score(picked, metric).error_unless_ruined

    overall = max(error(outputs, range(len(runs))) for outputs in ways)
    if not (held_back := runs.split.held_back):
        return RealErrors(overall, None, 0.0)
    spread = 0.0  # a metric of the worst sample is cautious already
    if metric.is_pooled:
        spread = max(_spread([error(outputs, [place]) for place in held_back]) for outputs in ways)
    return RealErrors(overall, max(error(outputs, held_back) for outputs in ways), spread)


def _spread(errors: list[float]) -> float:
    """The standard error of their mean, as a share of that mean."""
    if len(errors) < 2 or not 0 < (mean := statistics.fmean(errors)) < math.inf:
        return 0.0
    return statistics.stdev(errors) / math.sqrt(len(errors)) / mean


class Aim:
    """The simulated error at which the real model is expected to just reach its goal."""

    def __init__(self, allowed: float) -> None:
        self.error = self._allowed = allowed
        self._missed: list[tuple[float, float]] = []  # simulated and real errors
        self._passed: tuple[float, float] | None = None

    def correct(self, simulated: float, real: float) -> bool:
        """Learn from one list. Returns whether another is worth trying."""
        allowed = self._allowed
        if real > allowed:
            self._missed.append((simulated, real))
        elif self._missed and real < allowed - _NEAR * abs(allowed):
            self._passed = simulated, real
        else:
            return False
        high, real_high = self._missed[-1]
        if self._passed:
            low, real_low = self._passed
            self.error = low + 0.9 * (high - low) * (allowed - real_low) / (real_high - real_low)
            return self.error > low
        miss = (real - allowed) * (0.1 + len(self._missed))  # ever bolder
        lower = high * allowed / (allowed + miss) if allowed > 0 else high - miss
        self.error = math.nextafter(lower, -math.inf)
        return True

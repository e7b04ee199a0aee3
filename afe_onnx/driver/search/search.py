"""Find the cheapest promote list that reaches an accuracy goal."""

from __future__ import annotations

import math
import os
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

from afe_onnx.annotate.chooser import Candidate
from afe_onnx.annotate.lists import Promote, quoted
from afe_onnx.driver.compile import compile
from afe_onnx.driver.job import Job, Options, Shapes
from afe_onnx.driver.search import workers
from afe_onnx.driver.search.costs import Costs
from afe_onnx.driver.search.fitting import NEARLY_ALL, Fitting
from afe_onnx.driver.search.patterns import (
    Entry,
    Pattern,
    candidate_of,
    entries_of,
    find_patterns,
    shortened,
)
from afe_onnx.driver.search.problem import Problem, journal_key
from afe_onnx.driver.search.real_errors import Aim, RealErrors, real_errors
from afe_onnx.driver.search.scorer import CandidateScorer
from afe_onnx.driver.search.scores import Journal, OutOfTimeError, ScoreCache
from afe_onnx.driver.search.strategy import SHORT_LIST
from afe_onnx.driver.stages import calibrate
from afe_onnx.frontend import ModelLike, load_graph
from afe_onnx.ir.floats import usual_float_flags
from afe_onnx.runtime.execute.runs import Progress, Runs, Split
from afe_onnx.runtime.metrics.accuracy import PLAIN_SQNR, Metric, UserMetric, metric_named
from afe_onnx.runtime.metrics.difference import worst_sqnr
from afe_onnx.runtime.runners import RunnerLike, load_runner
from afe_onnx.runtime.samples import Data
from afe_onnx.targets.registry import TargetLike, load_target

_ATTEMPTS = 4
_ENOUGH_SAMPLES = 16
_WIDEST_MARGIN = 0.25  # of the allowed error


@dataclass
class SearchResult:
    """What `search_list` found. Its scores are those of the really annotated model."""

    lines: list[str]  # a promote list: the lines that were kept, then those that were found
    score: float  # on all samples
    reached: bool
    share: float  # of the multiply-accumulates that are above the lowest precision
    switches: int
    simulations: int
    notes: list[str] = field(default_factory=list)  # what limits it, or what was left undone
    weight_bytes: int = 0  # of the matrices and tables, at their planned precisions
    held_back: int = 0  # how many samples were kept for checking
    held_back_score: float | None = None
    warnings: list[str] = field(default_factory=list)  # about the samples


@usual_float_flags()
def search_list(
    model: ModelLike,
    target: TargetLike,
    data: Data,
    goal: float,
    *,
    promote: Promote | None = None,
    metric: str | UserMetric = worst_sqnr,
    executor: Executor | None = None,
    max_seconds: float | None = None,
    journal: str | os.PathLike[str] | None = None,
    providers: Sequence[str] = (),
    progress: Progress | None = None,
    shapes: Shapes | None = None,
    calibration: str | os.PathLike[str] | None = None,
    on: RunnerLike | None = None,
) -> SearchResult:
    """`metric` is "sqnr", "kl", "top1", "cosine", "boxes", or a function where higher is better.

    Scores are noted in the file `journal`, from which an interrupted search resumes.
    The file `calibration` keeps what the samples have shown, for any later search of this model.
    With `on`, a runner's name or class, the list must reach the goal on that toolchain too.
    """
    chosen = PLAIN_SQNR if metric is worst_sqnr else metric_named(metric, goal)
    kept = Path(calibration) if calibration else None
    search = Search.of(model, target, data, promote, chosen, providers, progress, shapes, kept, on)
    pool = partial(workers.borrowed, executor) if executor else workers.threads
    return search.run(goal, pool, max_seconds, Path(journal) if journal else None)


class Search:
    """One calibrated model, on which lists can be searched for any goal."""

    def __init__(self, job: Job, runs: Runs, metric: Metric, on: RunnerLike | None = None) -> None:
        """The search sees only the samples of `runs`, and holds back those that it does."""
        self._progress, self.job = runs.progress, job
        self.problem = Problem.of_all_layers(job, runs, metric)
        self._split, self._warnings = self.problem.evaluator.runs.split, list[str]()
        self._scorer = CandidateScorer(self.problem)
        self._costs = Costs(self._scorer)
        self._checked = cache(partial(real_errors, self.job, self.problem, on))
        self._patterns = cache(self._find_patterns)

    def _find_patterns(self) -> list[Pattern]:
        plan = self._scorer.plan(Candidate(), with_scales=False)
        return list(find_patterns(self.job, self.problem.units, plan))

    def _real(self, entries: list[Entry]) -> RealErrors:
        if self._progress:
            self._progress("running the written model", 0, 0)
        return self._checked(tuple(entries))

    @staticmethod
    def of(
        model: ModelLike,
        target: TargetLike,
        data: Data,
        promote: Promote | None = None,
        metric: Metric = PLAIN_SQNR,
        providers: Sequence[str] = (),
        progress: Progress | None = None,
        shapes: Shapes | None = None,
        kept: Path | None = None,
        on: RunnerLike | None = None,
    ) -> Search:
        """Calibrate a model, to search on all of the samples. The file `kept` saves that work."""
        runner = load_runner(on) if on else None  # a missing toolchain fails before any long run
        options = Options(
            promote, data, shapes=shapes, metric=metric, providers=providers, progress=progress
        )
        job = Job.of(load_graph(model), load_target(target), replace(options, cache=kept))
        job = compile(job, last=calibrate)
        assert job.runs and job.samples, "a search has data and a metric"
        split = job.runs.split
        everything = Split(tuple(sorted(split.fitted + split.unseen)), split.held_back)
        search = Search(job, replace(job.runs, split=everything), metric, runner)
        search._warnings = job.samples.warnings
        return search

    def run(
        self,
        goal: float,
        pool: workers.Pool,
        max_seconds: float | None = None,
        journal: Path | None = None,
    ) -> SearchResult:
        """Search, and check the list on the model that `afe annotate` would write."""
        allowed, empty = self.problem.metric.to_error(goal), list[Entry]()
        aim = allowed
        if not self._is_far_off(allowed):
            # Other samples give another mean, so the aim lies a standard error inside the goal.
            aim /= 1 + min(self._real(empty).spread, _WIDEST_MARGIN)
            if not self.problem.units or self._real(empty).worst <= aim:
                return self._result(empty, allowed)
        with pool(self._scorer) as pooled:
            key = journal_key(self.job, self.problem) if journal else ""
            scores = ScoreCache(pooled, Journal(journal, key), self._progress)
            fitting = Fitting(scores, self._costs, self._split)
            scores.deadline = time.monotonic() + (math.inf if max_seconds is None else max_seconds)
            try:
                entries = self._verified(fitting, aim)
            except OutOfTimeError:
                result = self._result(self._best_so_far(fitting, allowed), allowed, fitting)
                note = "time ran out, so the list may have lines to spare; run again to go on"
                return replace(result, notes=[note])
        scores.journal.discard()
        return self._result(entries, allowed, fitting)

    def _is_far_off(self, allowed: float) -> bool:
        """Whether calibration has shown already that the worst sample needs a list."""
        seen, metric = self.job.calibration.accuracy, self.problem.metric
        if seen is None or self.job.matches or metric.is_pooled or not self.problem.units:
            return False
        return seen.metric.name == metric.name and not metric.function and seen.error > 4 * allowed

    def _verified(self, fitting: Fitting, allowed: float) -> list[Entry]:
        """A runtime can round in its own way, so the aim is corrected by the real model's error."""
        aim, passing = Aim(allowed), []
        for _ in range(_ATTEMPTS):
            if (candidate := fitting.cheapest(aim.error)) is None:
                break
            entries = fitting.short_list(candidate, self._patterns)
            if (real := self._real(entries).worst) <= allowed:
                passing.append(entries)
            if not aim.correct(fitting.error(candidate_of(entries)), real):
                break
        if passing:
            return min(
                passing, key=lambda each: self._costs.price(self._costs.of(candidate_of(each)))
            )
        return min([], self._everything(fitting), key=lambda each: self._real(each).worst)

    def _best_so_far(self, fitting: Fitting, allowed: float) -> list[Entry]:
        best = entries_of(fitting.goal.last_passed or Candidate(), self.problem.units)
        return best if best and self._real(best).worst <= allowed else self._everything(fitting)

    def _everything(self, fitting: Fitting) -> list[Entry]:
        return shortened(fitting.everything, self.problem, self._patterns, defaultdict(float))

    def _result(
        self, entries: list[Entry], allowed: float, fitting: Fitting | None = None
    ) -> SearchResult:
        candidate = candidate_of(entries)
        real, cost = self._real(entries), self._costs.of(candidate)
        to_value, is_reached = self.problem.metric.to_value, real.worst <= allowed
        kept = [f"{quoted(m.selector)} {m.choice.precision}  # kept" for m in self.job.matches]
        return SearchResult(
            kept + (fitting.lines(entries) if fitting else []),
            to_value(real.overall),
            is_reached,
            cost.share,
            len(self._scorer.plan(candidate, with_scales=False).switches),
            fitting.scores.simulated if fitting else 1,
            self._about_gain(fitting, cost.share) if is_reached else [self._limit(fitting)],
            cost.weight_bytes,
            len(self._split.held_back),
            None if real.held_back is None else to_value(real.held_back),
            [*self._about_samples(fitting), *self._warnings],
        )

    def _about_samples(self, fitting: Fitting | None) -> list[str]:
        warnings, count = [], len(self.problem.evaluator.runs)
        if fitting and fitting.first_miss is not None:
            metric = self.problem.metric
            figure = metric.describe(metric.to_value(fitting.first_miss))
            warnings.append(
                f"a first list gave {figure} on the held-back samples, so it was fitted to those"
                " too; check it on others with `afe compare`"
            )
        if count < _ENOUGH_SAMPLES:
            held = f"only {len(self._split.held_back)}" if self._split.held_back else "none"
            warnings.append(
                f"too few samples: of {count}, {held} could be held back, so the list may not hold"
                f" on others; give {_ENOUGH_SAMPLES} or more"
            )
        return warnings

    def _about_gain(self, fitting: Fitting | None, share: float) -> list[str]:
        is_long = len(self.problem.units) > SHORT_LIST
        if not fitting or not (fitting.gave_up or (share > NEARLY_ALL and is_long)):
            return []
        lowest = self.problem.target.lowest
        early = ", so the search stopped early" if fitting.gave_up else ""
        return [
            f"the goal leaves almost nothing in {lowest}{early}; lower it, or check that"
            f" {self.problem.metric.name} suits this output"
        ]

    def _limit(self, fitting: Fitting | None) -> str:
        target = self.problem.target
        top = fitting.top if fitting else target.highest
        held = [m.choice.origin for m in self.job.matches if m.choice.precision is not top]
        causes = [f"the kept lines hold layers lower ({', '.join(held[:3])})"] if held else []
        if top.bits < 32:
            causes.append(f"{top} is the most accurate that {target.name} has")
        if self.job.graph.brings_scales:
            causes.append("the holders' ranges clip, and the inputs keep their 8 bits")
        why = "; ".join(causes) or "what no list can name is still rounded, or the model is random"
        return f"even with every layer in {top} the goal is missed: {why}"

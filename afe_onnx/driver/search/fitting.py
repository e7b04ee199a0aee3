"""Fit a list to most of the samples, and check it on the rest."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property

from afe_onnx.annotate.chooser import Candidate, Line
from afe_onnx.driver.search.costs import Cost, Costs
from afe_onnx.driver.search.patterns import Entry, Pattern, candidate_of, entries_of, shortened
from afe_onnx.driver.search.problem import all_at
from afe_onnx.driver.search.ranking import rank
from afe_onnx.driver.search.scorer import Trial
from afe_onnx.driver.search.scores import ScoreCache
from afe_onnx.driver.search.strategy import SHORT_LIST, Goal, Strategy, tries_for
from afe_onnx.runtime.execute.runs import Split
from afe_onnx.runtime.metrics.accuracy import SQNR, Metric

NEARLY_ALL = 0.9  # of the MACs
_RANKING_SAMPLES = 3
_SWITCHES = 0.02  # the price of a line for every unit, so that no line is free
_WORTH = 0.03  # of the error that is left, for a line to be worth its place
_SURPRISE = 2  # with so many times the allowed error, the ranking has missed something


class Fitting:
    """The search among simulated candidates. It keeps its ranking from one aim to the next."""

    def __init__(self, scores: ScoreCache, costs: Costs, split: Split) -> None:
        self.scores, self._costs, self._split = scores, costs, split
        self._problem = scores.workers.scorer.problem
        self._fitted = [split.fitted]
        self.goal = Goal(scores, math.inf, self._fitted)
        self.top = self._problem.target.highest  # the most accurate step: int16 can beat BF16
        self.first_miss: float | None = None  # the error on the held-back samples that it mended
        self._strategy: Strategy | None = None

    @property
    def everything(self) -> Candidate:
        """The most accurate list."""
        return all_at(self._problem.units, self.top)

    @property
    def gave_up(self) -> bool:
        """Whether it stopped early, since the goal leaves almost nothing at the lowest type."""
        return self._strategy is not None and self._strategy.gave_up

    def error(self, candidate: Candidate) -> float:
        """The simulated error, on the worse of the two sets of samples."""
        trials = [
            Trial(candidate, samples)
            for samples in (*self._fitted, self._split.held_back)
            if samples
        ]
        return max(self.scores.errors(trials, "checking"))

    def cheapest(self, aim: float) -> Candidate | None:
        """A list whose simulated error is at most `aim` on both sets, if there is one."""
        goal, few = self.goal, _few(self._split.fitted)
        goal.error, goal.last_passed = aim, None
        if self._strategy is None:
            self._choose_top(few)
            goal.sets = self._fitted = self._hardest_first()
        if goal.measure(self.everything) > aim:
            return None
        strategy = self._strategy = self._strategy or self._ranked(few)
        candidate = strategy.enough(goal)
        if self._holds(candidate) and self._holds(candidate := strategy.trimmed(candidate, goal)):
            return candidate
        self.first_miss, goal.sets = self.error(candidate), [self._split.held_back, *self._fitted]
        if self.first_miss > _SURPRISE * aim > 0:
            self._strategy = self._ranked(self._worst(candidate, self._split.held_back))
        return self.cheapest(aim)

    def worst_within(self, fits: Callable[[Candidate], bool], aim: float) -> dict[Line, float]:
        """The lines of most value that fit a budget, each with its layer's share of the error."""
        if self._strategy is None:
            few = _few(self._split.fitted)[: 1 if self._problem.metric.has_frames else None]
            self._choose_top(few)
            self._strategy = self._ranked(few)
        return self._strategy.within(fits, aim, _WORTH)

    def short_list(
        self, candidate: Candidate, patterns: Callable[[], list[Pattern]]
    ) -> list[Entry]:
        """A candidate in fewer lines, if those hold too. Spare lines are then dropped."""
        entries = shortened(candidate, self._problem, patterns, self._prices)
        whole = candidate_of(entries)
        if not self._holds(whole):
            return entries_of(candidate, self._problem.units)
        if self.gave_up:
            return entries
        slack = self.goal.error - self.goal.measure(whole)
        bound = math.inf if len(entries) <= SHORT_LIST else slack
        doubtful = [e for e in entries if whole != candidate and self._gain(e) <= bound]
        doubtful.sort(key=self._gain)
        count, tries = 1, 0
        while (
            doubtful
            and tries < tries_for(len(entries))
            and not self.goal.is_tight(candidate_of(entries))
        ):
            rest, tries = [entry for entry in entries if entry not in doubtful[:count]], tries + 1
            if self.goal.measure(
                less := candidate_of(rest), "dropping lines"
            ) <= self.goal.error and self._holds(less):
                entries, doubtful, count = rest, doubtful[count:], count * 2
            else:
                doubtful, count = doubtful[count == 1 :], 1
        return entries

    def lines(self, entries: list[Entry]) -> list[str]:
        """The entries as a promote list, with what each line buys and costs."""
        return [f"{entry}  # {self._comment(entries, entry)}" for entry in entries]

    def _gain(self, entry: Entry) -> float:
        return sum(map(self._strategy.gain, entry.lines)) if self._strategy else 0.0

    def _holds(self, candidate: Candidate) -> bool:
        return self.error(candidate) <= self.goal.error

    def _choose_top(self, samples: tuple[int, ...]) -> None:
        steps = self._problem.target.ladder[:0:-1]
        trials = [Trial(all_at(self._problem.units, s), samples, is_additive=True) for s in steps]
        errors = self.scores.errors(trials, "trying each precision")
        self.top = steps[errors.index(min(errors))]

    def _hardest_first(self) -> list[tuple[int, ...]]:
        """Where the worst sample counts, the hardest few are enough to show most misses."""
        metric, fitted = self._problem.metric, self._split.fitted
        if metric.is_pooled or metric.function or len(fitted) <= 2 * _RANKING_SAMPLES:
            return [fitted]
        hardest = self._worst(Candidate(), fitted)
        return [hardest, tuple(index for index in fitted if index not in hardest)]

    def _worst(self, candidate: Candidate, samples: tuple[int, ...]) -> tuple[int, ...]:
        trials = [Trial(candidate, (index,), is_additive=True) for index in samples]
        ranked = sorted(zip(self.scores.errors(trials, "checking"), samples, strict=True))
        return tuple(sorted(index for _, index in ranked[-_RANKING_SAMPLES:]))

    @cached_property
    def _line_costs(self) -> dict[Line, Cost]:
        return self._costs.of_lines()

    @cached_property
    def _prices(self) -> dict[Line, float]:
        each, ladder = _SWITCHES / len(self._problem.units), self._problem.target.ladder
        costs = self._line_costs.items()
        return {
            line: self._costs.price(cost) + each * ladder.index(line[1]) for line, cost in costs
        }

    def _ranked(self, samples: tuple[int, ...]) -> Strategy:
        units, ladder = self._problem.units, self._problem.target.ladder
        steps = ladder[1 : ladder.index(self.top) + 1]
        ranking = rank(self.scores, units, samples, steps)
        return Strategy(ranking, self._prices, self.everything, self._raises_most)

    def _raises_most(self, candidate: Candidate) -> bool:
        return self._costs.of(candidate).share > NEARLY_ALL

    def _comment(self, entries: list[Entry], entry: Entry) -> str:
        seen, candidate = self.scores.seen, candidate_of(entries)
        if self._strategy is None or Trial(candidate, self.goal.sets[0]) not in seen:
            return "not tried alone"
        without = candidate_of([other for other in entries if other is not entry])
        tried = [
            (seen.get(Trial(without, s)), seen.get(Trial(candidate, s))) for s in self.goal.sets
        ]
        pairs = [(one, other) for one, other in tried if one is not None and other is not None]
        error = seen[Trial(candidate, self.goal.sets[0])]
        before, after = max(pairs, default=(error + self._gain(entry), error))
        gain = _described_gain(self._problem.metric, before, after)
        cost = Cost.sum(self._line_costs[line] for line in entry.lines)
        growth = cost.weight_bytes / (self._costs.start.weight_bytes or 1)
        price = f"{cost.share:.1%} of the MACs"
        price += f" and {growth:.1%} more weight bytes" if round(growth, 3) else ""
        count = f"{len(entry.lines)} layers; " if len(entry.lines) > 1 else ""
        return f"{count}buys {'' if pairs else 'about '}{gain} for {price}"


def _few(samples: tuple[int, ...]) -> tuple[int, ...]:
    """A few samples to rank on, spread over all, since neighbours are often alike."""
    return samples[:: math.ceil(len(samples) / _RANKING_SAMPLES)]


def _described_gain(metric: Metric, before: float, after: float) -> str:
    """The change from one error to another, in the metric's unit."""
    gain = abs(metric.to_value(after) - metric.to_value(before))
    if metric.function:
        return f"{gain:.4g}"
    return f"{gain:.2f} dB" if metric.name == SQNR.name else f"{gain:.2g} of {metric.name}"

"""Score candidate lists on one simulation. Each worker builds one scorer from the Problem."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from afe_onnx.annotate.planner import Planner
from afe_onnx.frontend import index_model
from afe_onnx.ir.graph import nodes_by_name
from afe_onnx.ir.plan import Choice, Pin, Plan, Rank, Roundings
from afe_onnx.runtime.replay import Replay, Step
from afe_onnx.runtime.simulator import Simulator
from afe_onnx.search.problem import Problem
from afe_onnx.search.units import Candidate, all_at


class Trial(NamedTuple):
    """A candidate, to be run on some of the samples."""

    candidate: Candidate
    samples: tuple[int, ...]
    is_additive: bool = False  # scored by the objective's additive form


class CandidateScorer:
    """Plans and simulates candidates. Several threads may share it."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.graph = replace(index_model(problem.model), ranges=problem.ranges)
        self.nodes = self.graph.fact(nodes_by_name)
        self._planner = Planner(self.graph, problem.target, refinements=problem.refinements)
        self._kept = [
            Pin(self.nodes[name] if is_node else self.graph.tensors[name], choice)
            for is_node, name, choice in problem.kept
        ]
        self._examples: list[Roundings] = []
        self._simulator: Simulator | None = None
        self._lock = threading.RLock()
        self.roundings = lru_cache(maxsize=4)(self._roundings)  # one list runs on several sets

    def plan(self, candidate: Candidate, with_scales: bool = True) -> Plan:
        """The plan under the kept lines and the candidate's."""
        pins = self._kept + [
            Pin(self.nodes[name], Choice(precision, "", "search", Rank.USER))
            for unit, precision in sorted(candidate)
            for name in self.problem.units[unit].nodes
        ]
        with self._lock:
            return self._planner.draft(pins) if with_scales else self._planner.precisions(pins)

    def error(self, trial: Trial, map_samples: Callable[..., Iterable[Any]] = map) -> float:
        """A trial's error. `map_samples` may be an executor's `map`, to run samples in parallel."""
        with self._lock:
            roundings = self.roundings(trial.candidate)
            if self._simulator is None or not self._simulator.covers(roundings):
                self._simulator = self._build(roundings)
            simulator = self._simulator
            settings = simulator.settings(roundings)
        problem = self.problem
        feeds = [problem.samples[index] for index in trial.samples]
        run = Replay(lambda sample: simulator.run(sample | settings)[0])
        is_linked = any(isinstance(sample, Step) and sample.links for sample in feeds)
        outputs = (map if is_linked else map_samples)(run, feeds)
        objective = problem.objective.additive if trial.is_additive else problem.objective
        return objective.error([problem.references[i] for i in trial.samples], outputs, feeds)

    def _roundings(self, candidate: Candidate) -> Roundings:
        return self.problem.target.format.roundings(self.plan(candidate), self.problem.target)

    def _build(self, roundings: Roundings) -> Simulator:
        """A simulation that can round wherever likely lists do, so that it is seldom rebuilt."""
        if not self._examples:
            units, ladder = self.problem.units, self.problem.target.ladder
            lists = [all_at(units, step) for step in ladder]
            lists += (frozenset(line for line in lists[-1] if line[0] % 2 == i) for i in (0, 1))
            self._examples = list(map(self.roundings, lists))
        self._examples.append(roundings)
        # One thread each: candidates run side by side, and sums keep one order everywhere.
        limits, providers = self.plan(frozenset()).limits, self.problem.providers
        return Simulator(self.graph, self._examples, limits=limits, providers=providers, threads=1)

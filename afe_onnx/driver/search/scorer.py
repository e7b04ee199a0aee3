"""Score candidate lists on one simulation. Each worker builds one scorer from the Problem."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from afe_onnx.analysis.walks import uses
from afe_onnx.annotate.chooser import Candidate
from afe_onnx.annotate.planner import Planner
from afe_onnx.driver.search.problem import Problem, all_at
from afe_onnx.frontend import index_model
from afe_onnx.ir.graph import Tensor, nodes_by_name
from afe_onnx.ir.plan import Choice, Pin, Plan, Rank, Roundings, tensor_at
from afe_onnx.lowering import legal_plan
from afe_onnx.lowering.backend import backend_of
from afe_onnx.runtime.execute.replay import Replay, Run
from afe_onnx.runtime.execute.runs import Runs
from afe_onnx.runtime.execute.simulator import Simulation
from afe_onnx.runtime.metrics.accuracy import additive_form
from afe_onnx.runtime.metrics.difference import Outputs

Map = Callable[..., Iterable[Any]]


class Trial(NamedTuple):
    """A candidate, to be run on some of the samples."""

    candidate: Candidate
    samples: tuple[int, ...]
    is_additive: bool = False  # scored by the metric's additive form


class CandidateScorer:
    """Plans and simulates candidates. Several threads may share it."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.graph = replace(index_model(problem.model), ranges=problem.ranges)
        self.nodes = self.graph.fact(nodes_by_name)
        self._planner = Planner(
            self.graph, problem.target, problem.keep_io_types, problem.refinements
        )
        self._kept = [
            Pin(self.nodes[name] if is_node else self.graph.tensors[name], choice)
            for is_node, name, choice in problem.kept
        ]
        self._examples: list[Roundings] = []
        self._loaded: tuple[Simulation, Run] | None = None
        self._lock = threading.RLock()
        self.roundings = lru_cache(maxsize=4)(self._roundings)  # one list runs on several sets

    def plan(self, candidate: Candidate, with_scales: bool = True) -> Plan:
        """The plan under the kept lines and the candidate's."""
        pins = self._kept + [
            Pin(
                self.nodes.get(name) or self.graph.tensors[name],
                Choice(precision, "", "search", Rank.USER),
            )
            for unit, precision in sorted(candidate)
            for name in self.problem.units[unit].nodes
        ]
        with self._lock:
            return (
                legal_plan(self._planner, pins) if with_scales else self._planner.precisions(pins)
            )

    def outputs(
        self, candidate: Candidate, runs: Runs, map_samples: Map = map
    ) -> Iterable[Outputs]:
        """A candidate's simulated outputs. With an executor's `map`, samples run in parallel."""
        with self._lock:
            roundings = _on_fewer_switches(self.roundings(candidate))
            if self._loaded is None or not self._loaded[0].covers(roundings):
                self._loaded = self._load(roundings)
            simulation, simulated = self._loaded
            settings = simulation.settings(roundings)
        run = Replay(lambda sample: simulated(sample | settings))
        return map(run, runs) if runs.has_states else map_samples(run, runs)

    def error(self, trial: Trial, map_samples: Map = map) -> float:
        """A trial's error. Less is better."""
        evaluator, metric = self.problem.evaluator.only(trial.samples), self.problem.metric
        outputs = self.outputs(trial.candidate, evaluator.runs, map_samples)
        if trial.is_additive:
            return evaluator.score(outputs, additive_form(metric)).error
        return evaluator.score(outputs, metric).error_unless_ruined

    def _roundings(self, candidate: Candidate) -> Roundings:
        target = self.problem.target
        return backend_of(target.format).roundings(self.plan(candidate), target)

    def _load(self, roundings: Roundings) -> tuple[Simulation, Run]:
        """A simulation that can round wherever likely lists do, so that it is seldom rebuilt."""
        if not self._examples:
            units, ladder = self.problem.units, self.problem.target.ladder
            lists = [all_at(units, step) for step in ladder]
            lists += (frozenset(line for line in lists[-1] if line[0] % 2 == i) for i in (0, 1))
            self._examples = [_on_fewer_switches(self.roundings(each)) for each in lists]
        self._examples.append(roundings)
        examples = list(self._examples)
        if self._loaded:  # or else each residual block would cause a load of its own
            examples += map(_at_each_reader, self._examples)
        simulation = Simulation(self.graph, examples, limits=self.plan(frozenset()).limits)
        # One thread each: candidates run side by side, and sums keep one order everywhere.
        return simulation, simulation.load(self.problem.evaluator.runs.providers, threads=1)


def _on_fewer_switches(roundings: Roundings) -> Roundings:
    """A tensor's only reader can use the tensor's own switch, unless that is taken."""
    moved = {}
    for place, rounding in roundings.items():
        tensor = tensor_at(place)
        is_free = tensor.is_activation and len(tensor.uses) == 1 and tensor not in roundings
        moved[tensor if is_free else place] = rounding
    return moved


def _at_each_reader(roundings: Roundings) -> Roundings:
    """Where a list parts the readers of a tensor, the rounding moves to some of them."""
    tensors = (place for place in roundings if isinstance(place, Tensor) and place.is_activation)
    forks = (tensor for tensor in tensors if len(uses(tensor)) > 1)
    return {use: roundings[tensor] for tensor in forks for use in uses(tensor) if use[0].outputs}

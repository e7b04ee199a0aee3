"""Set a search up: the layers that its lines may name, and the original's outputs."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from afe_onnx.analysis.composites import composites
from afe_onnx.analysis.quantized import is_quantized
from afe_onnx.analysis.roles import roles
from afe_onnx.annotate.chooser import Candidate
from afe_onnx.annotate.planner import Planner
from afe_onnx.calibrate.cache import fingerprint
from afe_onnx.calibrate.calibration import Refinements
from afe_onnx.driver.job import Job
from afe_onnx.driver.summary import list_name
from afe_onnx.errors import ModelError
from afe_onnx.frontend.opset import with_opset_from
from afe_onnx.ir.constants import view_of
from afe_onnx.ir.graph import Graph, Node
from afe_onnx.ir.model import Model
from afe_onnx.ir.plan import Choice, Plan, Rank
from afe_onnx.ir.precision import Precision
from afe_onnx.ir.rewrite import Rewrite
from afe_onnx.ir.weight import Extent, Ranges
from afe_onnx.runtime.execute.ranges import measure
from afe_onnx.runtime.execute.runs import Runs
from afe_onnx.runtime.execute.simulator import SIMULATION_OPSET
from afe_onnx.runtime.metrics.accuracy import Metric
from afe_onnx.runtime.metrics.evaluator import Evaluator
from afe_onnx.targets.target import Target


class Unit(NamedTuple):
    """A layer, or a whole composite. It holds only names, so that it can be pickled."""

    name: str  # in a list
    nodes: tuple[str, ...]
    steps: dict[Precision, Precision]  # what it takes for each step of the ladder that raises it
    anchor: Precision | None  # the line that keeps it low while its neighbours are raised
    kind: str  # equal for units that do the same job in different blocks


def find_units(planner: Planner, plan: Plan) -> list[Unit]:
    """The layers that the user's list leaves free, and that can rise from where `plan` has them."""
    graph, target = planner.graph, planner.target
    members = graph.fact(composites)
    units: dict[Node, Unit] = {}
    for node in planner.solver.layers():
        choice, composite = plan.nodes.get(node), members.get(node)
        if choice is None or choice.rank >= Rank.USER or choice.precision not in target.ladder:
            continue
        named, nodes = (composite.last, composite.nodes) if composite else (node, (node,))
        views = filter(None, (view_of(graph, tensor) for tensor in node.inputs))
        shapes = [view.weight.shape for view in views if view.rank > 1]
        steps = _steps(node, choice.precision, target, bool(shapes) or graph.fixes_scale(node))
        if steps and named not in units:
            op = composite.kind if composite else node.op
            units[named] = Unit(
                list_name(graph, named),
                tuple(member.name for member in nodes),
                steps,
                _anchor(node, choice.precision, target),
                f"{op} {graph.fact(roles).get(node)} {shapes}",
            )
    return list(units.values())


def all_at(units: list[Unit], step: Precision) -> Candidate:
    """Every unit that a step of the ladder would raise."""
    return frozenset((i, unit.steps[step]) for i, unit in enumerate(units) if step in unit.steps)


def _steps(
    node: Node, start: Precision, target: Target, has_weights: bool
) -> dict[Precision, Precision]:
    place = target.ladder.index
    steps = {}
    for step in target.ladder[place(start) + 1 :]:
        plain = step if has_weights or step.activations not in target.ladder else step.activations
        if place(fitting := target.fit(plain, node.op)) > place(start):
            steps[step] = fitting
    return steps


def _anchor(node: Node, start: Precision, target: Target) -> Precision | None:
    """The line that keeps a layer low. A kernel that returns floats needs none."""
    has_kernel = target.format.has_grids and start.has_grid
    return None if has_kernel and target.kernel(node.op, start).float_result else start


@dataclass
class Problem:
    """All that a worker needs, by name, so that it can be pickled."""

    model: Model
    target: Target
    keep_io_types: bool
    ranges: Ranges | None
    refinements: Refinements
    kept: list[tuple[bool, str, Choice]]  # the user's pins: whether a node, its name, the choice
    units: list[Unit]
    evaluator: Evaluator
    metric: Metric

    @staticmethod
    def of(job: Job, evaluator: Evaluator, metric: Metric, units: list[Unit]) -> Problem:
        """That of a calibrated job, for lists that name these units."""
        graph = _simulation_graph(job, evaluator.runs)
        return Problem(
            Rewrite(graph).finish(),
            job.target,
            job.options.keep_io_types,
            graph.ranges,
            job.calibration.refinements,
            [(isinstance(subject, Node), subject.name, choice) for subject, choice in job.pins],
            units,
            evaluator.in_memory(),
            metric,
        )

    @staticmethod
    def of_all_layers(job: Job, runs: Runs, metric: Metric) -> Problem:
        """For lists that may name any layer which the user's list leaves free."""
        if job.target.format.has_grids and is_quantized(job.graph):
            raise ModelError("the model is already quantized; search on its float original")
        planner = Planner(job.graph, job.target)
        units = find_units(planner, planner.precisions(job.pins))
        assert job.reference, "it has runs"
        problem = Problem.of(job, job.reference.evaluator(runs), metric, units)
        problem.evaluator.score(problem.evaluator.expected, metric).require_evidence()
        return problem


def _simulation_graph(job: Job, runs: Runs) -> Graph:
    """A job's graph, with the opset and the ranges that a simulation of its plans needs."""
    graph, ranges = job.graph, job.graph.ranges
    if not job.target.format.has_layers:
        return graph
    graph = with_opset_from(graph, SIMULATION_OPSET)
    if (ranges is None or graph is not job.graph) and not graph.fixes_activations:
        # Marks need no ranges, but their simulation does.
        measured = measure(graph, runs)
        ranges = measured | dict(ranges or {})
    return replace(graph, ranges=ranges)


def journal_key(job: Job, problem: Problem) -> str:
    """A hash of everything that a score depends on."""
    kept = [(is_node, name, choice.precision) for is_node, name, choice in problem.kept]
    calibration = fingerprint(job.listed, job.target, problem.evaluator.runs)
    text = repr((calibration, kept, problem.units)).encode() + _identity(problem)
    return hashlib.blake2b(text, digest_size=16).hexdigest()


def _identity(problem: Problem) -> bytes:
    """Two of a user's metrics may share a name, so each is known by the scores that it gives."""
    random = np.random.default_rng(0)

    def disturbed(value: Any, size: float) -> Any:
        if not isinstance(value, np.ndarray) or value.dtype.kind != "f" or not value.size:
            return value
        noise = random.normal(0, size * Extent.of(value).peak, value.shape)
        return (value + noise).astype(value.dtype)

    metric, references, scores = problem.metric, list(problem.evaluator.expected), []
    if not (function := metric.function):
        return repr((metric.name, metric.skips_padding)).encode()
    for size in (1e-4, 1e-2, 1):
        outputs = [{name: disturbed(v, size) for name, v in each.items()} for each in references]
        scores.append(float(function(references, outputs)))
    return repr((metric.name, scores)).encode()

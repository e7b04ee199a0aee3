"""Recognize the format of an annotated model, and read its precisions back."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

from afe_onnx.analysis.ops import CONTRIB
from afe_onnx.analysis.quantized import PACKED, has_halves
from afe_onnx.annotate.planner import Planner
from afe_onnx.calibrate.grids import Grids
from afe_onnx.driver.job import Job
from afe_onnx.driver.library import sidecar_path
from afe_onnx.errors import BrokenOutputError, DataError, ModelError
from afe_onnx.frontend import ModelLike, index_model, load_graph
from afe_onnx.frontend.float_model import float_original
from afe_onnx.frontend.inline import with_functions_inlined
from afe_onnx.frontend.opset import with_opset_from
from afe_onnx.ir.graph import Graph, Node, Tensor
from afe_onnx.ir.plan import Plan
from afe_onnx.ir.precision import Precision
from afe_onnx.ir.rewrite import Rewrite
from afe_onnx.ir.storage.text import read_text
from afe_onnx.ir.types import precision_of
from afe_onnx.ir.weight import Ranges
from afe_onnx.lowering.backend import OutputFiles, Reading, backend_of
from afe_onnx.lowering.halves import typed_plan
from afe_onnx.lowering.integer_io import with_float_io
from afe_onnx.runtime.execute.noise import with_fixed_noise
from afe_onnx.runtime.execute.outputs import (
    TimedOutputs,
    default_session,
    outputs_from,
    outputs_in_pieces,
    simulated_outputs,
)
from afe_onnx.runtime.execute.ranges import measure
from afe_onnx.runtime.execute.runs import Runs
from afe_onnx.runtime.execute.simulator import SIMULATION_OPSET, Simulation
from afe_onnx.runtime.execute.spool import Spool
from afe_onnx.runtime.execute.taps import Fusion
from afe_onnx.runtime.metrics.difference import Outputs
from afe_onnx.targets.registry import load_target
from afe_onnx.targets.target import Target

_MAX_SIDECAR_BYTES = 1 << 30
_WHOLE_BYTES = 128 << 20  # of weights, which one session for them all would hold twice
_NO_ROUNDING = "afe finds no rounding in the annotated model; if it has marks, name their --target"
# Built-in targets that together cover every format, in the order in which they are tried.
_ONE_OF_EACH_FORM = (
    "sima",
    "modalix-qdq",
    "modalix",
    "weights",
    "dynamic",
    "qdq",
    "encodings",
    "fp16",
    "bf16",
    "rknn",
)
Way = Literal["simulation", "default session", "as written", "runner"]


@dataclass
class Annotated:
    """An annotated model, as a simulation needs it."""

    reading: Reading
    target: Target
    plan: Plan  # the one that was written, where that is known; else the one that was read
    files: list[Path]  # that were read from beside the model
    warnings: list[str]
    is_simulated: bool = True  # False where afe cannot read it, and only a runner can judge it
    # Where afe has only the plan to simulate: the model that a plugin wrote, without its marks.
    unread: Graph | None = None

    @property
    def graph(self) -> Graph:
        """The annotated model's graph."""
        return self.reading.plan.graph

    @property
    def is_for_onnxruntime(self) -> bool:
        """Whether it is meant to run in onnxruntime's default session."""
        return is_for_onnxruntime(self.graph, self.target) and not self.reading.roundings

    def outputs(
        self, source: Graph, runs: Runs, is_timed: bool = False
    ) -> dict[Way, Iterable[Outputs]]:
        """Its outputs in each way that counts. It raises if it fails where it is meant to run."""
        ways: dict[Way, Iterable[Outputs]] = {}
        real = real_outputs(self.graph, source, runs, is_timed) if self.is_for_onnxruntime else None
        if real is not None:
            ways["default session"] = real
            if not self._rounds_outside_kernels:
                return ways | {"simulation": real}
        return ways | self.simulated(runs)

    @property
    def _rounds_outside_kernels(self) -> bool:
        """Otherwise the strict simulation would run the very kernels of the default session."""
        graph = self.graph
        is_plain = any(graph.nodes_of(*PACKED)) and not any(graph.nodes_of("DequantizeLinear"))
        return not is_plain or graph.fact(has_halves) or self.unread is not None

    def simulated(self, runs: Runs) -> dict[Way, Iterable[Outputs]]:
        """Its outputs in the strict simulation, and those of a plugin's model as it is written."""
        reading, ways = self.reading, dict[Way, Iterable[Outputs]]()
        if reading.roundings or reading.marks or reading.plan.limits:
            simulation = self.simulation()
            run, settings = simulation.load(runs.providers), simulation.settings(reading.roundings)
            ways["simulation"] = Spool(
                outputs_from(lambda feeds: run(feeds | settings), runs, "simulating")
            )
        else:
            ways["simulation"] = Spool(simulated_outputs(self.graph, runs))
        if self.unread:
            ways["as written"] = Spool(simulated_outputs(self.unread, runs))
        return ways

    def simulation(self, taps: Iterable[Tensor] = ()) -> Simulation:
        """The simulation as a model, in which the tensors `taps` can be observed."""
        marks, limits = self.reading.marks, self.reading.plan.limits
        return Simulation(
            self.graph, [self.reading.roundings], taps=taps, marks=marks, limits=limits
        )

    def settled(self, tensor: Tensor) -> Tensor:
        """A tensor as its readers see it: after its mark, fixed scale or Q/DQ pair, if any."""
        path = [tensor]
        while len(path[-1].uses) == 1 and len(path) < 4:
            node = path[-1].uses[0][0]
            if (
                node in self.reading.marks
                or node.op == "DequantizeLinear"
                or self.graph.fixes_scale(node)
            ):
                return node.output
            if node.op != "QuantizeLinear" and (node.op not in ("Clip", "Sum") or len(path) > 1):
                break
            path.append(node.output)
        return tensor


def is_for_onnxruntime(graph: Graph, target: Target) -> bool:
    """Whether a target's output is meant for onnxruntime's CPU kernels, which lack BF16."""
    if not target.format.is_for_onnxruntime(target):
        return False
    return all(precision_of(t.type) is not Precision.BFLOAT16 for t in graph.tensors.values())


def real_outputs(
    graph: Graph, source: Graph, runs: Runs, is_timed: bool = False
) -> Iterable[Outputs] | None:
    """An output's results in onnxruntime's default session. None if its source fails there too.

    If the output alone fails to load or run, it raises a BrokenOutputError. Unless it `is_timed`,
    a large model gets such a session for each piece, so that memory does not grow with it.
    """

    def results(model: Graph) -> Iterable[Outputs]:
        size = sum(tensor.weight.nbytes for tensor in model.tensors.values() if tensor.weight)
        if size > _WHOLE_BYTES and not is_timed and not runs.has_states:
            return Spool(outputs_in_pieces(with_fixed_noise(model), runs, Fusion.DEFAULT))
        run, label = default_session(model, runs.providers), "running the output"
        return TimedOutputs(run, runs, label) if is_timed else Spool(outputs_from(run, runs, label))

    try:
        return results(graph)
    except (ModelError, DataError) as error:
        fault = str(error)
    try:
        results(float_original(source))
    except (ModelError, DataError):
        return None
    raise BrokenOutputError(
        f"the output fails in onnxruntime's default session, where the original works ({fault});"
        " raise the layer that it names with --promote, or choose another target"
    )


def graph_of(annotated: ModelLike | Job, source: Graph) -> Graph:
    """Load the annotated model. Refuse it if its inputs and outputs are not those of `source`."""
    graph = (
        index_model(annotated.written.model)
        if isinstance(annotated, Job)
        else load_graph(annotated)
    )
    _check_same_names("inputs", source.inputs, graph.inputs)
    _check_same_names("outputs", source.main.outputs, graph.main.outputs)
    return with_functions_inlined(with_float_io(graph))


def side_files(annotated: ModelLike | Job, target: Target) -> dict[str, Path]:
    """The files beside a model that belong to some format, such as its encodings, by suffix."""
    if not isinstance(annotated, str | os.PathLike):
        return {}
    forms = (each.format for each in [target, *map(load_target, _ONE_OF_EACH_FORM)])
    paths = {s: sidecar_path(Path(annotated), s) for form in forms for s in form.suffixes}
    return {suffix: path for suffix, path in paths.items() if path.exists()}


def read_back(
    annotated: ModelLike | Job,
    graph: Graph,
    source: Graph,
    target: Target,
    runs: Runs | None,
    is_run: bool = False,
) -> Annotated:
    """Read the precisions of an annotated model, in the target's format or else a built-in one.

    A plugin's file that afe cannot read is refused, unless it `is_run` on a toolchain too.
    """
    job = annotated if isinstance(annotated, Job) else None
    target = job.target if job else target
    files = side_files(annotated, target)
    texts = {
        suffix: read_text(path, _MAX_SIDECAR_BYTES, ModelError) for suffix, path in files.items()
    }
    has_switches = bool(texts or graph.brings_scales or (job and job.written.sidecars)) or any(
        node.signature is None for node in graph.nodes
    )
    graph = with_opset_from(graph, SIMULATION_OPSET) if has_switches else graph
    sidecars = job.written.sidecars if job else texts
    written = OutputFiles(graph, source, sidecars, measure=partial(_ranges, runs) if runs else None)
    if graph.brings_scales:
        return _of_export(graph)
    for candidate in [target] if job else [target, *map(load_target, _ONE_OF_EACH_FORM)]:
        if reading := backend_of(candidate.format).read(written, candidate):
            stale = [path for suffix, path in files.items() if suffix not in reading.sidecars]
            warnings = [f"{path} is ignored, since the model has another format" for path in stale]
            read = [path for path in files.values() if path not in stale]
            plan = job.plan if job else reading.plan
            return Annotated(reading, candidate, plan, read, reading.plan.warnings + warnings)
    if job and target.format.plugin:
        return _of_plan(job, written)
    if target.format.plugin and is_run:
        unknown = Plan(graph, target.name)
        warning = f"afe cannot read what {target.name} writes, so all figures are the runner's"
        floats = Reading(typed_plan(graph, target.name))
        return Annotated(floats, target, unknown, [], [warning], is_simulated=False)
    if not job and (target.format.suffixes or target.format.plugin):
        raise ModelError(_unreadable(target))
    plain = typed_plan(graph, target.name)
    return Annotated(Reading(plain), target, job.plan if job else plain, [], [_NO_ROUNDING])


def _ranges(runs: Runs, graph: Graph, marks: Iterable[Node]) -> Ranges:
    return measure(graph, runs, marks=marks)


def read_finished(path: Path, graph: Graph, target: Target) -> Annotated | None:
    """What a file holds, if it states precisions of its own in a form that afe writes."""
    if graph.brings_scales or target.format.plugin or target.format.suffixes:
        return None
    graph = with_functions_inlined(with_float_io(graph))
    output = read_back(path, graph, graph, target, None)
    if _NO_ROUNDING in output.warnings:
        return None
    return output


def _unreadable(target: Target) -> str:
    if target.format.plugin:
        return (
            f"afe cannot read what {target.name} writes, and so cannot simulate this file;"
            " run it with --on, or give compare_models the Result of annotate_model"
        )
    return f"the model's {target.format.suffixes[0]} file is missing; put it beside the model"


def _of_export(graph: Graph) -> Annotated:
    """Read a model that rounds at each of its fixed scales, and nowhere else."""
    target = Target("export", (Precision.INT8, Precision.INT16))
    grids, plan = Grids(graph, target), Planner(graph, target).precisions()
    reading = Reading(plan, {node.output: grids.of_fixed(node) for node in graph.fixed_scales})
    return Annotated(reading, target, plan, [], [])


def _of_plan(job: Job, written: OutputFiles) -> Annotated:
    """Simulate the plan itself, since afe cannot read a plugin's own format."""
    target, plan = job.target, job.plan
    graph = with_opset_from(plan.graph, SIMULATION_OPSET)
    plan = plan if graph is plan.graph else plan.carried_to(graph)
    if target.format.leaves_scales and not graph.brings_scales:
        ranges = written.measure(graph, ()) if written.measure else {}
        plan = replace(plan, graph=replace(graph, ranges=ranges))
    warnings = [f"afe cannot read what {target.name} writes, and simulates its plan instead"]
    reading = Reading(plan, backend_of(target.format).roundings(plan, target))
    return Annotated(reading, target, plan, [], warnings, unread=without_marks(written.graph))


def without_marks(graph: Graph) -> Graph:
    """A graph in which each unknown node with one job passes its first input on."""
    rewrite = Rewrite(graph)
    for node in graph.nodes:
        is_unknown = node.signature is None and not node.op.startswith(f"{CONTRIB}.")
        if is_unknown and node.inputs and len(node.outputs) == 1:
            rewrite.bypass(node)
    return index_model(rewrite.finish())


def _check_same_names(side: str, one: list[Tensor], other: list[Tensor]) -> None:
    if odd := {tensor.name for tensor in one} ^ {tensor.name for tensor in other}:
        raise ModelError(
            f"only one model has {min(odd)!r} among its {side}; compare two versions of one model"
        )

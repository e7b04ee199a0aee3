"""The conformance kit: what every target must do, tried on a few small models."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

from afe_onnx.analysis.ops import PRODUCTS
from afe_onnx.analysis.walks import origin
from afe_onnx.annotate.solvers.marks.inherit import existing_marks, inherit
from afe_onnx.driver.compare.comparison import Comparison, compare_models
from afe_onnx.driver.job import Job
from afe_onnx.driver.library import annotate_model
from afe_onnx.driver.provenance import KEY
from afe_onnx.driver.reading import without_marks
from afe_onnx.errors import AfeError, DataError, ModelError, TargetError
from afe_onnx.frontend import index_model, load_graph
from afe_onnx.frontend.check import fault_in
from afe_onnx.frontend.float_model import float_original
from afe_onnx.ir.graph import Graph, Node, Tensor, nodes_by_name
from afe_onnx.ir.model import Model
from afe_onnx.ir.plan import Plan
from afe_onnx.ir.precision import Precision
from afe_onnx.ir.storage.scratch import scratch_folder
from afe_onnx.lowering.backend import OutputFiles, backend_of
from afe_onnx.lowering.halves import typed_plan
from afe_onnx.lowering.integer_io import with_float_io
from afe_onnx.lowering.legalize import widened_weights
from afe_onnx.runtime.execute.outputs import simulated_run
from afe_onnx.runtime.metrics.accuracy import RUINED_DB
from afe_onnx.runtime.metrics.difference import worst_sqnr
from afe_onnx.runtime.runners import is_installed, name_of
from afe_onnx.targets.format import ENCODINGS
from afe_onnx.targets.registry import TargetLike, load_target
from afe_onnx.targets.target import Target

_ALLOWED_LOSS_DB = 6  # one bit
_GOOD_DB = 40  # above this, a toolchain's own arithmetic may be what limits it


class Skipped(str):
    """Why a check could not be made."""


Fault = str | AfeError | None


def check_target(target: TargetLike) -> list[str]:
    """Test a target on small models, and return the names of the checks that it has passed.

    If any check fails, raise a TargetError that names each failure.
    """
    return [check for check, skipped in outcomes(load_target(target)).items() if not skipped]


def outcomes(target: Target) -> dict[str, str | None]:
    """Like `check_target`, but gives every check, with the reason if it was skipped."""
    found = dict(_run_checks(target))
    if failures := [f"{c}: {why}" for c, why in found.items() if why and type(why) is not Skipped]:
        cause = next((why for why in found.values() if isinstance(why, AfeError)), None)
        raise TargetError("\n".join(failures)) from cause
    return {check: str(why) if why else None for check, why in found.items()}


def _run_checks(target: Target) -> Iterator[tuple[str, Fault]]:
    """Each check's name, and its fault if it fails."""
    checks = dict(_CHECKS)
    # A plugin that gives qdq another form keeps its runner, which knows only Q/DQ and Casts.
    is_foreign = target.format.plugin or target.format.suffixes
    runner = "" if is_foreign and target.runner == "onnxruntime" else target.runner
    if runner and is_installed(runner):
        checks[f"runs on {name_of(runner)}"] = _runs
        checks[f"{name_of(runner)} obeys the list"] = _compiled_as_planned
    elif runner:
        yield f"runs on {name_of(runner)}", Skipped("the runner is not installed")
    for path in sorted(Path(__file__).with_name("models").glob("*.onnxtxt")):
        with scratch_folder() as folder:
            try:
                case = _Case(onnx.parser.parse_model(path.read_text()), target, folder)
            except AfeError as error:
                yield f"valid output ({path.stem})", error
                continue
            yield from ((f"{name} ({path.stem})", check(case)) for name, check in checks.items())


class _Case:
    """A model and its outputs: first without a list, then twice with one that raises a layer."""

    def __init__(self, model: onnx.ModelProto, target: Target, folder: Path) -> None:
        # Copies of weights would make an output differ even if its precisions did not.
        target = replace(target, normalize=replace(target.normalize, duplicate_weights="none"))
        self.model, self.target, self.source = model, target, folder / "model.onnx"
        self.source.write_bytes(model.SerializeToString())
        self.files = []
        for run, promote in enumerate((None, ["promoted"], ["promoted"])):
            self.result = annotate_model(self.source, target, promote, self._samples())
            (folder / str(run)).mkdir()
            written = self.result.save(folder / str(run) / "out.onnx")
            self.files.append({path.name: path.read_bytes() for path in written})
        self.output = onnx.load_from_string(self.files[-1]["out.onnx"])

    @cached_property
    def comparison(self) -> Comparison | Skipped | AfeError:
        """Of the output with the list, on the target's runner; or why that failed."""
        if refused := next(self.result.plan.graph.nodes_of(*self.target.operators.refused), None):
            return Skipped(f"the compiler refuses {refused.op}")
        try:
            return compare_models(self.model, self.result, self._samples(), on=self.target.runner)
        except AfeError as error:
            return error

    def _samples(self) -> list[dict[str, object]]:
        (info,) = self.model.graph.input
        shape = [dim.dim_value for dim in info.type.tensor_type.shape.dim]
        values = np.random.default_rng(0).uniform(0.1, 2, shape).astype(np.float32)
        return [{info.name: values}, {info.name: -values}]


def _valid(case: _Case) -> str | None:
    """Valid ONNX, which without its marks still computes what the model does."""
    if fault := fault_in(Model(case.output), full=True):
        return fault
    graphs = float_original(load_graph(case.model)), with_float_io(load_graph(case.output))
    try:
        runs = [simulated_run(without_marks(graph)) for graph in graphs]
        sqnr = worst_sqnr(*([run(feeds) for feeds in case._samples()] for run in runs))
    except (ModelError, DataError):  # it may have operators that only its compiler knows
        return None
    return None if sqnr >= RUINED_DB else f"it computes something else ({sqnr:.1f} dB)"


def _interface(case: _Case) -> str | None:
    output = with_float_io(load_graph(case.output)).model.proto
    before, after = ([*model.graph.input, *model.graph.output] for model in (case.model, output))
    return None if before == after else "the names, types or shapes of inputs or outputs changed"


def _obeyed(case: _Case) -> str | None:
    if found := departures(case.result.job):
        return "; ".join(found[:3])
    unlisted = annotate_model(case.model, case.target, data=case._samples()).plan
    differs = unlisted.precision("promoted") is not case.result.plan.precision("promoted")
    is_ignored = differs and _content(case.files[0]) == _content(case.files[1])
    return "a promoted layer changes nothing in the output" if is_ignored else None


def _content(files: dict[str, bytes]) -> dict[str, object]:
    """Without the record of how the model was made, which names the list in any case."""
    model = onnx.load_from_string(files["out.onnx"])
    metadata = {entry.key: entry.value for entry in model.metadata_props if entry.key != KEY}
    return {**files, "out.onnx": (model.graph, metadata)}


def _untouched(case: _Case) -> str | None:
    is_same = case.source.read_bytes() == case.model.SerializeToString()
    return None if is_same else "the input changed"


def _repeatable(case: _Case) -> str | None:
    return None if case.files[1] == case.files[2] else "a second run wrote other bytes"


def _runs(case: _Case) -> Fault:
    if not isinstance(found := case.comparison, Comparison):
        return found
    assert found.on, "a runner was named"
    has_control_flow = len(case.result.plan.graph.scopes) > 1  # which few accelerators take
    if found.on.fallbacks and not has_control_flow:
        return f"{found.on.fallbacks[0]!r} falls back to the CPU"
    if found.on.sqnr_db < min(found.sqnr_db - _ALLOWED_LOSS_DB, _GOOD_DB):
        return f"it gives {found.on.sqnr_db:.1f} dB, and the simulation {found.sqnr_db:.1f}"
    return None


def _compiled_as_planned(case: _Case) -> str | None:
    """A runner may widen a raised layer further, where it lacks that kernel, but not narrow it."""
    if isinstance(found := case.comparison, Skipped):
        return found
    if isinstance(found, AfeError) or not (found.on and found.on.products):
        return Skipped("the runner shows no precision")
    for wrong in found.on.mismatches:
        is_narrowed = wrong.name.endswith("promoted") and wrong.actual == case.target.lowest
        if is_narrowed or wrong.planned is case.target.lowest:
            return f"{wrong.name!r} is planned in {wrong.planned}, but runs in {wrong.actual}"
    return None


_CHECKS: dict[str, Callable[[_Case], Fault]] = {
    "valid output": _valid,
    "interface kept": _interface,
    "plan obeyed": _obeyed,
    "input untouched": _untouched,
    "equal bytes on a rerun": _repeatable,
}


# Read an output back, and find where it departs from its plan.

Findings = Iterator[tuple[str, Precision, Precision | None]]  # what, as planned, as found


def departures(job: Job) -> list[str]:
    """A sentence for each place where the output differs from its plan.

    The list is also empty if the output has a plugin's own format, which afe cannot read.
    """
    plan, target, graph = job.plan, job.target, with_float_io(index_model(job.written.model))
    form = target.format
    findings: Findings = iter(())
    written = OutputFiles(graph, plan.graph, job.written.sidecars)
    if form.names_layers:
        if (reading := backend_of(form).read(written, target)) or not form.plugin:
            findings = _layers(plan, reading.plan if reading else Plan(graph, target.name))
    elif form.has_grids or not form.has_layers:
        forms = [form, ENCODINGS] if form.has_grids else [form]
        readings = filter(None, (backend_of(each).read(written, target) for each in forms))
        if reading := next(readings, None):
            findings = _operands_and_results(plan, reading.plan, target)
        elif not (form.plugin and job.written.sidecars):
            findings = _operands_and_results(plan, typed_plan(graph, target.name), target)
    elif (marks := existing_marks(graph, target)) or not form.plugin:
        findings = _inherited(plan, graph, marks)
    return [
        f"{what} is {found}, not {wanted}"
        for what, wanted, found in findings
        if found is not wanted
    ]


def _layers(plan: Plan, read: Plan) -> Findings:
    """For a format that states each layer's precision."""
    nodes = read.graph.fact(nodes_by_name)
    for node, choice in plan.nodes.items():
        if node.name in nodes:
            yield repr(node.name), choice.precision, read.runs_at(nodes[node.name])


def _operands_and_results(plan: Plan, read: Plan, target: Target) -> Findings:
    """For a format that states each tensor's type, as Casts and Q/DQ do."""
    nodes = read.graph.fact(nodes_by_name)
    widened = widened_weights(plan, target)
    for (node, index), precision in plan.operands.items():
        is_stated = node.op in PRODUCTS or (node, index) in widened or not precision.has_grid
        if node.name in nodes and node.outputs and is_stated:
            found = read.operands.get((nodes[node.name], index), Precision.FLOAT32)
            yield f"{node.inputs[index].name!r}, as {node.name!r} reads it,", precision, found
    for tensor, precision in _held(plan, read.graph):
        if tensor.uses:
            choice = read.tensors.get(tensor)
            yield repr(tensor.name), precision, choice.precision if choice else None


def _held(plan: Plan, graph: Graph) -> Iterator[tuple[Tensor, Precision]]:
    """Each tensor that the plan rounds, found in the output through the node that makes it."""
    nodes = graph.fact(nodes_by_name)
    for site in plan.held:
        tensor = origin(site, plan.graph.fixes_scale)
        maker = tensor.producer
        # Such a fixed scale rounds a branch of its own, and not the node's result.
        is_apart = site is not tensor and (len(tensor.uses) > 1 or tensor in plan.grids)
        if maker and maker.name in nodes and site.is_activation and not is_apart:
            twin = nodes[maker.name].outputs[maker.outputs.index(tensor)]
            yield twin, plan.tensors[site].precision


def _inherited(plan: Plan, graph: Graph, marks: dict[Node, Precision]) -> Findings:
    """For a format in which a tensor inherits its precision from the marks ahead of it."""
    starts = {
        graph.tensors[t.name]: c.precision for t, c in plan.tensors.items() if t.is_model_input
    }
    known, _ = inherit(graph, {node.output: p for node, p in marks.items()}, dict(starts))
    for tensor, precision in _held(plan, graph):
        is_marked = len(tensor.uses) == 1 and tensor.readers[0] in marks
        yield (
            repr(tensor.name),
            precision,
            known.get(tensor.readers[0].output if is_marked else tensor),
        )

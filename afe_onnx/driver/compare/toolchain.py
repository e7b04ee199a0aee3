"""Run an annotated model on a real toolchain, and set what it did beside the plan."""

from __future__ import annotations

import glob
import os
import weakref
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from afe_onnx.driver.compare.outputs import Scores
from afe_onnx.driver.job import Job
from afe_onnx.driver.library import sidecar_path
from afe_onnx.frontend import ModelLike, read_model
from afe_onnx.frontend.index import index_model
from afe_onnx.ir.graph import nodes_by_name
from afe_onnx.ir.plan import Plan
from afe_onnx.ir.precision import Precision
from afe_onnx.ir.storage import writer
from afe_onnx.ir.storage.scratch import scratch_folder
from afe_onnx.ir.types import precision_of
from afe_onnx.lowering.integer_io import with_float_io
from afe_onnx.runtime.execute.noise import with_fixed_noise
from afe_onnx.runtime.runners import Runner, RunnerLike, load_runner
from afe_onnx.targets.format import Sidecars
from afe_onnx.targets.target import Target


@dataclass
class Mismatch:
    """A product whose activations do not have the planned precision."""

    name: str
    planned: Precision
    actual: str


@dataclass
class ToolchainFigures:
    """What a runner found."""

    runner: str
    sqnr_db: float
    score: float | None
    fallbacks: list[str]  # the nodes that were left to the CPU
    products: int  # how many products the toolchain reports a precision for
    mismatches: list[Mismatch]
    notes: list[str]


def open_runner(name: RunnerLike, annotated: ModelLike | Job) -> Runner:
    """Compile a model on a runner. One that is no file as it stands goes to a temporary folder."""
    runner = load_runner(name)
    model = annotated.written.model if isinstance(annotated, Job) else read_model(annotated)
    graph = index_model(model)
    steady = with_fixed_noise(with_float_io(graph))
    if steady is graph and isinstance(annotated, str | os.PathLike):
        return runner(annotated)
    with ExitStack() as stack:
        path = stack.enter_context(scratch_folder()) / "model.onnx"
        files = [(sidecar_path(path, end), data) for end, data in _sidecars(annotated).items()]
        opened = runner(writer.save(model if steady is graph else steady.model, path, files)[0])
        weakref.finalize(opened, stack.pop_all().close)  # it may open its files late
    return opened


def _sidecars(annotated: ModelLike | Job) -> Sidecars:
    """Of a model on disk, the files of its name that belong to no other model."""
    if not isinstance(annotated, str | os.PathLike):
        return annotated.written.sidecars if isinstance(annotated, Job) else {}
    stem = sidecar_path(Path(annotated), "")
    files = (p for p in stem.parent.glob(f"{glob.escape(stem.name)}.*") if p.is_file())
    return {p.name[len(stem.name) :]: p.read_bytes() for p in files if ".onnx" not in p.suffixes}


def toolchain_figures(
    name: str, runner: Runner, scores: Scores, plan: Plan, target: Target
) -> ToolchainFigures:
    """Collect the findings of a runner that has run all the samples."""
    found, count = _mismatches(runner, plan, target), len(runner.precisions)
    return ToolchainFigures(
        name, scores.sqnr_db, scores.score, runner.fallbacks, count, found, runner.notes
    )


def _mismatches(runner: Runner, plan: Plan, target: Target) -> list[Mismatch]:
    """The products that a runner computes at another precision than the plan's."""
    found = []
    for name, actual in runner.precisions.items():
        node = plan.graph.fact(nodes_by_name).get(name)
        planned = plan.runs_at(node) if node else None
        if (
            node
            and planned
            and planned.has_grid
            and (target.only_stores(node) or not target.rounds_activations)
        ):
            planned = precision_of(node.output.type)
        if planned and planned.activations != actual:
            found.append(Mismatch(name, planned, actual))
    return found

"""Run an annotated model on a real toolchain, and set what it did beside the plan."""

from __future__ import annotations

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from afe_onnx.compare.outputs import Scores
from afe_onnx.errors import DataError, ModelError
from afe_onnx.frontend import ModelLike, read_model
from afe_onnx.frontend.index import index_model
from afe_onnx.ir.plan import Plan, nodes_by_name
from afe_onnx.ir.precision import Precision
from afe_onnx.ir.types import precision_of
from afe_onnx.result import Result
from afe_onnx.runtime.noise import with_fixed_noise
from afe_onnx.runtime.runners import Runner, load_runner
from afe_onnx.runtime.session import Feeds
from afe_onnx.storage import writer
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


def open_runner(name: str, annotated: ModelLike | Result) -> Runner:
    """Compile a model on a runner. One in memory, or with noise, is saved to a temporary file."""
    runner = load_runner(name)
    model = annotated._model if isinstance(annotated, Result) else read_model(annotated)
    graph = index_model(model)
    if (steady := with_fixed_noise(graph)) is not graph:
        model = steady.model
    elif isinstance(annotated, str | os.PathLike):
        return runner(annotated)
    with tempfile.TemporaryDirectory(prefix="afe-", ignore_cleanup_errors=True) as folder:
        return runner(writer.save(model, Path(folder, "model.onnx"))[0])


def default_session(annotated: ModelLike | Result, feeds: Feeds) -> tuple[Runner | None, list[str]]:
    """onnxruntime's default session, tried on one sample. If it fails, a warning in its place.

    Older releases fuse some valid Q/DQ models into kernels that they do not have.
    """
    try:
        runner = open_runner("onnxruntime", annotated)
        runner.run(feeds)
    except (ModelError, DataError) as error:
        return None, [f"the figures leave out onnxruntime's default session: {error}"]
    return runner, []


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
            and planned.is_integer
            and (target.only_stores(node) or not target.rounds_activations)
        ):
            planned = precision_of(node.output.type)
        if planned and planned.activations != actual:
            found.append(Mismatch(name, planned, actual))
    return found

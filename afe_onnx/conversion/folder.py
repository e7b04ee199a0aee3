"""A folder as the model: each .onnx file below it, with its own samples and its own lines."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from afe_onnx.annotate.lists.parse import Promote, Requests
from afe_onnx.annotate.lists.resolve import requests_by_model
from afe_onnx.conversion import annotate_model
from afe_onnx.errors import AfeError, ModelError, NoSamplesError
from afe_onnx.frontend import load_graph
from afe_onnx.pipeline.preparation import Shapes
from afe_onnx.pipeline.result import Result, Verdict
from afe_onnx.pipeline.stages import normalize_model
from afe_onnx.report.summary import summary
from afe_onnx.runtime.samples import Data, Samples
from afe_onnx.storage.folders import MANIFEST, files_in, models_below, staged_folder
from afe_onnx.storage.staging import explained
from afe_onnx.targets.target import CPU_STEPS, Target


class Member(NamedTuple):
    """One model of a folder, with the part of each option that is about it."""

    name: Path  # relative to the folder
    files: frozenset[Path]  # itself and its external data
    promote: Requests | None
    data: Data | None
    shapes: Shapes


class Converted(NamedTuple):
    """What has become of one model."""

    name: Path
    sizes: tuple[int, int]  # before and after
    target: str | None  # None if it was copied
    products: tuple[int, int]  # at the lowest precision, and in all
    verdict: Verdict | None
    lines: list[str]
    warnings: list[str]


def members(
    folder: Path, promote: Promote | None, data: Data | None, shapes: Shapes | None = None
) -> list[Member]:
    """The folder's models. Whatever is wrong with a file or a line shows here, before any work."""
    graphs = {}
    for name in models_below(folder):
        with naming(name):
            graphs[name] = load_graph(folder / name)
    requests = requests_by_model(promote, graphs) if promote else {}
    inputs = {name: {t.name for t in graph.inputs} for name, graph in graphs.items()}
    if unknown := set(shapes or ()).difference(*inputs.values()):
        raise ModelError(f"no model in {folder} has the input {min(unknown)!r}; check --shape")
    found, refusals = [], []
    for name, graph in graphs.items():
        try:
            own = data if data is not None and Samples(data, graph).count else None
        except NoSamplesError as error:
            own = None
            refusals.append(error)
        fixed = {key: dims for key, dims in (shapes or {}).items() if key in inputs[name]}
        found.append(Member(name, graph.model.files, requests.get(name), own, fixed))
    if len(refusals) == len(found):
        raise refusals[0]
    return found


def annotate_folder(
    folder: Path,
    output: Path,
    target: Target,
    promote: Path | None,
    data: Data | None,
    shapes: Shapes | None,
    **options: Any,
) -> list[Converted]:
    """Write a folder that the same program can use. `options` are those of `annotate_model`."""
    models = members(folder, promote, data, shapes)
    replaced = {os.path.abspath(path) for model in models for path in model.files}
    with staged_folder(output, [folder]) as staged:
        for name in files_in(folder):
            (staged / name).parent.mkdir(parents=True, exist_ok=True)
            if os.path.abspath(folder / name) not in replaced and name != Path(MANIFEST):
                with explained(output / name):
                    shutil.copyfile(folder / name, staged / name)
        return [_converted(folder, staged, m, target, data is not None, options) for m in models]


def _converted(
    folder: Path,
    staged: Path,
    model: Member,
    target: Target,
    has_data: bool,
    options: dict[str, Any],
) -> Converted:
    source, before = folder / model.name, sum(path.stat().st_size for path in model.files)
    notes = ["no sample is for it"] if has_data and model.data is None else []
    options = options | {"metric": None, "goal": None} if notes else options
    convert: Callable[..., Result] = partial(
        annotate_model, source, data=model.data, shapes=model.shapes, **options
    )
    with naming(model.name):
        try:
            result: Result | None = convert(target, model.promote)
        except NoSamplesError:
            if not notes:
                raise
            result, outcome = _without_samples(convert, target, model.promote)
            notes = [f"{notes[0]}, so {outcome}"]
        if result is None:
            written = normalize_model(source, constants=False, duplicate_weights="none").save(
                staged / model.name
            )
            return Converted(model.name, (before, _size(written)), None, (0, 0), None, [], notes)
        sizes, facts = (
            (before, _size(result.save(staged / model.name))),
            summary(result._job, result.plan),
        )
    return Converted(
        model.name,
        sizes,
        facts["target"],
        (facts["low_products"], facts["products"]),
        result.verdict,
        result.lines,
        notes + result.warnings,
    )


def _without_samples(
    convert: Callable[..., Result], target: Target, promote: Requests | None
) -> tuple[Result | None, str]:
    """A CPU can compute its scales at run time. Any other device gets the float model."""
    if not set(CPU_STEPS) <= {*target.rules, *target.transforms}:
        return None, "it stays float"
    lines = Requests(
        r._replace(precision=r.precision if r.precision == "int8" else "float32")
        for r in promote or ()
    )
    return convert("dynamic", lines), "its scales are computed at run time"


def _size(paths: list[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


@contextmanager
def naming(name: Path) -> Iterator[None]:
    """Let a refusal say which file it is about."""
    try:
        yield
    except AfeError as error:
        if name.name in str(error):
            raise
        raise type(error)(f"{name}: {error}") from error

"""The stages from a model to its written form. `compile` runs them in order."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from onnx import defs

from afe_onnx import lowering
from afe_onnx.analysis.caches import past_dims
from afe_onnx.analysis.quantized import has_halves
from afe_onnx.annotate.advice import advice
from afe_onnx.annotate.lists import Match, Promote, match_list
from afe_onnx.annotate.planner import Planner
from afe_onnx.annotate.verify import verify
from afe_onnx.calibrate.calibration import Calibration, Refinements
from afe_onnx.driver.job import Job, Shapes, Written
from afe_onnx.driver.provenance import record_provenance, source_digest
from afe_onnx.errors import ModelError
from afe_onnx.frontend import index_model
from afe_onnx.frontend.fake_quant import with_fake_quant_as_holders
from afe_onnx.frontend.float_model import float_original, without_holders
from afe_onnx.frontend.inline import with_functions_inlined
from afe_onnx.frontend.opset import with_least_ir_version, with_opset, with_opset_from
from afe_onnx.frontend.opset.expansions import with_new_operators_expanded
from afe_onnx.frontend.static import (
    open_inputs,
    require_fixed_shapes,
    with_shapes,
    without_constant_nodes,
)
from afe_onnx.ir.graph import Graph
from afe_onnx.ir.plan import Plan
from afe_onnx.ir.rewrite import Rewrite
from afe_onnx.ir.storage.access import note_inputs
from afe_onnx.lowering.backend import backend_of
from afe_onnx.targets.format import QDQ
from afe_onnx.targets.idle_keys import idle_keys
from afe_onnx.targets.target import Target

if TYPE_CHECKING:
    from afe_onnx.runtime.execute.runs import Runs
    from afe_onnx.runtime.samples import Data, Samples


def prepare(job: Job) -> Job:
    """Make the graph suit the target, and look up the samples, which are not yet run."""
    target, data = job.target, job.options.data
    opset, shapes = job.options.opset, job.options.shapes
    source, options, warnings = with_fake_quant_as_holders(job.source), target.normalize, []
    source.fact(source_digest)  # it copies the graph, which later would add to the peak of memory
    graph = source
    if graph.opset > (known := defs.onnx_opset_version()):
        warnings.append(
            f"the installed onnx knows opsets up to {known}, not {graph.opset}; upgrade it"
        )
    if graph.brings_scales and not (target.lowest.is_integer and target.has_fixed_scales):
        lacking = "fixed scales" if target.lowest.is_integer else "integers"
        warnings.append(f"{target.name} has no {lacking}, so MCT's holders are dropped")
        graph = without_holders(graph)
    if options.inline_functions:
        graph = with_functions_inlined(graph)
    if options.fixed_shapes and data is not None and open_inputs(graph):
        data = list(data) if isinstance(data, Iterator) else data
        shapes = _completed(shapes or {}, graph, data)
    if shapes or options.fixed_shapes:
        graph = with_shapes(graph, shapes or {})
    if options.fixed_shapes:
        require_fixed_shapes(graph, target.name)
    graph = _at_opset(graph, target, opset)
    if any(graph.nodes_of(*target.operators.written_out)):
        graph = with_new_operators_expanded(graph, graph.opset, target.operators.written_out)
    graph, notes = backend_of(target.format).prepare(graph, target, opset is None)
    if options.initializers:
        graph = without_constant_nodes(graph)
    samples = None if data is None else _samples(data, graph, source)
    if samples and any(step.needs_check for step in target.steps) and _are_too_few(samples):
        target = target.without(lambda step: step.needs_check)
    scheme = target.quantization.decoder_weights
    if scheme is not None and graph.fact(past_dims):
        target = replace(target, quantization=replace(target.quantization, weights=scheme))
    job = replace(job, source=source, target=target, graph=graph, listed=graph, samples=samples)
    return job.warning(*idle_keys(target), *warnings, *notes)


def _samples(data: Data, graph: Graph, source: Graph) -> Samples:
    from afe_onnx.runtime.samples import Samples  # slow, and many runs have none

    return Samples(data, graph, source)


def _are_too_few(samples: Samples) -> bool:
    """With none to hold back, no run time is spent on a gain that nothing could check."""
    from afe_onnx.runtime.execute.runs import Split

    return bool(samples.count) and not Split.of_samples(samples).held_back


def _completed(shapes: Shapes, graph: Graph, data: Data) -> Shapes:
    """The given shapes, and those of the samples for the inputs that are still open."""
    partly = with_shapes(graph, shapes) if shapes else graph
    missing = open_inputs(partly)
    found = _samples(data, partly, graph).shapes() if missing else {}
    return {**shapes, **{name: shape for name, shape in found.items() if name in missing}}


def _at_opset(graph: Graph, target: Target, chosen: int | None) -> Graph:
    """The graph at the opset that the user chose, or else the nearest that the target takes."""
    least, most = target.normalize.min_opset or 0, target.normalize.max_opset or sys.maxsize
    if chosen is not None and not least <= chosen <= most:
        bound = f"at least {least}" if chosen < least else f"at most {most}"
        raise ModelError(f"{target.name} takes an opset of {bound}; leave --opset out")
    graph = with_opset(graph, chosen or min(max(graph.opset, least), most))
    # A compiler that limits the opset is built on an older onnx, which refuses newer IR versions.
    return with_least_ir_version(graph) if target.normalize.max_opset else graph


def request(job: Job) -> Job:
    """Match the promote list against the graph. A bad line fails before any long run."""
    promote = job.options.promote
    matches = matches_of(job, promote)
    if isinstance(promote, str | os.PathLike):
        note_inputs([Path(promote)])
        job = job if matches else job.warning(f"{os.fspath(promote)} names no layer")
    return replace(job, matches=(*job.matches, *matches))


def matches_of(job: Job, promote: Promote | None) -> list[Match]:
    """What some lines name in the job's graph, as it is by now."""
    matches = match_list(promote, job.listed, job.target)
    if job.listed.nodes is job.graph.nodes:
        return matches
    return [match.carried_to(job.graph) for match in matches]


def calibrate(job: Job) -> Job:
    """Transform the graph, measure it and refine its rounding. It never reads the list."""
    target, samples = job.target, job.samples
    if samples is None and not target.transforms and not target.has_dynamic_scales:
        return job
    from afe_onnx.calibrate.calibrator import Calibrator  # slow to import

    calibrator = Calibrator(target, _Planning(), job.options.opset)
    is_used = samples is not None and backend_of(target.format).uses_samples(job.graph, target)
    if samples and (is_used or job.options.metric):
        # Without grids, the samples only guard against overflow, and each of them should.
        job = _with_runs(job, samples, spares_some=is_used and target.format.has_grids)
    elif samples and not target.normalize.fixed_shapes:  # which the samples may have given
        job = job.warning(f"{target.name} needs no samples for this model, and reads none")
    if is_used and samples and (runs := job.runs) and job.reference:
        with_samples = partial(calibrator.with_samples, job.graph, runs, job.reference)
        calibration = _once(job, runs, with_samples)
        calibration = calibration.warning(*samples.warnings)
    else:
        calibration = calibrator.without_samples(job.graph)
    job = replace(job.on(calibration.graph), calibration=calibration)
    return job.warning(*calibration.warnings)


def _with_runs(job: Job, samples: Samples, spares_some: bool) -> Job:
    from afe_onnx.runtime.execute.runs import Runs, Split
    from afe_onnx.runtime.execute.spool import Spool
    from afe_onnx.runtime.execute.taps import Fusion
    from afe_onnx.runtime.metrics.reference import Reference

    feeds = samples if samples.count else Spool(samples)  # a generator can be read only once
    split = Split.of_samples(feeds, spares_some)
    count = len(feeds) if isinstance(feeds, Spool) else feeds.count
    if repeats := count - sum(map(len, split)):
        job = job.warning(f"equal samples count once, so afe leaves out {repeats:,}")
    runs = Runs(feeds, split, job.options.providers, job.options.progress)
    original = float_original(job.source)
    # Beside the error of a grid, that of sums in another order does not show.
    is_coarse = job.target.format.has_grids and not original.fact(has_halves)
    reference = Reference(original, Fusion.FAST if is_coarse else Fusion.NONE, runs.unseen.indices)
    return replace(job, runs=runs, reference=reference)


def _once(job: Job, runs: Runs, calibrate: Callable[[], Calibration]) -> Calibration:
    """From the job's cache, if it has one. A plugin's code may have changed since."""
    target, path = job.target, job.options.cache
    if path is None or any(step.plugin for step in target.steps):
        return calibrate()
    from afe_onnx.calibrate.cache import cached, fingerprint

    if runs.progress:
        runs.progress("reading the model and the samples", 0, 0)
    sources = [*job.source.model.files, *(job.samples.files if job.samples else ())]
    return cached(path, fingerprint(job.graph, target, runs), job.graph, sources, calibrate)


class _Planning:
    """The later stages, as calibration needs them."""

    def precisions(self, graph: Graph, target: Target, refinements: Refinements) -> Plan:
        return Planner(graph, target, refinements=refinements).precisions()

    def plan(self, graph: Graph, target: Target, refinements: Refinements) -> Plan:
        return lowering.legal_plan(Planner(graph, target, refinements=refinements))

    def simulated(self, plan: Plan, target: Target) -> Graph:
        return with_pairs(plan, target)


def with_pairs(plan: Plan, target: Target) -> Graph:
    """A plan with scales as a model with Q/DQ nodes, whatever its target writes."""
    from afe_onnx.annotate.solvers.integers.halves import with_floats

    form = backend_of(QDQ)
    if (graph := with_opset_from(plan.graph, form.opset(plan, target))) is not plan.graph:
        plan = plan.carried_to(graph)
    form.write(rewrite := Rewrite(graph), with_floats(plan, target), target)
    return index_model(rewrite.finish())


def annotate(job: Job) -> Job:
    """Settle every precision and every grid, and verify them against the target."""
    options = job.options
    planner = Planner(job.graph, job.target, options.keep_io_types, job.calibration.refinements)
    if options.with_scales:
        verify(plan := lowering.legal_plan(planner, job.pins), job.target)
    else:
        plan = planner.precisions(job.pins)
    plan.warnings = [*job.warnings, *job.notes, *plan.warnings, *advice(plan, job.target)]
    return job.planned(plan)


def lower(job: Job) -> Job:
    """Write the plan in the target's format, first raising the opset if that needs it."""
    plan = job.plan
    if (needed := backend_of(job.target.format).opset(plan, job.target)) > plan.graph.opset:
        if job.options.opset is not None:
            raise ModelError(f"its Q/DQ nodes need opset {needed}; give that, or leave --opset out")
        from afe_onnx.annotate.solvers.integers.halves import with_floats

        plan = plan.carried_to(with_opset(plan.graph, needed))
        plan = with_floats(plan, job.target) if plan.floats else plan
        plan.warnings.append(
            f"the opset rises from {job.source.opset} to {needed}, which its Q/DQ nodes need"
        )
    written = Written(*lowering.lower(plan, job.target))
    record_provenance(job, written.model)
    return job.planned(plan, written)

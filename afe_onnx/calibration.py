"""The stages that use samples: measure the float model, transform it, and refine its rounding.

None of them looks at the promote list, so what they learn serves every list of a search.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import replace

from afe_onnx.annotate.budget import budget_pins
from afe_onnx.annotate.planner import Planner
from afe_onnx.annotate.rules import typical_rows_wanted
from afe_onnx.holdout import Holdout
from afe_onnx.ir.plan import Plan
from afe_onnx.job import Job
from afe_onnx.quantize.refinements import Record
from afe_onnx.quantize.refiners import ask_refiners
from afe_onnx.quantize.refiners.study import Study
from afe_onnx.runtime.calibrate import Progress, measure
from afe_onnx.runtime.probes import Probe, RowSizes, observe
from afe_onnx.runtime.ranges import measure_beside
from afe_onnx.runtime.samples import Samples
from afe_onnx.runtime.split import Runs, Split
from afe_onnx.runtime.spool import Spool
from afe_onnx.targets.target import step_name
from afe_onnx.transforms import BALANCERS, transform_of
from afe_onnx.transforms.balance import Balance


def calibrate(
    job: Job,
    samples: Samples | None,
    providers: Sequence[str] = (),
    progress: Progress | None = None,
) -> Job:
    """The job with its graph transformed, and with whatever the samples have shown."""
    target = job.target
    if samples is None:
        return _transformed(job, None)
    is_used = target.format.uses_samples(job.graph, target)
    # A generator can be read only once.
    feeds = samples if samples.count else Spool(samples)
    count = len(feeds) if isinstance(feeds, Spool) else samples.count
    # Without grids, the samples only guard against overflow, and each of them should.
    runs = Runs(feeds, Split.of(count, is_used and target.format.has_grids), providers, progress)
    if not is_used:
        if not target.normalize.fixed_shapes:  # which the samples may have given
            job = job.warning(f"{target.name} needs no samples for this model, and reads none")
        return _transformed(job, None)
    holdout = Holdout(job.graph, runs)
    job = replace(job, runs=runs, holdout=holdout)
    if target.format.has_grids and not job.graph.holders and target.learning_steps:
        job = _improved(job, runs, holdout)
    else:
        job = _measured(_checked(job, runs, holdout), runs)
    return job.warning(*samples.warnings)


def _measured(job: Job, runs: Runs | None) -> Job:
    target = job.target
    is_needed = target.rounds_activations or not target.format.has_grids
    if runs is None or job.graph.ranges is not None or not is_needed:
        return job
    percentile = target.quantization.percentile if target.format.has_grids else None
    ranges = measure(job.graph, runs, percentile or 100, runs.providers, runs.progress)
    return job.on(replace(job.graph, ranges=ranges))


def _transformed(job: Job, runs: Runs | None, check: Holdout | None = None) -> Job:
    """Apply the transforms. With `check`, each that changes the float result is undone."""
    for step in job.target.transforms:
        if transform := transform_of(step, job.target):
            job = _measured(job, runs) if transform.reads_ranges else job
            if (graph := transform.apply(job.graph)) is job.graph:
                continue
            change = check and graph.nodes is not job.graph.nodes and check.change_in(graph)
            job = _undone(job, step_name(step), change) if change else job.on(graph)
    return job


def _undone(job: Job, step: str, change: str) -> Job:
    return job.warning(f"{step} would change the model's result ({change}), so it is left out")


def _checked(job: Job, runs: Runs, holdout: Holdout) -> Job:
    """The job after its transforms. One run checks them all; only if it fails is each checked."""
    changed = _transformed(job, runs)
    is_same = changed.graph.nodes is job.graph.nodes or not holdout.change_in(changed.graph)
    return changed if is_same else _transformed(job, runs, holdout)


def _improved(job: Job, runs: Runs, holdout: Holdout) -> Job:
    """Apply every step that learns, and keep them if they lower the error on held-back samples."""
    job, is_checked = _checked(job, runs, holdout), bool(runs.split.held_back)
    balance = _balance(job)
    plain = _observed(job, runs, balance.probes)
    graph, changed = balance.finish(plain.graph.ranges, is_checked)
    if changed and (change := holdout.change_in(graph)):
        finders = " and ".join(dict.fromkeys(region.finder for region in changed))
        plain, graph, changed = _undone(plain, finders, change), plain.graph, []
    full = _refined(plain.on(graph), runs)
    steps = dict(Counter(region.finder for region in changed)) | _refiner_counts(full)
    # Each offer is a job, and the steps that it keeps.
    offers = [(full, steps)]
    if "mse_ranges" in steps:  # clipping is the one step whose harm a layer cannot see itself
        unclipped = replace(full, refinements=replace(full.refinements, ranges={}))
        offers.append((unclipped, {s: n for s, n in steps.items() if s != "mse_ranges"}))
    if steps:
        offers.append((plain, {}))
    best, kept = offers[0]
    for offer, own in offers if is_checked else ():
        accuracy, rival = holdout.score(_unlisted_plan(offer), offer.target), best.unlisted_accuracy
        # Samples without a result cannot speak for any step.
        if rival is None or accuracy.error < rival.error or not accuracy.count:
            best, kept = replace(offer, unlisted_accuracy=accuracy), own
    dropped = tuple(step for step in steps if step not in kept)
    return replace(best, record=Record((*kept.items(),), dropped))


def _balance(job: Job) -> Balance:
    """The regions around products that will be rounded."""
    graph, target = job.graph, job.target
    # Nothing is measured yet, and a plugin's rule may count on ranges wherever there are samples.
    own_rules = tuple(rule for rule in target.rules if isinstance(rule, str))
    operands = Planner(graph, replace(target, rules=own_rules)).precisions().operands
    side = 0 if target.rounds_activations else 1  # the operand that a region must help to round
    # A percentile is the user's word on the ranges of the model's own tensors.
    is_min_max = target.quantization.percentile is None
    regions = (
        replace(region, finder=name)
        for name in target.transforms
        if is_min_max and isinstance(name, str) and name in BALANCERS
        for region in BALANCERS[name](graph)
        if any((node, side) in operands for node in region.nodes)
    )
    return Balance(graph, regions)


def _observed(job: Job, runs: Runs, probes: Sequence[Probe]) -> Job:
    """Feed the probes, and return the job with its ranges, if possible from the same run."""
    graph, target = job.graph, job.target
    is_min_max = target.quantization.percentile is None
    if is_min_max and graph.ranges is None and target.rounds_activations:
        return job.on(replace(graph, ranges=measure_beside(graph, probes, runs)))
    deque(observe(graph, probes, runs, "calibrating"), maxlen=0)
    return _measured(job, runs)


def _refined(job: Job, runs: Runs) -> Job:
    """The job with what the refiners find, and with the size of a typical row in its ranges."""
    study = Study(_unlisted_plan(job), job.target, runs)
    ask_refiners(study)
    ranges = dict(job.graph.ranges or {})

    def note(sizes: RowSizes) -> None:
        if (name := sizes.tensor.name) in ranges:
            ranges[name] = ranges[name]._replace(typical=sizes.median)

    for tensor in typical_rows_wanted(study.plan, job.target):
        study.ask(RowSizes(tensor, runs), note)
    study.run()
    job = job.on(replace(job.graph, ranges=ranges)) if ranges else job
    return replace(job, refinements=study.found)


def _refiner_counts(job: Job) -> dict[str, int]:
    """Each refiner that has changed something, and in how many places."""
    found = job.refinements
    counts = {
        "mse_ranges": len(found.ranges),
        "gptq": len(found.weights),
        "bias_correction": len(found.means),
        "size_budget": len(list(budget_pins(job.graph, job.target, found.losses))),
    }
    return {refiner: count for refiner, count in counts.items() if count}


def _unlisted_plan(job: Job) -> Plan:
    """The plan that the job would get with no promote list."""
    return Planner(job.graph, job.target, refinements=job.refinements).plan()

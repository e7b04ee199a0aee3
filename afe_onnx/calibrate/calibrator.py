"""Measure the float model, transform it, and refine its rounding.

Nothing here looks at the promote list, so one calibration serves every list of a search.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from afe_onnx.analysis.caches import past_dims
from afe_onnx.analysis.operands import result_of
from afe_onnx.analysis.ops import DENSE_PRODUCTS
from afe_onnx.analysis.sensitivity import with_live_ranges
from afe_onnx.calibrate import transforms
from afe_onnx.calibrate.calibration import Calibration, Record, Refinements
from afe_onnx.calibrate.holdout import Holdout, to_check
from afe_onnx.calibrate.refiners import ask_refiners
from afe_onnx.calibrate.refiners.study import MOST_ROWS, Study
from afe_onnx.calibrate.transforms import transformed
from afe_onnx.calibrate.transforms.balance import Balance, Balanced
from afe_onnx.calibrate.transforms.factors import Shaping
from afe_onnx.calibrate.transforms.rotate import ROTATION_OPSET
from afe_onnx.calibrate.transforms.scale_rows import scale_rows
from afe_onnx.calibrate.transforms.smooth import smooth, smooth_gains
from afe_onnx.errors import DataError, ModelError
from afe_onnx.ir.graph import Graph, Tensor
from afe_onnx.ir.plan import Plan
from afe_onnx.runtime.execute.probes import Probe, Range, RowSizes, observe
from afe_onnx.runtime.execute.ranges import measure, measure_beside, range_origin
from afe_onnx.runtime.execute.runs import Runs
from afe_onnx.runtime.metrics.accuracy import KL, Accuracy
from afe_onnx.runtime.metrics.reference import Reference
from afe_onnx.targets.steps import (
    BIAS_CORRECTION,
    FLOAT_FRAMES,
    GPTQ,
    MSE_RANGES,
    ROTATE,
    SCALE_ROWS,
    SIZE_BUDGET,
    SMOOTH,
    step_of,
)
from afe_onnx.targets.target import Target

_ENOUGH_TO_CHECK = 8  # held-back samples
_VARIED_RUNS = 64  # however many rows each has; 32 of 175 gave an encoder a tenth more error
_MOST_OUTLIERS = 16  # samples, beside those
_ENOUGH_ROWS = 2048  # for the moments of channels
_ROUGH_KL = 1.5  # a few samples can be off by so much, which is no evidence against clipping


class Planning(Protocol):
    """What calibration asks of the later stages. None of it involves a promote list."""

    def precisions(self, graph: Graph, target: Target, refinements: Refinements) -> Plan:
        """A plan without scales."""

    def plan(self, graph: Graph, target: Target, refinements: Refinements) -> Plan:
        """A complete plan."""

    def simulated(self, plan: Plan, target: Target) -> Graph:
        """A model that rounds as a plan says."""


@dataclass(frozen=True)
class Calibrator:
    """Calibrates for one target. `opset` is the output's, if the user has chosen it."""

    target: Target
    planning: Planning
    opset: int | None = None

    def without_samples(self, graph: Graph) -> Calibration:
        """Apply the transforms that need no samples."""
        return self._with_rows_apart(self._transformed(Calibration(graph), None))

    def with_samples(self, graph: Graph, runs: Runs, source: Reference) -> Calibration:
        """Transform the graph, measure it, and refine its rounding.

        One check serves all transforms. Only if that fails is each checked, and the faulty undone.
        """
        with suppress(ModelError, DataError):
            return self._calibrated(graph, Holdout(graph, runs, source), checks_each=False)
        return self._calibrated(graph, Holdout(graph, runs, source), checks_each=True)

    def _calibrated(self, graph: Graph, holdout: Holdout, checks_each: bool) -> Calibration:
        runs, state = holdout.all_runs, Calibration(graph, holdout=holdout)
        state = self._transformed(state, runs, holdout if checks_each else None)
        if not self._learns(graph):
            if not checks_each:
                holdout.require_same(Reference(state.graph), runs)
            return self._measured(self._with_rows_apart(state), runs)
        plain, balanced, studied = self._balanced(state, holdout)
        check = holdout if checks_each and balanced.steps else None
        if check and (change := check.change_in(Reference(balanced.graph), runs)):
            plain = _undone(plain, " and ".join(balanced.steps), change)
            balanced = Balanced(plain.graph, Counter(), [])
        is_checked = checks_each or balanced.graph.nodes is graph.nodes
        return self._learned(plain, balanced, holdout, studied, is_checked)

    def _may_skip_samples(self, graph: Graph, runs: Runs) -> bool:
        """Every sample may widen a range, while all other statistics need only so many rows.

        Where runs take other paths or read each other's outputs, no sample stands for another.
        """
        if len(runs) <= _VARIED_RUNS or runs.has_states or graph.scopes[1:]:
            return False
        return not any(step.plugin for step in self.target.steps)

    def _to_study(self, balance: Balance, runs: Runs, also: Sequence[int] = ()) -> Runs:
        """The samples that give the refiners enough rows, and `also` some others."""
        if not balance.rows or not self._may_skip_samples(balance.graph, runs):
            return runs
        count = max(math.ceil(MOST_ROWS / balance.rows_per_run), _VARIED_RUNS)
        return runs.thinned(count, also)

    @property
    def _needs_ranges(self) -> bool:
        target = self.target
        return target.rounds_activations or not target.format.has_grids or bool(target.half)

    def _learns(self, graph: Graph) -> bool:
        is_free = self.target.format.has_grids and not graph.brings_scales
        return is_free and any(step.learns for step in self.target.steps)

    @property
    def _may_shape(self) -> bool:
        """Whether a rotation or scales for rows may be added: they are for a runtime to compute."""
        form, is_new = self.target.format, (self.opset or ROTATION_OPSET) >= ROTATION_OPSET
        return is_new and (form.writes_pairs or not form.has_grids)

    def _shapes_by_structure(self, graph: Graph, runs: Runs | None) -> bool:
        """Rounded weights alone gain nothing from them without samples."""
        is_idle = self.target.format.has_grids and not self.target.rounds_activations
        return self._may_shape and not is_idle and not (runs and self._learns(graph))

    def _measured(self, state: Calibration, runs: Runs | None) -> Calibration:
        target = self.target
        if runs is None or state.graph.ranges is not None or not self._needs_ranges:
            return state
        percentile = target.quantization.percentile if target.format.has_grids else None
        ranges = measure(state.graph, runs, percentile or 100)
        return state.on(replace(state.graph, ranges=ranges))

    def _transformed(
        self, state: Calibration, runs: Runs | None, check: Holdout | None = None
    ) -> Calibration:
        """Apply the transforms. With `check`, each that changes the float result is undone."""
        for step in self.target.steps_of("transforms"):
            if step is SMOOTH and runs is None and self.target.has_dynamic_scales:
                state = state.on(smooth_gains(state.graph))
            is_chosen_later = step.shapes_inputs and not self._shapes_by_structure(
                state.graph, runs
            )
            if step.finds_regions or is_chosen_later:
                continue
            state = self._measured(state, runs) if step.reads_ranges else state
            if (graph := transformed(state.graph, step, self.target)) is not state.graph:
                is_new = graph.nodes is not state.graph.nodes
                change = check and is_new and check.change_in(Reference(graph), check.all_runs)
                state = _undone(state, step.name, change) if change else state.on(graph)
        return state

    def _with_rows_apart(self, state: Calibration) -> Calibration:
        """A scale that a run takes from the largest row would round the others away.

        No sample can rule that out, so this is no step that a target may leave out.
        """
        if not self.target.has_dynamic_scales:
            return state
        return state.on(scale_rows(state.graph, FLOAT_FRAMES in self.target.steps))

    def _learned(
        self, plain: Calibration, balanced: Balanced, holdout: Holdout, runs: Runs, is_checked: bool
    ) -> Calibration:
        """Apply every step that learns, and keep them if they help on the held-back samples."""
        graph, changed, estimated = balanced
        if self.target.quantization.percentile is None:  # which is the user's word on ranges
            plain, graph = plain.on(with_live_ranges(plain.graph)), with_live_ranges(graph)
        full = self._with_rows_apart(plain.on(graph))
        outputs = Reference(full.graph)  # which the pass of the refiners can give
        probes = [] if is_checked else outputs.probes(runs, to_check(runs))
        full = self._refined(full, runs, estimated, probes)
        if not is_checked:
            holdout.require_same(outputs, runs)
        steps = dict(changed) | self._refiner_counts(full)
        offers = [_Offer(full, steps)]
        if full.refinements.ranges:  # clipping is the one step whose harm a layer cannot see itself
            unclipped = replace(full, refinements=replace(full.refinements, ranges={}))
            offers.append(_Offer(unclipped, dict(changed) | self._refiner_counts(unclipped)))
        if steps:
            offers.append(_Offer(self._with_rows_apart(plain), {}))
        best, kept = self._best(offers, holdout) if self._scores_offers(holdout) else offers[0]
        dropped = tuple(step for step in steps if step not in kept)
        return replace(best, record=Record((*kept.items(),), dropped))

    def _scores_offers(self, holdout: Holdout) -> bool:
        # No weight is clipped, and each was checked by itself. The verdict mends a poor result.
        is_sure = not self.target.rounds_activations and len(holdout.runs) >= _ENOUGH_TO_CHECK
        return bool(holdout.all_runs.split.held_back) and not is_sure

    def _best(self, offers: list[_Offer], holdout: Holdout) -> _Offer:
        best = offers[0]
        for offer in offers:
            rival = best.calibration.accuracy
            if _is_proven(rival):
                break
            plan = self._plan(offer.calibration)
            accuracy = holdout.score(self.planning.simulated(plan, self.target), self.target)
            doubt = _ROUGH_KL if offer.steps and accuracy.metric is KL else 1
            # Samples without a result cannot speak for any step.
            if rival is None or accuracy.error * doubt < rival.error or not accuracy.count:
                best = offer._replace(calibration=replace(offer.calibration, accuracy=accuracy))
        return best

    def _balance(self, graph: Graph, runs: Runs) -> Balance:
        """The regions around products that will be rounded."""
        target, options = self.target, self.target.quantization
        # Nothing is measured yet, and a plugin's rule may count on ranges where there are samples.
        unmeasured = target.without(lambda step: step.kind == "rules" and step.plugin)
        operands = self.planning.precisions(graph, unmeasured, Refinements()).operands
        side = 0 if target.rounds_activations else 1  # the operand that a region must help to round
        # A percentile is the user's word on the ranges of the model's own tensors.
        steps = target.steps if options.percentile is None else ()
        rotates, scales_rows = (step in steps and self._may_shape for step in (ROTATE, SCALE_ROWS))
        regions = [
            replace(region, finder=step.name)
            for step in steps
            if step.finds_regions
            for region in step.function(transforms.HOMES)(graph)
        ]
        shaping = None
        if rotates or scales_rows:  # they need the regions of smoothing, wanted or not
            regions += (replace(r, is_smoothed=False, can_shift=False) for r in smooth(graph))
            weights, inputs = target.usual_kernel(target.lowest).weights, target.rounds_activations
            block = options.block_size if weights.needs_blocks else 0
            scales_rows, is_dynamic = scales_rows and inputs, target.has_dynamic_scales
            has_cache = bool(graph.fact(past_dims))
            shaping = Shaping(
                rotates, scales_rows, inputs, weights.steps, block, is_dynamic, has_cache
            )
        rounded = (r for r in regions if any((node, side) in operands for node in r.nodes))
        return Balance(
            graph, rounded, runs, shaping, not target.widens_weights, options.added_nodes
        )

    def _balanced(self, state: Calibration, holdout: Holdout) -> tuple[Calibration, Balanced, Runs]:
        """Measure the regions, and if possible the ranges in the same run.

        It also returns the samples that the refiners need.
        """
        graph, target, runs = state.graph, self.target, holdout.all_runs
        if not self._needs_ranges and self._may_skip_samples(graph, runs):
            balance = self._balance(graph, few := runs.thinned(_VARIED_RUNS))
            for probe in observe(graph, balance.probes, few, "calibrating"):
                balance.take(probe)
            if balance.rows >= _ENOUGH_ROWS:  # or else samples are small, and little time is lost
                return state, balance.finish(None), self._to_study(balance, runs)
        balance = self._balance(graph, runs)
        outputs = holdout.probes_for(graph) if self._scores_offers(holdout) else ()
        probes = [*balance.probes, *outputs]
        is_min_max = target.quantization.percentile is None
        if is_min_max and graph.ranges is None and target.rounds_activations:
            ranges, outliers = measure_beside(graph, probes, runs, balance.take)
            state = state.on(replace(graph, ranges=ranges))
            # These are the samples that can speak against clipping a range.
            runs = self._to_study(balance, runs, outliers[:_MOST_OUTLIERS] + holdout.runs.indices)
        else:
            for probe in observe(graph, probes, runs, "calibrating"):
                balance.take(probe)
            state = self._measured(state, runs)
            if not self._needs_ranges:
                runs = self._to_study(balance, runs)
        return state, balance.finish(state.graph.ranges), runs

    def _refined(
        self, state: Calibration, runs: Runs, names: list[str], others: list[Probe]
    ) -> Calibration:
        """With what the refiners find, and the ranges of `names`. The pass also feeds `others`."""
        estimated = list(filter(None, map(state.graph.tensors.get, names)))
        study = Study(self._plan(state), self.target, runs, estimated=set(estimated))
        ask_refiners(study)
        sizes = [RowSizes(tensor, runs) for tensor in _typical_rows(study.plan, self.target)]
        extents = {tensor: Range(tensor) for tensor in map(range_origin, estimated)}
        for probe in (*sizes, *extents.values(), *others):
            study.ask(probe, lambda probe: None)
        study.run()
        state = replace(state, refinements=study.found)
        if state.graph.ranges is None:
            return state
        ranges = dict(state.graph.ranges)
        for tensor in estimated:
            del ranges[tensor.name]
            if extent := extents[range_origin(tensor)].extent:
                ranges[tensor.name] = extent
        for each in (each for each in sizes if each.tensor.name in ranges):
            ranges[each.tensor.name] = ranges[each.tensor.name]._replace(typical=each.median)
        return state.on(replace(state.graph, ranges=ranges))

    def _refiner_counts(self, state: Calibration) -> dict[str, int]:
        """Each refiner that has changed something, and in how many places."""
        found = state.refinements
        counts = {
            MSE_RANGES.name: len(found.ranges),
            GPTQ.name: len(found.weights),
            BIAS_CORRECTION.name: len(found.means),
        }
        if found.losses:
            choices = self.planning.precisions(state.graph, self.target, found).nodes.values()
            counts[SIZE_BUDGET.name] = sum(step_of(c.origin) is SIZE_BUDGET for c in choices)
        return {refiner: count for refiner, count in counts.items() if count}

    def _plan(self, state: Calibration) -> Plan:
        return self.planning.plan(state.graph, self.target, state.refinements)


class _Offer(NamedTuple):
    """A way to calibrate, and the steps that it keeps, each with its number of places."""

    calibration: Calibration
    steps: dict[str, int]


def _typical_rows(plan: Plan, target: Target) -> list[Tensor]:
    """The activations of which the target's rules want to know the size of a typical row."""
    products = [n for n in plan.graph.nodes_of(*DENSE_PRODUCTS) if (n, 0) in plan.operands]
    found: list[Tensor] = []
    for step in target.steps:
        if step.typical_rows == "inputs":
            found += (node.inputs[0] for node in products)
        elif step.typical_rows == "results":
            found += (result_of(plan.graph, node) for node in products)
    return [tensor for tensor in dict.fromkeys(found) if tensor.is_activation]


def _undone(state: Calibration, step: str, change: str) -> Calibration:
    return state.warning(f"{step} would change the model's result ({change}), so it is left out")


def _is_proven(accuracy: Accuracy | None) -> bool:
    """Where steps were each checked on so many samples and do well, no other offer is tried."""
    if accuracy is None or accuracy.count < _ENOUGH_TO_CHECK:
        return False
    return accuracy.metric.reaches(accuracy.value, accuracy.metric.good)

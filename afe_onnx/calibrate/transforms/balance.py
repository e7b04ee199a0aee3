"""Measure the channels of regions, and treat those that gain by factors, shifts or a rotation."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import chain
from statistics import median
from typing import NamedTuple

from afe_onnx.analysis.linear import Linear
from afe_onnx.analysis.sensitivity import live_range
from afe_onnx.calibrate.transforms.factors import (
    InputTransform,
    Shaping,
    are_enough,
    best_transform,
    choose,
)
from afe_onnx.calibrate.transforms.region_editor import RegionEditor
from afe_onnx.calibrate.transforms.regions import Region, grouped
from afe_onnx.calibrate.transforms.rotate import rotated
from afe_onnx.calibrate.transforms.scale_rows import rows_scaled
from afe_onnx.ir.graph import Graph, Tensor
from afe_onnx.ir.weight import Extent, Ranges
from afe_onnx.runtime.execute.probes import Channels, Extremes, Probe
from afe_onnx.runtime.execute.runs import Runs
from afe_onnx.runtime.execute.threads import worker_count
from afe_onnx.targets.steps import ROTATE, SCALE_ROWS


class Balanced(NamedTuple):
    """A graph after balancing."""

    graph: Graph
    steps: Counter[str]  # each transform, and in how many places it applies
    estimated: list[str]  # new tensors, whose ranges are yet to be measured


class Balance:
    """Run the samples through `probes`, pass each to `take` as it ends, and then call `finish`."""

    def __init__(
        self,
        graph: Graph,
        regions: Iterable[Region],
        runs: Runs,
        shaping: Shaping | None = None,
        may_copy: bool = False,
        may_add: bool = True,
    ) -> None:
        self.graph, self._shaping, self._is_checked = graph, shaping, bool(runs.split.held_back)
        self._may_copy, self._may_add, self._fitted = may_copy, may_add, len(runs.split.fitted)
        self._channels: dict[Region, dict[Tensor, Channels]] = {}
        self._rows: dict[Region, Extremes] = {}
        self._waiting: dict[Probe, tuple[list[Region], set[Probe]]] = {}
        self._chosen: dict[Region, Future[InputTransform]] = {}
        self._chooser = ThreadPoolExecutor(worker_count())  # so that the samples need not wait
        for group in grouped(graph, _apart(regions), may_copy):
            unfinished: set[Probe] = set()
            for probe in chain(*(self._probes_of(region, runs) for region in group)):
                unfinished.add(probe)
                self._waiting[probe] = group, unfinished
        self.probes = list(self._waiting)

    def _probes_of(self, region: Region, runs: Runs) -> Iterator[Probe]:
        channels = self._channels[region] = {}
        for tensor in [*region.rounded, *region.tensors, *region.copies]:
            live, is_rounded = live_range(self.graph, tensor), tensor in region.rounded
            channels[tensor] = Channels(tensor, region.axis, region.size, is_rounded, live)
        yield from channels.values()
        layers = (Linear.of(self.graph, node) for node in chain(*region.rounded.values()))
        if self._shaping and any(layer and layer.is_matrix and layer.is_large for layer in layers):
            self._rows[region] = Extremes(next(iter(region.rounded)), region.size, runs)
            yield self._rows[region]

    def take(self, probe: Probe) -> None:
        """Choose for a group as soon as it is measured, so that its rows need not be kept."""
        group, unfinished = self._waiting.get(probe, ([], set()))
        unfinished.discard(probe)
        if group and not unfinished:
            self._chosen.update(dict.fromkeys(group, self._chooser.submit(self._choose, group)))

    def _choose(self, group: list[Region]) -> InputTransform:
        """From those regions of a group that the samples reach."""
        reached = [
            r for r in group if any(p.count or not p.fits for p in self._channels[r].values())
        ]
        if not reached:
            return InputTransform(None)
        rounded = {tensor: nodes for region in reached for tensor, nodes in region.rounded.items()}
        whole = replace(reached[0], rounded=rounded, can_shift=all(r.can_shift for r in group))
        measured = {t: probe for region in reached for t, probe in self._channels[region].items()}
        plain = choose(
            self.graph,
            whole if whole.is_smoothed else whole.shift_only(),
            measured,
            self._is_checked,
            self._may_add,
        )
        rows = [self._rows[region] for region in reached if region in self._rows]
        if not (self._shaping and rows and all(probe.is_usable for probe in measured.values())):
            return InputTransform(plain)
        channels = [measured[tensor] for tensor in rounded]
        if not are_enough(self.graph, whole, channels, self._is_checked):
            whole = replace(whole, can_scale=False, can_shift=False)
        return best_transform(self.graph, whole, channels, rows, plain, self._shaping)

    @property
    def rows(self) -> float:
        """How many rows to fit to a typical product has had so far."""
        counts = [self._channels[r][tensor].count for r in self._channels for tensor in r.rounded]
        return median(counts or [0])

    @property
    def rows_per_run(self) -> float:
        """The same for one sample."""
        return self.rows / self._fitted

    def finish(self, ranges: Ranges | None) -> Balanced:
        """The new graph, with ranges if there were any."""
        self._chooser.shutdown()
        editor, steps = RegionEditor(self.graph, ranges or {}, not self._may_copy), Counter[str]()
        rotating, scaling, peaks = dict[str, int](), set[str](), dict[str, float]()
        for region in (region for region in self._channels if region in self._chosen):
            change, block, scales_rows, peak = self._chosen[region].result()
            products = [node.name for node in chain(*region.rounded.values())]
            if change:
                editor.apply(region, change, self._channels[region])
            if block:
                rotating.update(dict.fromkeys(products, block))
            peaks |= dict.fromkeys(products, peak)
            if block or change:
                steps[ROTATE.name if block else region.finder] += 1
            if scales_rows:
                scaling.update(products)
                steps[SCALE_ROWS.name] += 1
        before = editor.finish() if editor.changed or editor.factors or editor.moved else self.graph
        before = replace(
            before, ranges=ranges if before is self.graph or ranges is None else before.ranges
        )
        graph = rows_scaled(rotated(before, rotating), scaling)
        if graph is before or before.ranges is None:
            return Balanced(graph, steps, [])
        known = dict(before.ranges)
        new = [
            t for t in graph.tensors.values() if t.is_activation and t.name not in before.tensors
        ]
        for tensor in new:
            peak = max((peaks.get(node.name, 1) for node in tensor.readers), default=1)
            known[tensor.name] = Extent(-peak, peak)
        return Balanced(replace(graph, ranges=known), steps, [tensor.name for tensor in new])


def _apart(regions: Iterable[Region]) -> Iterable[Region]:
    """The regions that share no tensor with an earlier one."""
    taken: set[Tensor] = set()
    for region in regions:
        tensors = {*region.tensors, *region.copies, *region.rounded}
        if taken.isdisjoint(tensors):
            taken |= tensors
            yield region

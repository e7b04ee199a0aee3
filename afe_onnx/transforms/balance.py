"""Measure the channels of regions, and rewrite those that gain by factors and shifts."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from afe_onnx.analysis.linear import LARGE_SIZE, Linear, weight_readers
from afe_onnx.analysis.operands import bias_of
from afe_onnx.analysis.ops import BARE_PRODUCTS
from afe_onnx.frontend.rebuild import rebuilt
from afe_onnx.ir.constants import view_of
from afe_onnx.ir.graph import Graph, Node, Operand, Tensor
from afe_onnx.ir.plan import tensor_at
from afe_onnx.ir.rescaled import RESCALED_KEY, Rescaled, record
from afe_onnx.ir.rewrite import Rewrite
from afe_onnx.ir.weight import Array, ArrayWeight, Extent, Ranges, ScaledWeight, Weight
from afe_onnx.runtime.probes import Channels
from afe_onnx.transforms.factors import choose
from afe_onnx.transforms.regions import Region, stored
from afe_onnx.transforms.shared_regions import grouped


class Balance:
    """Run the samples through `probes`, and then call `finish`."""

    def __init__(self, graph: Graph, regions: Iterable[Region]) -> None:
        self.graph = graph
        self._groups = list(grouped(graph, _apart(regions)))
        self._probes = {
            region: {
                tensor: Channels(tensor, region.axis, region.size, tensor in region.rounded)
                for tensor in [*region.rounded, *region.tensors, *region.copies]
            }
            for group in self._groups
            for region in group
        }
        self.probes = [probe for each in self._probes.values() for probe in each.values()]

    def finish(self, ranges: Ranges | None, is_checked: bool) -> tuple[Graph, list[Region]]:
        """The new graph, with ranges if there were any, and the regions that were changed."""
        editor, changed = _Editor(self.graph, ranges or {}), []
        for group in self._groups:
            if change := self._choose(group, is_checked):
                for region in group:
                    editor.apply(region, change, self._probes[region])
                changed += group
        if not changed:
            return replace(self.graph, ranges=ranges), []
        graph = editor.finish()
        return replace(graph, ranges=None) if ranges is None else graph, changed

    def _choose(self, group: list[Region], is_checked: bool) -> Rescaled | None:
        """The factors for a group, from those of its regions that the samples reach."""
        reached = [r for r in group if any(p.count or not p.fits for p in self._probes[r].values())]
        if not reached:
            return None
        rounded = {tensor: nodes for region in reached for tensor, nodes in region.rounded.items()}
        whole = replace(reached[0], rounded=rounded, can_shift=all(r.can_shift for r in group))
        measured = {t: probe for region in reached for t, probe in self._probes[region].items()}
        return choose(self.graph, whole, measured, is_checked)


def _apart(regions: Iterable[Region]) -> Iterable[Region]:
    """The regions that share no tensor with an earlier one."""
    taken: set[Tensor] = set()
    for region in regions:
        tensors = {*region.tensors, *region.copies, *region.rounded}
        if taken.isdisjoint(tensors):
            taken |= tensors
            yield region


class _Editor:
    """Each constant becomes (values + offset) * factors, however many regions touch it."""

    def __init__(self, graph: Graph, ranges: Ranges) -> None:
        self.graph, self.rewrite, self.ranges = graph, Rewrite(graph), dict(ranges)
        self.offsets: dict[Operand, Array] = {}
        self.factors: dict[Operand, list[Array]] = {}
        self.changed: dict[str, Rescaled] = {}
        self.causes: dict[Operand, list[tuple[bytes, str]]] = {}  # equal for equal factors
        self.moved: dict[Node, Array] = {}  # what each product's bias must make up for

    def apply(self, region: Region, change: Rescaled, probes: Mapping[Tensor, Channels]) -> None:
        shape = (-1,) + (1,) * region.trailing
        factor, unshifted = change.factor.reshape(shape), change._replace(shift=change.shift * 0)
        for operand, side, power in region.constants:
            values = factor**power if side == "channels" else change.factor**power
            if side in ("inputs", "outputs"):
                values = self._layer(operand[0]).spread(side, values)
            self.factors.setdefault(operand, []).append(values)
            self.causes.setdefault(operand, []).append((change.factor.tobytes(), side))
        first = region.tensors.index(region.shifted[0].output) if region.shifted else None
        for index, tensor in enumerate(region.tensors):
            own = unshifted if first is None or index < first else change
            self.changed[tensor.name] = own
            self._note(tensor.name, probes[tensor].extent(own.factor, own.shift))
        for tensor, readers in region.copies.items():
            is_restored = tensor in region.tensors
            name = self._insert(tensor, readers, "Mul", factor if is_restored else 1 / factor)
            by = np.ones(1) if is_restored else change.factor
            self._note(name, probes[tensor].extent(by, unshifted.shift))
        if change.shift.any():
            self._shift(region, change, probes)

    def _shift(self, region: Region, change: Rescaled, probes: Mapping[Tensor, Channels]) -> None:
        ((tensor, products),) = region.rounded.items()
        if region.shifted:
            self._offset(region.shifted, -change.shift)
        else:
            readers = [(product, 0) for product in products]
            name = self._insert(tensor, readers, "Add", -change.shift / change.factor)
            self._note(name, probes[tensor].extent(change.factor, change.shift))
        for product in products:
            offset = self._layer(product).applied_to(change.shift[None])[0]
            if bias := bias_of(self.graph, product):
                self._offset(bias, offset)
            self.moved[product] = offset

    def _layer(self, product: Node) -> Linear:
        layer = Linear.of(self.graph, product)
        assert layer, "a region holds only products with stored weights"
        return layer

    def _offset(self, operand: Operand, values: Array) -> None:
        self.offsets[operand] = self.offsets.get(operand, 0) + values

    def _note(self, name: str, extent: Extent | None) -> None:
        if extent:
            self.ranges[name] = extent

    def _insert(self, tensor: Tensor, readers: list[Operand], op: str, values: Array) -> str:
        rewrite, stem = self.rewrite, f"{tensor.name}_{'rescaled' if op == 'Mul' else 'shifted'}"
        constant = rewrite.add_weight(f"{stem}_by", values.astype(np.float32))
        source = rewrite.reads(readers[0]) if readers else tensor.name
        name = rewrite.insert(tensor, op, [source, constant], stem)
        for operand in readers:
            rewrite.rewire(operand, name)
        return name

    def finish(self) -> Graph:
        rewrite, shared = self.rewrite, dict[object, str]()
        for product, offset in self.moved.items():
            self._make_up(product, offset)
        for operand in dict.fromkeys([*self.factors, *self.offsets]):
            weight = stored(self.graph, operand)
            assert weight, "a region holds only stored constants"
            new = self._changed(weight, self.offsets.get(operand), self.factors.get(operand, []))
            view = view_of(self.graph, tensor_at(operand))
            is_large = new.size > LARGE_SIZE and operand not in self.offsets
            if view and is_large and len(weight_readers(self.graph, view.tensor)) > 1:
                key = view, frozenset(self.causes[operand])
                if key not in shared:
                    name, scope = f"{view.tensor.name}_rescaled", view.tensor.scope
                    shared[key] = rewrite.add_weight(name, new, scope)
                rewrite.rewire(operand, shared[key])
            else:
                rewrite.give_weight(operand, new)
        final = rewrite.final_namer()
        rewrite.edits.metadata[RESCALED_KEY] = record(
            {final(n): c for n, c in self.changed.items()}
        )
        graph = rebuilt(rewrite)
        # An output keeps its name for the values that it always had.
        graph.ranges = {**self.ranges, **{final(n): extent for n, extent in self.ranges.items()}}
        return graph

    def _make_up(self, product: Node, offset: Array) -> None:
        """Let a product's bias undo the shift of its input. A product without one gets one."""
        rewrite, result, bias = self.rewrite, product.output, bias_of(self.graph, product)
        change = self.changed.get(result.name)
        offset = (offset / change.factor if change else offset).astype(np.float32)
        added = "" if bias else rewrite.add_weight(f"{product.name}_bias", offset)
        if product.op not in BARE_PRODUCTS:
            rewrite.rewire((product, 2), added or rewrite.reads((product, 2)))
            return
        bare = rewrite.fresh_name(f"{result.name}_unbiased")
        rewrite.rename_outputs(product, [bare])
        if extent := self.ranges.get(result.name):
            low, high = extent.low - float(offset.max()), extent.high - float(offset.min())
            self.ranges[bare] = extent._replace(low=low, high=high)
        if bias:
            rewrite.rewire((bias[0], 1 - bias[1]), bare)
            self.changed.pop(result.name, None)
            return
        # A new Add takes over the result's name, ahead of all that reads it.
        add = rewrite.insert_node(
            result, "Add", [bare, added], ["sum"], name=f"{product.name}_bias"
        )
        add.output[0] = result.name
        inserted = rewrite.edits.inserted[product]
        inserted.insert(0, inserted.pop())

    def _changed(self, weight: Weight, offset: Array | None, factors: list[Array]) -> Weight:
        shapes = [weight.shape, *(factor.shape for factor in factors)]
        keeps_shape = len(set(map(len, shapes))) == 1 and np.broadcast_shapes(*shapes) == shapes[0]
        if offset is None and keeps_shape:
            return ScaledWeight(weight, factors)
        values = (weight.array() + (0 if offset is None else offset)) * math.prod(factors, start=1)
        return ArrayWeight(TensorProto.FLOAT, np.asarray(values))

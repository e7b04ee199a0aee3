"""Write the factors and shifts of regions into a graph."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
from onnx import TensorProto

from afe_onnx.analysis.linear import LARGE_SIZE, Linear, is_lookup_along, weight_readers
from afe_onnx.analysis.operands import bias_of
from afe_onnx.analysis.ops import BARE_PRODUCTS, LOOKUPS
from afe_onnx.calibrate.transforms.regions import Region, stored
from afe_onnx.frontend.rebuild import rebuilt
from afe_onnx.ir.constants import View, view_of
from afe_onnx.ir.graph import Graph, Node, Operand, Tensor
from afe_onnx.ir.plan import tensor_at
from afe_onnx.ir.rescaled import RESCALED_KEY, Rescaled, record
from afe_onnx.ir.rewrite import Rewrite
from afe_onnx.ir.weight import Array, ArrayWeight, Extent, Ranges, ScaledWeight, Weight
from afe_onnx.runtime.execute.probes import Channels


class RegionEditor:
    """Each constant becomes (values + offset) * factors, however many regions touch it."""

    def __init__(self, graph: Graph, ranges: Ranges, shares_tables: bool) -> None:
        self.shares_tables = shares_tables  # a table and its product are stored as one
        self.graph, self.rewrite, self.ranges = graph, Rewrite(graph), dict(ranges)
        self.offsets: dict[Operand, Array] = {}
        self.factors: dict[Operand, list[Array]] = {}
        self.changed: dict[str, Rescaled] = {}
        self.causes: dict[Operand, list[tuple[bytes, str]]] = {}  # equal for equal factors
        self.moved: dict[Node, Array] = {}  # what each product's bias must make up for

    def apply(self, region: Region, change: Rescaled, probes: Mapping[Tensor, Channels]) -> None:
        shape = (-1,) + (1,) * region.trailing
        factor, unshifted = change.factor.reshape(shape), change._replace(shift=change.shift * 0)
        region = region if (change.factor != 1).any() else region.shift_only()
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
            if tensor in probes:
                self._note(tensor.name, probes[tensor].extent_after(own.factor, own.shift))
        for tensor, readers in region.copies.items():
            is_restored = tensor in region.tensors
            name = self._insert(tensor, readers, "Mul", factor if is_restored else 1 / factor)
            by = np.ones(1) if is_restored else change.factor
            self._note(name, probes[tensor].extent_after(by, unshifted.shift))
        if change.shift.any():
            self._shift(region, change, probes)

    def _shift(self, region: Region, change: Rescaled, probes: Mapping[Tensor, Channels]) -> None:
        ((tensor, products),) = region.rounded.items()
        if region.shifted:
            self._offset(region.shifted, -change.shift)
        else:
            readers = [(product, 0) for product in products]
            name = self._insert(tensor, readers, "Add", -change.shift / change.factor)
            self._note(name, probes[tensor].extent_after(change.factor, change.shift))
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
        rewrite, done = self.rewrite, set[Tensor]()
        for product, offset in self.moved.items():
            self._make_up(product, offset)
        for operand in dict.fromkeys([*self.factors, *self.offsets]):
            weight = stored(self.graph, operand)
            assert weight, "a region holds only stored constants"
            new = self._changed(weight, self.offsets.get(operand), self.factors.get(operand, []))
            view = view_of(self.graph, tensor_at(operand))
            if not view or not self._is_shared_alike(view, operand):
                rewrite.give_weight(operand, new)
            elif view.tensor not in done:
                done.add(view.tensor)
                self._rescale_stored(view, self.factors[operand])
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
        if bias:
            bare = rewrite.fresh_name(f"{result.name}_unbiased")
            rewrite.rename_outputs(product, [bare])
            rewrite.rewire((bias[0], 1 - bias[1]), bare)
            self.changed.pop(result.name, None)
        else:
            bare = rewrite.follow(product, "Add", added, "_unbiased", f"{product.name}_bias")
        if extent := self.ranges.get(result.name):
            low, high = extent.low - float(offset.max()), extent.high - float(offset.min())
            self.ranges[bare] = extent._replace(low=low, high=high)

    def _is_shared_alike(self, view: View, operand: Operand) -> bool:
        """Whether a large weight has other readers, and all can do with its new values."""
        if view.weight.size <= LARGE_SIZE or operand in self.offsets:
            return False
        causes, readers = set(self.causes[operand]), weight_readers(self.graph, view.tensor)
        layer = Linear.of(self.graph, *operand)
        axis = (
            layer.stored_axes.inputs if layer and {side for _, side in causes} == {"inputs"} else -1
        )

        def follows(use: Operand) -> bool:
            is_alike = (
                set(self.causes.get(use, ())) == causes
                and view_of(self.graph, tensor_at(use)) == view
            )
            return is_alike or (self.shares_tables and is_lookup_along(self.graph, use, axis))

        return len(readers) > 1 and all(map(follows, readers))

    def _rescale_stored(self, view: View, factors: list[Array]) -> None:
        """Change a weight for all of its readers. A lookup then divides its rows by the factors."""
        rewrite = self.rewrite
        factors = [each.transpose(np.argsort(view.perm)) if view.perm else each for each in factors]
        rewrite.replace_weight(view.tensor, weight := ScaledWeight(view.weight, factors))
        for node in (n for n, _ in weight_readers(self.graph, view.tensor) if n.op in LOOKUPS):
            rows, inverse = node.output, 1 / math.prod(factors, start=np.ones(1)).reshape(-1)
            constant = rewrite.add_weight(f"{rows.name}_restored_by", inverse.astype(np.float32))
            self.ranges[rewrite.follow(node, "Mul", constant, "_rescaled")] = weight.extent

    def _changed(self, weight: Weight, offset: Array | None, factors: list[Array]) -> Weight:
        shapes = [weight.shape, *(factor.shape for factor in factors)]
        keeps_shape = len(set(map(len, shapes))) == 1 and np.broadcast_shapes(*shapes) == shapes[0]
        if offset is None and keeps_shape:
            return ScaledWeight(weight, factors)
        values = (weight.array() + (0 if offset is None else offset)) * math.prod(factors, start=1)
        return ArrayWeight(TensorProto.FLOAT, np.asarray(values))

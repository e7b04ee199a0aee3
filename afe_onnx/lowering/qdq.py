"""QuantizeLinear and DequantizeLinear around activations, and weights stored as integers."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property

from onnx import TensorProto

from afe_onnx.analysis.linear import Linear
from afe_onnx.analysis.ops import DENSE_PRODUCTS
from afe_onnx.analysis.quantized import DEQUANTIZED, dequantizer
from afe_onnx.ir.constants import View, view_of
from afe_onnx.ir.graph import Node, Operand, Scope, Tensor
from afe_onnx.ir.grid import Grid
from afe_onnx.ir.plan import Place, Plan, tensor_at
from afe_onnx.ir.precision import Precision
from afe_onnx.ir.rewrite import Rewrite
from afe_onnx.ir.types import FLOAT32, element_of, precision_of
from afe_onnx.ir.weight import ArrayWeight, Weight, bits_of, transposed
from afe_onnx.lowering import integers
from afe_onnx.lowering.halves import Halves
from afe_onnx.lowering.weights import FloatProducts
from afe_onnx.targets.format import Reading, Written
from afe_onnx.targets.target import Target


def opset(plan: Plan) -> int:
    """The opset needed: 10 for Q/DQ, 11 for a Clip, 13 for axes, 19 for FP16, 21 for int4/16."""
    needed = 0
    for place, grid in plan.grids.items():
        least = grid.precision.opset if grid.storage_bits < 32 else 10
        needed = max(needed, least, 13 * (grid.axis is not None), 0 if grid.fills_storage else 11)
        if tensor_at(place).type != FLOAT32 and tensor_at(place).is_static:
            needed = max(needed, 19)
    return needed


def write(rewrite: Rewrite, plan: Plan, target: Target) -> None:
    """Store weights as integers, and put a Q/DQ pair wherever the plan rounds an activation."""
    rewrite.drop_holders()
    grids, folds = plan.grids, bool(target.quantization.completed.constant_folding)
    writer = _Writer(rewrite, plan, grids, Halves(rewrite, plan), FloatProducts(rewrite), folds)
    for place in plan.barriers:
        if isinstance(place, Tensor):
            writer.sources[place] = _barrier(rewrite, place, place.name)
    for node in plan.graph.nodes_of("Gather"):
        if (grid := grids.get((node, 0))) and grid.axis is not None:
            writer.look_up(node, grid)
    for tensor in plan.graph.tensors.values():
        if tensor in grids or tensor in writer.halves.made or tensor in writer.sources:
            for operand in tensor.uses:
                if operand not in grids and not writer.halves.reads_directly(operand):
                    rewrite.rewire(operand, writer.value(tensor, operand[0].scope))
    for place, grid in grids.items():
        if not isinstance(place, Tensor) and (place[0].op != "Gather" or grid.axis is None):
            writer.round_operand(place, grid)
    for operand, weight in plan.weights.items():
        if operand not in grids:  # a corrected bias that stays float
            name = f"{tensor_at(operand).name}_corrected"
            rewrite.rewire(operand, rewrite.add_weight(name, weight, operand[0].scope))
    for operand in plan.own_pairs:
        writer.round_again(operand)
    writer.halves.cast_operands()
    for operand in (place for place in plan.barriers if not isinstance(place, Tensor)):
        anchor = _anchor(tensor_at(operand), operand[0].scope)
        rewrite.rewire(operand, _barrier(rewrite, anchor, rewrite.reads(operand)))


def _barrier(rewrite: Rewrite, after: Tensor, source: str) -> str:
    """A Sum of one input computes nothing, and no optimizer looks through it."""
    return rewrite.insert(after, "Sum", [source], f"{after.name}_barrier")


def _anchor(tensor: Tensor, scope: Scope) -> Tensor:
    """Where to insert a DequantizeLinear: in its reader's subgraph, or no runtime fuses it."""
    return tensor if tensor.scope is scope else Tensor(tensor.name, scope)


@dataclass
class _Writer:
    rewrite: Rewrite
    plan: Plan
    grids: dict[Place, Grid]
    halves: Halves
    float_products: FloatProducts
    folds_transposes: bool  # the runtime does, so a tied weight is stored once
    sources: dict[Tensor, str] = field(default_factory=dict)  # read in place of a tensor
    _names: dict[tuple[object, ...], str] = field(default_factory=dict)
    _parameters: dict[tuple[Grid, Scope | None], list[str]] = field(default_factory=dict)

    @cached_property
    def _layouts(self) -> dict[Grid, set[object]]:
        """The orders of axes in which each grid's weight is read."""
        found: dict[Grid, set[object]] = {}
        for place, grid in self.grids.items():
            if view := view_of(self.rewrite.graph, tensor_at(place)):
                found.setdefault(grid, set()).add(view.perm)
        return found

    def value(self, tensor: Tensor, scope: Scope) -> str:
        """The name of a tensor's float32 values, after its own rounding."""
        grid = self.grids.get(tensor)
        if grid and (view := view_of(self.rewrite.graph, tensor)):
            return self._weight(view, view.weight, grid, scope)
        source = self.sources.get(tensor) or self.halves.as_float32(tensor)
        return self._pair(tensor, source, grid, scope) if grid else source

    def round_operand(self, operand: Operand, grid: Grid) -> None:
        node, tensor = operand[0], tensor_at(operand)
        view = view_of(self.rewrite.graph, tensor)
        layer = Linear.of(self.rewrite.graph, *operand) if node.op in DENSE_PRODUCTS else None
        if (
            layer
            and layer.view.rank == 2
            and grid.axis is not None
            and self._is_float_product(node)
        ):
            self.float_products.write(
                layer, self.plan.weights.get(operand, layer.view.weight), grid
            )
            return
        if view is None and self.grids.get(tensor) is grid:
            name = self.value(tensor, node.scope)
        elif view is None:
            # onnxruntime aborts on two pairs in a row of which a subgraph holds only the end.
            anchor = _anchor(tensor, node.scope) if tensor in self.grids else tensor
            name = self._pair(anchor, self.value(tensor, anchor.scope), grid, node.scope)
        else:
            name = self._weight(view, self.plan.weights.get(operand, view.weight), grid, node.scope)
        self.rewrite.rewire(operand, name)

    def round_again(self, operand: Operand) -> None:
        """Give one reader a pair of its own, on the grid that its input already lies on."""
        scope, grid = operand[0].scope, self.plan.grid(operand)
        assert grid, "only a rounded operand gets a pair"
        anchor = _anchor(tensor_at(operand), scope)
        source = _barrier(self.rewrite, anchor, self.rewrite.reads(operand))
        self.rewrite.rewire(operand, self._pair(anchor, source, grid, scope))

    def _is_float_product(self, node: Node) -> bool:
        """Whether its weight alone is rounded, and by the plan's choice, not by a holder."""
        return (node, 0) not in self.plan.operands and not self.plan.graph.holders

    def _pair(self, tensor: Tensor, source: str, grid: Grid, scope: Scope) -> str:
        key = source, grid
        if key not in self._names:
            if not grid.fills_storage and grid.axis is None:
                ends = zip(("least", "most"), grid.limits, strict=True)
                bounds = [
                    self._store(tensor, e, ArrayWeight(TensorProto.FLOAT, v)) for e, v in ends
                ]
                clipped = f"{self._stem(tensor)}_clipped"
                source = self.rewrite.insert(tensor, "Clip", [source, *bounds], clipped)
            self._names[key] = self._apply("QuantizeLinear", tensor, source, grid, grid.axis)
        return self._dequantized(tensor, self._names[key], grid, grid.axis, scope)

    def _integers(self, view: View, weight: Weight, grid: Grid, scope: Scope) -> str:
        """The name of a weight's integers, transposed as such: a float Transpose would not fuse."""
        key, name = (weight, grid, view.perm, scope), view.tensor.name
        is_tied = self.folds_transposes and view.perm and len(self._layouts[grid]) > 1
        if key not in self._names and is_tied:
            stored = self._integers(view._replace(perm=None), weight, grid, scope)
            self._names[key] = self.rewrite.insert(
                _anchor(view.tensor, scope),
                "Transpose",
                [stored],
                f"{name}_transposed",
                perm=view.perm,
            )
        elif key not in self._names:
            steps = grid.quantized(weight)
            steps = transposed(steps, view.perm) if view.perm else steps
            self._names[key] = self.rewrite.add_weight(f"{name}_quantized", steps, scope)
        return self._names[key]

    def _weight(self, view: View, weight: Weight, grid: Grid, scope: Scope) -> str:
        axis = view.perm.index(grid.axis) if view.perm and grid.axis is not None else grid.axis
        return self._dequantized(
            view.tensor, self._integers(view, weight, grid, scope), grid, axis, scope
        )

    def look_up(self, node: Node, grid: Grid) -> None:
        """Pick rows as integers, and scale those alone."""
        rewrite, rows, indices = self.rewrite, node.output, node.inputs[1].name
        view = view_of(rewrite.graph, node.inputs[0])
        assert view, "only a stored table has a scale for each row"

        def picked(role: str, values: ArrayWeight) -> str:
            column = self._store(view.tensor, role, values)
            return rewrite.insert(rows, "Gather", [column, indices], f"{rows.name}_{role}")

        element = element_of(rows.type)
        table = self._integers(view, view.weight, grid, node.scope)
        rewrite.rewire((node, 0), table)
        if not view.perm:
            self.float_products.tables[grid, node.scope.owner] = table
        rewrite.retype(rows.name, grid.element)
        name = rewrite.insert(rows, "Cast", [rows.name], f"{rows.name}_steps", to=element)
        if grid.zero_point.any():
            zero = picked("zero_point", ArrayWeight(element, grid.zero_point[:, None]))
            name = rewrite.insert(rows, "Sub", [name, zero], f"{rows.name}_centred")
        scale = picked("scale", ArrayWeight(element, grid.scale[:, None]))
        self.sources[rows] = rewrite.insert(rows, "Mul", [name, scale], rows.name + DEQUANTIZED)

    def _dequantized(
        self, tensor: Tensor, source: str, grid: Grid, axis: int | None, scope: Scope
    ) -> str:
        if (key := (source, scope)) not in self._names:
            anchor = _anchor(tensor, scope)
            self._names[key] = self._apply("DequantizeLinear", anchor, source, grid, axis)
        return self._names[key]

    def _apply(self, op: str, tensor: Tensor, source: str, grid: Grid, axis: int | None) -> str:
        # A runtime's optimizer finds a weight and its scales only in the reader's own subgraph.
        original = self.rewrite.graph.tensors[tensor.name]
        home = tensor.scope if original.is_static else None
        element = element_of(original.type) if original.weight else TensorProto.FLOAT
        if (grid, home) not in self._parameters:
            self._parameters[grid, home] = [
                self._store(tensor, "scale", ArrayWeight(element, grid.scale), home),
                self._store(tensor, "zero_point", ArrayWeight(grid.element, grid.zero_point), home),
            ]
        output = self._stem(tensor) + ("_quantized" if op == "QuantizeLinear" else DEQUANTIZED)
        inputs = [source, *self._parameters[grid, home]]
        if axis is None:
            return self.rewrite.insert(tensor, op, inputs, output)
        return self.rewrite.insert(tensor, op, inputs, output, axis=axis)

    def _store(
        self, tensor: Tensor, role: str, weight: ArrayWeight, scope: Scope | None = None
    ) -> str:
        return self.rewrite.add_weight(f"{self._stem(tensor)}_{role}", weight, scope)

    def _stem(self, tensor: Tensor) -> str:
        node = tensor.producer
        return node.inputs[0].name if node in self.rewrite.graph.holders else tensor.name


def read(written: Written, target: Target) -> Reading | None:
    """The plan that a model's Q/DQ nodes spell out. None if it has none."""
    graph = written.graph
    if not any(graph.nodes_of("DequantizeLinear")) and not any(map(_is_scaled, graph.tensors)):
        return None

    if not target.rounds_activations and any(graph.nodes_of("QuantizeLinear")):
        return None

    def width(place: Place) -> Precision | None:
        tensor = _after_pair(place) if isinstance(place, Tensor) else tensor_at(place)
        node = dequantizer(tensor)
        element = element_of((node.inputs[0] if node else tensor).type)
        is_table = not isinstance(place, Tensor) and place[0].op == "Gather" and tensor.weight
        is_integer = element and not TensorProto.DataType.Name(element).count("FLOAT")
        if not is_integer or not (node or is_table):
            return None
        return Precision.integer(bits_of(element), in_blocks=True)

    # A model without barriers, or with BF16, is not meant for onnxruntime's CPU kernels.
    has_bf16 = any(precision_of(t.type) is Precision.BFLOAT16 for t in graph.tensors.values())
    fuses = target.quantization.barriers and not has_bf16
    return Reading(integers.read_plan(graph, target, width), fuses=fuses)


def _is_scaled(name: str) -> bool:
    return name.endswith(DEQUANTIZED)


def _after_pair(tensor: Tensor) -> Tensor:
    """The result of the Q/DQ pair through which all readers see a tensor, or else the tensor."""
    current = tensor
    widening = ("Cast",) if precision_of(tensor.type) and tensor.type != FLOAT32 else ()
    for op in (*widening, "Sum", "Clip", "QuantizeLinear"):
        if len(current.uses) == 1 and current.readers[0].op == op:
            current = current.readers[0].output
    is_paired = current.producer is not None and current.producer.op == "QuantizeLinear"
    return current.readers[0].output if is_paired and current.uses else tensor


FORMAT = replace(integers.integer_format(write, read), opset=opset, writes_pairs=True)

"""onnxruntime's own operators for integer weights, written as the plan means them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper

from afe_onnx.analysis.linear import Linear
from afe_onnx.analysis.operands import bias_of
from afe_onnx.analysis.ops import BARE_PRODUCTS, CONTRIB, DENSE_PRODUCTS, LOOKUPS
from afe_onnx.analysis.quantized import FOR_KERNEL
from afe_onnx.analysis.row_sizes import bounded_rows
from afe_onnx.ir.constants import View, view_of
from afe_onnx.ir.graph import Node, Tensor
from afe_onnx.ir.grid import Grid
from afe_onnx.ir.plan import Plan, tensor_at
from afe_onnx.ir.rewrite import Builder, Rewrite
from afe_onnx.ir.types import FLOAT32
from afe_onnx.ir.weight import Array, ArrayWeight, ComputedWeight, Weight, dtype_of
from afe_onnx.lowering.weights import StoredWeights, fits_float16
from afe_onnx.targets.target import Target

KERNELS_OPSET = 11  # for a Range, and for DynamicQuantizeLinear
_LEAST_HIDDEN = 64  # below this size, the integer LSTM is no faster
_LSTM_INPUTS = 8
_LEAST_BLOCK = 16
_INT8_ACTIVATIONS = 4  # the `accuracy_level` that lets MatMulNBits round each block of its input

Write = Callable[["KernelWriter", Node], None]


def kernel_layers(plan: Plan, target: Target) -> dict[Node, Write]:
    """The nodes that become one of those operators, each with the method that writes it."""
    graph = plan.graph
    if not target.writes_kernels or graph.brings_scales:
        return {}
    found: dict[Node, Write] = dict.fromkeys(_lstms(plan, target), KernelWriter.lstm)
    if target.has_fixed_scales:  # whose Q/DQ other compilers read too
        return found
    for node in graph.nodes_of(*BARE_PRODUCTS):
        if _is_dynamic(node, plan):
            found[node] = KernelWriter.dynamic_product
    return found | _packed_layers(plan, target)


def _lstms(plan: Plan, target: Target) -> Iterator[Node]:
    for node in plan.graph.nodes_of("LSTM"):
        if node.inputs[0] not in plan.graph.fact(bounded_rows):
            continue  # its kernel gives all rows one scale
        grids, precision = [plan.grids.get((node, index)) for index in (1, 2)], plan.runs_at(node)
        is_stored = all(grid and grid.block and grid.element == TensorProto.INT8 for grid in grids)
        is_usual = node.inputs[0].type == FLOAT32 and not node.attribute("layout", 0)
        is_large = node.attribute("hidden_size", 0) >= _LEAST_HIDDEN
        is_dynamic = precision and target.kernel(node.op, precision).dynamic
        if is_stored and is_usual and is_large and is_dynamic:
            yield node


def _is_dynamic(product: Node, plan: Plan) -> bool:
    data, weights = plan.grids.get((product, 0)), plan.grids.get((product, 1))
    if not (data and data.is_dynamic and weights and Linear.of(plan.graph, product)):
        return False
    return weights.storage_bits == 8 and not weights.block and product.output.type == FLOAT32


def _packed_layers(plan: Plan, target: Target) -> dict[Node, Write]:
    """The products with float inputs, and the tables. No other reader could share their bytes."""
    products: dict[Node, Grid] = {}
    tables: dict[Node, Grid] = {}
    read_otherwise: set[Grid] = set()
    for place, grid in plan.grids.items():
        layer = None if isinstance(place, Tensor) else Linear.of(plan.graph, *place)
        if not layer or layer.view.rank != 2 or grid.axis is None or grid.storage_bits > 8:
            read_otherwise.add(grid)
        elif layer.node.op in LOOKUPS:
            tables[layer.node] = grid
        elif layer.fits_blocks and (layer.node, 0) not in plan.grids:
            products[layer.node] = grid
        else:
            read_otherwise.add(grid)
    packed = set(products.values())
    if not target.rounds_activations:
        packed.update(tables.values())
    packed -= read_otherwise
    found: dict[Node, Write] = {
        node: KernelWriter.packed_product for node, grid in products.items() if grid in packed
    }
    return found | {node: KernelWriter.lookup for node, grid in tables.items() if grid in packed}


@dataclass
class KernelWriter:
    """Replaces each such node. It comes last, and takes over whatever the node reads by then."""

    rewrite: Rewrite
    plan: Plan
    weights: StoredWeights
    layers: dict[Node, Write]
    block: int  # for a weight that has no blocks of its own
    _names: dict[tuple[object, ...], list[str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._tables = {self.plan.grids[node, 0] for node in self.layers if node.op in LOOKUPS}
        products = [node for node in self.layers if node.op in DENSE_PRODUCTS]
        self._matrices = {self.plan.grids[node, 1] for node in products}
        self._readers = Counter((node.inputs[0], node.scope) for node in products)

    def write(self) -> None:
        """Write all kernels."""
        for node in sorted(self.layers, key=lambda node: node.position):
            self.layers[node](self, node)
            self.rewrite.import_domain(CONTRIB, 1)

    def lstm(self, node: Node) -> None:
        """DynamicQuantizeLSTM takes its weights with their inputs first."""
        rewrite = self.rewrite
        inputs = [rewrite.reads((node, index)) for index in range(_LSTM_INPUTS)]
        for layer in Linear.all_of(self.plan.graph, node):
            grid, view = self.plan.grids[layer.operand], layer.view
            perm = tuple(map(view.stored_axis, (0, 2, 1)))
            inputs[layer.slot] = self.weights.stored(view, view.weight, grid, perm)
            scale, zero_point = (v.transpose(perm)[:, 0] for v in (grid.scale, grid.zero_point))
            inputs += self._parameters(view, grid, scale, zero_point)
        build = Builder(rewrite, node)
        build.finish("DynamicQuantizeLSTM", *inputs, domain=CONTRIB)
        build.nodes[-1].attribute.extend(a for a in node.proto.attribute if a.name != "layout")
        for tensor in node.outputs:
            if tensor.name:
                rewrite.declare(tensor.name, TensorProto.FLOAT, node.scope)

    def dynamic_product(self, node: Node) -> None:
        """DynamicQuantizeMatMul, with its bias. An input with several readers is rounded once."""
        rewrite, layer, grid = self.rewrite, self._layer(node, 1), self.plan.grids[node, 1]
        weight = self.plan.weights.get(layer.operand, layer.view.weight)
        steps = self.weights.integers(layer.view, weight, grid, node.scope)
        scale, zero_point = self._parameters(layer.view, grid, grid.scale, grid.zero_point)
        data, build, last, bias = rewrite.reads((node, 0)), Builder(rewrite, node), node, []
        if self._readers[node.inputs[0], node.scope] == 1:
            op, inputs = "DynamicQuantizeMatMul", [data, steps, scale, zero_point]
        else:
            rounded, data_scale, data_zero_point = self._rounded(build, data)
            op = "MatMulIntegerToFloat"
            inputs = [rounded, steps, data_scale, scale, data_zero_point, zero_point]
        if (operand := bias_of(self.plan.graph, node)) and self._is_plain_bias(node, *operand):
            last, bias = operand[0], [rewrite.reads(operand)]
            rewrite.remove(last)
        kernel = helper.make_node(op, inputs + bias, [last.output.name], node.name, domain=CONTRIB)
        rewrite.edits.replaced[last].append(kernel)
        kernel.metadata_props.extend(node.proto.metadata_props)
        rewrite.declare(last.output.name, TensorProto.FLOAT, node.scope)

    def _is_plain_bias(self, product: Node, add: Node, index: int) -> bool:
        """Whether it is a vector, with no Cast or rounding between the product and the Add."""
        view = view_of(self.plan.graph, tensor_at((add, index)))
        is_next = self.rewrite.reads((add, 1 - index)) == product.output.name
        return is_next and view is not None and view.rank == 1

    def _rounded(self, build: Builder, data: str) -> list[str]:
        if (key := (data, build.node.scope)) not in self._names:
            roles = ("quantized", "scale", "zero_point")
            names = self._names[key] = [self.rewrite.fresh_name(f"{data}_{r}") for r in roles]
            name = self.rewrite.fresh_node_name(f"{names[0]}/DynamicQuantizeLinear")
            build.append(helper.make_node("DynamicQuantizeLinear", [data], names, name))
        return self._names[key]

    def _parameters(self, view: View, grid: Grid, scale: Array, zero_point: Array) -> list[str]:
        if (key := (grid, "parameters")) not in self._names:
            self._names[key] = [
                self._store(
                    view, grid, "scale" + FOR_KERNEL, ArrayWeight(TensorProto.FLOAT, scale)
                ),
                self._store(view, grid, "zero_point", ArrayWeight(grid.element, zero_point)),
            ]
        return self._names[key]

    def packed_product(self, node: Node) -> None:
        """MatMulNBits. A bias stays an Add, which a CPU session folds in: CUDA takes none."""
        rewrite, layer, grid = self.rewrite, self._layer(node, 1), self.plan.grids[node, 1]
        build, element = Builder(rewrite, node), self.weights.float_type(layer.operand)
        data = rewrite.reads((node, 0))
        if node.attribute("transA", 0):
            data = build.add("Transpose", data)
        build.finish(
            "MatMulNBits",
            data,
            *self._as_matrix(layer, grid, element),
            domain=CONTRIB,
            K=layer.channels("inputs"),
            N=layer.channels("outputs"),
            bits=grid.storage_bits,
            block_size=grid.block or self.block,
            accuracy_level=_INT8_ACTIVATIONS,
        )
        if (alpha := node.attribute("alpha", 1.0)) != 1:
            _follow(build, "Mul", build.constant(alpha, element))
        if bias := rewrite.reads((node, 2)):
            if (beta := node.attribute("beta", 1.0)) != 1:
                bias = build.add("Mul", bias, build.constant(beta, element))
            _follow(build, "Add", bias)
        rewrite.declare(_kernel_of(build).output[0], element, node.scope)

    def lookup(self, node: Node) -> None:
        """GatherBlockQuantized, on the same bytes as a product that is tied to the table."""
        layer, grid = self._layer(node, 0), self.plan.grids[node, 0]
        element = self.weights.float_type(layer.operand)
        rows, width, build = *_rows_by_columns(layer), Builder(self.rewrite, node)
        inputs = self._packed(layer, grid, element)
        stored = _padded(width, grid.block or self.block) if self._is_padded(grid) else width
        # The kernel would give zeros for a row that the table lacks, where a Gather fails.
        ends = (build.constant(end, TensorProto.INT32) for end in (0, rows, 1))
        ids = build.add("Gather", build.add("Range", *ends), self.rewrite.reads((node, 1)))
        build.finish(
            "GatherBlockQuantized",
            inputs[0],
            ids,
            *inputs[1:],
            domain=CONTRIB,
            bits=grid.storage_bits,
            block_size=grid.block or max(_LEAST_BLOCK, 1 << (stored - 1).bit_length()),
        )
        if stored > width:
            _follow(build, "Slice", *(build.integers([each]) for each in (0, width, -1)))
        self.rewrite.declare(_kernel_of(build).output[0], element, node.scope)

    def _is_padded(self, grid: Grid) -> bool:
        """Whether a weight's rows are filled up to whole blocks."""
        return bool(grid.block) or grid in self._matrices

    def _packed(self, layer: Linear, grid: Grid, element: int) -> list[str]:
        """A weight's bytes with a row for each output, its scales, and any zero points."""
        view, (rows, width) = layer.view, _rows_by_columns(layer)
        if (key := (grid, "packed")) not in self._names:
            block, bits = grid.block or self.block, grid.storage_bits
            columns = _padded(width, block) if self._is_padded(grid) else width
            steps = grid.quantized(self.plan.weights.get(layer.operand, view.weight))
            shape = [rows, columns // block, block * bits // 8]
            if grid in self._tables:
                shape = [rows, columns * bits // 8]
            values = ComputedWeight(
                TensorProto.UINT8, shape, lambda: _bytes(layer, grid, steps.array(), columns)
            )
            self._names[key] = [self._store(view, grid, "quantized" + FOR_KERNEL, values)]
            if grid.low >= 0 or grid.zero_point.any():  # by default, the middle of the range
                count = _padded(columns // block if grid.block else 1, 8 // bits)
                values = ComputedWeight(
                    TensorProto.UINT8,
                    (rows, count * bits // 8),
                    lambda: _bytes(layer, grid, grid.zero_point, count),
                )
                self._names[key].append(self._store(view, grid, "zero_point", values))
        steps_name, *zero_point = self._names[key]
        return [steps_name, self._scales(layer, grid, element), *zero_point]

    def _scales(self, layer: Linear, grid: Grid, element: int) -> str:
        """They are stored in FP16 where that loses nothing."""
        kept = TensorProto.FLOAT16 if grid.block and fits_float16(grid.scale) else element
        if (key := (grid, "scale", kept)) not in self._names:
            shape = _by_rows(layer, grid.scale).shape
            values = ComputedWeight(
                kept, shape, lambda: _by_rows(layer, grid.scale).astype(dtype_of(kept))
            )
            self._names[key] = [self._store(layer.view, grid, "scale", values)]
        (name,) = self._names[key]
        return name if kept == element else self._folded(layer, grid, "Cast", name, to=element)

    def _as_matrix(self, layer: Linear, grid: Grid, element: int) -> list[str]:
        """MatMulNBits takes a scale for each block, and its bytes in blocks."""
        steps, *parameters = self._packed(layer, grid, element)
        (rows, width), block = _rows_by_columns(layer), grid.block or self.block
        blocks, fold = _padded(width, block) // block, partial(self._folded, layer, grid)
        if not grid.block:
            shape = self._shape(rows, blocks)
            parameters = [fold("Expand", name, shape) for name in parameters]
        if grid in self._tables:
            return [fold("Reshape", steps, self._shape(rows, blocks, -1)), *parameters]
        if parameters[0] in self.rewrite.edits.homes:
            # A session that folds no constants must not take the bytes for one either: its CPU
            # kernel would pack them without their scales, and return zeros.
            steps = fold("Identity", steps)
        return [steps, *parameters]

    def _folded(self, layer: Linear, grid: Grid, op: str, *inputs: str, **attributes: Any) -> str:
        """A node beside a stored weight, which onnxruntime computes as it loads."""
        if (key := (op, inputs)) not in self._names:
            anchor = Tensor(inputs[0], self.weights.home(layer.view, grid))
            output = f"{inputs[0]}_{op.lower()}"
            self._names[key] = [self.rewrite.insert(anchor, op, list(inputs), output, **attributes)]
        return self._names[key][0]

    def _shape(self, *sizes: int) -> str:
        if sizes not in self._names:
            self._names[sizes] = [self.rewrite.add_weight("blocks", np.array(sizes, np.int64))]
        return self._names[sizes][0]

    def _store(self, view: View, grid: Grid, role: str, values: Weight) -> str:
        home = self.weights.home(view, grid)
        return self.rewrite.add_weight(f"{view.tensor.name}_{role}", values, home)

    def _layer(self, node: Node, slot: int) -> Linear:
        layer = Linear.of(self.plan.graph, node, slot)
        assert layer, "only a node with a weight gets a kernel"
        return layer


def _kernel_of(build: Builder) -> NodeProto:
    return next(proto for proto in build.nodes if proto.name == build.node.name)


def _follow(build: Builder, op: str, *inputs: str) -> None:
    """Add a node behind the one that gives the result so far, and let it give that instead."""
    result = build.node.output.name
    last = next(proto for proto in build.nodes if proto.output[0] == result)
    last.output[0] = build.rewrite.fresh_name(f"{last.name}_output")
    build.add(op, last.output[0], *inputs)
    build.nodes[-1].output[0] = result


def _rows_by_columns(layer: Linear) -> tuple[int, int]:
    return layer.channels("outputs"), layer.channels("inputs")


def _by_rows(layer: Linear, values: Array) -> Array:
    """A matrix, or what its grid has for each block or channel, with a row for each output."""
    if values.ndim == 1:
        return values[:, None]
    return values if layer.stored_axes.outputs == 0 else values.T


def _padded(width: int, block: int) -> int:
    return width + -width % block


def _bytes(layer: Linear, grid: Grid, steps: Array, columns: int) -> Array:
    """Rows of unsigned integers, filled up to so many. Two of 4 bits share a byte."""
    steps, bits = _by_rows(layer, steps), grid.storage_bits
    rows = np.zeros_like(steps, np.uint8, shape=(len(steps), columns))  # transposed last of all
    rows[:, : steps.shape[1]] = steps
    if grid.low < 0:
        rows += 1 << bits - 1  # it wraps around
    return rows if bits == 8 else rows[:, ::2] | rows[:, 1::2] * 16

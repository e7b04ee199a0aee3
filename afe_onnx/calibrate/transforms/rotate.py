"""Rotation, as in QuaRot: multiply blocks of a product's input by a Hadamard matrix, and its
weight by the inverse.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from afe_onnx.analysis.composites import composites
from afe_onnx.analysis.cpu_time import float_products, rotation_time
from afe_onnx.analysis.linear import Linear, is_lookup_along, weight_readers
from afe_onnx.analysis.ops import BARE_PRODUCTS, DENSE_PRODUCTS, FUSED_GELUS, RECTIFIERS, RESHAPES
from afe_onnx.analysis.quantized import ROTATION, is_quantized, own_products
from afe_onnx.analysis.walks import origin, uses
from afe_onnx.calibrate.transforms.regions import constant_side, scalable
from afe_onnx.errors import ModelError
from afe_onnx.frontend.opset import with_opset_from
from afe_onnx.frontend.rebuild import rebuilt
from afe_onnx.ir.graph import ABSENT, Graph, Node, Operand, Tensor
from afe_onnx.ir.rewrite import Rewrite
from afe_onnx.ir.types import FLOAT32
from afe_onnx.ir.weight import Array, ArrayWeight, Weight

# Orthogonal matrices that spread each channel evenly over a block of channels.

BLOCKS = (16, 32, 64)  # the sizes to choose from
_LEAST = 8  # channels; fewer are not worth a block of their own


@cache
def hadamard(size: int) -> Array:
    """Hadamard's matrix, or the cosine transform for another size than a power of two.

    Its rows get random signs, so that equal channels do not add up in one place.
    """
    places = np.arange(size)
    if size & size - 1:
        matrix = np.cos(np.pi / size * np.outer(places + 0.5, places + 0.5)) * math.sqrt(2 / size)
    else:
        matrix = reduce(
            np.kron, [np.array([[1, 1], [1, -1]])] * (size.bit_length() - 1)
        ) / math.sqrt(size)
    signs = np.random.default_rng(size).choice([-1, 1], (size, 1))
    return np.asarray(matrix * signs, np.float32)


class Blocks(NamedTuple):
    """How a width is cut: `body` channels in blocks of `size`, and the rest as one more block."""

    size: int
    body: int
    rest: int

    @staticmethod
    def of(width: int, most: int = max(BLOCKS)) -> Blocks | None:
        """None for a width too small to gain."""
        size = next((size for size in (most, most // 2) if width % size == 0), most)
        rest = width % size
        rest += size if 0 < rest < _LEAST else 0
        return Blocks(size, width - rest, rest) if width >= _LEAST else None

    def apply(self, values: Array, axis: int = -1) -> Array:
        """A matrix with its first or its last axis rotated."""
        if axis != 0:
            body = values[:, : self.body].reshape(-1, self.size) @ hadamard(self.size)
            parts = [body.reshape(len(values), self.body)]
            parts += [values[:, self.body :] @ hadamard(self.rest)] if self.rest else []
            return np.concatenate(parts, axis=1) if self.rest else parts[0]
        body = hadamard(self.size).T @ values[: self.body].reshape(-1, self.size, values.shape[1])
        body = body.reshape(self.body, values.shape[1])
        return (
            np.concatenate([body, hadamard(self.rest).T @ values[self.body :]])
            if self.rest
            else body
        )


class RotatedWeight(Weight):
    """A matrix with one axis rotated, computed as it streams."""

    __slots__ = ("_axis", "_blocks", "_original")

    def __init__(self, original: Weight, axis: int, blocks: Blocks) -> None:
        super().__init__(original.element, original.shape)
        self._original, self._axis, self._blocks = original, axis, blocks

    def read(self, start: int, stop: int) -> Array:
        width, (size, body, rest) = self.shape[1], self._blocks
        first, last = start // width, -(-stop // width)
        if self._axis == 0:  # whole blocks of rows
            first = min(first // size * size, body)
            last = -(-last // size) * size if last <= body else body + rest
        return _rows(self, first, last)[start - first * width : stop - first * width]

    def rows(self, first: int, last: int) -> Array:
        """Some whole rows, or whole blocks of them, as a vector."""
        width, blocks = self.shape[1], self._blocks
        values = self._original.read(first * width, last * width).reshape(-1, width)
        if self._axis == 0:
            body = min(last, blocks.body) - first
            blocks = Blocks(blocks.size, body, last - first - body)
        return blocks.apply(values, self._axis).reshape(-1)


_rows = lru_cache(maxsize=2)(RotatedWeight.rows)  # a block of wide rows serves many chunks


# A rotation spreads an outlier over its block, so that one scale suits all channels.

ROTATION_OPSET = 14  # from which a Reshape takes a size of zero as it is
_DEEPEST = 12  # nodes between two products that take a rotation between them
_MOST_TIME = 1 / 6  # of the products that read a rotation


def rotate(graph: Graph) -> Graph:
    """QuaRot: multiply blocks of a product's input by a matrix, and its weight by the inverse.

    Without samples, rotate the input of every matrix product with a large weight.
    """
    if is_quantized(graph):
        return graph
    readers: dict[Tensor, list[Linear]] = {}
    for layer in matrix_layers(graph):
        if layer.is_large and layer.node not in graph.fact(float_products):
            readers.setdefault(layer.node.inputs[0], []).append(layer)
    sizes: dict[str, int] = {}
    for layers in readers.values():
        size = free_block(graph, layers) or block_size(graph, layers)
        sizes.update((layer.node.name, size) for layer in layers)
    return rotated(graph, sizes)


def block_size(graph: Graph, readers: list[Linear], slowness: float = 1) -> int:
    """Behind a plain activation, outliers are mild, and blocks need only be as large as is cheap.

    Those of a residual stream or of a gate need the largest. Samples are no guide to this: they
    lack the rare outliers for which large blocks are needed.

    `slowness` is the time of these products over that of int8 ones.
    """
    node = origin(readers[0].node.inputs[0], lambda node: node.op in RESHAPES).producer
    composite = graph.fact(composites).get(node) if node else None
    is_written_out = composite is not None and not composite.kind.is_norm
    if not node or not (is_written_out or node.op in RECTIFIERS | FUSED_GELUS):
        return max(BLOCKS)
    room = _MOST_TIME * slowness * sum(layer.channels("outputs") for layer in readers)
    return max((size for size in BLOCKS if rotation_time(size) <= room), default=min(BLOCKS))


def matrix_layers(graph: Graph) -> list[Linear]:
    """The float32 products of an activation and a stored matrix."""
    nodes = (n for n in own_products(graph, DENSE_PRODUCTS) if n.inputs[0].is_activation)
    layers = filter(None, (Linear.of(graph, node) for node in nodes if node.output.type == FLOAT32))
    return [layer for layer in layers if layer.is_matrix] if not graph.brings_scales else []


def rotated(graph: Graph, sizes: Mapping[str, int]) -> Graph:
    """The graph with these products rotated in blocks of these sizes.

    A product stays as it is if a large weight would need a copy. The product ahead takes the
    rotation wherever that is exact.
    """
    if not sizes:
        return graph
    try:
        graph, ranges = with_opset_from(graph, ROTATION_OPSET), graph.ranges
    except ModelError:
        return graph
    layers = {layer.operand: layer for layer in matrix_layers(graph) if layer.node.name in sizes}
    editor = _Editor(graph)
    by_input: dict[tuple[Tensor, Blocks], list[Linear]] = {}
    for layer in layers.values():
        if blocks := editor.rotate_weight(layer, sizes[layer.node.name], layers):
            by_input.setdefault((layer.node.inputs[0], blocks), []).append(layer)
    for (tensor, blocks), readers in by_input.items():
        fold = _fold_of(graph, readers)
        if fold and not blocks.rest and fold.run % blocks.size == 0:
            editor.fold(fold, blocks.size)
        else:
            name = editor.rotate_values(tensor, blocks)
            for layer in readers:
                editor.rewrite.rewire((layer.node, 0), name)
    return replace(editor.finish(), ranges=ranges)


class _Editor:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.rewrite = graph, Rewrite(graph)
        self._weights: dict[Tensor, Weight] = {}  # that change for all of their readers
        self._blocks: dict[Tensor, Blocks] = {}  # of each weight whose inputs are rotated
        self._constants: dict[object, str] = {}
        self._renamed: dict[Tensor, str] = {}

    def rotate_weight(
        self, layer: Linear, size: int, chosen: Mapping[Operand, Linear]
    ) -> Blocks | None:
        """Rotate a weight's inputs. A lookup in the same table gets the inverse on its rows."""
        stored, axis = layer.view.tensor, layer.stored_axes.inputs
        if stored in self._blocks:
            return self._blocks[stored]
        readers = weight_readers(self.graph, stored)
        lookups = [use[0] for use in readers if is_lookup_along(self.graph, use, axis)]
        products = [
            use for use in readers if use in chosen and chosen[use].stored_axes.inputs == axis
        ]
        blocks = Blocks.of(layer.channels("inputs"), size)
        if not blocks or len(lookups) + len(products) < len(readers):
            return None
        self._weights[stored] = RotatedWeight(layer.view.weight, axis, blocks)
        self._blocks[stored] = blocks
        for node in lookups:
            self._renamed[node.output] = self.rewrite.fresh_name(f"{node.output.name}_rotated")
            self.rotate_values(node.output, blocks, is_undone=True)
        return blocks

    def rotate_values(self, tensor: Tensor, blocks: Blocks, is_undone: bool = False) -> str:
        """Add the nodes that rotate a tensor's last axis, and return their result.

        With `is_undone` they rotate it back, and their result takes over its name.
        """
        source = self._renamed[tensor] if is_undone else tensor.name

        def add(op: str, *inputs: str, results: int = 1, **attributes: Any) -> Any:
            names = [f"{tensor.name}_rotated"] * results
            return self.rewrite.insert_node(tensor, op, list(inputs), names, **attributes).output

        def times(name: str, size: int) -> Any:
            matrix = hadamard(size).T if is_undone else hadamard(size)
            return add(BARE_PRODUCTS[0], name, self._constant(ROTATION, matrix))

        parts = [source]
        if blocks.body and blocks.rest:
            sizes = self._constant("blocks", np.array([blocks.body, blocks.rest]))
            parts = list(add("Split", source, sizes, results=2, axis=-1))
        results = []
        if blocks.body > blocks.size:
            (rows,) = add("Reshape", parts[0], self._constant("block", np.array([-1, blocks.size])))
            (rows,), (shape,) = times(rows, blocks.size), add("Shape", parts[0])
            results.append(add("Reshape", rows, shape, allowzero=1))
        elif blocks.body:
            results.append(times(parts[0], blocks.size))
        results += [times(parts[-1], blocks.rest)] if blocks.rest else []
        last = (
            add("Concat", *(names[0] for names in results), axis=-1) if results[1:] else results[0]
        )
        if is_undone:
            last[0] = tensor.name
        return str(last[0])

    def fold(self, fold: _Fold, size: int) -> None:
        """Let the product ahead give a rotated result."""
        layer, stored = fold.layer, fold.layer.view.tensor
        blocks = Blocks(size, layer.channels("outputs"), 0)
        weight = self._weights.get(stored, layer.view.weight)
        self._weights[stored] = RotatedWeight(weight, layer.axes.outputs, blocks)
        for bias in fold.biases:
            assert bias.weight, "it is stored"
            values = blocks.apply(bias.weight.array()[None])[0]
            self._weights[bias] = ArrayWeight(TensorProto.FLOAT, values)
        for tensor in fold.path:  # under new names, since they hold other values
            self._renamed[tensor] = self.rewrite.fresh_name(f"{tensor.name}_rotated")
            self.rewrite.redirect(tensor, self._renamed[tensor])

    def _constant(self, name: str, values: Array) -> str:
        if (key := (name, values.tobytes())) not in self._constants:
            self._constants[key] = self.rewrite.add_weight(name, np.ascontiguousarray(values))
        return self._constants[key]

    def finish(self) -> Graph:
        for tensor, weight in self._weights.items():
            self.rewrite.replace_weight(tensor, weight)
        for tensor, name in self._renamed.items():
            assert tensor.producer, "a node makes it"
            self.rewrite.rename_outputs(tensor.producer, [name])
        return rebuilt(self.rewrite)


# A rotation is free where the product ahead can take it, as that of an attention's values can.


class _Fold(NamedTuple):
    """A product whose channels reach another one unmixed, and nothing else."""

    layer: Linear
    biases: list[Tensor]
    path: list[Tensor]
    run: int  # each run of so many channels stays together, as those of a head do


def free_block(graph: Graph, readers: list[Linear]) -> int:
    """The largest blocks in which the product ahead can rotate these layers' input; or 0."""
    fold = _fold_of(graph, readers)
    return max((size for size in BLOCKS if fold and fold.run % size == 0), default=0)


def _fold_of(graph: Graph, readers: list[Linear]) -> _Fold | None:
    path, run = [readers[0].node.inputs[0]], readers[0].channels("inputs")
    if set(uses(path[0])) != {(layer.node, 0) for layer in readers}:
        return None
    cuts_last_axis = False  # the node behind would split a run that the last axis does not hold
    while len(path) < _DEEPEST and (node := path[-1].producer):
        if node.op in DENSE_PRODUCTS and node.inputs[1].is_static:
            return _fold_into(graph, node, [], path, run)
        if node.op == "Add" and (index := constant_side(graph, node)) is not None:
            result = node.inputs[1 - index]
            if not result.producer or len(uses(result)) > 1:
                return None
            return _fold_into(graph, result.producer, [node.inputs[index]], [*path, result], run)
        if _keeps_last_axis(node):
            cuts_last_axis = True
        elif node.op in RESHAPES:
            run = math.gcd(run, _last_size(node)) if cuts_last_axis else run
            cuts_last_axis = False
        else:
            return None
        path.append(node.inputs[1 if node.op in BARE_PRODUCTS else 0])
        if len(uses(path[-1])) > 1:
            return None
    return None


def _fold_into(
    graph: Graph, product: Node, biases: list[Tensor], path: list[Tensor], run: int
) -> _Fold | None:
    layer = scalable(graph, product)
    if not layer or not layer.is_matrix:
        return None
    width, biases = layer.channels("outputs"), [*biases, *(t for t in product.inputs[2:] if t.name)]
    is_own = all(t.weight and len(t.uses) == 1 for t in (product.inputs[1], *biases))
    are_rows = all(t.weight and t.weight.shape == (width,) for t in biases)
    return _Fold(layer, biases, path, math.gcd(run, width)) if is_own and are_rows else None


def _keeps_last_axis(node: Node) -> bool:
    """Whether it passes its data's last axis on whole, and mixes no channels."""
    if node.op in BARE_PRODUCTS:
        return all(t.is_activation for t in node.inputs)
    if node.op == "Transpose":
        perm = node.attribute("perm", [])
        return bool(perm) and perm[-1] == len(perm) - 1
    if node.op == "Unsqueeze":  # as ahead of the Expand that shares a head among several queries
        given = node.input(1).weight
        axes = given.array().reshape(-1).tolist() if given else node.attribute("axes", [])
        return bool(axes) and all(0 <= axis < _rank(node.inputs[0]) for axis in axes)
    return node.op in ("Expand", "Identity")


def _rank(tensor: Tensor) -> int:
    """That of a Transpose's result, or 0."""
    node = tensor.producer
    return len(node.attribute("perm", [])) if node and node.op == "Transpose" else 0


def _last_size(reshape: Node) -> int:
    """The size of its result's last axis; 1 if that is not stated."""
    shape = reshape.input(1) if reshape.op == "Reshape" else ABSENT
    if shape.producer and shape.producer.op == "Concat":
        shape = origin(shape.producer.inputs[-1], lambda step: step.op == "Unsqueeze")
    return max(int(shape.weight.array().flat[-1]), 1) if shape.weight and shape.weight.size else 1

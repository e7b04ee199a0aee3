"""Inferred shapes, and the work that they imply. Inference is slow, and so runs only on demand."""

from __future__ import annotations

import math
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from itertools import chain

from onnx import GraphProto, TypeProto, shape_inference
from onnx.checker import ValidationError

from afe_onnx.analysis.linear import axes_of
from afe_onnx.analysis.ops import BARE_PRODUCTS, CONVOLUTIONS, PRODUCTS, UPSAMPLING
from afe_onnx.analysis.quantized import own_products
from afe_onnx.analysis.walks import source
from afe_onnx.ir.constants import view_of
from afe_onnx.ir.graph import Graph, Node, Tensor, with_subgraphs
from afe_onnx.ir.rewrite import Rewrite

Shape = tuple[int | None, ...]


def shapes(graph: Graph) -> dict[Tensor, Shape]:
    """The shape of each tensor whose rank is known, with None for an unknown dimension."""
    rewrite = Rewrite(graph)
    rewrite.drop_holders()
    is_as_read = not (graph.brings_scales or graph.renamed_nodes) and all(
        node.position == node.stored_at for node in graph.nodes
    )
    proto = graph.model.proto if is_as_read else rewrite.finish().proto
    with suppress(shape_inference.InferenceError, ValidationError, ValueError, RuntimeError):
        proto = shape_inference.infer_shapes(proto)  # if it fails, the declared shapes remain
    found = _declared(with_subgraphs(proto.graph) if graph.scopes[1:] else [proto.graph])
    final = str if is_as_read else rewrite.final_namer()
    known = {t: found[final(name)] for name, t in graph.tensors.items() if final(name) in found}
    return known | {t: t.weight.shape for t in graph.tensors.values() if t.weight}


def _declared(graphs: Iterable[GraphProto]) -> dict[str, Shape]:
    """The shapes by name. Most tensors share their type with others, so each is parsed once."""
    parse, found = cache(_shape_in), {}
    for graph in graphs:
        for info in chain(graph.value_info, graph.input, graph.output):
            if (shape := parse(info.type.SerializeToString())) is not None:
                found[info.name] = shape
    return found


def _shape_in(serialized: bytes) -> Shape | None:
    tensor = TypeProto.FromString(serialized).tensor_type
    sizes = (dim.dim_value for dim in tensor.shape.dim)
    return tuple(size if size > 0 else None for size in sizes) if tensor.HasField("shape") else None


def reduction_depth(graph: Graph, node: Node) -> int | None:
    """How many terms a product or a reduction adds up for each value that it gives."""
    known = graph.fact(shapes)
    first, second = (known.get(node.input(index)) for index in (0, 1))
    if node.op == "AveragePool":
        return _size(node.attribute("kernel_shape", []))
    if node.op.startswith("Global"):
        return _size(first[2:]) if first else None
    if not node.op.startswith("Reduce"):
        return depth_of_product(node, first, second)
    if first is None:
        return None
    given = node.input(1)
    if given.name and not given.weight:
        return None
    axes = given.weight.array().ravel().tolist() if given.weight else node.attribute("axes", [])
    return _size([first[axis % len(first)] for axis in axes] if axes and first else first)


def depth_of_product(node: Node, first: Shape | None, second: Shape | None) -> int | None:
    """How many terms a product of operands of these shapes adds up, if that is known."""
    if node.op in BARE_PRODUCTS and first and first[-1]:
        return first[-1]
    if not second or node.op not in PRODUCTS:
        return None
    inputs, outputs = axes_of(node, 1, len(second)) or (0, 0)
    if node.op in CONVOLUTIONS:
        return _size(second[:outputs] + second[outputs + 1 :])
    return second[inputs]


def _size(dims: Iterable[int | None]) -> int | None:
    return math.prod(dim or 0 for dim in dims) or None


# Estimate each product's share of the work without using shapes, which may be open.

_STRIDING = ("AveragePool", "MaxPool", *CONVOLUTIONS)
_FASTEST = 1e12  # keeps a long chain of upsampling finite


def relative_macs(graph: Graph) -> dict[Node, float]:
    """Each product's MACs for one position of the input, such as a pixel or a token.

    That is the size of its weight, times the rate at which strides and resizing let it be applied.
    """
    rates: dict[Tensor, float] = {}  # those that are not one
    macs: dict[Node, float] = {}
    products = set(own_products(graph))
    for node in graph.nodes:
        before = (
            max((rates.get(t, 1) for t in node.inputs if not t.is_static), default=1)
            if rates
            else 1
        )
        after = min(before * _change_of_rate(node), _FASTEST)
        if after != 1:
            rates.update(dict.fromkeys(node.outputs, after))
        if node in products:
            views = (view_of(graph, source(tensor)) for tensor in node.inputs[:2])
            size = max((view.weight.size for view in views if view), default=1)
            macs[node] = size * min(before, after)
    return macs


def _change_of_rate(node: Node) -> float:
    if node.op in _STRIDING:
        stride = max(math.prod(node.attribute("strides", [])), 1)
        return stride if node.op in UPSAMPLING else 1 / stride
    if node.op == "Resize" and (scales := node.input(2).weight):
        return float(scales.array().prod())
    return 1

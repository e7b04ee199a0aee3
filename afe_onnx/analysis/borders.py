"""Find the arithmetic on a model's raw values, which have whatever unit and level a user gives.

No weight tells their range or resolution: a latitude's changes lie below FP16's step.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from afe_onnx.analysis.estimate import ORDINARY
from afe_onnx.analysis.masks import masks
from afe_onnx.analysis.operands import bias_of
from afe_onnx.analysis.ops import ALL_PRODUCTS, BOUNDED, MOVES, NORMS, PRODUCTS
from afe_onnx.analysis.sums import decays
from afe_onnx.analysis.walks import downstream, is_float, reach, source, upstream
from afe_onnx.ir.graph import Graph, Node, Tensor
from afe_onnx.ir.plan import Subject

_PREPARING = NORMS | {"Add", "Div", "Log", "Mul", "Pow", "Sqrt", "Sub"}
_RESCALING = NORMS | BOUNDED | set(ALL_PRODUCTS)
_SCALING = MOVES | {"Div", "Mul"}
_RAW_BIAS = 2 * ORDINARY


def raw_arithmetic(graph: Graph) -> Iterator[Subject]:
    """What centres and scales the inputs, and what adds a part of them to an output."""
    raw = _raw_tensors(graph)
    masked = graph.fact(masks).masked
    preparing: list[Node] = []
    for node in dict.fromkeys(node for tensor in raw for node in tensor.readers):
        layer = _preparing_layer(graph, node)
        if layer and _reads_only(node, raw) and node.output not in masked:
            preparing += layer
    yield from upstream(graph, (node.output for node in preparing))
    yield from _restoring(graph, raw)


def _preparing_layer(graph: Graph, node: Node) -> tuple[Node, ...]:
    if node.op in _PREPARING:
        return (node,)
    # A scaler that was folded into a product leaves a large bias in most channels.
    bias = bias_of(graph, node) if node.op in PRODUCTS else None
    return (node, bias[0]) if bias and _is_large(bias[0].inputs[bias[1]]) else ()


def _raw_tensors(graph: Graph) -> dict[Tensor, None]:
    """The inputs, and what is made of them alone ahead of any product, norm or bounded operator."""
    raw = dict.fromkeys(filter(is_float, graph.inputs))
    for node in graph.nodes:
        if node.op not in _RESCALING and not raw.keys().isdisjoint(node.inputs):
            is_raw = not node.bodies and _reads_only(node, raw)
            raw.update((tensor, None) for tensor in node.outputs if is_raw and tensor.is_activation)
    return raw


def _reads_only(node: Node, raw: dict[Tensor, None]) -> bool:
    return all(tensor in raw for tensor in node.inputs if tensor.is_activation)


def _is_large(bias: Tensor) -> bool:
    weight = source(bias).weight
    if weight is None or weight.extent.peak <= _RAW_BIAS:
        return False
    return bool((np.abs(weight.array()) > _RAW_BIAS).mean() > 0.5)


def _restoring(graph: Graph, raw: dict[Tensor, None]) -> Iterator[Subject]:
    """Each last sum that has a raw term, such as a forecast's level or a state that is fed back."""

    def scaled(tensor: Tensor) -> list[Tensor]:
        node = tensor.producer
        return list(filter(is_float, node.inputs)) if node and node.op in _SCALING else []

    if not any(graph.nodes_of("Add", "Sub")):
        return
    tail = set(reach(graph.main.outputs, scaled))
    sums = [node for node in graph.nodes_of("Add", "Sub") if node.output in tail]
    terms = set(reach((tensor for node in sums for tensor in node.inputs), scaled))
    starts = [tensor for tensor in raw if tensor in terms]
    on_the_way = terms | tail

    def carries(node: Node) -> bool:
        if node.op in _SCALING:
            return not on_the_way.isdisjoint(node.outputs)
        return node.op in ("Add", "Sub") and node.output in tail

    found = [s for s in downstream(graph, starts, carries) if isinstance(s, Node) and carries(s)]
    yield from found
    yield from upstream(graph, starts)
    yield from decays(graph, found)

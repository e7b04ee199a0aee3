"""Recognize KV caches: the keys and values that a decoder takes as inputs at each step."""

from __future__ import annotations

from collections.abc import Iterator

from afe_onnx.analysis.ops import ATTENTIONS, BARE_PRODUCTS, MOVES, OPS, Use
from afe_onnx.analysis.walks import crossings, is_float, source, uses, varying
from afe_onnx.ir.graph import Graph, Node
from afe_onnx.ir.plan import Subject

_KEEP_SIZE = MOVES - {"Gather", "GatherElements", "GatherND"} | {"TensorScatter"}


def caches(graph: Graph) -> Iterator[list[Subject]]:
    """For each such input, the tensors that hold it, and the nodes that move or attend it."""
    if not any(graph.nodes_of("Softmax", *ATTENTIONS)):
        return
    crossing = graph.fact(crossings)
    for start in filter(is_float, graph.inputs):
        tensors, nodes, is_attended = [start], [], False
        seen = {start}
        for tensor in tensors:
            for node, index in uses(tensor):
                onward = crossing.get((node, index), [])
                if _attends(node, index):
                    is_attended, onward = True, node.outputs[1:3]  # a fused one returns the cache
                    nodes.append(node)
                elif node.op in _KEEP_SIZE or (
                    node.op in ("Div", "Mul") and len(varying(node)) == 1
                ):
                    onward = node.outputs
                    nodes.append(node)
                tensors += (t for t in onward if is_float(t) and t not in seen)
                seen.update(onward)
        if is_attended:
            returned = (t for t in graph.main.outputs if source(t) in seen)
            yield [*tensors, *returned, *nodes]


def _attends(node: Node, index: int) -> bool:
    """Whether this operand is the keys or the values of an attention."""
    if node.op in ATTENTIONS:
        return index > 0 and index in OPS[node.op].indices(
            Use.QUERIES_OR_KEYS, Use.VALUES, Use.CACHE
        )
    return node.op in BARE_PRODUCTS and index == 1 and node.inputs[0].is_activation

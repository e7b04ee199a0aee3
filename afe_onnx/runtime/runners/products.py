"""Trace the kernels of a compiled graph back to the model's products.

Toolchains fuse and rename nodes, but name a kernel after one of the nodes or tensors that it
replaces, often with a suffix.
"""

from __future__ import annotations

import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from afe_onnx.analysis.ops import ALL_PRODUCTS, INTEGER_PRODUCTS
from afe_onnx.analysis.walks import reach
from afe_onnx.ir.graph import Graph, Node

_OPS = frozenset((*ALL_PRODUCTS, *INTEGER_PRODUCTS))
_SUFFIX = re.compile(r"/|_(?!\d)")  # MatMul_1 is another node, and not MatMul with a suffix


@dataclass(frozen=True)
class CompiledKernel:
    """One step of a compiled graph that may compute products."""

    labels: Sequence[str]  # its name, and the names of what it makes or replaces
    precision: str
    products: int = 1  # how many it fuses at most; 0 if it is not known to hold any


def is_product(node: Node) -> bool:
    """Whether a node is a product that is left to compute at run time."""
    return node.op in _OPS and not node.output.is_static


def product_precisions(graph: Graph, kernels: Sequence[CompiledKernel]) -> dict[str, str]:
    """The precision of each product that one of the kernels, given in running order, computes."""
    known = {name: tensor.producer for name, tensor in graph.tensors.items() if tensor.producer}
    known |= {node.name: node for node in graph.nodes}
    found: dict[Node, str] = {}
    unsettled = []
    for kernel in kernels:
        named = [node for label in kernel.labels if (node := _node_in(label, known))]
        own = [node for node in named if is_product(node)]
        if kernel.products:
            found |= {node: kernel.precision for node in own if node not in found}
        if not own or kernel.products != 1:
            unsettled.append((kernel, named))
    # The others bear the name of a later node that they absorbed, such as a Relu.
    for kernel, named in unsettled:
        for node in islice(_products_before(named, found), kernel.products):
            found[node] = kernel.precision
    for kernel, named in unsettled:
        found |= {node: kernel.precision for node in named if node not in found}
    return {node.name: found[node] for node in graph.nodes if node in found and is_product(node)}


def _node_in(label: str, known: dict[str, Node]) -> Node | None:
    """The node whose name, or whose result's name, is the longest start of a label."""
    ends = [len(label), *reversed([match.start() for match in _SUFFIX.finditer(label)])]
    return next((known[label[:end]] for end in ends if label[:end] in known), None)


def _products_before(starts: list[Node], settled: Container[Node]) -> Iterator[Node]:
    """The products upstream, nearest first. The walk ends at those that are settled."""

    def feeding(node: Node) -> Iterator[Node]:
        inputs = node.inputs if node not in settled or node in starts else ()
        return (tensor.producer for tensor in inputs if tensor.producer and not tensor.is_static)

    return (node for node in reach(starts, feeding) if is_product(node) and node not in settled)

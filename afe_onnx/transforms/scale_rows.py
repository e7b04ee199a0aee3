"""Give each row of a product's input, such as a token, a scale of its own at run time.

The row is divided by its peak, and the product's result is multiplied by it. Every row then spans
the whole grid, however large the others are.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from functools import partial

import numpy as np

from afe_onnx.analysis.linear import Linear
from afe_onnx.analysis.ops import ATTENTIONS, BARE_PRODUCTS, MOVES
from afe_onnx.analysis.rotations import rotations
from afe_onnx.analysis.walks import origin
from afe_onnx.frontend.gemms import with_gemms_split
from afe_onnx.frontend.rebuild import rebuilt
from afe_onnx.ir.graph import Graph, Node, Tensor
from afe_onnx.ir.rewrite import Rewrite
from afe_onnx.transforms.rotate import matrix_layers

_LEAST_PEAK = 1e-20  # so that a row of zeros gives zeros
_OPSET, _AXES_AS_INPUT = 12, 18


def scale_rows(graph: Graph) -> Graph:
    """Without samples, scale the rows ahead of the last product of a transformer's blocks.

    There, behind an attention or an activation, a few tokens are often a thousand times the others.
    """
    layers = matrix_layers(graph) if any(graph.nodes_of("Softmax", *ATTENTIONS)) else []
    widest = max((layer.channels("inputs") for layer in layers), default=0)

    def narrows(layer: Linear) -> bool:
        inputs = layer.channels("inputs")
        return inputs >= 2 * layer.channels("outputs") and 2 * inputs > widest

    last = (x for x in layers if x.is_large and (narrows(x) or reads_attention(graph, x.node)))
    return rows_scaled(graph, {layer.node.name for layer in last})


def reads_attention(graph: Graph, product: Node) -> bool:
    """Whether a product reads the result of an attention."""
    added = graph.fact(rotations)
    node = origin(product.inputs[0], lambda node: node.op in MOVES or node in added).producer
    is_own = node and node.op in BARE_PRODUCTS and all(t.is_activation for t in node.inputs)
    return bool(is_own or (node and node.op in ATTENTIONS))


def rows_scaled(graph: Graph, products: Collection[str]) -> Graph:
    """The graph with the rows of these products' inputs scaled."""
    if not products or graph.opset < _OPSET:
        return graph
    graph = with_gemms_split(graph, products)
    rewrite, scaled = Rewrite(graph), dict[Tensor, tuple[str, str]]()
    least = rewrite.add_weight("least_peak", np.array(_LEAST_PEAK, np.float32))
    for node in (n for n in graph.nodes_of(*BARE_PRODUCTS) if n.name in products):
        if (data := node.inputs[0]) not in scaled:
            scaled[data] = _divided(rewrite, data, least)
        rows, peaks = scaled[data]
        rewrite.rewire((node, 0), rows)
        rewrite.follow(node, "Mul", peaks, "_scaled")
    return replace(rebuilt(rewrite), ranges=graph.ranges) if scaled else graph


def _divided(rewrite: Rewrite, data: Tensor, least: str) -> tuple[str, str]:
    """The names of a tensor's rows over their peaks, and of those peaks."""
    add = partial(rewrite.insert, data, output=f"{data.name}_peak")
    sizes = add("Abs", [data.name])
    if rewrite.graph.opset >= _AXES_AS_INPUT:
        peaks = add("ReduceMax", [sizes, rewrite.add_weight("last_axis", np.array([-1]))])
    else:
        peaks = add("ReduceMax", [sizes], axes=[-1])
    peaks = add("Max", [peaks, least])
    return add("Div", [data.name, peaks], output=f"{data.name}_scaled"), peaks

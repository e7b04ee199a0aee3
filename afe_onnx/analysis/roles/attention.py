"""Find attention: from the product of queries and keys to the product with the values."""

from __future__ import annotations

from afe_onnx.analysis.composites.composite import constant_of, operands
from afe_onnx.analysis.ops import ARITHMETIC, MATRIX_PRODUCTS, MOVES
from afe_onnx.analysis.roles.layers import FUSED_ATTENTION, Layers, widths
from afe_onnx.analysis.walks import scalar, source
from afe_onnx.ir.graph import Node

# Scores are scaled, capped, masked and biased. Probabilities are only masked.
_ON_SCORES = MOVES | ARITHMETIC | {"ReduceMax", "Tanh"}
_ON_PROBABILITIES = MOVES | {"IsNaN", "Mul"}


def attention(layers: Layers) -> set[Node]:
    """Each Softmax whose result weighs computed values, with its products and all between."""
    flow = layers.flow
    products = {node for node in layers.of(*MATRIX_PRODUCTS) if not widths(node)}
    with_values = {node for node in products if len(operands(node)) > 1}
    weighing = flow.paths(layers.softmaxes, with_values, _keeps_probabilities)
    weighing = flow.paths(weighing.starts, products, _keeps_probabilities)  # relative positions too
    softmaxes = set(weighing.starts)
    for node in weighing.starts & layers.composites.keys():
        softmaxes.update(layers.composites[node].nodes)
    scoring = flow.paths(products, softmaxes, lambda node: node.op in _ON_SCORES)
    makers = (source(t).producer for product in scoring.starts for t in operands(product))
    scalings = {node for node in makers if node and _is_scaling(node)}
    return layers.of(*FUSED_ATTENTION).union(*weighing, *scoring, softmaxes, scalings)


def _keeps_probabilities(node: Node) -> bool:
    return node.op in _ON_PROBABILITIES


def _is_scaling(node: Node) -> bool:
    """Some exporters scale the queries and the keys instead of their product."""
    if node.op not in ("Mul", "Div") or not (constant := constant_of(node)):
        return False
    factor = source(constant)
    is_from_shape = factor.producer is not None and factor.producer.op == "Sqrt"
    return is_from_shape or scalar(factor) is not None

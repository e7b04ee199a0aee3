"""Recognize activations of the form x * gate(x).

Exporters order and group their factors in many ways. So the nodes are not matched against each
spelling: they are evaluated at a few points, and compared with the functions that are known.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np

from afe_onnx.analysis.composites.composite import Composite, Kind, enclosed, operands, sole_user
from afe_onnx.analysis.walks import is_float, scalar, source
from afe_onnx.ir.graph import Graph, Node, Tensor
from afe_onnx.ir.types import FLOAT32
from afe_onnx.ir.weight import Array

_POINTS = np.array([-40, -4, -2.5, -1.5, -0.7, 0, 0.3, 1, 2, 2.9, 4, 40])
_TOLERANCE = 6e-3  # constants may be rounded to bfloat16
_EXACT = 3e-4  # in float32
_LONGEST_GATE = 4  # nodes from the gate's curve to the product with x
_COPIES = ("Cast", "CastLike", "Identity")
_SCALINGS = ("Mul", "Div")
_AFTER_THE_CURVE = (*_SCALINGS, "Add", "Sub", "Sum", "Max", "Relu")

_erf = np.vectorize(math.erf)


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "Add": np.add,
    "Div": np.divide,
    "Erf": _erf,
    "Max": lambda *values: np.max(values, axis=0),
    "Min": lambda *values: np.min(values, axis=0),
    "Mul": np.multiply,
    "Neg": np.negative,
    "Pow": np.power,
    "Reciprocal": np.reciprocal,
    "Relu": lambda x: np.maximum(x, 0),
    "Sigmoid": _sigmoid,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Sum": lambda *values: np.sum(values, axis=0),
    "Tanh": np.tanh,
}
_NORMAL = (1 + _erf(_POINTS / math.sqrt(2))) / 2  # which the tanh form is within 2e-4 of
_RAMP = [(Kind.HARD_SWISH, "", np.clip(_POINTS / 6 + 0.5, 0, 1))]
# For the operator that gives a gate its curve: each activation, its form and its gate's values.
_GATES = {
    "Erf": [(Kind.GELU, "erf", _NORMAL)],
    "Tanh": [(Kind.GELU, "tanh", _NORMAL)],
    "Sigmoid": [
        (Kind.SILU, "", _sigmoid(_POINTS)),
        (Kind.GELU, "quick", _sigmoid(1.702 * _POINTS)),
    ],
    "HardSigmoid": _RAMP,
    "Clip": _RAMP,
    "Min": _RAMP,
}


def gated_activations(graph: Graph) -> Iterator[Composite]:
    """Every written-out GELU, SiLU and HardSwish."""
    for curve in graph.nodes_of(*_GATES):
        product = _product_after(curve)
        if not product or not (region := enclosed(product)) or curve not in region[0]:
            continue
        nodes, start = region
        found = _identified(curve, nodes, start)
        if not found and (scaling := sole_user(product)) and scaling.op in _SCALINGS:
            longer = enclosed(scaling, source(start))
            found = longer and _identified(curve, *longer)
        if found:
            yield found


def _product_after(curve: Node) -> Node | None:
    node: Node | None = curve
    for _ in range(_LONGEST_GATE):
        node = node and sole_user(node)
        if not node or node.op not in _AFTER_THE_CURVE:
            return None
        if len(operands(node)) > 1:
            return node if node.op == "Mul" else None
    return None


def _identified(curve: Node, nodes: tuple[Node, ...], start: Tensor) -> Composite | None:
    """The activation that these nodes compute from `start`, or None if it is no known one."""
    values = {start: _POINTS}
    with np.errstate(all="ignore"):
        for node in nodes:
            if (result := _evaluated(node, values)) is None:
                return None
            values[node.output] = result
        for kind, form, gate in _GATES[curve.op]:
            error = np.abs(values[nodes[-1].output] - _POINTS * gate)
            error = (error / np.maximum(np.abs(_POINTS), 0.1)).max()
            if error <= _TOLERANCE:
                is_exact = error <= _EXACT or any(t.type != FLOAT32 for t in curve.inputs if t.name)
                return Composite(kind, nodes, start, form, is_exact=is_exact)
    return None


def _evaluated(node: Node, values: dict[Tensor, Array], depth: int = 4) -> Array | None:
    """The node's result at each point, if it is elementwise and its constants are scalars."""
    if node.op not in (*_FUNCTIONS, *_COPIES, "Clip", "HardSigmoid") or not is_float(node.output):
        return None
    given: dict[int, Array] = {}
    for index, tensor in enumerate(node.inputs[: 1 if node.op in _COPIES else None]):
        if tensor.name:
            value = values[tensor] if tensor in values else _constant(tensor, depth)
            if value is None:
                return None
            given[index] = value
    if node.op == "Clip":
        low = given.get(1, node.attribute("min", -math.inf))
        return np.clip(given[0], low, given.get(2, node.attribute("max", math.inf)))
    if node.op == "HardSigmoid":
        ramp: Array = node.attribute("alpha", 0.2) * given[0] + node.attribute("beta", 0.5)
        return ramp.clip(0, 1)
    return given[0] if node.op in _COPIES else _FUNCTIONS[node.op](*given.values())


def _constant(tensor: Tensor, depth: int) -> Array | None:
    """A scalar, which an exporter may have left as a formula such as Sqrt(2)."""
    if (value := scalar(tensor)) is not None:
        return np.full_like(_POINTS, value)
    return _evaluated(tensor.producer, {}, depth - 1) if tensor.producer and depth else None

"""What becomes of a model's float weights under a plan with grids."""

from __future__ import annotations

from typing import NamedTuple

from afe_onnx.analysis.linear import LARGE_SIZE, Linear, weight_readers
from afe_onnx.analysis.walks import is_float
from afe_onnx.ir.plan import Plan


class FloatWeight(NamedTuple):
    """A large weight that some reader still takes as floats."""

    name: str
    nbytes: int
    reason: str
    is_placed: bool  # False where no reader takes it as a weight, so that no list could lower it


class WeightBytes(NamedTuple):
    """The bytes of the large float weights, as the model stores them."""

    total: int
    left: list[FloatWeight]  # the largest first


def weight_bytes_of(plan: Plan) -> WeightBytes:
    """How many bytes a plan could have stored as integers, and which of them it leaves."""
    graph, total, left = plan.graph, 0, []
    for tensor in graph.tensors.values():
        if not tensor.weight or tensor.weight.size <= LARGE_SIZE or not is_float(tensor):
            continue
        total += tensor.weight.nbytes
        for node, index in weight_readers(graph, tensor):
            precision, choice = plan.operands.get((node, index)), plan.nodes.get(node)
            if (precision and precision.has_grid) or plan.grid((node, index)):
                continue
            is_placed = choice is not None and Linear.of(graph, node, index) is not None
            reason = choice.reason if choice and is_placed else f"{node.op} reads it as data"
            left.append(FloatWeight(tensor.name, tensor.weight.nbytes, reason, is_placed))
            break
    return WeightBytes(total, sorted(left, key=lambda weight: -weight.nbytes))

"""The layers of an integer target that run in a 16-bit float."""

from __future__ import annotations

from collections.abc import Iterator

from afe_onnx.annotate.solvers.legality import binding, type_attribute
from afe_onnx.ir.graph import Node, Operand
from afe_onnx.ir.plan import Choice, Plan, Rank
from afe_onnx.ir.precision import Precision
from afe_onnx.ir.types import FLOAT32
from afe_onnx.targets.target import Target


def settle_halves(plan: Plan, target: Target) -> None:
    """Give such a node's operands and results its type, or keep it in float32 if it has none."""
    for node, choice in plan.nodes.items():
        if not choice.precision.is_half or node in plan.graph.holders:
            continue
        if target.format.marks_halves:
            plan.operands.update(dict.fromkeys(_entering(plan, node), choice.precision))
            continue
        bound = binding(node, choice.precision, plan.graph.opset)
        obstacle = bound.obstacle if bound else None
        if bound is None or obstacle or node.signature is None or type_attribute(node):
            reason = obstacle or f"{node.op} keeps its types"
            plan.nodes[node] = choice = Choice(Precision.FLOAT32, reason, "schema", Rank.SCHEMA)
            results = node.outputs
        else:
            plan.operands.update(
                ((node, index), choice.precision) for index in sorted(bound.inputs)
            )
            results = [node.outputs[index] for index in sorted(bound.outputs)]
        for tensor in results:
            old = plan.tensors.get(tensor)
            if tensor.is_activation and not (old and old.precision.has_grid):
                plan.tensors[tensor] = choice


def _entering(plan: Plan, node: Node) -> Iterator[Operand]:
    """A node's float operands, but for those that stay inside its layer."""
    for index, tensor in enumerate(node.inputs):
        is_inner = tensor.is_activation and tensor.producer and tensor not in plan.tensors
        if tensor.type == FLOAT32 and not is_inner:
            yield node, index

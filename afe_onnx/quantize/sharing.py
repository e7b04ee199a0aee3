"""Some kernels only move integers, so their inputs and their result must lie on one grid."""

from __future__ import annotations

from collections.abc import Mapping

from afe_onnx.ir.graph import Tensor
from afe_onnx.ir.plan import Place, Plan, tensor_at
from afe_onnx.ir.spec import ScaleSource, Spec
from afe_onnx.targets.target import Target


def share_scales(plan: Plan, target: Target) -> None:
    """Put such kernels' operands on one grid. An input that others read too is requantized."""
    replaced: dict[Spec, Spec] = {}
    own: dict[Place, Spec] = {}
    for node, (precision, *_) in plan.nodes.items():
        kernel = target.kernel(node.op, precision) if precision.has_grid else None
        if kernel is None or not kernel.shares_scale:
            continue
        operands = [(node, i) for i in range(len(node.inputs)) if (node, i) in plan.operands]
        results = [tensor for tensor in node.outputs if tensor in plan.specs]
        if not operands or not results:
            continue
        tensors = (*map(tensor_at, operands), *results)
        shared = Spec.of(kernel.result, kernel.input_scheme, ScaleSource.SHARED, *tensors)
        replaced.update((plan.specs[result], shared) for result in results)
        for operand in operands:
            own[operand], tensor = shared, tensor_at(operand)
            if _is_free(tensor, plan, target) and plan.specs[tensor].bits == shared.bits:
                own[tensor] = shared
    respecify(plan, replaced)
    plan.specs.update(own)


def respecify(plan: Plan, replaced: Mapping[Spec, Spec]) -> None:
    """Swap Specs wherever they stand, except for an operand that needs another scheme."""
    for place, spec in plan.specs.items() if replaced else ():
        new = replaced.get(spec, spec)
        if isinstance(place, Tensor) or new.scheme == spec.scheme:
            plan.specs[place] = new


def _is_free(tensor: Tensor, plan: Plan, target: Target) -> bool:
    """Whether its grid matters neither to the node that makes it nor to another reader."""
    node = tensor.producer
    if node is None or tensor not in plan.specs or len(tensor.uses) > 1:
        return False
    precision = plan.runs_at(node)
    is_bound = precision and precision.has_grid and target.kernel(node.op, precision).shares_scale
    return not (is_bound or plan.graph.fixes_scale(node) or node.op in target.operators.layout)

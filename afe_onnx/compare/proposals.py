"""Lines of a promote list that may mend an overflow, or the layers that add most error."""

from __future__ import annotations

import math

from afe_onnx.analysis.scores import score_path
from afe_onnx.analysis.walks import users
from afe_onnx.annotate.lists import quoted
from afe_onnx.compare.layers import LayerError, worst_layers
from afe_onnx.compare.tensors import TensorErrors
from afe_onnx.ir.graph import Tensor, nodes_by_name
from afe_onnx.ir.precision import Precision
from afe_onnx.targets.target import Target


def proposals(errors: TensorErrors, layers: list[LayerError]) -> list[list[str]]:
    """Groups of lines to try: one group for all overflows, or else one for each bad layer."""
    overflows = _for_overflows(errors)
    groups = [overflows] if overflows else [_for_layer(errors, w) for w in worst_layers(layers)]
    return [[quoted(name) + rest for name, rest in group.items()] for group in groups if group]


def _for_overflows(errors: TensorErrors) -> dict[str, str]:
    """Ask for float32 in every node that makes or reads a value too large for its type."""
    if (overflow := errors.overflow) is None:
        return {}
    lines: dict[str, str] = {}
    for tensor in (tensor for tensor in errors.pairs if _is_too_large(errors, tensor)):
        rest = f" float32  # meets values of {errors.peaks[tensor]:.3g}"
        for node in [tensor.producer, *users(tensor)]:
            if node and node.outputs:
                lines.setdefault(node.name, rest)
    return lines or {overflow.node: f" float32  # turns {overflow.value}"}


def _is_too_large(errors: TensorErrors, tensor: Tensor) -> bool:
    """Whether a tensor overflows its own type, or that of a node that reads it."""
    around = [tensor, *(node.output for node in users(tensor))]
    held = (errors.type_of(errors.pairs[t]) for t in around if t in errors.pairs)
    limit = min((p.largest for p in held if p and not p.has_grid), default=math.inf)
    return errors.peaks[tensor] > limit and not errors.may_overflow(tensor)


def _for_layer(errors: TensorErrors, layer: LayerError) -> dict[str, str]:
    """Raise a layer by one step. A Softmax takes along the nodes that compute its scores."""
    node, lines = errors.reference.fact(nodes_by_name).get(layer.name), {}
    if node is None:
        return {}
    for each in score_path(node).nodes if node.op == "Softmax" else [node]:
        if each is node:
            now, why = layer.precision, f"adds {layer.added_error:.0%} of the error"
        else:
            now, why = errors.output.plan.runs_at(errors.planned(each)), "feeds the Softmax"
        if (step := _step_above(errors.output.target, each.op, now)) is not None:
            lines[each.name] = f"{step}  # {why}"
    return lines


def _step_above(target: Target, op: str, now: Precision | None) -> str | None:
    """What a line must say to raise an operator by one step, if the target has one for it."""
    ladder, steps = target.ladder, [p for p in target.precisions if p in target.allowed(op)]
    higher = [p for p in ladder[ladder.index(now) + 1 :] if p in steps] if now in ladder else []
    if not higher:
        return None
    is_implied = higher[0].has_grid and higher[0] is target.precisions[1]
    return "" if is_implied else f" {higher[0]}"

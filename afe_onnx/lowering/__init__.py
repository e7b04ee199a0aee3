"""Write a Plan into a model. Each Format has a file here, and decides nothing."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from afe_onnx.annotate.planner import Planner
from afe_onnx.errors import TargetError, blaming_plugin
from afe_onnx.frontend.check import fault_in_new_nodes, new_fault
from afe_onnx.ir.model import Model
from afe_onnx.ir.plan import Pin, Plan
from afe_onnx.ir.rewrite import Rewrite
from afe_onnx.lowering.backend import backend_of
from afe_onnx.lowering.integer_io import with_integer_io
from afe_onnx.lowering.normalize import normalized, split_by_precision
from afe_onnx.targets.format import Lowering
from afe_onnx.targets.target import Target

_HUGE = 20_000  # nodes


def legal_plan(planner: Planner, pins: Iterable[Pin] = ()) -> Plan:
    """A complete plan, as its format's runtime needs it. It is not yet verified."""
    plan, target = planner.draft(pins), planner.target
    if legalize := backend_of(target.format).legalize:
        legalize(plan, target)
    return plan


def lower(plan: Plan, target: Target) -> tuple[Model, dict[str, Any]]:
    """Write a plan in its target's format. Returns the model, and each sidecar by its suffix."""
    rewrite, form = Rewrite(plan.graph), target.format
    # Casts and Q/DQ already store each weight as its readers need it, but a compiler would round a
    # shared one only once.
    if target.normalize.duplicate_weights == "by-precision" and form.leaves_scales:
        split_by_precision(rewrite, plan)
    writers = (backend_of(form).write, *form.additions)
    # onnx's checker holds a model twice more, so of a huge one it sees only new nodes. Their
    # names and their order are right by construction.
    is_huge = isinstance(target.lowering, str) and len(plan.graph.nodes) > _HUGE
    if isinstance(target.lowering, str):
        sidecars = dict(writers[0](rewrite, plan, target) or {})
        model = rewrite.finish(packs=is_huge)
    else:
        model, sidecars = _by_plugin(writers, rewrite, plan, target)
    if target.quantization.integer_io and form.writes_pairs:
        model = with_integer_io(model)
    model = normalized(model, target.normalize)
    if fault := fault_in_new_nodes(rewrite, model) if is_huge else new_fault(plan.graph, model):
        raise TargetError(
            f"{target.name} wrote an invalid model ({fault}); report it to its authors"
        )
    return model, sidecars


def _by_plugin(
    writers: Iterable[Lowering], rewrite: Rewrite, plan: Plan, target: Target
) -> tuple[Model, dict[str, Any]]:
    with blaming_plugin("the lowering", target.name):
        sidecars: dict[str, Any] = {}
        for write in writers:
            sidecars |= write(rewrite, plan, target) or {}
        for suffix, text in sidecars.items():
            if not re.fullmatch(r"(\.[\w-]+)+", suffix) or not isinstance(text, str | bytes):
                raise TypeError(
                    f"{suffix!r} must be a suffix such as '.txt', and map to text or bytes"
                )
        return rewrite.finish(), sidecars

"""What a Plan amounts to, as data that commands print and the report draws."""

from __future__ import annotations

from collections import Counter
from itertools import filterfalse
from typing import Any

from afe_onnx.analysis.composites import Composite, composites
from afe_onnx.analysis.ops import ALL_PRODUCTS, INTEGER_PRODUCTS
from afe_onnx.analysis.quantized import is_quantized, own_products
from afe_onnx.analysis.roles import Role, roles
from afe_onnx.annotate.advice import weight_bytes_of
from afe_onnx.annotate.lists import select
from afe_onnx.annotate.lists.names import Names
from afe_onnx.driver.job import Job
from afe_onnx.errors import PromoteListError
from afe_onnx.ir.graph import ABSENT, Graph, Node, Tensor
from afe_onnx.ir.plan import Plan, Subject
from afe_onnx.ir.weight import dtype_of
from afe_onnx.lowering.backend import backend_of

Row = dict[str, Any]


def summary(job: Job) -> Row:
    """The counts that describe a job's plan. They are keys of `afe inspect --json`."""
    plan, graph, target = job.plan, job.plan.graph, job.target
    products = [n for n in own_products(graph) if n.output.type != "tensor(double)"]
    if target.lowest.has_grid and not target.rounds_activations:  # it rounds weights only
        products = list(filter(_has_weight, products))
    low = [node for node in products if plan.runs_at(node) is target.lowest]
    if target.format.has_grids:
        low = list(filterfalse(target.only_stores, low))
    is_rounded = target.format.has_grids and not is_quantized(graph)
    large, left = weight_bytes_of(plan) if is_rounded else (0, [])
    own = backend_of(target.format).summary(plan, target)
    stored = sum(t.weight.nbytes for t in graph.tensors.values() if t.weight)
    fixed = Counter(each.of_weight for each in job.source.fixed_scales.values())
    raised = Counter(
        (choice.precision, choice.reason or "the file says so")
        for node, choice in plan.nodes.items()
        if choice.precision is not target.lowest and not graph.fixes_scale(node)
    )
    return {
        "target": target.name,
        "nodes": len(graph.nodes),
        "activation_holders": fixed[False],
        "weight_holders": fixed[True],
        "products": len(products),
        "low_products": len(low),
        "switches": len(plan.switches),
        "weight_bytes": {"before": stored, "after": own.stored_bytes},
        "large_weight_bytes": {"all": large, "integer": large - sum(w.nbytes for w in left)},
        "float_weights": [{"name": w.name, "bytes": w.nbytes, "reason": w.reason} for w in left],
        "raised": [
            {"precision": p, "reason": why, "nodes": n} for (p, why), n in raised.most_common()
        ],
        "promote": [
            {
                "origin": match.choice.origin,
                "selector": match.selector,
                "precision": match.choice.precision,
                "matches": [subject.name for subject in match.subjects],
            }
            for match in job.matches
        ],
        "warnings": plan.warnings,
        "calibration": _calibration(job),
    }


def holdings(plan: Plan) -> Row:
    """For a plan that was read from a file: its products by precision, and its bytes by type."""
    nodes = own_products(plan.graph, (*ALL_PRODUCTS, *INTEGER_PRODUCTS))
    products = Counter(map(plan.runs_at, nodes))
    stored = Counter[str]()
    for weight in filter(None, (tensor.weight for tensor in plan.graph.tensors.values())):
        stored[dtype_of(weight.element).name] += weight.nbytes
    return {
        "products": {name: count for name, count in products.most_common() if name},
        "weights": dict(stored.most_common()),
    }


def _has_weight(product: Node) -> bool:
    return any(tensor.is_static and tensor is not ABSENT for tensor in product.inputs[:2])


def _calibration(job: Job) -> Row | None:
    if (record := job.calibration.record) is None or job.runs is None:
        return None
    accuracy, split = None if job.pins else job.calibration.accuracy, job.runs.split
    return {
        "samples": sum(map(len, split)),
        "held_back": len(split.held_back),
        "unseen": len(split.unseen),
        "applied": dict(record.applied),
        "dropped": list(record.dropped),
        "accuracy": str(accuracy) if accuracy and accuracy.count else None,
    }


def list_name(graph: Graph, node: Node) -> str:
    """The name of a node in a list. A fixed scale takes its layer's name, if that is unique."""
    fixed = graph.fixed_scales.get(node)
    is_named = fixed and graph.fact(Names).select(fixed.layer) == [node]
    return fixed.layer if fixed and is_named else node.name


def layers(plan: Plan) -> list[Row]:
    """What a list can name, in the model's order: MCT's layers, or else the nodes.

    A composite is one layer, and goes by the name of its last node.
    """
    graph, members = plan.graph, plan.graph.fact(composites)
    nodes = list(graph.fixed_activations) or [
        node for node in graph.nodes if node in plan.nodes or node.output.is_activation
    ]
    switched = {switch.tensor for switch in plan.switches}
    return [
        _composite_row(members[node], plan, switched)
        if node in members
        else _row(node, plan, switched)
        for node in nodes
        if node not in members or node is members[node].last
    ]


def _composite_row(composite: Composite, plan: Plan, switched: set[Tensor]) -> Row:
    """Casts may stand inside a composite. It then shows its widest precision."""
    rows = [_row(node, plan, switched) for node in reversed(composite.nodes)]
    widest = max(rows, key=lambda row: row["precision"].bits if row["precision"] else 0)
    alike = sum(row["precision"] is widest["precision"] for row in rows)
    share = f", in {alike} of its {len(rows)} nodes" if alike < len(rows) else ""
    return rows[0] | {
        "op": composite.kind,
        "nodes": [node.name for node in composite.nodes],
        "precision": widest["precision"],
        "reason": widest["reason"] + share,
        "origin": widest["origin"],
        "switch": any(row["switch"] for row in rows),
    }


def by_role(rows: list[Row]) -> list[Row]:
    """For each role that some of these layers have: their names, operators and precisions."""
    groups = {role: [row for row in rows if role in row["roles"]] for role in Role}
    return [
        {
            "role": role,
            "layers": [row["name"] for row in group],
            "ops": dict(Counter(row["op"] for row in group).most_common()),
            "precisions": dict(
                Counter(filter(None, (r["precision"] for r in group))).most_common()
            ),
        }
        for role, group in [*groups.items(), (None, [row for row in rows if not row["roles"]])]
        if group
    ]


def _row(subject: Subject, plan: Plan, switched: set[Tensor]) -> Row:
    if isinstance(subject, Node):
        name = list_name(plan.graph, subject)
        choice = plan.nodes.get(subject)
        tensors = subject.outputs
        maker = subject.inputs[0].producer if plan.graph.fixes_scale(subject) else subject
        op = maker.op if maker else "input"
        if maker and maker is not subject and maker in plan.graph.fact(composites):
            op = plan.graph.fact(composites)[maker].kind
        parts = plan.graph.fact(roles).get(subject, ())
    else:
        parts = ()
        name, choice, tensors, op = subject.name, plan.tensors.get(subject), [subject], "tensor"
    return {
        "name": name,
        "op": op,
        "roles": list(parts),
        "tensor": tensors[0].name if tensors else "",
        "precision": choice.precision if choice else None,
        "reason": (choice.reason or "the file says so") if choice else "nothing sets one",
        "origin": choice.origin if choice else "solver",
        "switch": not switched.isdisjoint(tensors),
    }


def explain(plan: Plan, selector: str) -> list[Row]:
    """Why what a name or a pattern stands for has its precision, and what is around it."""
    try:
        subjects = select(plan.graph, selector)
    except PromoteListError as error:
        raise PromoteListError(f"{selector!r} {error}") from error
    if not subjects:
        raise PromoteListError(f"{selector!r} names only what has been folded away")
    switched = {switch.tensor for switch in plan.switches}

    def row(subject: Subject) -> Row:
        return _row(subject, plan, switched)

    def neighbours(subject: Subject) -> Row:
        inputs = subject.inputs if isinstance(subject, Node) else [subject]
        outputs = subject.outputs if isinstance(subject, Node) else [subject]
        before = dict.fromkeys(t.producer or t for t in inputs if t.is_activation)
        after = dict.fromkeys(node for t in outputs for node in t.readers if node.outputs)
        return {"before": list(map(row, before)), "after": list(map(row, after))}

    return [row(subject) | neighbours(subject) for subject in dict.fromkeys(subjects)]

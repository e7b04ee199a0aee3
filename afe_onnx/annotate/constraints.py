"""The one place where a target's policy becomes pins, whichever solver follows."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping

from afe_onnx.analysis.composites import composites
from afe_onnx.analysis.estimate import Estimates, estimated_peaks
from afe_onnx.analysis.linear import WEIGHT_USES, weight_readers
from afe_onnx.analysis.operands import bias_of
from afe_onnx.analysis.ops import BARE_PRODUCTS, DENSE_PRODUCTS, LOOKUPS, OPS, PRODUCTS
from afe_onnx.analysis.quantized import rotations
from afe_onnx.analysis.shapes import reduction_depth
from afe_onnx.analysis.walks import origin
from afe_onnx.annotate.chooser import Chooser, Ranking
from afe_onnx.annotate.kernel_sizes import has_blocks, size_obstacle
from afe_onnx.annotate.rules import rule_pins
from afe_onnx.ir.constants import view_of
from afe_onnx.ir.graph import Graph, Node
from afe_onnx.ir.plan import Choice, Constraints, Limit, Pin, Rank, pins_of
from afe_onnx.ir.precision import Precision
from afe_onnx.targets.steps import SIZE_BUDGET
from afe_onnx.targets.target import Target

_ON_ONE_MATRIX = ("Cast", "Gather", "Identity", "Mul", "Slice", "Squeeze", "Transpose", "Unsqueeze")


def constraints(
    graph: Graph, target: Target, losses: Mapping[str, float] | None = None
) -> Constraints:
    """What the target's operator classes, rules, size budget and kernels ask of a graph."""
    pins = [*_operator_classes(graph, target), *rule_pins(graph, target)]
    graph.forget(Estimates, estimated_peaks)  # an array for each tensor, which only rules read
    added = Choice(Precision.FLOAT32, "it is a rotation that afe has added", "schema", Rank.SCHEMA)
    pins += (Pin(node, added) for node in graph.fact(rotations) if target.format.has_grids)
    pins += budget_pins(graph, target, losses or {})
    limits = {
        node: limit
        for op in target.operators.allowed
        for limit in [Limit(target.allowed(op), op)]
        for node in graph.nodes_of(op)
    }
    if target.format.has_grids:
        lacking = dict(_without_kernel(graph, target))
        limits |= lacking
        pins += _left_out(lacking, target)
    fused = fused_by_compiler(graph, target)
    return Constraints(pins, {node: limits[node] for node in limits if node not in fused})


def fused_by_compiler(graph: Graph, target: Target) -> Container[Node]:
    """The members of composites, where a compiler fuses those whatever their operators allow."""
    form = target.format
    return graph.fact(composites) if form.marks_halves or form.names_layers else ()


def _operator_classes(graph: Graph, target: Target) -> Iterator[Pin]:
    operators = target.operators
    # Where every layer has a fixed scale, a mere default would never apply.
    rank = Rank.MODEL if graph.fixes_activations else Rank.DEFAULT
    classes = {
        op: Choice(target.lowest, f"{op} runs low by default", "target") for op in operators.low
    }
    for op in operators.high:
        classes[op] = Choice(target.highest, f"the target keeps {op} high", "target", rank)
    for op, choice in classes.items():
        yield from pins_of(graph.nodes_of(op), choice)


def _without_kernel(graph: Graph, target: Target) -> Iterator[tuple[Node, Limit]]:
    """The limit of each node that some integer kernel of its operator cannot run."""
    restricted = [op for row in target.kernels if row.lacks for op in row.ops]
    weighted = (op for op, row in OPS.items() if row.indices(*WEIGHT_USES))
    for node in graph.nodes_of(*dict.fromkeys([*restricted, *PRODUCTS, *weighted])):
        allowed = target.allowed(node.op)
        obstacles = {p: _obstacle(graph, node, target, p) for p in allowed if p.has_grid}
        if what := next(filter(None, obstacles.values()), None):
            left = tuple(p for p in allowed if not obstacles.get(p))
            yield node, Limit(left or (Precision.FLOAT32,), f"{node.op} with {what}")


def _left_out(limits: Mapping[Node, Limit], target: Target) -> Iterator[Pin]:
    """A node with no kernel at all runs as other operators do, and not in the nearest float."""
    rest = target.operators.rest or target.highest
    for node, limit in limits.items():
        floats = [precision for precision in limit.allowed if not precision.has_grid]
        if rest in floats[1:] and len(floats) == len(limit.allowed):
            reason = f"{target.name} has no {limit.what} in {target.lowest}"
            yield Pin(node, Choice(rest, reason, "target"))


def _obstacle(graph: Graph, node: Node, target: Target, precision: Precision) -> str | None:
    kernel = target.kernel_of(node, precision)
    if kernel.weights.needs_blocks and not has_blocks(graph, node, target):
        return "a weight that is no matrix"
    if node.op in LOOKUPS:
        return kernel.obstacle(node)
    has_integer_bias = kernel.bias == "int32" and kernel.inputs.has_grid
    if node.op not in BARE_PRODUCTS and has_integer_bias and (operand := bias_of(graph, node)):
        bias = view_of(graph, operand[0].inputs[operand[1]])
        if bias is None or bias.rank != 1 or not bias.weight.extent.finite:
            return "a bias that is no constant, finite vector"
        if node.attribute("beta", 1.0) != 1 or node.attribute("alpha", 1.0) != 1:
            return "alpha or beta"
    if target.quantization.barriers and _may_sum_nothing(graph, node, target):
        return "an inner size that may be 0"
    return size_obstacle(graph, node, kernel) or kernel.obstacle(node)


def _may_sum_nothing(graph: Graph, node: Node, target: Target) -> bool:
    """onnxruntime's integer product then leaves its result unset, as for an empty adapter."""
    if node.op not in DENSE_PRODUCTS or not target.rounds_activations or node.inputs[1].is_static:
        return False
    if (ahead := node.inputs[0].producer) and ahead.op == "Softmax":  # which needs a value
        return False
    is_fed = origin(node.inputs[1], lambda step: step.op in _ON_ONE_MATRIX).is_model_input
    return (is_fed or not target.has_fixed_scales) and reduction_depth(graph, node) is None


# Spend a budget of bytes on the weights that lose most at the lowest precision.


def budget_pins(graph: Graph, target: Target, losses: Mapping[str, float]) -> Iterator[Pin]:
    """`losses` holds each weight's measured error. The greatest for each byte are raised first."""
    if not losses or len(target.precisions) < 2:
        return
    low, high = target.precisions[:2]
    sizes = {name: weight.size for name in losses if (weight := graph.tensors[name].weight)}
    room = target.quantization.size_budget * sum(sizes.values()) * low.bits
    choice = Choice(
        high, f"it is among the layers that lose most in {low}", SIZE_BUDGET.name, Rank.RULE
    )
    names = list(sizes)
    prices = {
        (i, high): float(sizes[name] * (high.bits - low.bits)) for i, name in enumerate(names)
    }
    chooser = Chooser(Ranking([losses[name] for name in names], dict.fromkeys(prices, 0.0)), prices)
    for index, _ in chooser.within(lambda lines: sum(map(prices.__getitem__, lines)) <= room):
        readers = weight_readers(graph, graph.tensors[names[index]])
        yield from (Pin(node, choice) for node, _ in readers)

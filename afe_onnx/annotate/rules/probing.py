"""A rule declares what it needs measured beyond ranges."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from afe_onnx.analysis.operands import result_of
from afe_onnx.analysis.ops import DENSE_PRODUCTS
from afe_onnx.ir.graph import Graph, Node, Tensor
from afe_onnx.ir.plan import Pin, Plan
from afe_onnx.targets.target import Rule, Target


@dataclass(frozen=True)
class Probing:
    """A rule that reads `Extent.typical`, the size of a typical row, of some tensors."""

    tensors: Callable[[Plan], Iterable[Tensor]]  # given the plan without that knowledge
    rule: Rule

    def __call__(self, graph: Graph, target: Target) -> Iterable[Pin]:
        return self.rule(graph, target)


def needs_typical_rows(tensors: Callable[[Plan], Iterable[Tensor]]) -> Callable[[Rule], Probing]:
    """The decorator for such a rule."""
    return partial(Probing, tensors)


def dense_inputs(plan: Plan) -> Iterator[Tensor]:
    """What integer matrix products read."""
    return (node.inputs[0] for node in _dense(plan))


def dense_results(plan: Plan) -> Iterator[Tensor]:
    """What they give."""
    return (result_of(plan.graph, node) for node in _dense(plan))


def _dense(plan: Plan) -> Iterator[Node]:
    return (node for node in plan.graph.nodes_of(*DENSE_PRODUCTS) if (node, 0) in plan.operands)

"""What a list costs: the arithmetic that it takes off the lowest precision, and larger weights."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from afe_onnx.analysis.ops import PRODUCTS, UPSAMPLING
from afe_onnx.analysis.quantized import own_products
from afe_onnx.analysis.shapes import depth_of_product
from afe_onnx.annotate.chooser import Candidate, Line
from afe_onnx.driver.search.problem import all_at
from afe_onnx.driver.search.scorer import CandidateScorer
from afe_onnx.ir.constants import view_of
from afe_onnx.ir.graph import Graph, Node, Operand, Tensor
from afe_onnx.ir.plan import Plan
from afe_onnx.ir.precision import Precision
from afe_onnx.ir.types import precision_of
from afe_onnx.runtime.execute.runs import Runs
from afe_onnx.runtime.execute.simulator import Simulation
from afe_onnx.runtime.execute.taps import simulated_taps

_STRIDE = 8  # a line seldom changes a layer that is more than half as many units away


class Cost(NamedTuple):
    """The cost of a whole plan, of one node in it, or of one line."""

    share: float = 0.0  # of the multiply-accumulates, that are above the lowest precision
    weight_bytes: int = 0

    @staticmethod
    def sum(costs: Iterable[Cost]) -> Cost:
        """Of several parts."""
        parts = list(costs)
        return Cost(sum(part.share for part in parts), sum(part.weight_bytes for part in parts))


class Costs:
    """Prices lists and lines, for one problem."""

    def __init__(self, scorer: CandidateScorer) -> None:
        self._scorer, self._problem = scorer, scorer.problem
        target = self._problem.target
        self._is_weights_only = target.lowest.has_grid and not target.rounds_activations
        self._macs = _all_macs(scorer.graph, self._problem.evaluator.runs)
        self.all_macs = sum(self._macs.values()) or 1
        nodes = (node for node in scorer.graph.nodes if not node.output.is_static)
        found = ((node, list(_weights(scorer.graph, node))) for node in nodes)
        self._weights = {node: each for node, each in found if each or node.name in self._macs}
        self._at_start = self._by_node(frozenset())
        self.of = cache(self._of)  # each way to fill a budget begins with the same lists
        self.start = Cost.sum(self._at_start.values())

    def _of(self, candidate: Candidate) -> Cost:
        """The cost of the whole model under a list."""
        return Cost.sum(self._by_node(candidate).values())

    def price(self, cost: Cost) -> float:
        """One number: raising all the arithmetic costs as much as doubling the weights."""
        share = 0 if self._is_weights_only else cost.share
        return share + cost.weight_bytes / (self.start.weight_bytes or 1)

    def of_lines(self) -> dict[Line, Cost]:
        """What each line adds, with the neighbours that it widens.

        A plan for each line would take quadratic time. So each plan raises units that lie far
        apart, and each node's added cost goes to the nearest of them.
        """
        units, found = self._problem.units, defaultdict[Line, Cost](Cost)
        positions = [self._scorer.nodes[unit.nodes[-1]].position for unit in units]
        lines = {step: all_at(units, step) for step in self._problem.target.ladder[1:]}
        for at_step in dict.fromkeys(lines.values()):
            ordered = sorted(at_step, key=lambda line: positions[line[0]])
            for spaced in filter(None, (ordered[i::_STRIDE] for i in range(_STRIDE))):
                found.update(self._shared_out(spaced, [positions[unit] for unit, _ in spaced]))
        return found

    def _shared_out(self, lines: list[Line], positions: list[int]) -> dict[Line, Cost]:
        borders = [(one + other) / 2 for one, other in pairwise(positions)]
        shares, sizes = [0.0] * len(lines), [0] * len(lines)
        for node, cost in self._by_node(frozenset(lines)).items():
            nearest, before = bisect_right(borders, node.position), self._at_start[node]
            shares[nearest] += max(cost.share - before.share, 0)
            sizes[nearest] += max(cost.weight_bytes - before.weight_bytes, 0)
        return dict(zip(lines, map(Cost, shares, sizes), strict=True))

    def _by_node(self, candidate: Candidate) -> dict[Node, Cost]:
        plan = self._scorer.plan(candidate, with_scales=False)
        stored: set[tuple[Tensor, Precision]] = set()
        costs = {}
        for node, own in self._weights.items():
            weights = {(w.tensor, w.precision_in(plan)) for w in own} - stored
            stored |= weights
            bits = sum(tensor.weight.size * p.bits for tensor, p in weights if tensor.weight)
            macs = self._macs.get(node.name, 0)
            is_raised = macs > 0 and self._is_raised(node, plan)
            costs[node] = Cost(is_raised * macs / self.all_macs, bits // 8)
        return costs

    def _is_raised(self, product: Node, plan: Plan) -> bool:
        """Whether a product, or one of its inputs, is above the lowest precision."""
        target, found = self._problem.target, [plan.runs_at(product)]
        if not self._is_weights_only:
            for index, tensor in enumerate(product.inputs[:2]):
                made = choice.precision if (choice := plan.tensors.get(tensor)) else None
                found.append(plan.operands.get((product, index), made))
        return any(precision not in (None, target.lowest) for precision in found)


class _FloatWeight(NamedTuple):
    operand: Operand
    tensor: Tensor
    own: Precision

    def precision_in(self, plan: Plan) -> Precision:
        """The precision in which a plan stores it."""
        planned = plan.operands.get(self.operand) or plan.runs_at(self.operand[0])
        return (planned or self.own).weights


def _weights(graph: Graph, node: Node) -> Iterator[_FloatWeight]:
    for index, tensor in enumerate(node.inputs):
        view = view_of(graph, tensor)
        if view and view.rank > 1 and (own := precision_of(view.tensor.type)):
            yield _FloatWeight((node, index), view.tensor, own)


def _all_macs(graph: Graph, runs: Runs) -> dict[str, int]:
    products = own_products(graph, PRODUCTS)
    outermost = (node for node in products if node.scope is graph.main)
    taps = [t for node in outermost for t in (*node.inputs[:2], node.output) if not t.weight]
    simulation, first = Simulation(graph, taps=taps), runs.of([next(iter(runs))])
    tapped = simulated_taps(simulation, lambda _, values: values.shape, first, "counting products")
    shapes = {tap.tensor: shape for tap in tapped for shape in tap.values}
    return {node.name: _macs(node, shapes) for node in products}


def _macs(node: Node, measured: dict[Tensor, tuple[int, ...]]) -> int:
    """A product's MACs on the first sample. In a subgraph, it counts one for each weight."""
    first, second = (t.weight.shape if t.weight else measured.get(t) for t in node.inputs[:2])
    if first is None or second is None or node.output not in measured:
        return math.prod(second or first or ())
    if node.op in UPSAMPLING:
        return math.prod(first) * math.prod(second[1:])
    return math.prod(measured[node.output]) * (depth_of_product(node, first, second) or 0)

"""From pins to a Plan."""

from __future__ import annotations

from collections.abc import Iterable

from afe_onnx.annotate.constraints import constraints
from afe_onnx.annotate.verify import verify
from afe_onnx.ir.graph import Graph
from afe_onnx.ir.plan import Pin, Plan
from afe_onnx.quantize.refinements import Refinements
from afe_onnx.targets.target import Target


class Planner:
    """Plans one graph for one target. The rules run once, however many lists follow."""

    def __init__(
        self,
        graph: Graph,
        target: Target,
        keep_io_types: bool = True,
        refinements: Refinements | None = None,
    ) -> None:
        self.graph, self.target = graph, target
        self._refinements = refinements = refinements or Refinements()
        self.constraints = constraints(graph, target, refinements.losses)
        self.solver = target.format.solver(graph, target, self.constraints, keep_io_types)

    def precisions(self, pins: Iterable[Pin] = ()) -> Plan:
        """A plan without scales, which needs no samples."""
        return self.solver.solve(pins)

    def plan(self, pins: Iterable[Pin] = ()) -> Plan:
        """A complete plan, verified."""
        verify(plan := self.draft(pins), self.target)
        return plan

    def draft(self, pins: Iterable[Pin] = ()) -> Plan:
        """A complete plan that is only to be simulated, and so is not verified."""
        plan = self.solver.solve(pins)
        if self.target.format.has_grids:
            from afe_onnx.quantize.grids import Grids
            from afe_onnx.quantize.legalize import legalize

            Grids(self.graph, self.target, self._refinements).fill(plan)
            legalize(plan, self.target)
        return plan

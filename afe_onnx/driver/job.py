"""One model on its way through the compiler. Each stage takes a Job, and returns a new one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from afe_onnx.annotate.lists import Match, Promote
from afe_onnx.calibrate.calibration import Calibration
from afe_onnx.ir.graph import Graph
from afe_onnx.ir.model import Model
from afe_onnx.ir.plan import Pin, Plan
from afe_onnx.targets.format import Sidecars
from afe_onnx.targets.target import Target

if TYPE_CHECKING:
    from afe_onnx.runtime.execute.runs import Progress, Runs
    from afe_onnx.runtime.metrics.accuracy import Metric
    from afe_onnx.runtime.metrics.reference import Reference
    from afe_onnx.runtime.samples import Data, Samples

Shapes = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class Options:
    """What a user asks for, beyond the model and the target."""

    promote: Promote | None = None
    data: Data | None = None
    keep_io_types: bool = True
    opset: int | None = None  # the output's
    shapes: Shapes | None = None
    metric: Metric | None = None
    goal: float | None = None
    providers: Sequence[str] = ()
    progress: Progress | None = None
    with_scales: bool = True  # a plan without them needs no samples, and cannot be written
    cache: Path | None = None  # a file that keeps the calibration


@dataclass(frozen=True)
class Verdict:
    """How close the written model stays to the original."""

    metric: str
    score: float
    figure: str  # the score with its unit
    grade: str | None  # "good", "fair" or "poor"; None under a user's own metric
    samples: int
    is_unseen: bool  # whether those took no part in any choice
    reached: bool | None = None  # whether it is as good as the goal
    read_as: str | None = None  # how the metric `boxes` has read the outputs


class Written(NamedTuple):
    """A plan in its target's format."""

    model: Model
    sidecars: Sidecars


@dataclass(frozen=True, eq=False, repr=False)
class Job:
    """The fields stand in the order in which the stages fill them."""

    source: Graph  # the model as it was read
    target: Target
    options: Options
    graph: Graph  # the same model, as the stages so far have left it
    listed: Graph  # and ahead of the transforms, which is what a list's lines are about
    calibration: Calibration
    warnings: tuple[str, ...] = ()
    samples: Samples | None = None
    matches: tuple[Match, ...] = ()  # the lines of the promote list
    runs: Runs | None = None  # the samples to check on, if the target or a metric has use for them
    reference: Reference | None = None  # and what the source makes of them in float
    raised: tuple[Match, ...] = ()  # lines that afe has found by measuring; the list overrides them
    has_spent_all: bool = False  # the largest budget for those, so that no retry could do better
    shortfall: float | None = None  # the best score that a search for the goal got, if it missed
    notes: tuple[str, ...] = ()  # and what limits it
    _plan: Plan | None = field(default=None, kw_only=True)
    _written: Written | None = field(default=None, kw_only=True)
    verdict: Verdict | None = None

    @staticmethod
    def of(source: Graph, target: Target, options: Options) -> Job:
        """A job that no stage has seen."""
        return Job(source, target, options, source, source, Calibration(source))

    @property
    def plan(self) -> Plan:
        """Every decision, with all warnings so far."""
        assert self._plan, "the job is annotated"
        return self._plan

    @property
    def written(self) -> Written:
        """The output."""
        assert self._written, "the job is lowered"
        return self._written

    @property
    def pins(self) -> list[Pin]:
        """The pins of all lines, in the list's order."""
        return [pin for match in (*self.raised, *self.matches) for pin in match.pins]

    def on(self, graph: Graph) -> Job:
        """This job with another graph. The list's matches are carried over to its nodes by name."""
        if graph.nodes is self.graph.nodes:
            return replace(self, graph=graph)
        matches, raised = (
            tuple(m.carried_to(graph) for m in each) for each in (self.matches, self.raised)
        )
        return replace(self, graph=graph, matches=matches, raised=raised)

    def planned(self, plan: Plan, written: Written | None = None) -> Job:
        """This job with a plan, and with its output if that is written."""
        return replace(self, _plan=plan, _written=written, verdict=None)

    def warning(self, *warnings: str) -> Job:
        """This job with more warnings, which its plan will hold."""
        return replace(self, warnings=(*self.warnings, *warnings))

"""What the refiners have learned from the samples. It is kept by name, to serve every list."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

from afe_onnx.ir.graph import Graph
from afe_onnx.ir.grid import Grid
from afe_onnx.ir.weight import Array, Extent, Weight

if TYPE_CHECKING:
    from afe_onnx.calibrate.holdout import Holdout
    from afe_onnx.runtime.metrics.accuracy import Accuracy


@dataclass(frozen=True, eq=False)
class RefinedWeight:
    """A weight's integers as they are stored, and their grid where it is not the usual one."""

    integers: Weight
    grid: Grid | None = None


@dataclass(frozen=True, eq=False)
class Means:
    """The mean of each channel that a product reads: a row to fit to, and one held back."""

    exact: Array
    rounded: dict[float, Array]  # on the grid of each scale that its input may get


@dataclass(frozen=True)
class Refinements:
    """All that the refiners found. `Grids` applies it to each plan."""

    ranges: dict[str, Extent] = field(default_factory=dict)  # for 8-bit grids, by tensor
    weights: dict[str, RefinedWeight] = field(default_factory=dict)  # by Spec.key
    means: dict[str, Means] = field(default_factory=dict)  # by product
    losses: dict[str, float] = field(default_factory=dict)  # what each weight's rounding costs


@dataclass(frozen=True, eq=False)
class Calibration:
    """A graph after its transforms, with all that the samples have shown. It serves every list."""

    graph: Graph
    refinements: Refinements = field(default_factory=Refinements)
    warnings: tuple[str, ...] = ()
    holdout: Holdout | None = None  # where it has read samples
    record: Record | None = None
    accuracy: Accuracy | None = None  # of the plan without a list, on the held-back samples

    def on(self, graph: Graph) -> Calibration:
        """The same, with another graph."""
        return replace(self, graph=graph)

    def warning(self, *warnings: str) -> Calibration:
        """The same, with more warnings."""
        return replace(self, warnings=(*self.warnings, *warnings))


class Record(NamedTuple):
    """What calibration did, for the summary."""

    applied: tuple[tuple[str, int], ...] = ()  # each step, and in how many places
    dropped: tuple[str, ...] = ()  # steps that did not help on the held-back samples

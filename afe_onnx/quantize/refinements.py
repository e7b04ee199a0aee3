"""What the refiners have learned from the samples. It is kept by name, to serve every list."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from afe_onnx.ir.precision import Precision
from afe_onnx.ir.weight import Array, Extent


@dataclass(frozen=True, eq=False)
class Steps:
    """A weight's integers on its usual grid, as they are stored."""

    values: Array


@dataclass(frozen=True, eq=False)
class Means:
    """The mean of each channel that a product reads: a row to fit to, and one held back."""

    exact: Array
    rounded: dict[float, Array]  # on the grid of each scale that its input may get


@dataclass(frozen=True)
class Refinements:
    """All that the refiners found. `Grids` applies it to each plan."""

    ranges: dict[str, Extent] = field(default_factory=dict)  # for 8-bit grids, by tensor
    weights: dict[tuple[str, Precision], Steps] = field(default_factory=dict)  # by weight
    means: dict[str, Means] = field(default_factory=dict)  # by product
    losses: dict[str, float] = field(default_factory=dict)  # each weight's relative error


class Record(NamedTuple):
    """What calibration did, for the summary."""

    applied: tuple[tuple[str, int], ...] = ()  # each step, and in how many places
    dropped: tuple[str, ...] = ()  # steps that did not help on the held-back samples

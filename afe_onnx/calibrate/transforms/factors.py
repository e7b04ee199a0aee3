"""Choose a region's factors, shifts, rotation and scales for rows, by their error and their time.

Rounding to a step adds step² / 12 to each value, which a product passes on through its squared
weights; likewise for the weights' own step. Factors are made from the samples to fit to, and the
step is taken from all, so a choice loses if a held-back sample outgrows it.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from afe_onnx.analysis.cpu_time import NODE, PASS, rotation_time, row_scales_time
from afe_onnx.analysis.linear import Linear
from afe_onnx.analysis.ops import MOVES
from afe_onnx.analysis.roles import Role, roles
from afe_onnx.analysis.walks import origin
from afe_onnx.calibrate.transforms.regions import Region
from afe_onnx.calibrate.transforms.rotate import Blocks, block_size, free_block
from afe_onnx.calibrate.transforms.scale_rows import may_differ, reads_attention
from afe_onnx.ir.graph import Graph, Node, Tensor
from afe_onnx.ir.grid import Grid
from afe_onnx.ir.precision import Precision
from afe_onnx.ir.rescaled import Rescaled, round_to_bf16
from afe_onnx.ir.weight import Array
from afe_onnx.runtime.execute.probes import Channels, Extremes

# The error of a product.

_STEPS = Precision.INT8.steps
_COLUMNS = 192  # of a weight; enough to tell its error
_WIDEST = 1e3  # ratio of two factors


class _Reader(NamedTuple):
    """What a product makes of the rounding of its input and of its weight."""

    gains: Array  # for each input channel, the sum of its squared weights
    columns: Array | None = None  # [inputs, some outputs], unless factors leave their error alone
    terms: float = 0  # how many weights each of those stands for

    @staticmethod
    def of(layer: Linear) -> _Reader:
        """A window is taken to hold its largest weight throughout."""
        groups = layer.groups
        if layer.axes.inputs == 1 and groups > 1:
            values = layer.view.as_read.array()
            squares = np.square(values).reshape(*values.shape[:2], -1).sum(2)
            return _Reader(squares.reshape(groups, -1, values.shape[1]).sum(1).reshape(-1))
        some = layer.some_columns(_COLUMNS)
        gains = np.square(some, dtype=np.float64).sum((1, 2))
        columns = np.abs(some).max(2) if layer.is_conv else some[..., 0]
        return _Reader(gains, columns if groups == 1 else None, some.shape[2])

    def scaled(self, factor: Array) -> _Reader:
        """With each input's weights multiplied by a factor."""
        columns = None if self.columns is None else self.columns * factor[:, None].astype("f")
        return _Reader(self.gains * factor**2, columns, self.terms)

    def rotated(self, blocks: Blocks) -> _Reader:
        """With its inputs rotated."""
        assert self.columns is not None, "it is a matrix"
        columns = blocks.apply(self.columns, 0)
        return _Reader(np.square(columns, dtype=float).sum(1) * self.terms, columns, self.terms)

    def input_noise(self, step: Array | float) -> Array:
        """The energy that rounding its input adds to a row of its result."""
        return np.asarray(np.square(step, dtype=float) / 12 * self.gains.sum())

    def weight_noise(self, energy: Array, steps: int = _STEPS, block: int = 0) -> Array | float:
        """The same for its weight, given the energy in each channel of its input."""
        if (columns := self.columns) is None:
            return 0
        if block:
            starts = np.arange(0, len(columns), block)
            least, most = (end.reduceat(columns, starts) for end in (np.minimum, np.maximum))
            scale = Grid.from_range(least, most, steps).scale * (most > least)
            energy = np.add.reduceat(energy, starts, axis=-1)
        else:
            peak = np.abs(columns).max(0, keepdims=True)
            scale = Grid.symmetric(peak, steps // 2).scale * (peak > 0)
            energy = energy.sum(-1, keepdims=True)
        return np.asarray(energy @ np.square(scale, dtype=float).sum(1) * self.terms / 12)


def _layers(graph: Graph, products: Iterable[Node]) -> list[Linear]:
    return list(filter(None, (Linear.of(graph, product) for product in products)))


def _energy(mean: Array, square: Array, shift: Array) -> Array:
    """The mean square of each channel after a shift."""
    return np.asarray(np.maximum(square - 2 * shift * mean + shift**2, 0))


# Factors and shifts, from each channel's range and moments.

# Full equalization would put every channel at the grid's end, where other inputs are clipped.
_FLOORS = (0.1, 0.5, 0.9)  # the share of the channels that keep their range
_POWERS = (0.25, 0.5, 0.75)
# By how much the error must fall: always, and with no samples held back.
_GAIN, _GAIN_UNCHECKED = 1.1, 4
# The error reduction that an added node must bring. Between Convs, one is slow.
_GAIN_FOR_A_NODE, _GAIN_BETWEEN_CONVS = 1.25, 2
_LEAST_OFFSET = 0.5  # the share of an input's energy that its means must hold
# Fewer rows say nothing of a channel's range, and a few held-back ones cannot show that.
_ROWS_CHECKED, _ROWS_UNCHECKED = 32, 64
_VARIED_ROWS = 256  # with fewer, the held-back ones may all be like those that were fitted to


def choose(
    graph: Graph,
    region: Region,
    measured: Mapping[Tensor, Channels],
    is_checked: bool,
    may_add: bool,
) -> Rescaled | None:
    """The best factors and shifts; None if none is clearly better than leaving the region."""
    if not are_enough(graph, region, measured.values(), is_checked):
        return None
    if not region.can_scale:
        may_shift = is_checked and region.can_shift and (may_add or region.shifted)
        return _centered(region, measured[next(iter(region.rounded))]) if may_shift else None
    readers = {t: [*map(_Reader.of, _layers(graph, nodes))] for t, nodes in region.rounded.items()}
    none = Rescaled(region.axis, np.ones(region.size), np.zeros(region.size))

    def cost(change: Rescaled) -> float:
        error = sum(_error(measured[t], each, change) for t, each in readers.items())
        if change is none:
            return error
        if (added := region.added_nodes(change)) and not may_add:
            return math.inf
        price = _GAIN_BETWEEN_CONVS if region.trailing else _GAIN_FOR_A_NODE
        return error * (_GAIN if is_checked else _GAIN_UNCHECKED) * price ** min(added, 2)

    with np.errstate(all="ignore"):
        best = min(
            [none, *_candidates(region, [measured[tensor] for tensor in readers], is_checked)],
            key=cost,
        )
    return None if best is none else best


def are_enough(graph: Graph, region: Region, probes: Iterable[Channels], is_checked: bool) -> bool:
    """Whether so many sound rows were seen that factors can be made from them."""
    least = _rows_to_trust(graph, region, is_checked)
    return all(probe.is_usable and probe.count >= least for probe in probes)


def _rows_to_trust(graph: Graph, region: Region, is_checked: bool) -> int:
    """A norm's channels are steady. Behind an activation most are silent on any one row, and one
    that has not fired yet would be clipped once the range has shrunk.
    """
    node = origin(next(iter(region.rounded)), lambda node: node.op in MOVES).producer
    is_steady = node is not None and Role.NORM in graph.fact(roles).get(node, ())
    unsteady = 0 if is_steady else region.size
    if is_checked:
        return max(_ROWS_CHECKED, min(unsteady, _VARIED_ROWS))
    return max(_ROWS_UNCHECKED, unsteady)


def _centered(region: Region, probe: Channels) -> Rescaled | None:
    """Where weights alone are rounded, the error grows with the energy of the input."""
    shift = round_to_bf16(probe.mean)
    is_offset = np.square(shift).sum() > _LEAST_OFFSET * probe.square.sum()
    return Rescaled(region.axis, np.ones(region.size), shift) if is_offset else None


def _candidates(region: Region, probes: list[Channels], is_checked: bool) -> Iterator[Rescaled]:
    mean = np.average([probe.mean for probe in probes], 0, [probe.count for probe in probes])
    shifts = [np.zeros(region.size), *([round_to_bf16(mean)] if region.can_shift else [])]
    for shift in shifts:
        peaks = [np.maximum(p.high[0] - shift, shift - p.low[0]) for p in probes]
        sizes = np.max([peak / (peak.max() or 1) for peak in peaks], axis=0)
        floors = np.quantile(sizes, _FLOORS if is_checked else _FLOORS[1:]).clip(1 / _WIDEST)
        powers = np.array(_POWERS if is_checked else _POWERS[:2])
        factors = np.concatenate([np.maximum(sizes, floor) ** powers[:, None] for floor in floors])
        for factor in round_to_bf16(factors / np.median(factors, 1, keepdims=True)):
            yield Rescaled(region.axis, factor, shift)


def _error(probe: Channels, readers: list[_Reader], change: Rescaled) -> float:
    """The rounding error of a tensor and of its products' weights, beside their results."""
    factor, shift = change.factor, change.shift
    low, high = (probe.low[1] - shift) / factor, (probe.high[1] - shift) / factor
    step = (max(high.max(), 0) - min(low.min(), 0)) / _STEPS
    energy, error = _energy(probe.mean, probe.square, shift) / factor**2, 0.0
    for reader in readers or [_Reader(_own_gains(probe))]:
        scaled = reader.scaled(factor)
        noise = scaled.input_noise(step) + scaled.weight_noise(energy)
        error += float(noise / ((reader.gains * probe.square).sum() or 1))
    return error


def _own_gains(probe: Channels) -> Array:
    """With no weights to tell, a small channel is taken to matter nearly as much as a large one."""
    return np.asarray(
        1 / np.sqrt(np.maximum(probe.square, probe.square.max() / _WIDEST**2) + 1e-30)
    )


# A rotation and scales for rows. Their steps show only on whole rows of a product's input.

_ROOM = 1.1  # above the largest rotated value among the rows that were kept
_WORTH = 3e-4  # the error, as a share of the result's energy, for which a layer's time may double
_UNROUNDED_TIME = 10  # a product of float inputs, or of one row, is so much slower
_NODES = 5  # that a rotation adds, or scales for rows


class Shaping(NamedTuple):
    """What a target allows, and how it rounds a matrix product."""

    may_rotate: bool
    may_scale_rows: bool
    rounds_inputs: bool
    weight_steps: int
    block: int  # of inputs that share a weight's scale; 0 for all
    is_dynamic: bool = False  # each run takes its scale from the largest row
    is_stepwise: bool = False  # most runs take one token, so each added node counts

    @property
    def slowness(self) -> float:
        """A product's time over that of an int8 one."""
        return 1 if self.rounds_inputs and not self.is_stepwise else _UNROUNDED_TIME


class InputTransform(NamedTuple):
    """What to do with one input of matrix products, in this order."""

    change: Rescaled | None
    block: int = 0  # of the rotation, if there is one
    scales_rows: bool = False
    peak: float = 0.0  # an estimate for the values that are then rounded


def best_transform(
    graph: Graph,
    region: Region,
    channels: list[Channels],
    rows: list[Extremes],
    plain: Rescaled | None,
    options: Shaping,
) -> InputTransform:
    """The best of `plain`, which only rescales, and of what the options allow beyond it."""
    layers = _layers(graph, (node for nodes in region.rounded.values() for node in nodes))
    typical, extreme = map(np.concatenate, zip(*(probe.take() for probe in rows), strict=True))
    if not len(typical):
        return InputTransform(plain)
    trial = _Trial(region, layers, typical, extreme, options)
    with np.errstate(all="ignore"):
        offers = list(trial.offers(plain))
        offers += trial.offers(None) if plain and options.is_stepwise else ()
        if options.may_rotate and Blocks.of(region.size):
            free = free_block(graph, layers)
            block = free or block_size(graph, layers, options.slowness)
            for change in _balanced(region, channels, trial.readers, options.rounds_inputs):
                offers += trial.offers(change, block, bool(free) and not region.added_nodes(change))
    # An attention that mostly looks nowhere gives a rare token ten times what any sample shows.
    needs_scales = may_differ if options.is_dynamic else reads_attention
    if options.may_scale_rows and any(needs_scales(graph, layer.node) for layer in layers):
        offers = [offer for offer in offers if offer[1].scales_rows]
    return min(offers, key=lambda offer: offer[0])[1]


def _balanced(
    region: Region, channels: list[Channels], readers: list[_Reader], rounds_inputs: bool
) -> Iterator[Rescaled | None]:
    """Factors that give each channel and its weights one size, with and without its mean.

    After a rotation, the error grows with the product of the two energies, which is then least.
    Where weights alone are rounded, GPTQ makes up for unlike energies, so those count half.
    """
    counts, ones = [probe.count for probe in channels], np.ones(region.size)
    mean, square = (
        np.average([getattr(p, key) for p in channels], 0, counts) for key in ("mean", "square")
    )
    gains = sum(reader.gains / (reader.gains.mean() or 1) for reader in readers)
    power = 0.25 if rounds_inputs else 0.125
    yield None
    for shift in [0 * ones, round_to_bf16(mean)][: 1 + region.can_shift]:
        energy = _energy(mean, square, shift)
        # A channel that is silent on the samples may speak on other inputs.
        of_input, of_weights = (each + 0.01 * np.median(each) for each in (energy, gains))
        factor = of_input**power / of_weights ** (0.5 - power)
        factor = (factor / np.median(factor)).clip(_WIDEST**-0.5, _WIDEST**0.5)
        if region.can_scale and np.isfinite(factor).all():
            yield Rescaled(region.axis, round_to_bf16(factor), shift)
        elif shift.any():
            yield Rescaled(region.axis, ones, shift)


class _Trial:
    """Predicts the relative error of some products' results, in which each row counts alike."""

    def __init__(
        self, region: Region, layers: list[Linear], typical: Array, extreme: Array, options: Shaping
    ) -> None:
        self.region, self.options = region, options
        self.rows, self.count = np.concatenate([typical, extreme]), len(typical)
        layers = list({layer.view: layer for layer in layers}.values())
        self.outputs = sum(layer.channels("outputs") for layer in layers)
        self.readers = [_Reader.of(layer) for layer in layers]
        signals = (
            np.square(typical @ r.columns, dtype=float).sum(1) * r.terms for r in self.readers
        )
        self.signals = [np.maximum(each, np.median(each) or each.max() or 1) for each in signals]

    def offers(
        self, change: Rescaled | None, block: int = 0, is_free: bool = False
    ) -> Iterator[tuple[float, InputTransform]]:
        """The cost of a change and a rotation, with one scale and with one for each row."""
        rows, readers, options, width = self.rows, self.readers, self.options, self.region.size
        node_time = NODE if options.is_stepwise else 0
        time = (PASS * width + node_time) * self.region.added_nodes(change)
        if change:
            rows = (rows - change.shift.astype("f")) / change.factor.astype("f")
            readers = [reader.scaled(change.factor) for reader in readers]
        if block and (blocks := Blocks.of(width, block)):
            rows, readers = blocks.apply(rows), [reader.rotated(blocks) for reader in readers]
            time += 0 if is_free else rotation_time(blocks.size) * width + _NODES * node_time
        typical = rows[: self.count]
        energy = np.square(typical)
        noises = [r.weight_noise(energy, options.weight_steps, options.block) for r in readers]

        def cost(span: Array | float, time: float) -> float:
            each = zip(readers, noises, self.signals, strict=True)
            errors = [(r.input_noise(span / _STEPS) + noise) / signal for r, noise, signal in each]
            share = time / (width * self.outputs * options.slowness)
            return float(np.mean(errors)) * (1 + share) ** 2 + _WORTH * share

        span = max(rows.max(), 0) - min(rows.min(), 0) if options.rounds_inputs else 0
        peak = float(np.abs(rows).max() * _ROOM)
        yield cost(span, time), InputTransform(change, block, False, peak)
        if options.may_scale_rows:
            time += row_scales_time(width, self.outputs) + _NODES * node_time
            yield cost(2 * np.abs(typical).max(1), time), InputTransform(change, block, True, 1)

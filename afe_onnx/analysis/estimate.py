"""Estimate the range of each tensor, by channel, from the weights alone.

After a norm over d channels a row's L2 norm is at most √d, so column j of the next product is at
most √d·‖gain ⊙ W[:, j]‖₂. Further products and sums go by root-sum-square, since their terms seldom
peak together. Inputs, and results about which nothing is known, are taken to be ordinary.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from enum import Enum, auto
from functools import reduce
from typing import NamedTuple

import numpy as np

from afe_onnx.analysis.linear import Linear
from afe_onnx.analysis.masks import masks
from afe_onnx.analysis.ops import (
    ALL_PRODUCTS,
    ATTENTIONS,
    BARE_PRODUCTS,
    BOUNDED,
    FUSED_GELUS,
    MOVES,
    NORMS,
    RECTIFIERS,
    ROTATIONS,
    ROW_NORMS,
    SKIP_NORMS,
    Use,
    row_of,
)
from afe_onnx.analysis.sums import sums_of_squares
from afe_onnx.analysis.walks import crossings, is_float, scalar, source
from afe_onnx.ir.constants import literal
from afe_onnx.ir.graph import Graph, Node, Tensor
from afe_onnx.ir.weight import CHUNK, Array

HEADROOM = 4  # above a measured peak, for inputs that the samples do not cover
ORDINARY = 16.0  # the size assumed for a tensor about which nothing is known
# Trained filters seem to gain up to so much, since they reject most of what they really get. Over
# fifty layers that error would grow to 10¹⁰, so only the gain beyond it counts.
_FILTER_GAIN = 5
_GATE = 6  # the greatest value of a gate, as in a HardSwish
_MOST_CHANNELS = 1 << 16
_POOLS = {"AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool", "Resize", "Upsample"}
_KEEP_VALUES = MOVES | _POOLS | {"ReduceMax", "ReduceMean", "ReduceMin"}
_KEEP_SIZES = ROTATIONS | {"Abs", "CumSum", "Neg", "PRelu", "ReduceSum"}
_ZERO, _ONE = np.zeros(1, np.float32), np.ones(1, np.float32)


class Basis(Enum):
    """What an estimate rests on."""

    WEIGHTS = auto()
    FILTERS = auto()  # weights, less the gain that trained filters only seem to have
    FACTORS = auto()  # two activations' peaks, which seldom meet
    NORM = auto()  # the values are level + spread ⊙ row, and the row's root mean square is one
    GUESS = auto()
    CENTRED = auto()  # a guess, less a constant: the factor that follows makes it ordinary


class Estimate(NamedTuple):
    """Each channel's values lie within `spread` of its `level`. One entry stands for all channels.

    The channels' axis is not tracked: vectors of one length are taken to line up.
    """

    spread: Array
    level: Array = _ZERO
    basis: Basis = Basis.WEIGHTS

    @property
    def sizes(self) -> Array:
        """The greatest magnitude in each channel."""
        spread = self.spread
        if self.basis is Basis.NORM and spread.size > 1:  # one channel may hold all of a row
            spread = spread * math.sqrt(spread.size)
        return spread if self.level is _ZERO else _combined(np.add, spread, np.abs(self.level))

    @property
    def peak(self) -> float:
        """The greatest magnitude."""
        sizes = self.sizes
        return float(sizes.item(sizes.argmax()))  # argmax starts far sooner than max

    @property
    def is_guess(self) -> bool:
        """Whether no weight has had a part in it."""
        return self.basis in (Basis.GUESS, Basis.CENTRED)


_UNKNOWN = Estimate(_ONE * ORDINARY, basis=Basis.GUESS)
_BOUNDED, _NOTHING = Estimate(_ONE), Estimate(_ZERO)


class Estimates:
    """Each tensor's estimate, made when it is first needed. Ask with `graph.fact(Estimates)`."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._known: dict[Tensor, Estimate] = dict.fromkeys(graph.fact(masks).constants, _NOTHING)
        for norm in graph.fact(sums_of_squares):
            normed = Estimate(_ONE, basis=Basis.NORM) if norm.is_mean else _BOUNDED
            self._known.update((node.output, _UNKNOWN) for node in norm.nodes)
            self._known.update(dict.fromkeys(norm.results, normed))
        self._products: dict[tuple[Tensor, ...], Estimate] = {}  # by their operands
        # A loop's state is taken to stay as it starts.
        self._fed_by: dict[Tensor, list[Tensor]] = {}
        for (node, index), targets in graph.fact(crossings).items():
            for target in targets:
                if target.producer or node.bodies:
                    self._fed_by.setdefault(target, []).append(node.inputs[index])

    def of(self, tensor: Tensor) -> Estimate:
        """One tensor's estimate. It reads only the weights between it and the norms ahead of it."""
        known, pending = self._known, [tensor]
        with np.errstate(all="ignore"):
            while pending:
                last = pending[-1]
                if missing := [t for t in self._needs(last) if t not in known]:
                    pending += missing
                elif pending.pop() not in known:
                    known[last] = self._made(last)
        return known[tensor]

    def peaks(self) -> dict[Tensor, float]:
        """The greatest magnitude of each float that a node computes."""
        found, known = {}, self._known
        with np.errstate(all="ignore"):
            for node in self._graph.nodes:
                for tensor in node.outputs:
                    if tensor.weight is None and is_float(tensor):
                        estimate = known.get(tensor) or self._made(tensor)
                        known[tensor] = estimate
                        if estimate is not _UNKNOWN:
                            found[tensor] = estimate.sizes
        starts = np.cumsum([0, *map(len, found.values())])[:-1]
        peaks = np.maximum.reduceat(np.concatenate([*found.values(), _ZERO]), starts)  # all at once
        return dict(zip(found, peaks.tolist(), strict=True))

    def _needs(self, tensor: Tensor) -> Iterable[Tensor]:
        node = tensor.producer
        if tensor in self._fed_by:
            return self._fed_by[tensor]
        if not node or tensor in self._known or node.op in BOUNDED:
            return ()
        if node.op in NORMS and tensor is node.output:
            return ()
        return (t for t in node.inputs if t.weight is None and is_float(t))

    def _get(self, tensor: Tensor) -> Estimate:
        return self._known.get(tensor) or (_stored(tensor) if tensor.weight else self.of(tensor))

    def _made(self, tensor: Tensor) -> Estimate:
        node = tensor.producer
        is_product = node and node.op in BARE_PRODUCTS and is_float(tensor)
        if node and is_product and (quick := self._small_product(node)):
            return quick
        if tensor in self._fed_by:
            return _widest(map(self._get, self._fed_by[tensor]))
        if literal(tensor):
            return _stored(tensor)
        if node is None or not is_float(tensor):
            return _UNKNOWN
        op = node.op
        if op in BOUNDED:
            return _BOUNDED
        if op in SKIP_NORMS and tensor in node.outputs[3:]:
            return _sum(*map(self._get, node.inputs[:2]))
        if op in NORMS:
            return self._normed(node) if tensor is node.output else _UNKNOWN
        if op in ATTENTIONS:
            return self._attended(node)
        if op in ALL_PRODUCTS:
            return self._product(node)
        data = node.inputs[:1] if op == "CastLike" else node.inputs
        operands = [self._get(t) for t in data if is_float(t)]
        if not operands:
            return _BOUNDED if node.input(0).type == "tensor(bool)" else _UNKNOWN
        return _elementwise(node, operands)

    def _operand(self, node: Node, use: Use) -> Array | None:
        """The values of a node's gain or bias."""
        index = row_of(node.op).first(use)
        tensor = source(node.input(index)) if index else None
        return _stored(tensor).level if tensor and tensor.weight else None

    def _normed(self, node: Node) -> Estimate:
        gain, bias = self._operand(node, Use.GAIN), self._operand(node, Use.BIAS)
        spread, level = _ONE if gain is None else np.abs(gain), _ZERO if bias is None else bias
        if node.op in ROW_NORMS:
            return Estimate(spread, level, Basis.NORM)
        return Estimate(spread * ORDINARY, level)

    def _attended(self, node: Node) -> Estimate:
        """A fused attention gives a mean of its values, which may be packed with the queries."""
        index = row_of(node.op).first(Use.VALUES)
        if index is None:
            return self._product(node)
        return Estimate(self._get(node.inputs[index if node.input(index).name else 0]).sizes)

    def _small_product(self, node: Node) -> Estimate | None:
        """The commonest layer takes a short cut, for the sake of long graphs."""
        if known := self._products.get(operands := tuple(node.inputs)):
            return known
        matrix = node.input(1).weight
        if not matrix or len(matrix.shape) != 2 or not 0 < matrix.size <= CHUNK:
            return None
        squares = _squares(self._get(node.inputs[0]), matrix.shape[0])
        spread = np.sqrt(squares.dot(np.square(matrix.array(), dtype=np.float32)))
        return self._products.setdefault(operands, Estimate(spread))

    def _product(self, node: Node) -> Estimate:
        is_plain = node.op in BARE_PRODUCTS  # which spares reading attributes
        layer = Linear.of(self._graph, node) if is_float(node.input(1)) else None
        if layer is None and is_plain:
            layer = Linear.of(self._graph, node, 0)
            maker = source(node.inputs[0]).producer
            if maker and maker.op == "Softmax":  # a mean of the values
                return Estimate(self._get(node.inputs[1]).sizes)
        if layer is None or node.op in ("GRU", "LSTM", "RNN"):
            return _UNKNOWN
        rows = self._get(node.inputs[1 - layer.slot])
        if layer.is_conv:  # whose channels are not the axis of a norm ahead of it
            rows = Estimate(rows.sizes)
        spread = _root_sum_square(layer, rows)
        if layer.is_conv and (gain := spread.max() / rows.spread.max()) > 1:
            spread = spread / min(gain, _FILTER_GAIN)
        if is_plain:
            return Estimate(spread)
        bias = self._operand(node, Use.BIAS)
        spread = spread * abs(node.attribute("alpha", 1.0))
        basis = Basis.FILTERS if layer.is_conv else Basis.WEIGHTS
        return Estimate(spread, _ZERO if bias is None else bias, basis)


def peaks(graph: Graph) -> dict[Tensor, float]:
    """Each tensor's greatest magnitude, measured on samples or else estimated.

    One that is unknown, infinite or masked is left out.
    """
    masked = graph.fact(masks).masked
    if graph.ranges is None:
        found = graph.fact(estimated_peaks)
    else:
        measured = ((t, graph.ranges.get(name)) for name, t in graph.tensors.items())
        found = {tensor: extent.peak for tensor, extent in measured if extent and extent.finite}
    return {t: peak for t, peak in found.items() if math.isfinite(peak) and source(t) not in masked}


def estimated_peaks(graph: Graph) -> dict[Tensor, float]:
    """The greatest magnitude of each computed tensor, unless nothing is known about it."""
    return graph.fact(Estimates).peaks()


def _stored(tensor: Tensor) -> Estimate:
    """A constant that varies along one axis is a level for each channel."""
    weight = literal(tensor)
    if weight is None or not weight.size:
        return _NOTHING
    if weight.size == max(weight.shape, default=1) <= _MOST_CHANNELS and weight.extent.finite:
        return Estimate(_ZERO, weight.read(0, weight.size).astype(np.float32, copy=False))
    return Estimate(_ONE * weight.extent.peak)


def _elementwise(node: Node, operands: list[Estimate]) -> Estimate:
    op, first, last = node.op, operands[0], operands[-1]
    if op in ("Add", "Sum") or op in FUSED_GELUS:
        total = reduce(_sum, operands)
        return Estimate(total.sizes) if op in FUSED_GELUS else total
    if op == "Sub":
        return _sum(first, last._replace(level=-last.level))
    if op == "Mul":
        return _multiplied(first, last)
    if op == "Div":
        if _is_fixed(last):
            return _multiplied(first, Estimate(_ZERO, 1 / last.level))
        return _UNKNOWN if first.basis is Basis.FACTORS else first  # its divisor may grow with it
    if op in RECTIFIERS or op in _KEEP_SIZES:
        if first.level is _ZERO:
            return first
        basis = Basis.WEIGHTS if first.basis is Basis.NORM else first.basis
        return Estimate(first.sizes, basis=basis)
    if op == "Concat":
        return _joined(operands)
    if op in ("Clip", "Max", "Min"):
        return _clipped(node, operands)
    if op in ("Where", "Pad", "ScatterElements", "ScatterND", "Mean"):
        return _widest(operands)
    if op in _KEEP_VALUES:
        return first
    if op in ("Pow", "Reciprocal", "Sqrt") and not first.is_guess:
        power = {"Sqrt": 0.5, "Reciprocal": -1.0}.get(op) or scalar(node.input(1)) or 0
        if _is_fixed(first):
            return Estimate(_ZERO, np.abs(first.level) ** power)
        if 0 < power <= 1:
            return Estimate(first.sizes**power)
        if power > 1 and first.basis is not Basis.FACTORS:
            return Estimate(first.sizes**power, basis=Basis.FACTORS)
    return _UNKNOWN


def _is_fixed(estimate: Estimate) -> bool:
    return estimate.spread is _ZERO and estimate is not _NOTHING


def _sum(one: Estimate, other: Estimate) -> Estimate:
    if _is_fixed(one):
        one, other = other, one
    if _is_fixed(other):
        if one.is_guess:  # an input lies near what is taken off it
            return one._replace(basis=Basis.CENTRED)
        level = other.level if one.level is _ZERO else _combined(np.add, one.level, other.level)
        return Estimate(one.spread, level, one.basis)
    if one.is_guess and other.is_guess:
        return _widest([one, other])
    if Basis.FILTERS in (one.basis, other.basis):  # or each shortcut would add to the error
        return Estimate(_combined(np.maximum, one.sizes, other.sizes), basis=Basis.FILTERS)
    spread = _combined(np.hypot, _reach(one), _reach(other))
    basis = Basis.FACTORS if one.basis is other.basis is Basis.FACTORS else Basis.WEIGHTS
    if one.level is _ZERO and other.level is _ZERO:
        return Estimate(spread, _ZERO, basis)
    return Estimate(spread, _combined(np.add, one.level, other.level), basis)


def _reach(estimate: Estimate) -> Array:
    """How far each channel gets from its level."""
    return estimate._replace(level=_ZERO).sizes if estimate.basis is Basis.NORM else estimate.spread


def _multiplied(one: Estimate, other: Estimate) -> Estimate:
    if _is_fixed(one):
        one, other = other, one
    if _is_fixed(other):
        factor = other.level
        if one.is_guess and (one.basis is Basis.CENTRED or factor.size > 1 or abs(factor[0]) <= 1):
            return _UNKNOWN  # inputs are scaled to make them ordinary
        spread = _ZERO if _is_fixed(one) else _combined(np.multiply, one.spread, np.abs(factor))
        level = _ZERO if one.level is _ZERO else _combined(np.multiply, one.level, factor)
        return Estimate(spread, level, Basis.WEIGHTS if one.is_guess else one.basis)
    if one.is_guess or other.is_guess:  # a mask or a gate, as a rule
        return other if one.is_guess else one
    sizes = _combined(np.multiply, one.sizes, other.sizes)
    if one.basis is other.basis is Basis.FACTORS:  # the estimate's own error, to the fourth power
        return _UNKNOWN
    is_gated = min(one.peak, other.peak) <= _GATE
    return Estimate(sizes, basis=Basis.WEIGHTS if is_gated else Basis.FACTORS)


def _clipped(node: Node, operands: list[Estimate]) -> Estimate:
    data = [estimate for estimate in operands if not _is_fixed(estimate)] or operands
    widest = _widest(data)  # a far bound is seldom reached
    if node.op != "Clip":
        return widest
    bounds = [scalar(node.input(1)), scalar(node.input(2))]
    if not node.inputs[1:]:
        bounds = [node.attribute("min"), node.attribute("max")]
    limit = max(math.inf if bound is None else abs(bound) for bound in bounds)
    return Estimate(np.minimum(widest.sizes, limit)) if limit < widest.peak else widest


def _joined(parts: list[Estimate]) -> Estimate:
    if len(parts) <= _MOST_CHANNELS:
        sizes = [part.sizes for part in parts]
        if all(each.size > 1 for each in sizes) and sum(map(len, sizes)) <= _MOST_CHANNELS:
            return Estimate(np.concatenate(sizes))
    return _widest(parts)


def _widest(estimates: Iterable[Estimate]) -> Estimate:
    def wider(one: Estimate, other: Estimate) -> Estimate:
        if one.is_guess and other.is_guess:
            return one
        return Estimate(_combined(np.maximum, one.sizes, other.sizes))

    return reduce(wider, {id(each): each for each in estimates}.values())


def _combined(combine: np.ufunc, one: Array, other: Array) -> Array:
    """Channel by channel. Where they do not line up, the first's largest stands for all of it."""
    if one.size != other.size and one.size > 1 and other.size > 1:
        one = one[[np.abs(one).argmax()]]
    result: Array = combine(one, other)
    return result


def _squares(data: Estimate, depth: int) -> Array:
    """The squared size of each of a layer's inputs."""
    squares: Array
    if data.basis is Basis.NORM:
        squares = depth * data.spread * data.spread
        if data.level is not _ZERO:
            squares = _combined(np.add, squares, data.level * data.level)
    else:
        squares = np.square(data.sizes)
    if squares.size == depth:
        return squares
    return (squares if squares.size == 1 else squares.mean(keepdims=True)).repeat(depth)


def _root_sum_square(layer: Linear, data: Estimate) -> Array:
    """‖sizes ⊙ W‖₂ for each output of a layer, whose weight is read a few rows at a time."""
    weight, (inputs, outputs) = layer.view.weight, layer.stored_axes
    if {inputs, outputs} != {0, 1}:  # a stack of matrices, which is estimated as a whole
        total = _squares(data, weight.shape[inputs]).sum(keepdims=True)
        return np.asarray(np.sqrt(total) * weight.extent.peak / 4)
    rows, columns = weight.shape[:2]
    groups = layer.groups if layer.is_conv else 1
    if groups < 1 or rows % groups:
        groups = 1
    squares = _squares(data, columns * groups if inputs else rows)
    width, parts = weight.size // rows, []
    if inputs:  # one for each place of the window
        squares = squares.repeat(width // columns)
    for start, stop in weight.spans(width):
        block = np.square(weight.read(start, stop), dtype=np.float32)
        block, first = block.reshape(-1, width), start // width
        if not inputs:
            parts.append(squares[first : first + len(block)].dot(block) / groups)
        elif groups == 1:
            parts.append(block.dot(squares))
        else:
            group = np.arange(first, first + len(block)) // (rows // groups)
            parts.append((block * squares.reshape(groups, -1)[group]).sum(1))
    if inputs:
        return np.asarray(np.sqrt(np.concatenate(parts)))
    return np.asarray(np.sqrt(reduce(np.add, parts).reshape(columns, -1).sum(1)))

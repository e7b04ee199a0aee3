"""Recognize functions that divide a row by a statistic of it: the norms, and Softmax."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from afe_onnx.analysis.composites.composite import (
    Composite,
    Kind,
    constant_of,
    enclosed,
    operands,
    sole_user,
)
from afe_onnx.analysis.squares import OF_SQUARES, is_square
from afe_onnx.analysis.walks import origin, scalar, source, users
from afe_onnx.ir.constants import literal
from afe_onnx.ir.graph import Graph, Node, Tensor

_MEANS = ("ReduceMean", "GlobalAveragePool")
_SUMS = (*_MEANS, "ReduceSum")
_BROADCASTS = ("Expand", "Reshape", "Tile", "Unsqueeze")
_LONGEST_PATH = 12  # nodes from a reduction to the division by its result


@dataclass
class _Divisor:
    """A statistic of a row, followed from its reduction to the node that applies it."""

    node: Node  # the last node that has been followed
    power: float  # doubling the row multiplies the statistic by 2 ** power
    epsilon: Tensor | None = None
    epsilon_power: float = 0  # the statistic's power where the epsilon joins it
    is_floor: bool = False  # the epsilon is a lower bound, not a term
    gain: Tensor | None = None
    is_scaled: bool = False
    mean: Node | None = None  # in mean(x²) - mean(x)²

    def follow(self) -> list[Node]:
        """Go on to the nodes that divide by the statistic, and return them."""
        for _ in range(_LONGEST_PATH):
            readers = users(self.node.output)
            if len(readers) != 1 or not self._passes(readers[0]):
                return readers if all(map(self._divides, readers)) else []
            self.node = readers[0]
        return []

    def other_operand(self, node: Node) -> Tensor:
        """What a node combines the statistic with."""
        return source(node.input(source(node.inputs[0]) is self.node.output))

    def _divides(self, node: Node) -> bool:
        if node.op == "Div":
            return self.power == 1 and source(node.input(1)) is self.node.output
        return node.op == "Mul" and self.power == -1

    def _passes(self, node: Node) -> bool:
        constant = constant_of(node)
        if len(operands(node)) > 1:
            if node.op != "Sub" or self.power != 2 or self.mean:
                return False
            self.mean = _made_by(_squared(node.inputs[1]), *_MEANS)
            return self.mean is not None
        if node.op in ("Sqrt", "Reciprocal"):
            self.power *= 0.5 if node.op == "Sqrt" else -1
        elif node.op == "Pow" and (exponent := scalar(node.input(1))):
            self.power *= exponent
        elif node.op in ("Add", "Max", "Clip") and self.power > 0:
            # An upper bound, or a second lower one, is no part of any norm.
            self.is_scaled |= bool(node.input(2).name) or node.attribute("max") is not None
            if not constant or scalar(constant) != 0:  # max(variance, 0) only guards the root
                self.is_scaled |= self.epsilon is not None or not constant or _is_vector(constant)
                self.epsilon, self.epsilon_power = constant, self.power
                self.is_floor = node.op != "Add"
        elif node.op == "Mul" and self.power == -1 and not self.gain:
            self.gain = constant
        elif node.op in ("Mul", "Div") and constant:
            self.power *= -1 if node.op == "Div" and node.inputs[0] is constant else 1
            self.is_scaled |= scalar(constant) != 1
        else:
            return node.op in _BROADCASTS or node.op == "Relu"
        return True


def norms(graph: Graph) -> Iterator[Composite]:
    """Every written-out LayerNorm, RMSNorm and L2 normalization, with its gain and bias."""
    for reduction in graph.nodes_of(*_SUMS, *OF_SQUARES):
        summed = reduction.inputs[0]
        row = source(summed) if reduction.op in OF_SQUARES else _squared(summed)
        if row and not row.is_static and (found := _norm(reduction, row)):
            yield found


def _norm(reduction: Node, row: Tensor) -> Composite | None:
    divisor = _Divisor(reduction, 1 if reduction.op == "ReduceL2" else 2)
    dividers = divisor.follow()
    mean = divisor.mean or _mean_subtracted(row)
    if mean and _axes(mean) != _axes(reduction):
        mean = None
    last, bias = None, None
    if len(dividers) == 2 and mean:
        last, bias = _folded_centering(divisor, dividers, mean)
    elif len(dividers) == 1:
        scaled = divisor.other_operand(dividers[0])
        if mean and _is_same(_mean_subtracted(scaled), mean):
            last = dividers[0]
        elif scaled is row and not divisor.mean:
            last, mean = dividers[0], None
    if last is None:
        return None
    is_mean = reduction.op in _MEANS
    kind = Kind.LAYER_NORM if mean else Kind.RMS_NORM if is_mean else Kind.L2_NORM
    axes, gain = _axes(reduction), divisor.gain
    if not gain and not bias:
        last, gain = _affine(last, "Mul", axes)
    if not bias and (gain or mean):
        last, bias = _affine(last, "Add", axes)
    if not (region := enclosed(last, source(mean.inputs[0]) if mean else row)):
        return None
    if kind is Kind.L2_NORM:
        is_usual = divisor.is_floor or not divisor.epsilon
    else:
        is_under_root = divisor.epsilon_power == 2 and not divisor.is_floor
        is_usual = is_mean and (is_under_root or not divisor.epsilon)
    form = "standard" if is_usual and not divisor.is_scaled else "variant"
    return Composite(kind, *region, form, axes, divisor.epsilon, gain, bias)


def _folded_centering(
    divisor: _Divisor, products: list[Node], mean: Node
) -> tuple[Node | None, Tensor | None]:
    """The end and the bias of x * scale + (bias - mean * scale), as TensorFlow writes a norm."""
    by_factor = {divisor.other_operand(product): product for product in products}
    scaled, shift = by_factor.get(source(mean.inputs[0])), by_factor.get(mean.output)
    offset = shift and sole_user(shift)
    if not scaled or not offset or not (last := sole_user(scaled)):
        return None, None
    is_negated = offset.op == "Neg" or (offset.op == "Sub" and offset.inputs[0].is_static)
    if is_negated and last.op == "Add" and sole_user(offset) is last:
        return last, constant_of(offset)
    return None, None


def _affine(last: Node, op: str, axes: tuple[int, ...] | None) -> tuple[Node, Tensor | None]:
    """The node that applies a gain or a bias after `last`, and that constant, if there is one."""
    node = sole_user(last)
    if not node or node.op != op or not (constant := constant_of(node)):
        return last, None
    stored = literal(source(constant))
    is_table = stored and axes and sum(size > 1 for size in stored.shape) > len(axes)
    return (last, None) if is_table or not enclosed(node, last.output) else (node, constant)


def softmaxes(graph: Graph) -> Iterator[Composite]:
    """Every exp(x) / sum(exp(x)), with the subtraction of the row's peak if it has one."""
    for total in graph.nodes_of("ReduceSum"):
        if not (exp := _made_by(total.inputs[0], "Exp")) or exp.output.is_static:
            continue
        divisor = _Divisor(total, 1)
        dividers = divisor.follow()
        if len(dividers) != 1 or divisor.is_scaled or divisor.gain or divisor.epsilon:
            continue
        if divisor.other_operand(dividers[0]) is exp.output:
            scores = source(exp.inputs[0])
            peak = _statistic_subtracted(scores, "ReduceMax")
            region = peak and enclosed(dividers[0], source(peak.inputs[0]))
            if region := region or enclosed(dividers[0], scores):
                yield Composite(Kind.SOFTMAX, *region, axes=_axes(total))


def _made_by(tensor: Tensor | None, *ops: str) -> Node | None:
    node = tensor and source(tensor).producer
    return node if node and node.op in ops else None


def _squared(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is the square of, or None."""
    node = source(tensor).producer
    return source(node.inputs[0]) if node and is_square(node) else None


def _mean_subtracted(tensor: Tensor) -> Node | None:
    return _statistic_subtracted(tensor, *_MEANS)


def _statistic_subtracted(tensor: Tensor, *ops: str) -> Node | None:
    """The reduction f, if the tensor is x - f(x)."""
    if not (difference := _made_by(tensor, "Sub")):
        return None
    statistic = difference.input(1)
    if broadcast := _made_by(statistic, *_BROADCASTS):
        statistic = broadcast.inputs[0]
    node = _made_by(statistic, *ops)
    return node if node and source(node.inputs[0]) is source(difference.inputs[0]) else None


def _is_same(mean: Node | None, other: Node) -> bool:
    """Whether two nodes take the same mean. PyTorch's `var` takes a row's mean a second time."""
    if mean is None:
        return False
    return source(mean.inputs[0]) is source(other.inputs[0]) and _axes(mean) == _axes(other)


def _is_vector(constant: Tensor) -> bool:
    return scalar(constant) is None


def _axes(reduction: Node) -> tuple[int, ...] | None:
    copies = ("Cast", "CastLike", "Identity", "Reshape", "Unsqueeze")
    given = origin(reduction.input(1), lambda node: node.op in copies)
    axes = given.weight.array().ravel().tolist() if given.weight else reduction.attribute("axes")
    return tuple(axes) if axes else None

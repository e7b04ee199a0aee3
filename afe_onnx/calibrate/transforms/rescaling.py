"""Multiply tensors by powers of two, which changes no digit of a float but its exponent."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

import numpy as np
from onnx import helper

from afe_onnx.analysis.composites import Composite, composites
from afe_onnx.analysis.estimate import HEADROOM, ORDINARY, peaks
from afe_onnx.analysis.masks import masks
from afe_onnx.analysis.ops import ALL_DATA, MOVES, PRODUCTS, SKIP_NORMS
from afe_onnx.analysis.sensitivity import only_saturates
from afe_onnx.analysis.signals import log_spectra
from afe_onnx.analysis.walks import is_float, scalar
from afe_onnx.frontend.rebuild import rebuilt
from afe_onnx.ir.graph import SHAPE_READERS, Graph, Node, Operand, Tensor
from afe_onnx.ir.precision import Precision
from afe_onnx.ir.rewrite import Rewrite
from afe_onnx.ir.types import FLOAT32, element_of
from afe_onnx.ir.weight import ArrayWeight, Extent, ScaledWeight

_POWERS = {"Reciprocal": -1, "ReduceSumSquare": 2, "Sqrt": 0.5}
_LONGEST_STEP = 14  # 2 ** ±14 is a normal number in FP16


def exponent_to_fit(peak: float, limit: float) -> int:
    """The greatest n for which peak · 2ⁿ is at most the limit."""
    return math.floor(math.log2(limit / peak))


def _power(node: Node) -> float:
    """The power to which a node raises a factor on its first input; 0 if that is not constant."""
    if node.op == "Pow":
        return scalar(node.inputs[1]) or 0
    return _POWERS.get(node.op, 1)


def is_rescalable(norm: Composite) -> bool:
    """Whether it is a norm that computes in float32 alone, and has its epsilon as an operand."""
    tensors = (tensor for node in norm.nodes for tensor in node.inputs + node.outputs)
    has_bounds = any(node.op == "Clip" and node.proto.attribute for node in norm.nodes)
    is_wide = all(tensor.type == FLOAT32 for tensor in tensors if is_float(tensor))
    return norm.kind.is_norm and is_wide and not has_bounds


class Rescaling:
    """Say how each tensor is made and how each operand is wanted; `finish` mends the differences.

    All are exponents of two, and zero by default. A weight is scaled where it is stored, and
    anything else by a Mul.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph, self.rewrite = graph, Rewrite(graph)
        self.made: dict[Tensor, float] = {}
        self.wanted: dict[Operand, float] = {}
        self._ranges = dict(graph.ranges or {})

    def pass_into(self, norm: Composite, exponent: float) -> None:
        """Let a written-out norm take its input at a scale, which its division cancels."""
        self.pass_through(norm.nodes, {norm.input: exponent})

    def pass_through(self, nodes: Iterable[Node], entering: Mapping[Tensor, float]) -> None:
        """Let some nodes, in running order, take tensors at a scale and pass it on."""
        scales = dict(entering)
        for node in nodes:
            each = [scales.get(tensor, 0) for tensor in node.inputs]
            result = each[0] * _power(node)
            if node.op in ALL_DATA - {"Div", "Mul"} or node.op in ("Clip", "Pad"):
                # An epsilon or a bound takes the scale that it meets.
                result = next((scale for scale in each if scale), 0)
                each = [result if is_float(tensor) else 0 for tensor in node.inputs]
            elif node.op in ("Div", "Mul", *PRODUCTS):
                result = each[0] - each[1] if node.op == "Div" else each[0] + each[1]
                each[2:] = [result if bias.name else 0 for bias in node.inputs[2:]]
            self.wanted.update(((node, index), scale) for index, scale in enumerate(each) if scale)
            if result:
                for tensor in filter(is_float, node.outputs):
                    scales[tensor] = self.made[tensor] = result

    def shift(self, node: Node, by: float) -> None:
        """Add a constant to a node's result, under the same name."""
        constant = self.rewrite.add_weight(
            f"{node.name}_shift", np.array(by, np.float32), node.scope
        )
        bare = self.rewrite.follow(node, "Add", constant, "_shifted")
        if extent := self._ranges.get(node.output.name):
            self._ranges[bare] = Extent(extent.low - by, extent.high - by, extent.finite)

    def scale_epsilon(self, norm: Node, exponent: float, default: float) -> None:
        """Fit a fused norm's epsilon to the scale of its input."""
        epsilon = norm.attribute("epsilon", default) * 4.0**exponent
        self.rewrite.set_attribute(norm, helper.make_attribute("epsilon", epsilon))

    def finish(self) -> Graph:
        """The new graph, with its ranges. Scaled tensors get new names: they hold other values."""
        rewrite = self.rewrite
        names = {tensor: rewrite.fresh_name(f"{tensor.name}_scaled") for tensor in self.made}
        for node in {tensor.producer for tensor in names if tensor.producer}:
            rewrite.rename_outputs(node, [names.get(t, t.name) for t in node.outputs])
        read = (node.inputs[index] for node, index in self.wanted)
        for tensor in dict.fromkeys([*names, *read]):
            made = self.made.get(tensor, 0)
            supply = {made: names.get(tensor, tensor.name)}
            self._note(supply[made], tensor, made)
            for operand in tensor.uses:
                if (wanted := self.wanted.get(operand, 0)) not in supply:
                    supply[wanted] = self._scaled(tensor, supply[made], made, wanted)
                rewrite.rewire(operand, supply[wanted])
        graph = rebuilt(rewrite)
        if self.graph.ranges is not None:
            final = rewrite.final_namer()
            ranges = ((final(name), extent) for name, extent in self._ranges.items())
            graph.ranges = {name: extent for name, extent in ranges if name in graph.tensors}
        return graph

    def _scaled(self, tensor: Tensor, name: str, made: float, wanted: float) -> str:
        rewrite, element = self.rewrite, element_of(tensor.type)
        if tensor.weight:
            weight = ScaledWeight(tensor.weight, [2.0**wanted])
            return rewrite.copy_constant(tensor, f"{tensor.name}_scaled", weight)
        while made != wanted:
            step = max(min(wanted - made, _LONGEST_STEP), -_LONGEST_STEP)
            made += step
            output = f"{tensor.name}_{'scaled' if made else 'unscaled'}"
            scale = ArrayWeight(element, np.array(2.0**step))
            inputs = [name, rewrite.add_weight(f"{output}_factor", scale, tensor.scope)]
            name = rewrite.insert(tensor, "Mul", inputs, output)
            self._note(name, tensor, made)
        return name

    def _note(self, name: str, tensor: Tensor, exponent: float) -> None:
        if extent := self.graph.ranges and self.graph.ranges.get(tensor.name):
            factor = 2.0**exponent
            self._ranges[name] = Extent(extent.low * factor, extent.high * factor, extent.finite)


# Scale the input of a written-out norm by a power of two, so that its squares fit FP16.

LARGEST_INPUT = 128  # its square is a quarter of FP16's maximum
_LARGEST_BOUND = 255  # an estimate has headroom of its own
_SMALL_INPUT = 1  # with a lower peak, the squares of a row's smaller values lose digits
_SMALL_EPSILON = 2.0**-20  # below this, FP16 holds fewer than five of its bits

_ROOTS = {"ReduceL2": 1, "ReduceSum": 0.5, "ReduceSumSquare": 0.5}  # of their results


def scale_norms(graph: Graph) -> Graph:
    """Scale the input of a written-out norm by a power of two, so that its squares fit FP16.

    The same model, in which each norm's squares and epsilon lie as well in FP16 as they can.
    """
    sizes = peaks(graph)
    exponents = {
        norm: _exponent(norm, peak, is_measured=graph.ranges is not None)
        for norm in dict.fromkeys(graph.fact(composites).values())
        if is_rescalable(norm) and (peak := _largest_root(norm, sizes))
    }
    if not any(exponents.values()):
        return graph
    rescaling = Rescaling(graph)
    for norm, exponent in exponents.items():
        rescaling.pass_into(norm, exponent)
    return rescaling.finish()


def _largest_root(norm: Composite, sizes: dict[Tensor, float]) -> float:
    """Its input's peak, or the root of its sum of squares, which in a long row is far larger."""
    roots = (sizes.get(n.output, 0) ** _ROOTS[n.op] for n in norm.nodes if n.op in _ROOTS)
    return max([sizes.get(norm.input, 0), *roots])


def _exponent(norm: Composite, peak: float, is_measured: bool) -> int:
    limit = LARGEST_INPUT if is_measured else _LARGEST_BOUND
    if peak > limit:
        return exponent_to_fit(peak, limit)
    epsilon = (norm.epsilon and scalar(norm.epsilon)) or 0
    goal = LARGEST_INPUT if is_measured else ORDINARY  # an estimate may have missed a term
    if peak > _SMALL_INPUT and not 0 < epsilon < _SMALL_EPSILON:
        return 0
    return max(exponent_to_fit(max(peak, abs(epsilon) ** 0.5), goal), 0)


# Scale a signal by a power of two, so that its spectrum fits FP16. The Log makes that a shift.

_LIMIT = Precision.FLOAT16.largest / HEADROOM


def scale_spectra(graph: Graph) -> Graph:
    """Scale a signal by a power of two, so that its spectrum fits FP16. The Log makes that a shift.

    The same model, in which the samples take no spectrum beyond FP16.
    """
    members = (
        [each for each in log_spectra(graph) if isinstance(each, Node)] if graph.ranges else []
    )
    logs = [node for node in members if node.op == "Log"]
    nodes = [node for node in members if node.op != "Log" and _can_pass(node)]
    made = {tensor for node in nodes for tensor in node.outputs}
    signals = [t for node in nodes for t in node.inputs if t.is_activation and t not in made]
    degrees = Rescaling(graph)  # with the exponent 1, it tells each tensor's power of the signal
    degrees.pass_through(nodes, dict.fromkeys(signals, 1))
    extents = ((graph.ranges or {}).get(tensor.name) for tensor in degrees.made)
    needed = [
        math.floor(exponent_to_fit(extent.peak, _LIMIT) / degree)
        for extent, degree in zip(extents, degrees.made.values(), strict=True)
        if extent and extent.peak > _LIMIT and degree > 0
    ]
    if not needed or any(tensor.type != FLOAT32 for tensor in made if is_float(tensor)):
        return graph
    rescaling = Rescaling(graph)
    rescaling.pass_through(nodes, dict.fromkeys(signals, min(needed)))
    for log in logs:
        if exponent := rescaling.made.get(log.inputs[0]):
            rescaling.wanted[log, 0] = exponent
            rescaling.shift(log, -exponent * math.log(2))
    return rescaling.finish()


def _can_pass(node: Node) -> bool:
    """Whether `pass_through` knows what a scale does to it. Any other node gets true values."""
    has_bounds = node.op in ("Clip", "Pad") and any(a.f for a in node.proto.attribute)
    mixes = node.op in ("ReduceLogSum", "ScatterElements", "ScatterND")
    is_settled = node.op in (*ALL_DATA, *PRODUCTS) or not any(
        t.is_activation for t in node.inputs[1:]
    )
    return (
        is_settled
        and not has_bounds
        and not mixes
        and (node.op != "Pow" or bool(scalar(node.inputs[1])))
    )


# Scale a residual stream that outgrows FP16 by a power of two.
#
# A stream is a run of sums and moves. The products that add to it are scaled in their weights.
# The norms that read it do not see the factor, once their epsilons have it too. A sum of squares is
# such a stream too: it is scaled ahead of the squares, and scaled back after its root.

_LARGEST = Precision.FLOAT16.largest
# Scaling all of their float inputs scales their result.
_CARRIERS = MOVES - {"Dropout", "Pad", "ScatterElements", "ScatterND"} | {
    *("Add", "AveragePool", "Clip", "GlobalAveragePool", "LeakyRelu", "Max", "MaxPool", "Min"),
    *("Neg", "ReduceMean", "ReduceSum", "Relu", "Sub", "Sum"),
    *("Abs", "CumSum", "ReduceL1", "ReduceMax", "ReduceMin"),
}
_FACTORS = ("Div", "Mul", *PRODUCTS)  # scaling one of their first two inputs does
_EPSILONS = dict.fromkeys(SKIP_NORMS, 1e-12) | dict.fromkeys(  # the fused norms' defaults
    (
        *("GroupNormalization", "InstanceNormalization", "LayerNormalization"),
        *("RMSNormalization", "ai.onnx.SimplifiedLayerNormalization"),
    ),
    1e-5,
)


def scale_streams(graph: Graph) -> Graph:
    """Scale a residual stream that outgrows FP16 by a power of two.

    The same model, in which sums and products that were too large for FP16 are smaller.
    """
    sizes = peaks(graph)
    limit = _LARGEST / (1 if graph.ranges is None else HEADROOM)
    for length in (node.output for node in graph.nodes_of("ReduceL2") if node.output in sizes):
        sizes[length] *= limit**0.5  # a kernel holds its square
    exponents: dict[Tensor, float] = {}
    for tensor, peak in sizes.items():
        is_large = peak > limit and tensor not in exponents and not only_saturates(tensor)
        if is_large and _can_scale(graph, tensor):
            stream = _stream_of(graph, tensor)
            exponent = exponent_to_fit(max(sizes.get(t, 0) for t in stream), limit)
            if any(_is_power(node) for t in stream for node in (t.producer, *t.readers)):
                exponent -= exponent % 2  # so that its root is a power of two
            exponents.update(dict.fromkeys(stream, exponent))
    if not exponents:
        return graph
    rescaling = Rescaling(graph)
    rescaling.made.update(exponents)
    makers = [tensor.producer for tensor in exponents if tensor.producer]
    for node in dict.fromkeys(makers + [node for tensor in exponents for node in tensor.readers]):
        _adapt(rescaling, node, exponents, sizes)
    return rescaling.finish()


def _carried(node: Node) -> list[Tensor]:
    """The inputs and results of a node that share one scale."""
    if node.op in SKIP_NORMS:
        bias = node.input(3 if "Simplified" in node.op else 4)
        return [t for t in (*node.inputs[:2], bias, *node.outputs[3:]) if t.name]
    if node.op not in _CARRIERS or (node.op == "Clip" and node.proto.attribute):
        return []
    tensors = [tensor for tensor in node.inputs + node.outputs if is_float(tensor)]
    is_wide = all(tensor.type == FLOAT32 for tensor in tensors)
    is_converted = node.op in ("Cast", "CastLike") and not is_float(node.inputs[0])
    return tensors if is_wide and not is_converted else []


def _is_power(node: Node | None) -> bool:
    return node is not None and _power(node) not in (0, 1)


def _can_scale(graph: Graph, tensor: Tensor) -> bool:
    """Whether its producer can make it at another scale."""
    node = tensor.producer
    if not node or tensor.is_static or tensor.type != FLOAT32 or node in graph.fact(composites):
        return False
    if tensor in graph.fact(masks).masked:  # whose range says nothing, so an overflow would hide
        return False
    if node.op in SKIP_NORMS:
        return tensor in node.outputs[3:] and _is_invariant(node)
    return node.op in (*_FACTORS, "ReduceL2") or _power(node) > 1 or bool(_carried(node))


def _is_invariant(norm: Node) -> bool:
    """Whether a fused norm gives the same at any scale: its statistics would not."""
    return norm.op in _EPSILONS and not any(tensor.uses for tensor in norm.outputs[1:3])


def _stream_of(graph: Graph, start: Tensor) -> list[Tensor]:
    stream, seen = [start], {start}
    visited: set[Node] = set()
    for tensor in stream:
        for node in (tensor.producer, *tensor.readers):
            if node and node not in visited and node not in graph.fact(composites):
                visited.add(node)
                joining = [t for t in dict.fromkeys(_carried(node)) if t not in seen]
                seen.update(joining)
                stream += (t for t in joining if _can_scale(graph, t) and not _is_shared_row(t))
    return stream


def _is_shared_row(tensor: Tensor) -> bool:
    """Rows of a table that others read too are scaled by a Mul, so that the table stays one."""
    node = tensor.producer
    table = node.inputs[0] if node and node.op == "Gather" else None
    return table is not None and table.is_static and len(table.uses) > 1


def _adapt(
    rescaling: Rescaling, node: Node, exponents: dict[Tensor, float], sizes: dict[Tensor, float]
) -> None:
    """Say at which scales a node that makes or reads a stream wants its operands."""
    given = [exponents.get(tensor, 0) for tensor in node.inputs]
    result = next((exponents[t] for t in node.outputs if t in exponents), 0)
    wanted: dict[int, float] = {}
    if composite := rescaling.graph.fact(composites).get(node):
        if is_rescalable(composite) and composite.input in exponents:
            rescaling.pass_into(composite, exponents[composite.input])
    elif node.op in SHAPE_READERS:
        wanted = {0: given[0]}
    elif node.op == "CastLike":  # which reads only the type of its second input
        wanted = {0: result, 1: given[1]}
    elif node.op in _FACTORS:
        sign = -1 if node.op == "Div" else 1
        missing = result - given[0] - sign * given[1]
        changes = missing, sign * missing
        taker = max((0, 1), key=lambda i: _fitness(node.inputs[i], changes[i], sizes))
        wanted = {0: given[0], 1: given[1]} | ({2: result} if node.input(2).name else {})
        wanted[taker] += changes[taker]
    elif _is_power(node) and (result or _power(node) < 1):
        wanted = {0: result / _power(node) if result else given[0]}
        if wanted[0]:
            rescaling.made[node.output] = wanted[0] * _power(node)
    elif _is_invariant(node):
        result = result or min(given[: 2 if node.op in SKIP_NORMS else 1])
        rescaling.scale_epsilon(node, result, _EPSILONS[node.op])
        inputs = (0, 1, 3 if "Simplified" in node.op else 4) if node.op in SKIP_NORMS else (0,)
        wanted = {index: result for index in inputs if node.input(index).name}
    else:
        wanted = {index: result for index, tensor in enumerate(node.inputs) if is_float(tensor)}
    rescaling.wanted.update(((node, index), scale) for index, scale in wanted.items() if scale)


def _fitness(factor: Tensor, exponent: float, sizes: dict[Tensor, float]) -> float:
    """How well a factor can take a scale: best a constant that fits, then a large one to shrink."""
    if not factor.is_static:
        return math.copysign(sizes.get(factor, 0), -exponent)
    peak = factor.weight.extent.peak if factor.weight else sizes.get(factor, 0)
    return math.inf if exponent <= 0 or peak * 2**exponent <= _LARGEST else -math.inf

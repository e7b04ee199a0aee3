"""Find the sums of skip connections, and feed-forward layers."""

from __future__ import annotations

from itertools import permutations

from afe_onnx.analysis.composites.composite import operands
from afe_onnx.analysis.ops import CONVOLUTIONS, MOVES
from afe_onnx.analysis.roles.layers import (
    FUSED_FEED_FORWARD,
    FUSED_RESIDUAL,
    Layers,
    stored_shape,
    widths,
    with_bias,
)
from afe_onnx.analysis.walks import source, users
from afe_onnx.ir.graph import Node, Tensor

_LONGEST_SKIP = 1024  # products; remembering no more keeps the time linear
_REMEMBERED = (1 << _LONGEST_SKIP) - 1
_LONGEST_PLAIN_BRANCH = 12  # nodes, in a branch that has no product
_MOST_HIDDEN_NODES = 96  # between the projections of one feed-forward layer
_BETWEEN_PROJECTIONS = MOVES | {"Add", "Clip", "Div", "Mul", "Pow"}


class _Ancestry:
    """The inputs and recent products that each node depends on, as the bits of an integer."""

    def __init__(self, layers: Layers) -> None:
        self._count = 0  # of the products so far; the latest is bit 0
        self._known: dict[Node | Tensor, tuple[int, int]] = {}  # the bits, and the count then
        self._layers = layers
        self._inputs = 0, 0  # likewise, the bits that stand for inputs

    def visit(self, node: Node) -> None:
        """Record the ancestors of a node. Nodes must come in running order."""
        inputs = [tensor for tensor in operands(node) if not tensor.producer]
        for tensor in inputs:
            if tensor not in self._known:
                self._count += 1
                self._known[tensor] = 1, self._count
                self._inputs = self.inputs | 1, self._count
        bits = 0
        feeders: list[Node | Tensor] = [*self._layers.flow.fed_by[node], *inputs]
        for feeder in feeders:
            bits |= self.of(feeder)
        if node in self._layers.products:
            self._count += 1
            bits = bits << 1 | 1
        self._known[node] = bits, self._count

    def of(self, subject: Node | Tensor) -> int:
        """Its ancestors among the latest products and inputs."""
        return self._aged(*self._known.get(subject, (0, 0)))

    @property
    def inputs(self) -> int:
        """The bits that stand for inputs."""
        return self._aged(*self._inputs)

    def _aged(self, bits: int, count: int) -> int:
        age = self._count - count
        return (bits << min(age, _LONGEST_SKIP)) & _REMEMBERED if age else bits


def residual_sums(layers: Layers, attention: set[Node]) -> set[Node]:
    """The sums of a tensor, or of one projection of it, with a longer branch that starts there."""
    sums = {
        node
        for node in layers.of("Add", "Sum") - attention
        if node.output.is_activation and len(operands(node)) > 1 and node not in layers.composites
    }
    found, ancestry = layers.of(*FUSED_RESIDUAL), _Ancestry(layers)
    for node in layers.flow.nodes if sums else ():
        ancestry.visit(node)
        if node in sums:
            pairs = permutations(operands(node)[:4], 2)
            if any(_skips(layers, ancestry, shortcut, branch) for shortcut, branch in pairs):
                found.add(node)
    return found


def _skips(layers: Layers, ancestry: _Ancestry, shortcut: Tensor, branch: Tensor) -> bool:
    """Whether `shortcut` is a skip connection around the layers that compute `branch`."""
    short, long = (ancestry.of(tensor.producer or tensor) for tensor in (shortcut, branch))
    if short != long:
        projections, skipped = (short & ~long).bit_count(), (long & ~short).bit_count()
        has_other_inputs = (short ^ long) & ancestry.inputs
        if has_other_inputs and (projections or _is_scaled_by(ancestry, branch, short)):
            return False  # a style or a time step, which shifts every block
        return bool(short & long) and projections <= 1 and skipped > projections
    mixes = False  # x + pool(norm(x)) is a block, but x + sin(x) is an activation
    for _ in range(_LONGEST_PLAIN_BRANCH):
        if not (node := source(branch).producer) or not (inputs := operands(node)):
            break
        mixes |= node in layers.norms or node.op.endswith(("Pool", "DFT"))
        if source(branch := inputs[0]) is source(shortcut):
            return mixes
    return False


def _is_scaled_by(ancestry: _Ancestry, tensor: Tensor, bits: int) -> bool:
    """Whether it is a product with a factor that has just these ancestors."""
    node = source(tensor).producer
    factors = operands(node) if node and node.op == "Mul" else []
    return any(ancestry.of(factor.producer or factor) == bits for factor in factors)


def feed_forward(layers: Layers, residual: set[Node]) -> set[Node]:
    """Projections up, an activation or a gate, and a projection down, with their biases."""
    found = layers.of(*FUSED_FEED_FORWARD)
    for down in layers.products:
        if widths(down) and (hidden := _hidden_layer(layers, down, residual)):
            ups, between = hidden
            end = with_bias(down)
            is_block = any(reader in residual for reader in users(end[-1].output))
            if all(_is_pair(up, down, is_block) for up in ups):
                found.update(ups, between, end)
    return found


def _hidden_layer(
    layers: Layers, down: Node, residual: set[Node]
) -> tuple[list[Node], list[Node]] | None:
    """The projections that alone feed `down` through an activation, and the nodes on the way."""
    ups: list[Node] = []
    between, seen = [down], {down}
    for reader in between:
        for tensor in operands(reader):
            if (node := tensor.producer) in seen:
                continue
            is_computed = node in layers.after_products or node in layers.products
            if reader.op in ("Mul", "Where") and not is_computed:  # a padding mask
                continue
            if not node or node in residual or len(between) > _MOST_HIDDEN_NODES:
                return None
            seen.add(node)
            if node in layers.products and widths(node):
                ups.append(node)
            elif _may_stand_between(layers, node, down):
                between.append(node)
            else:
                return None
    return (ups, between) if ups and not layers.activations.isdisjoint(between) else None


def _may_stand_between(layers: Layers, node: Node, down: Node) -> bool:
    if (
        node.op in CONVOLUTIONS
    ):  # with groups, as in SegFormer; among Convs that is an inverted residual
        return down.op not in CONVOLUTIONS
    return node.op in _BETWEEN_PROJECTIONS or node in layers.activations or node in layers.norms


def _is_pair(up: Node, down: Node, is_block: bool) -> bool:
    """Whether two projections widen and narrow again, or else are the branch of a skip."""
    first, second = widths(up), widths(down)
    if not first or not second or first.reads != second.gives:
        return False
    widens = first.gives > first.reads
    convolutions = [node for node in (up, down) if node.op in CONVOLUTIONS]
    if not convolutions:
        return widens or is_block
    kernels = [(stored_shape(node.inputs[1]) or ())[2:] for node in convolutions]
    return widens and all(len(kernel) == 1 or max(kernel) == 1 for kernel in kernels)

"""One view of any layer with a weight: its axes, its channels, its groups and its bias."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from afe_onnx.analysis.ops import CONVOLUTIONS, DENSE_PRODUCTS, LOOKUPS, Use, row_of
from afe_onnx.analysis.walks import reads
from afe_onnx.ir.constants import View, view_of
from afe_onnx.ir.graph import Graph, Node, Operand, Tensor
from afe_onnx.ir.weight import Array, Weight

Side = Literal["inputs", "outputs"]
WEIGHT_USES = (Use.WEIGHT, Use.LEFT_FACTOR, Use.TABLE)
LARGE_SIZE = 1 << 12  # values; a smaller weight hardly adds to a model's size


class Axes(NamedTuple):
    """Where a weight has its input and its output channels. A table's rows are outputs."""

    inputs: int
    outputs: int


def axes_of(node: Node, index: int, rank: int) -> Axes | None:
    """The axes of an operand of this rank, as the node reads it; None if it is no weight."""
    slot = row_of(node.op).slots.get(index)
    if slot is None or slot.use not in WEIGHT_USES or rank < 2:
        return None
    if node.op == "Einsum":
        return _einsum_axes(node, index, rank)
    if node.op in LOOKUPS and node.attribute("axis", 0) % rank:
        return None
    axes = Axes(slot.inputs % rank, slot.outputs % rank)
    return Axes(*axes[::-1]) if slot.flipped_by and node.attribute(slot.flipped_by, 0) else axes


def weight_readers(graph: Graph, stored: Tensor) -> list[Operand]:
    """The operands that read a stored weight, as it is or through a View."""
    return reads(stored, lambda node: node.output.is_static and view_of(graph, node.output))


def _einsum_axes(node: Node, index: int, rank: int) -> Axes | None:
    given, arrow, result = node.attribute("equation", b"").replace(b" ", b"").partition(b"->")
    terms = given.split(b",")
    if len(terms) != 2:
        return None
    own, other = terms[index], terms[1 - index]
    own = own.replace(b"...", b"." * (rank + 3 - len(own)))
    letters = {letter: axis for axis, letter in enumerate(own[:rank]) if letter != ord(".")}
    summed = [a for letter, a in letters.items() if letter in other and letter not in result]
    kept = [a for c, a in letters.items() if (c in result if arrow else c not in other)]
    return Axes(summed[-1], kept[-1]) if summed and kept else None


class Linear(NamedTuple):
    """A stored weight of two or more axes, and the node that multiplies by it or reads its rows."""

    node: Node
    slot: int  # the index of the weight among the node's inputs
    view: View
    axes: Axes  # as the node reads the weight

    @staticmethod
    def of(graph: Graph, node: Node, index: int = 1) -> Linear | None:
        """The weight at one input, by default where a product has its own."""
        view = view_of(graph, node.input(index))
        axes = axes_of(node, index, view.rank) if view and view.weight.size else None
        return Linear(node, index, view, axes) if view and axes else None

    @staticmethod
    def all_of(graph: Graph, node: Node) -> list[Linear]:
        """Each weight of a node."""
        found = (Linear.of(graph, node, i) for i in row_of(node.op).indices(*WEIGHT_USES))
        return list(filter(None, found))

    @property
    def operand(self) -> Operand:
        """Where the weight is read."""
        return self.node, self.slot

    @property
    def stored_axes(self) -> Axes:
        """`axes` in the weight as it is stored."""
        return Axes(*map(self.view.stored_axis, self.axes))

    @property
    def is_large(self) -> bool:
        """Whether the weight's bytes matter."""
        return self.view.weight.size > LARGE_SIZE

    @property
    def is_conv(self) -> bool:
        """Whether the weight's further axes are a window, and not a stack of matrices."""
        return self.node.op in CONVOLUTIONS

    @property
    def fits_blocks(self) -> bool:
        """Whether it is one matrix on the right of a plain product, as blocks need."""
        return self.slot == 1 and self.node.op in DENSE_PRODUCTS and self.view.rank == 2

    @property
    def is_matrix(self) -> bool:
        """Whether it is such a matrix, and multiplies the last axis of the node's first input."""
        return self.fits_blocks and axes_of(self.node, 0, 2) == (1, 0)

    @property
    def is_scaled(self) -> bool:
        """Whether the node has factors of its own, for the product or for the bias."""
        return (self.node.attribute("alpha", 1.0), self.node.attribute("beta", 1.0)) != (1, 1)

    @property
    def groups(self) -> int:
        """Into how many separate products the channels are split."""
        return int(self.node.attribute("group", 1))

    @property
    def data_axis(self) -> int:
        """The axis of the channels in the node's input and result."""
        return 1 if self.is_conv else -1

    def channels(self, side: Side) -> int:
        """How many channels it reads or gives. A weight's axis 1 holds those of one group."""
        axis: int = getattr(self.axes, side)
        return self.view.shape[axis] * (self.groups if axis == 1 else 1)

    def spread(self, side: Side, factors: Array) -> Array:
        """A factor for each channel of one side, shaped to multiply the weight as it is read."""
        ones = (1,) * (self.view.rank - 2)
        if getattr(self.axes, side) == 0:
            return factors.reshape(-1, 1, *ones)
        rows = factors.reshape(self.groups, -1)
        if self.groups > 1:
            rows = np.repeat(rows, self.view.shape[0] // self.groups, axis=0)
        return rows.reshape(*rows.shape, *ones)

    def some_columns(self, count: int) -> Array:
        """The weights of about so many outputs, as [inputs, outputs, window].

        Each is scaled by the root of how many it stands for. The largest stand for themselves,
        since a model's few outlying channels can hold most of its energy.
        """
        axis = self.stored_axes.outputs
        outputs = self.view.weight.shape[axis]
        shares = np.ones(outputs, np.float32)
        if outputs > count:
            peaks = np.zeros(outputs, np.float32)
            for places, part in self._parts():
                peaks[places] = np.maximum(peaks[places], np.abs(part).max((0, 2)))
            rest = np.argsort(peaks, kind="stable")[: -(count // 4)]
            some = rest[:: -(-len(rest) // (count - count // 4))]
            shares[rest], shares[some] = 0, len(rest) / len(some)
        parts = [part[:, shares[places] > 0] for places, part in self._parts()]
        return np.asarray(np.concatenate(parts, 1 - axis) * np.sqrt(shares[shares > 0, None]))

    def _parts(self) -> Iterator[tuple[slice, Array]]:
        """The weight a chunk at a time, as [inputs, outputs, window], with the outputs in each."""
        weight = self.view.weight
        width = weight.size // weight.shape[0]
        for start, stop in weight.spans(width):
            part = weight.read(start, stop).reshape(-1, weight.shape[1], width // weight.shape[1])
            if self.stored_axes.outputs:
                yield slice(None), part
            else:
                yield slice(start // width, stop // width), part.swapaxes(0, 1)

    def applied_to(self, rows: Array, weight: Weight | None = None) -> Array:
        """The result for each row, taken as the input at every position. Borders are ignored.

        `weight` stands in for the stored one, and is read in parts.
        """
        weight = weight or self.view.weight
        width, inner = weight.size // weight.shape[0], weight.shape[1:]
        blocks = (
            (start // width, np.asarray(weight.read(start, stop), "f").reshape(-1, *inner))
            for start, stop in weight.spans(width)
        )
        if self.is_conv:
            windows = (block.reshape(*block.shape[:2], -1) for _, block in blocks)
            sums = np.concatenate([np.einsum("oiw->oi", each) for each in windows])
            by_group = sums.reshape(self.groups, -1, sums.shape[1])
            results = np.einsum("pgi,goi->pgo", rows.reshape(len(rows), self.groups, -1), by_group)
            return np.asarray(results).reshape(len(rows), -1)
        if self.stored_axes.inputs == 1:
            return np.concatenate([rows @ block.T for _, block in blocks], axis=1)
        return np.asarray(sum(rows[:, at : at + len(block)] @ block for at, block in blocks))


def is_lookup_along(graph: Graph, operand: Operand, axis: int) -> bool:
    """Whether an operand is a table whose rows lie along this axis of the stored matrix."""
    table = Linear.of(graph, *operand) if operand[0].op in LOOKUPS else None
    return table is not None and table.view.rank == 2 and table.stored_axes.inputs == axis

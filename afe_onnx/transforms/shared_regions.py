"""Regions that rescale one large weight must agree on their factors, or it is stored twice."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain

from afe_onnx.analysis.linear import Linear, is_lookup_along, weight_readers
from afe_onnx.analysis.walks import reach
from afe_onnx.ir.graph import Graph, Operand, Tensor
from afe_onnx.transforms.regions import Region

_End = tuple[Tensor, tuple[int, ...] | None, int]  # a stored weight, its View's order, and an axis


def grouped(graph: Graph, regions: Iterable[Region], may_copy: bool) -> Iterator[list[Region]]:
    """The regions in groups that take one set of factors.

    Where some reader of a weight lies outside the group, its regions are only shifted, unless
    `may_copy` says that the output would hold a copy for that reader anyway.
    """
    ends = {region: dict(_large_ends(graph, region)) for region in regions}
    sharing: dict[_End, list[Region]] = {}
    for region, own in ends.items():
        for end in own.values():
            sharing.setdefault(end, []).append(region)
    done: set[Region] = set()
    for first in (region for region in ends if region not in done):
        group = list(reach([first], lambda r: chain(*map(sharing.__getitem__, ends[r].values()))))
        done.update(group)
        taken = {(operand, end) for region in group for (operand, _), end in ends[region].items()}
        if may_copy or all(
            _can_follow(graph, use, end, taken)
            for _, end in taken
            for use in weight_readers(graph, end[0])
        ):
            yield group
        else:
            yield from ([region.shift_only()] for region in group)


def _large_ends(graph: Graph, region: Region) -> Iterator[tuple[tuple[Operand, str], _End]]:
    for operand, side, _ in region.constants:
        layer = Linear.of(graph, *operand) if side in ("inputs", "outputs") else None
        if layer and layer.is_large:
            yield (operand, side), (layer.view.tensor, layer.view.perm, getattr(layer.axes, side))


def _can_follow(graph: Graph, use: Operand, end: _End, taken: set[tuple[Operand, _End]]) -> bool:
    """Whether a reader takes the same factors, or is a lookup whose rows can be divided by them."""
    _, perm, axis = end
    return (use, end) in taken or is_lookup_along(graph, use, perm[axis] if perm else axis)

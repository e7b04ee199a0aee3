"""Centering: subtract each channel's mean from a product's input, and add its effect to the bias.

A weight's rounding error then meets only what varies. Unlike smoothing this changes no weight, so
it also serves a last product that shares its weight with the embeddings.
"""

from __future__ import annotations

from collections.abc import Iterator

from afe_onnx.ir.graph import Graph
from afe_onnx.transforms.regions import Region
from afe_onnx.transforms.smooth import smooth


def center(graph: Graph) -> Iterator[Region]:
    """The regions of smoothing that can be shifted, without their factors."""
    for region in smooth(graph):
        if region.can_shift:
            yield region.shift_only()

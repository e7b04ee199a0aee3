"""Keep activations that outgrow the low type in float32, by estimate or by measurement."""

from __future__ import annotations

import math
from collections.abc import Iterator

from afe_onnx.analysis.estimate import estimated_peaks
from afe_onnx.analysis.masks import masks
from afe_onnx.analysis.ops import MOVES, SKIP_NORMS
from afe_onnx.analysis.peaks import HEADROOM
from afe_onnx.analysis.saturation import only_saturates
from afe_onnx.analysis.walks import downstream, source, users
from afe_onnx.ir.graph import Graph
from afe_onnx.ir.plan import Pin, pin
from afe_onnx.ir.precision import Precision
from afe_onnx.ir.weight import Ranges
from afe_onnx.targets.target import Target

_RESIDUAL = MOVES | SKIP_NORMS | {"Add", "Clip", "ReduceMean", "Sub"}


def activation_out_of_range(graph: Graph, target: Target) -> Iterator[Pin]:
    """Keep float32 where a product may overflow, and in the residual stream that it feeds."""
    low = target.lowest
    if graph.ranges is not None:
        limit = target.casts.data_max
        limit = low.largest / HEADROOM if math.isinf(limit) else limit
        yield from _measured_out_of_range(graph, graph.ranges, limit)
        return
    if low is not Precision.FLOAT16:  # no weights reach the end of BF16's range
        return
    peaks = graph.fact(estimated_peaks)
    large = [t for t, peak in peaks.items() if peak > low.largest and not only_saturates(t)]
    stream = downstream(graph, large, lambda node: node.op in _RESIDUAL)
    yield from pin(stream, f"its weights allow values beyond {low}")


def _measured_out_of_range(graph: Graph, ranges: Ranges, limit: float) -> Iterator[Pin]:
    """Pin each tensor that the samples take beyond `limit`, and its readers."""
    masked = graph.fact(masks).masked
    for name, extent in ranges.items():
        tensor = graph.tensors.get(name)
        if tensor is None or (extent.finite and extent.peak <= limit):
            continue
        if source(tensor) not in masked and not only_saturates(tensor):
            yield from pin([tensor, *users(tensor)], f"the samples take it beyond {limit:.5g}")

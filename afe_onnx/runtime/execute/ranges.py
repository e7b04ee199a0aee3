"""Measure the range of every float32 activation."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from afe_onnx.analysis.ops import REORDERS
from afe_onnx.analysis.walks import origin
from afe_onnx.frontend import index_model
from afe_onnx.frontend.inline import with_functions_inlined
from afe_onnx.frontend.opset import with_opset_from
from afe_onnx.frontend.widen import widen
from afe_onnx.ir.graph import Graph, Node, Tensor, is_enterable, nodes_by_name
from afe_onnx.ir.rewrite import Rewrite
from afe_onnx.ir.types import FLOAT32
from afe_onnx.ir.weight import Extent
from afe_onnx.runtime.execute.probes import Channels, Percentile, Probe, Range, observe
from afe_onnx.runtime.execute.runs import Runs
from afe_onnx.runtime.execute.taps import Fusion

_LEAST_OPSET = 9  # onnxruntime lacks many kernels before it
_FAR = 2  # times the peak of an average run


def measure(
    graph: Graph, runs: Runs, percentile: float = 100, marks: Iterable[Node] = ()
) -> dict[str, Extent]:
    """The widest range over the samples, of each tensor that they reach.

    The model runs as it is written, but for its holders and `marks`, which are passed by.
    """
    graph = with_opset_from(with_functions_inlined(graph), _LEAST_OPSET)
    rewrite = Rewrite(graph)
    rewrite.drop_holders()
    for mark in marks:
        rewrite.bypass(graph.fact(nodes_by_name)[mark.name])
    widen(rewrite)
    final, plain = rewrite.final_namer(), index_model(rewrite.finish())
    tensors = {tensor.name: plain.tensors[final(tensor.name)] for tensor in _measurable(graph)}
    probes = _probes(tensors.values(), percentile)
    for _ in observe(plain, probes.values(), runs, "calibrating", Fusion.NONE):
        pass
    return _extents(tensors, probes)


def measure_beside(
    graph: Graph, others: Sequence[Probe], runs: Runs, take: Callable[[Probe], None]
) -> tuple[dict[str, Extent], list[int]]:
    """The same in a run that also serves `others`, each of which goes to `take` once it is fed.

    It also returns the samples that reach far beyond the others in some tensor, the farthest first.
    """
    tensors = {tensor.name: tensor for tensor in _measurable(graph)}
    probes = _probes(tensors.values(), 100)
    probes |= {p.tensor: p for p in others if isinstance(p, Channels) and p.tensor in probes}
    for probe in observe(graph, dict.fromkeys([*probes.values(), *others]), runs, "calibrating"):
        take(probe)
    ranked = sorted(probes.values(), key=lambda probe: -probe.excess)
    outliers = (runs.indices[probe.widest_run] for probe in ranked if probe.excess > _FAR)
    return _extents(tensors, probes), list(dict.fromkeys(outliers))


def range_origin(tensor: Tensor) -> Tensor:
    """The first tensor that holds the same values, in any order."""
    return origin(tensor, lambda node: node.op in REORDERS)


def _measurable(graph: Graph) -> list[Tensor]:
    floats = (t for t in graph.tensors.values() if t.type == FLOAT32 and t.weight is None)
    return [tensor for tensor in floats if is_enterable(tensor.scope)]


def _probes(tensors: Iterable[Tensor], percentile: float) -> dict[Tensor, Range]:
    origins = (tensor for tensor in map(range_origin, tensors) if not tensor.weight)
    return {t: Range(t) if percentile == 100 else Percentile(t, percentile) for t in origins}


def _extents(tensors: dict[str, Tensor], probes: dict[Tensor, Range]) -> dict[str, Extent]:
    found = {}
    for name, tensor in tensors.items():
        first = range_origin(tensor)
        if extent := first.weight.extent if first.weight else probes[first].extent:
            found[name] = extent
    return found

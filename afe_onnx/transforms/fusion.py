"""Put one operator in the place of a composite."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from afe_onnx.analysis.composites import Composite, composites
from afe_onnx.analysis.shapes import shapes
from afe_onnx.errors import ModelError
from afe_onnx.frontend.opset import with_opset_from
from afe_onnx.frontend.rebuild import rebuilt
from afe_onnx.ir.builder import Builder
from afe_onnx.ir.graph import Graph, Node, Tensor
from afe_onnx.ir.rewrite import Rewrite


class Fusion(NamedTuple):
    """How to write one composite, and the opset that has its operator."""

    opset: int
    write: Callable[[Builder], None]


def fused(graph: Graph, fusion_of: Callable[[Graph, Composite], Fusion | None]) -> Graph:
    """The opset rises as far as the fusions need. Where it cannot, those composites stay."""
    for opset in sorted({fusion.opset for fusion in _fusions(graph, fusion_of).values()})[::-1]:
        with suppress(ModelError):
            graph = with_opset_from(graph, opset)
            break
    fusions = {c: f for c, f in _fusions(graph, fusion_of).items() if f.opset <= graph.opset}
    if not fusions:
        return graph
    rewrite = Rewrite(graph)
    absorbed: dict[Node | Tensor, tuple[str, ...]] = {}
    for composite, fusion in fusions.items():
        rewrite.remove(*composite.nodes)
        fusion.write(build := Builder(rewrite, composite.last))
        absorbed.update(dict.fromkeys(composite.nodes, tuple(node.name for node in build.nodes)))
    return rebuilt(rewrite, absorbed)


def _fusions(
    graph: Graph, fusion_of: Callable[[Graph, Composite], Fusion | None]
) -> dict[Composite, Fusion]:
    found = dict.fromkeys(graph.fact(composites).values())
    alike = (c for c in found if c.is_exact and c.input.type == c.output.type)
    return {composite: fusion for composite in alike if (fusion := fusion_of(graph, composite))}


def keeps_axes(graph: Graph, composite: Composite) -> bool:
    """Whether each statistic is broadcast along the very axes that it was taken over."""
    dropped = sum(not node.attribute("keepdims", 1) for node in composite.nodes)
    restoring = [node for node in composite.nodes if node.op in ("Reshape", "Unsqueeze")]
    if not restoring or len(restoring) < dropped:
        return not dropped
    known, axes = graph.fact(shapes), composite.axes or ()
    whole = known.get(composite.input) or ()
    reduced = [
        1 if axis in axes or axis - len(whole) in axes else n for axis, n in enumerate(whole)
    ]

    def restores(node: Node) -> bool:
        if node.op == "Reshape":
            return bool(whole) and list(known.get(node.output) or ()) == reduced
        given = node.input(1).weight
        own = given.array().ravel().tolist() if given else node.attribute("axes", [])
        return {a % len(whole) if whole else a for a in own} == {
            a % len(whole) if whole else a for a in axes
        }

    return all(map(restores, restoring))

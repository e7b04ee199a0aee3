"""Warn of the nodes that a device will not run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

import numpy as np

from afe_onnx.analysis.shapes import shapes
from afe_onnx.analysis.walks import is_float
from afe_onnx.ir.graph import Graph, Node
from afe_onnx.targets.target import Fallback, Target


def unsupported(graph: Graph, target: Target) -> list[str]:
    """A warning about what the compiler refuses, and one about what is left to the CPU."""
    operators, found = target.operators, []
    if refused := _counted(node.op for node in graph.nodes_of(*operators.refused)):
        found.append(f"the compiler of {target.name} refuses {refused}; replace them in the model")
    nodes = graph.nodes if operators.supported or target.fallbacks else ()
    running = (node for node in nodes if not node.output.is_static and not graph.fixes_scale(node))
    if lacking := _counted(_lacking(graph, node, target) for node in running):
        found.append(
            f"{target.name} has no {lacking}; replace them, or let the runtime run them on the CPU"
        )
    return found


def _counted(names: Iterable[str | None]) -> str:
    return ", ".join(f"{name} ({count})" for name, count in Counter(filter(None, names)).items())


def _lacking(graph: Graph, node: Node, target: Target) -> str | None:
    if target.operators.supported and node.op not in target.operators.supported:
        return node.op
    for row in target.fallbacks:
        is_meant = node.op in row.ops if row.ops else node.op not in target.operators.layout
        if is_meant and _has_form(graph, node, row):
            return f"{node.op} {_in_words(row)}"
    return None


def _has_form(graph: Graph, node: Node, row: Fallback) -> bool:
    tensor = node.input(row.input)
    if not tensor.name or (row.is_float and not is_float(tensor)):
        return False
    if row.attribute and np.max(node.attribute(row.attribute) or 0) <= 1:
        return False
    return not row.rank or len(graph.fact(shapes).get(tensor, ())) >= row.rank


def _in_words(row: Fallback) -> str:
    if row.attribute:
        return f"with {row.attribute}"
    if row.rank:
        return f"with {row.rank} axes" + f" in input {row.input}" * bool(row.input)
    return "of floats" if row.is_float else f"with input {row.input}"

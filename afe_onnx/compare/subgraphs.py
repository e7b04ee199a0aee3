"""Bring a few values of each tensor inside If, Loop and Scan out to the main graph."""

from __future__ import annotations

from collections.abc import Container, Iterator
from itertools import count
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from afe_onnx.ir.graph import subgraphs
from afe_onnx.ir.weight import Array
from afe_onnx.runtime.subgraphs import add_result

EXCERPT_OPSET = 10  # has Mod
_SIZE = 1024
_PRIME = 2_654_435_761  # its multiples visit all places of a small tensor, and scatter in a large
_CONSTANTS: dict[str, Array] = {
    "places": np.arange(_SIZE, dtype=np.int64) * _PRIME,
    "flat": np.array([-1], np.int64),
    "zero": np.zeros(1, np.float32),
    "zeros": np.zeros(_SIZE, np.float32),
}

Excerpt = tuple[str, str]  # the names of some values, and of the peak of all


def add_excerpts(model: ModelProto, wanted: Container[str], prefix: str) -> dict[str, str]:
    """For each wanted tensor in a subgraph, a new tensor: values from all iterations, and its peak.

    The peak is NaN if any value is. A branch that is not taken gives zeros. `prefix` starts each
    new name.
    """
    writer, graph = _Writer(wanted, prefix), model.graph
    found = {
        name: writer.apply(graph, "Concat", *excerpt, axis=0)
        for name, excerpt in writer.from_bodies(graph)
    }
    for name, values in _CONSTANTS.items() if found else ():
        value = numpy_helper.from_array(values)
        graph.node.insert(0, helper.make_node("Constant", [], [prefix + name], value=value))
    return found


class _Writer:
    """Adds the nodes that take excerpts, and passes those up through each enclosing node."""

    def __init__(self, wanted: Container[str], prefix: str) -> None:
        self._wanted, self._prefix, self._numbers = wanted, prefix, count()

    def apply(self, graph: GraphProto, op: str, *inputs: str, **attributes: Any) -> str:
        """Append a node to a graph, and return the name of its result."""
        output = self._fresh()
        graph.node.append(helper.make_node(op, inputs, [output], **attributes))
        return output

    def from_bodies(self, graph: GraphProto) -> Iterator[tuple[str, Excerpt]]:
        """For each wanted tensor in the subgraphs of `graph`, an excerpt that `graph` can read."""
        for node in [node for node in graph.node if node.op_type in ("If", "Loop", "Scan")]:
            for body in subgraphs(node):
                names = [info.name for info in body.input]
                names += (name for inner in body.node for name in inner.output)
                own = [(n, self._excerpt(body, n, n)) for n in names if n in self._wanted]
                for name, excerpt in [*own, *self.from_bodies(body)]:
                    values = self._carry_out(node, body, excerpt[0], "zeros")
                    peaks = self._carry_out(node, body, excerpt[1], "zero")
                    yield name, self._excerpt(graph, values, peaks)

    def _fresh(self) -> str:
        return f"{self._prefix}{next(self._numbers)}"

    def _excerpt(self, graph: GraphProto, values: str, peaks: str) -> Excerpt:
        """Pick a fixed number of values, since a Loop stacks the results of its iterations."""
        flat = self._flattened(graph, values)
        places = self.apply(graph, "Mod", self._prefix + "places", self.apply(graph, "Size", flat))
        sizes = self.apply(graph, "Abs", flat if peaks == values else self._flattened(graph, peaks))
        total, most = (self.apply(graph, op, sizes) for op in ("ReduceSum", "ReduceMax"))
        peak = self.apply(graph, "Where", self.apply(graph, "IsNaN", total), total, most)
        return self.apply(graph, "Gather", flat, places), peak

    def _flattened(self, graph: GraphProto, name: str) -> str:
        """Flatten a tensor and append a zero, so that it is never empty."""
        flat = self.apply(graph, "Reshape", name, self._prefix + "flat")
        return self.apply(graph, "Concat", flat, self._prefix + "zero", axis=0)

    def _carry_out(self, node: NodeProto, body: GraphProto, name: str, otherwise: str) -> str:
        """Make a tensor of `body` a new result of `node`. Other branches return `otherwise`."""
        for branch in subgraphs(node):
            result = (
                name if branch is body else self.apply(branch, "Identity", self._prefix + otherwise)
            )
            branch.output.append(helper.make_tensor_value_info(result, TensorProto.FLOAT, None))
        add_result(node, self._fresh())
        return str(node.output[-1])

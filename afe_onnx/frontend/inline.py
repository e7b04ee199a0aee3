"""Inline a model's local functions."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import onnx

from afe_onnx.analysis.walks import reach
from afe_onnx.errors import ModelError, first_line
from afe_onnx.frontend.index import index_model
from afe_onnx.frontend.rebuild import Absorbed, successor
from afe_onnx.ir.graph import Graph, Node
from afe_onnx.ir.rewrite import Rewrite

ONNX_FAILURES = (RuntimeError, ValueError, IndexError, onnx.checker.ValidationError)


def with_functions_inlined(graph: Graph) -> Graph:
    """The graph with each call of a local function replaced by its body.

    Two calls of one function may need different types, and rules must see the nodes inside it. In a
    list, a call's name then means the nodes of its body.
    """
    if not graph.model.proto.functions:
        return graph
    from onnx import inliner

    model = Rewrite(graph).finish()
    functions = {f"{function.domain}.{function.name}" for function in model.proto.functions}
    try:
        proto = inliner.inline_local_functions(model.proto, convert_version=True)
    except ONNX_FAILURES as error:
        raise ModelError(f"cannot inline the model's functions: {first_line(error)}") from error
    imported = {opset.domain for opset in proto.opset_import}
    for function in model.proto.functions:
        proto.opset_import.extend(o for o in function.opset_import if o.domain not in imported)
        imported.update(opset.domain for opset in function.opset_import)
    inlined = index_model(replace(model, proto=proto))
    bodies: Absorbed = {
        call: [node.name for node in _inlined_body(call, graph, inlined)]
        for call in graph.nodes_of(*sorted(functions))
    }
    return successor(graph, inlined, bodies)


def _inlined_body(call: Node, before: Graph, after: Graph) -> list[Node]:
    def feeding(node: Node) -> Iterator[Node]:
        return (t.producer for t in node.inputs if t.producer and t.name not in before.tensors)

    results = (after.tensors[t.name] for t in call.outputs if t.name in after.tensors)
    return list(reach((t.producer for t in results if t.producer), feeding))

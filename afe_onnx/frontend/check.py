"""Check an output with onnx's checker, but blame it only if its input passed the same check."""

from collections.abc import Iterable, Iterator
from copy import deepcopy
from itertools import chain

from onnx import NodeProto, checker, shape_inference

from afe_onnx.errors import first_line
from afe_onnx.ir.graph import Graph, subgraphs, with_subgraphs
from afe_onnx.ir.model import Model
from afe_onnx.ir.rewrite import Rewrite


def fault_in(model: Model, full: bool) -> str | None:
    """What onnx's checker says is wrong with a model, or None."""
    try:
        checker.check_model(model.proto, full_check=full)
    except (
        checker.ValidationError,
        shape_inference.InferenceError,
        ValueError,
        RuntimeError,
    ) as error:
        return first_line(error)
    return None


def new_fault(before: Graph, after: Model, full: bool = False) -> str | None:
    """What the checker says is wrong with `after`, or None if it rejects `before` as well."""
    fault = fault_in(after, full)
    return fault if fault and not fault_in(Rewrite(before).finish(), full) else None


def fault_in_new_nodes(rewrite: Rewrite, after: Model) -> str | None:
    """As `new_fault`, for each form of node that a Rewrite has made. That takes next to no time."""
    edits, before = rewrite.edits, rewrite.graph.model
    fault = _fault_in_nodes(chain(*edits.inserted.values(), *edits.replaced.values()), after)
    return fault if fault and not _fault_in_nodes(before.proto.graph.node, before) else None


def _fault_in_nodes(nodes: Iterable[NodeProto], model: Model) -> str | None:
    proto = model.unpacked[0]
    context = checker.C.CheckerContext()
    context.ir_version = proto.ir_version
    context.opset_imports = {
        "" if opset.domain == "ai.onnx" else opset.domain: opset.version
        for opset in proto.opset_import
    }
    try:
        for node in _one_of_each_form(nodes):
            checker.check_node(node, context)
    except checker.ValidationError as error:
        return first_line(error)
    return None


def _one_of_each_form(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """A node with subgraphs cannot be checked alone, so their nodes stand for it."""
    seen: set[object] = set()
    for node in nodes:
        form = node.op_type, node.domain, len(node.input), len(node.output), len(node.attribute)
        if form in seen:
            continue
        if bodies := list(subgraphs(node)):
            yield from _one_of_each_form(inner for body in bodies for inner in body.node)
        else:
            seen.add(form)
            yield node


def mend_declared_shapes(model: Model) -> None:
    """Drop the declared shapes that inference may contradict, as onnxruntime overlooks them.

    The main graph's outputs need a shape, and keep theirs wherever the inferred one agrees.
    """
    declared = [deepcopy(info.type) for info in model.proto.graph.output]
    for graph in with_subgraphs(model.proto.graph):
        for info in chain(graph.value_info, graph.output):
            if info.type.HasField("tensor_type"):
                info.type.tensor_type.ClearField("shape")
    inferred = shape_inference.infer_shapes(model.proto).graph.output
    for info, old, new in zip(model.proto.graph.output, declared, inferred, strict=True):
        one, other = ([d.dim_value for d in t.tensor_type.shape.dim] for t in (old, new.type))
        agrees = len(one) == len(other) and all(
            a == b or not a * b for a, b in zip(one, other, strict=True)
        )
        info.type.CopyFrom(
            old if agrees or not new.type.tensor_type.HasField("shape") else new.type
        )

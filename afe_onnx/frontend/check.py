"""Check an output with onnx's checker, but blame it only if its input passed the same check."""

from collections.abc import Iterator
from copy import deepcopy
from itertools import chain

from onnx import GraphProto, checker, shape_inference

from afe_onnx.errors import first_line
from afe_onnx.ir.graph import Graph, subgraphs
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


def mend_declared_shapes(model: Model) -> None:
    """Drop the declared shapes that inference may contradict, as onnxruntime overlooks them.

    The main graph's outputs need a shape, and keep theirs wherever the inferred one agrees.
    """
    declared = [deepcopy(info.type) for info in model.proto.graph.output]
    for graph in _with_subgraphs(model.proto.graph):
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


def _with_subgraphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for body in (body for node in graph.node for body in subgraphs(node)):
        yield from _with_subgraphs(body)

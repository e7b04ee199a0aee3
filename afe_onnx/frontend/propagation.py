"""Carry shapes and constant values through a graph, each helping to find the other."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
from onnx import TensorProto, ValueInfoProto
from onnx.shape_inference import InferenceError

from afe_onnx.errors import first_line
from afe_onnx.frontend.lone_node import Form
from afe_onnx.frontend.real_sizes import may_differ
from afe_onnx.frontend.values import Values, measured
from afe_onnx.ir.graph import ABSENT, SHAPE_READERS, Graph, Node, Scope, Tensor
from afe_onnx.ir.types import element_of, tensor_type
from afe_onnx.ir.weight import ArrayWeight

_TABLE = 1 << 22  # values; the mask of 2,048 tokens is the largest table that is stored
_LARGEST_RUN = 1 << 26  # values of an input
_OPEN = -1  # stands for an unknown dimension in a Shape's result


class Propagation:
    """One pass over the nodes. `symbols` gives the sizes of the model's named dimensions."""

    def __init__(self, graph: Graph, given: Mapping[Tensor, Form], symbols: Mapping[str, int]):
        self.graph, self.symbols = graph, symbols
        self.values = Values(graph, _TABLE)
        self.forms: dict[Tensor, Form] = dict(given)
        self.computed: list[Node] = []
        self.branches: dict[Node, Scope] = {}  # of the Ifs whose condition is known
        self.faults: list[tuple[Node, str]] = []  # nodes that are sure to fail, if they are needed
        self.resized: list[Node] = []  # whose real sizes are not those that onnx infers
        self._infos = {t: info for scope in graph.scopes for t, info in _declarations(scope)}
        self._scope(graph.main, is_sure=True)

    def form(self, tensor: Tensor) -> Form:
        """What is known of a tensor's type and shape."""
        if value := self.values.of(tensor):
            return Form.of(value)
        return self.forms.get(tensor) or Form(tensor.type)

    def _declared(self, tensor: Tensor) -> Form:
        info = self._infos.get(tensor)
        if info is None or not info.type.tensor_type.HasField("shape"):
            return Form(tensor.type)
        dims = zip(
            Form.declared(info.type).shape or (), info.type.tensor_type.shape.dim, strict=True
        )
        return Form(tensor.type, tuple(self.symbols.get(d.dim_param, size) for size, d in dims))

    def _scope(self, scope: Scope, is_sure: bool) -> None:
        for tensor in scope.inputs:
            self.forms.setdefault(tensor, self._declared(tensor))
        for tensor, sparse in zip(scope.sparse, scope.proto.sparse_initializer, strict=True):
            self.forms[tensor] = Form(tensor.type, tuple(sparse.dims))
        for node in scope.nodes:
            if node.output.weight:
                continue
            if node.bodies:
                forms = self._of_bodies(node, is_sure)
            elif node in self.graph.holders:
                forms = [self.form(node.inputs[0])]
            elif self._measure(node) or self.values.compute(node):
                self.computed.append(node)
                continue
            else:
                forms = self._infer(node, is_sure)
            for tensor, form in zip(node.outputs, forms, strict=True):
                # Exporters leave stale shapes behind, so a declared one is the last resort.
                self.forms[tensor] = form if form.shape is not None else self._declared(tensor)

    def _infer(self, node: Node, is_sure: bool) -> list[Form]:
        inputs = [self.form(tensor) for tensor in node.inputs]
        try:
            forms = self.values.lone.forms(node, inputs, list(map(self.values.of, node.inputs)))
            if node.op == "Reshape":
                _check_sizes(inputs[0].dims, forms[0].dims)
            return self._as_run(node, inputs, forms) if may_differ(node) else forms
        except InferenceError as error:
            # onnx 1.16 may stumble over an input that is left out.
            if is_sure and ABSENT not in node.inputs and self._takes_other_sizes(node, inputs):
                self.faults.append((node, first_line(error).rpartition("Error] ")[2]))
            return [Form(tensor.type) for tensor in node.outputs]

    def _as_run(self, node: Node, inputs: list[Form], inferred: list[Form]) -> list[Form]:
        """The forms that onnxruntime gives a node's results, found by running it on zeros."""
        values = [self.values.of(tensor) for tensor in node.inputs]
        if not inputs[0].dims or not inferred[0].dims or math.prod(inputs[0].dims) > _LARGEST_RUN:
            return inferred
        values[0] = ArrayWeight(element_of(inputs[0].type), np.zeros(inputs[0].dims, np.float32))
        results = self.values.try_to_run(node, inputs, values)
        if not results or results[0].shape == inferred[0].dims:
            return inferred
        self.resized.append(node)
        return [Form(form.type, results[0].shape) for form in inferred]

    def _takes_other_sizes(self, node: Node, inputs: list[Form]) -> bool:
        """Whether a node would accept inputs of these ranks, so that their sizes are at fault.

        If it would not, onnx is only stricter than the runtime that the model was made for.
        """
        ranks = [Form(form.type, form.shape and (None,) * len(form.shape)) for form in inputs]
        try:
            self.values.lone.forms(node, ranks, list(map(self.values.of, node.inputs)))
        except InferenceError:
            return False
        return True

    def _of_bodies(self, node: Node, is_sure: bool) -> list[Form]:
        unknown = [Form(tensor.type) for tensor in node.outputs]
        is_if = node.op == "If" and all(len(b.outputs) == len(unknown) for b in node.bodies)
        condition = self.values.of(node.input(0)) if is_if else None
        has_identity = self.graph.opset >= 16 or all(f.type.startswith("tensor") for f in unknown)
        if condition and condition.size == 1 and has_identity:  # which passes its results on
            names = [a.name for a in node.proto.attribute if a.HasField("g")]
            taken = "then_branch" if condition.array().item() else "else_branch"
            self.branches[node] = body = node.bodies[names.index(taken)]
            self._scope(body, is_sure)
            for inner, outer in zip(body.outputs, node.outputs, strict=True):
                if value := self.values.of(inner):
                    self.values.computed[outer] = value
            return [self.form(tensor) for tensor in body.outputs]
        for body in node.bodies:
            self._scope(body, is_sure=False)
        if not is_if:
            return unknown
        pairs = zip(*(body.outputs for body in node.bodies), strict=True)
        return [_either(self.form(first), self.form(second)) for first, second in pairs]

    def _measure(self, node: Node) -> bool:
        """Compute a Shape or a Size, or pick known dimensions out of a Shape that is not known."""
        value = None
        if node.op in SHAPE_READERS and (dims := self.form(node.inputs[0]).dims) is not None:
            value = measured(node, dims)
        elif node.op in ("Gather", "Slice") and not self.values.of(node.inputs[0]):
            value = self._picked(node)
        if value and node.output is not ABSENT:
            self.values.computed[node.output] = value
        return value is not None

    def _picked(self, node: Node) -> ArrayWeight | None:
        source = node.inputs[0].producer
        shape = self.form(source.inputs[0]).shape if source and source.op == "Shape" else None
        others = [self.values.of(tensor) for tensor in node.inputs[1:]]
        if not source or not shape or not all(others):
            return None
        values = [measured(source, [_OPEN if dim is None else dim for dim in shape]), *others]
        inputs = [Form(tensor_type(value.element)) for value in values if value]
        results = self.values.try_to_run(node, inputs, values)
        if not results or (results[0] == _OPEN).any():
            return None
        return ArrayWeight(TensorProto.INT64, results[0])


def _declarations(scope: Scope) -> list[tuple[Tensor, ValueInfoProto]]:
    outputs = zip(scope.outputs, scope.proto.output, strict=True)
    return [*scope.declared, *outputs, *zip(scope.inputs, scope.proto.input, strict=True)]


def _check_sizes(old: tuple[int, ...] | None, new: tuple[int, ...] | None) -> None:
    if old is not None and new is not None and math.prod(old) != math.prod(new):
        raise InferenceError(f"it would reshape {list(old)} to {list(new)}")


def _either(first: Form, second: Form) -> Form:
    if first.shape is None or second.shape is None or len(first.shape) != len(second.shape):
        return Form(first.type)
    pairs = zip(first.shape, second.shape, strict=True)
    return Form(first.type, tuple(a if a == b else None for a, b in pairs))

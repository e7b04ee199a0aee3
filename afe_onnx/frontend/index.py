"""Build the Graph of a Model: sort its nodes, type its tensors, and refuse one that cannot run."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx import AttributeProto, GraphProto, TensorProto, helper, shape_inference
from onnx.checker import ValidationError

from afe_onnx.errors import ModelError
from afe_onnx.frontend.mct import find_holders
from afe_onnx.frontend.reader import checked_weight
from afe_onnx.frontend.unfolding import check_unfolded
from afe_onnx.ir.emit import Namer
from afe_onnx.ir.graph import ABSENT, SHAPE_READERS, Graph, Node, Scope, Tensor, ports, subgraphs
from afe_onnx.ir.model import Model
from afe_onnx.ir.storage import wire
from afe_onnx.ir.types import (
    FLOAT32,
    UNKNOWN,
    Signature,
    shapeless_proto,
    signature_of,
    spell,
    tensor_type,
)
from afe_onnx.ir.weight import ArrayWeight

# Put nodes in an order in which they can run.


def sort_nodes(scope: Scope, implicit: dict[Node, list[Tensor]]) -> list[Node]:
    """A scope's nodes in running order, moved as little as possible. Refuses a cycle.

    `implicit` holds the outer tensors that each node's subgraphs read.
    """
    nodes = scope.nodes
    for position, node in enumerate(nodes):
        node.position = position

    def needs(node: Node) -> list[Node]:
        tensors = node.inputs + implicit[node] if node in implicit else node.inputs
        return [t.producer for t in tensors if t.producer and t.scope is scope]

    if all(need.position < node.position for node in nodes for need in needs(node)):
        return nodes

    waiting = [0] * len(nodes)
    followers: list[list[int]] = [[] for _ in nodes]
    for node in nodes:
        for need in needs(node):
            waiting[node.position] += 1
            followers[need.position].append(node.position)
    ready = [position for position, count in enumerate(waiting) if not count]
    ordered = []
    while ready:
        position = heapq.heappop(ready)
        ordered.append(nodes[position])
        for follower in followers[position]:
            waiting[follower] -= 1
            if not waiting[follower]:
                heapq.heappush(ready, follower)
    if len(ordered) == len(nodes):
        return ordered

    node, seen = next(node for node in nodes if waiting[node.position]), set()
    while node not in seen:
        seen.add(node)
        node = next(need for need in needs(node) if waiting[need.position])
    raise ModelError(
        f"the graph has a cycle through {node.name or node.output.name!r}; export the model again"
    )


# Give each tensor its type, leniently: what cannot be known stays unknown, and is left alone.
#
# onnx's own pass stops at the first custom operator, and spends its time on shapes. Here the type
# variables of each schema carry types forward, and backward to the outputs of custom operators.

_RANDOM = ("Random", "Bernoulli", "Multinomial")


def infer_types(graph: Graph) -> None:
    """Set `type` and `is_static` of every tensor in the graph."""
    declared: dict[Tensor, str] = {}
    for scope in graph.scopes:
        for tensor, info in [*scope.declared, *zip(scope.outputs, scope.proto.output, strict=True)]:
            declared[tensor] = spell(info.type) or declared.get(tensor, UNKNOWN)
    for node in graph.nodes:
        _mark_static(node)
    if _forward(graph, declared):
        return
    for node in reversed(graph.nodes):
        _share_types(node)
    _forward(graph, declared)


def _mark_static(node: Node) -> None:
    if node.op not in SHAPE_READERS:
        for tensor in node.inputs:
            if not tensor.is_static:
                return
        if node.bodies or node.op.startswith(_RANDOM):
            return
    for tensor in node.outputs:
        tensor.is_static = True


def _forward(graph: Graph, declared: dict[Tensor, str]) -> bool:
    """Infer types in running order, and return whether all are now known."""
    complete = True
    known: dict[tuple[object, ...], tuple[str, ...]] = {}
    for node in graph.nodes:
        if node.scope.owner and node is node.scope.nodes[0]:
            _cross_ports(node.scope.owner)
        types: tuple[str, ...]
        if weight := node.output.weight or node.output.fill:
            types = (tensor_type(weight.element),)
        elif node in graph.fixed_scales:
            types = (node.inputs[0].type or FLOAT32,)
        elif node.bodies:
            _cross_ports(node)
            types = (UNKNOWN,) * len(node.outputs)
        else:
            key = (node.op, len(node.outputs), *[tensor.type for tensor in node.inputs])
            types = known.get(key) or known.setdefault(key, _from_variables(node))
            if UNKNOWN in types:
                types = _from_attributes(graph, node, types)
        for tensor, inferred in zip(node.outputs, types, strict=False):
            if not tensor.type and tensor is not ABSENT:
                tensor.type = inferred or declared.get(tensor, UNKNOWN)
                complete = complete and bool(tensor.type)
    return complete


def _cross_ports(node: Node) -> None:
    for port in ports(node):
        _agree([*port.fed, *port.targets])


def _agree(tensors: list[Tensor]) -> None:
    known = next((tensor.type for tensor in tensors if tensor.type), UNKNOWN)
    for tensor in tensors:
        if not tensor.type and tensor is not ABSENT:
            tensor.type = known


def _from_variables(node: Node) -> tuple[str, ...]:
    signature = node.signature
    if signature is None:
        return (UNKNOWN,) * len(node.outputs)
    bound = {v: next(iter(types)) for v, types in signature.allowed.items() if len(types) == 1}
    variables = signature.input_variables(len(node.inputs))
    bound.update((v, t.type) for v, t in zip(variables, node.inputs, strict=True) if v and t.type)
    return tuple(bound.get(v, UNKNOWN) for v in signature.output_variables(len(node.outputs)))


def _from_attributes(graph: Graph, node: Node, types: tuple[str, ...]) -> tuple[str, ...]:
    """Ask onnx about one node whose result depends on more than its type variables."""
    if node.op == "Cast":
        return (tensor_type(node.attribute("to", 0)),)
    inputs = [(n, t) for n, t in zip(node.proto.input, node.inputs, strict=True) if n]
    schema = node.signature.schema if node.signature else None
    if schema is None or not all(tensor.type for _, tensor in inputs):
        return types
    try:
        found = shape_inference.infer_node_outputs(
            schema,
            node.proto,
            {name: shapeless_proto(tensor.type) for name, tensor in inputs},
            opset_imports=[helper.make_opsetid("", graph.opset)],
        )
    except (shape_inference.InferenceError, ValidationError, ValueError, RuntimeError):
        return types
    pairs = zip(node.proto.output, types, strict=True)
    return tuple(spell(found[name]) if name in found and not old else old for name, old in pairs)


def _share_types(node: Node) -> None:
    if node.signature is None:
        return
    variables = node.signature.input_variables(len(node.inputs))
    variables += node.signature.output_variables(len(node.outputs))
    sharing: dict[str, list[Tensor]] = {}
    for variable, tensor in zip(variables, node.inputs + node.outputs, strict=True):
        if variable:
            sharing.setdefault(variable, []).append(tensor)
    for tensors in sharing.values():
        _agree(tensors)


# Build the Graph of a Model, and refuse one that cannot run.

_LISTED_CONSTANTS = {
    "value_float": (TensorProto.FLOAT, "f"),
    "value_floats": (TensorProto.FLOAT, "floats"),
    "value_int": (TensorProto.INT64, "i"),
    "value_ints": (TensorProto.INT64, "ints"),
}
_STRING_CONSTANTS = ("value_string", "value_strings")

Names = dict[str, Tensor]


def index_model(model: Model) -> Graph:
    """The Graph of a model, with unique names, sorted nodes, types and fixed scales."""
    check_unfolded(model.proto)
    indexer = _Indexer(model)
    main, _ = indexer.scope(model.proto.graph, None, [])
    if not main.outputs:
        raise ModelError("the graph has no outputs; export the model again")
    nodes = list(_in_running_order(main) if indexer.scopes[1:] else main.nodes)
    for position, node in enumerate(nodes):
        node.position = node.stored_at if position == node.stored_at else position  # one int
    tensors, repeated = _unique_tensor_names(indexer.names)
    _check_text([*(node.name for node in nodes), *tensors])
    renamed = _name_nodes([node for scope in indexer.scopes for node in scope.nodes])
    renamed += (node for t in repeated for node in (t.producer, *t.readers) if node)
    graph = Graph(model, indexer.opsets.get("", 0), indexer.scopes, nodes, tensors)
    graph.renamed_nodes = renamed
    graph.fixed_scales = find_holders(graph)
    infer_types(graph)
    return graph


class _Indexer:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.opsets = {_standard(o.domain): o.version for o in model.proto.opset_import}
        self.operators: dict[tuple[str, str], tuple[str, Signature | None]] = {}
        self.scopes: list[Scope] = []
        self.names: list[Names] = []  # of each scope
        self.node_count = 0

    def scope(
        self, proto: GraphProto, owner: Node | None, outer: list[Names]
    ) -> tuple[Scope, list[Tensor]]:
        """Index a graph or a subgraph. Returns it, and the tensors that it reads from outside."""
        if len(outer) > wire.MAX_NESTING:
            raise wire.too_deep()
        self.node_count += len(proto.node)
        if self.node_count > wire.MAX_NODES:
            raise wire.too_many_nodes()
        scope = Scope(proto, owner)
        self.scopes.append(scope)
        names = self._inputs_and_weights(scope)
        connected = self._add_nodes(scope, names)
        self.names.append(names)
        captured: dict[Tensor, None] = {}

        def connect(node: Node, inputs: list[str]) -> None:
            for index, name in enumerate(inputs):
                tensor = names.get(name)
                if tensor is None:
                    if not name and node is not scope.exit:
                        node.inputs.append(ABSENT)
                        continue
                    tensor = _outer_tensor(name, node, outer)
                    captured[tensor] = None
                node.inputs.append(tensor)
                tensor.uses.append((node, index))

        implicit: dict[Node, list[Tensor]] = {}
        for node in scope.nodes[connected:]:
            connect(node, node.proto.input[:])
            _check_operands(node)
            if node.signature is None or node.signature.has_subgraphs:
                for subgraph in subgraphs(node.proto):
                    body, taken = self.scope(subgraph, node, [names, *outer])
                    node.bodies += (body,)
                    implicit.setdefault(node, []).extend(taken)
                    captured.update((t, None) for t in taken if t.scope is not scope)
        connect(scope.exit, [info.name for info in proto.output])
        if connected < len(scope.nodes):
            scope.nodes = sort_nodes(scope, implicit)
        scope.declared = [(names[i.name], i) for i in proto.value_info if i.name in names]
        return scope, list(captured)

    def _inputs_and_weights(self, scope: Scope) -> Names:
        proto = scope.proto
        names: Names = {}
        for info in proto.input:
            scope.inputs.append(_define(Tensor(info.name, scope, type=spell(info.type)), names))
        listed = dict(names)
        # Old exporters list every weight as an input, and those still count as constants. If only
        # some weights are listed, they are defaults that a caller may override.
        lists_all_weights = self.model.proto.ir_version < 4 or (
            len(proto.initializer) > 1 and all(t.name in listed for t in proto.initializer)
        )
        for stored in proto.initializer:
            weight = checked_weight(self.model, stored)
            given = listed.pop(stored.name, None)
            tensor = given or _define(Tensor(stored.name, scope), names)
            tensor.type = tensor_type(weight.element)
            if lists_all_weights or not given:
                tensor.weight, tensor.is_static = weight, True
            scope.initializers.append(tensor)
        for sparse in proto.sparse_initializer:
            name = sparse.values.name
            tensor = listed.pop(name) if name in listed else _define(Tensor(name, scope), names)
            tensor.type = tensor_type(checked_weight(self.model, sparse.values).element)
            tensor.is_static = True
            scope.sparse.append(tensor)
        return names

    def _add_nodes(self, scope: Scope, names: Names) -> int:
        """Create a scope's nodes and their outputs. Returns how many have their inputs as well.

        Those are the first nodes, up to one that has subgraphs or reads a name not yet defined
        here. In most models that is all of them, which saves a second pass and the sorting.
        """
        connected = 0
        for index, proto in enumerate(scope.stored_nodes):
            key = proto.op_type, proto.domain
            op, signature = self.operators.get(key) or self._operator(*key)
            node = Node(proto.name, op, index, scope, signature, [], [])
            is_next = connected == index and signature and not signature.has_subgraphs
            is_connected = is_next and _connect_if_defined(node, proto.input[:], names)
            scope.nodes.append(node)
            if len(outputs := proto.output[:]) == 1 and outputs[0]:  # most nodes, and in less room
                node.output = _define(Tensor(outputs[0], scope, node), names)
                node.outputs = [node.output]
            elif outputs:
                node.outputs = [
                    _define(Tensor(n, scope, node), names) if n else ABSENT for n in outputs
                ]
                node.output = node.outputs[0]
            if op in ("Constant", "ConstantOfShape") and node.output is not ABSENT:
                self._read_constant(node)
            if is_connected:
                _check_operands(node)
                connected += 1
        return connected

    def _operator(self, op_type: str, written_domain: str) -> tuple[str, Signature | None]:
        domain = _standard(written_domain)
        if not op_type or not isinstance(op_type, str) or not isinstance(domain, str):
            raise ModelError("a node has no readable operator type; export the model again")
        if not domain and domain not in self.opsets:
            raise ModelError("the model does not say which opset it uses; export it again")
        signature = signature_of(op_type, domain, self.opsets.get(domain, 1))
        # Without a schema, a name such as "Gelu" promises nothing: keep rules from matching it.
        is_standard = signature and signature.schema and not domain
        op = op_type if is_standard else f"{domain or 'ai.onnx'}.{op_type}"
        self.operators[op_type, written_domain] = op, signature
        return op, signature

    def _read_constant(self, node: Node) -> None:
        for attribute in node.proto.attribute or [AttributeProto()]:
            if attribute.name == "sparse_value":
                node.output.fill = checked_weight(self.model, attribute.sparse_tensor.values)
            elif attribute.name == "value" and node.op == "ConstantOfShape":
                node.output.fill = checked_weight(self.model, attribute.t)
            elif attribute.name == "value":
                node.output.weight = checked_weight(self.model, attribute.t)
            elif attribute.name in _LISTED_CONSTANTS:
                element, field = _LISTED_CONSTANTS[attribute.name]
                node.output.weight = ArrayWeight(element, np.array(getattr(attribute, field)))
            elif node.op == "Constant" and attribute.name not in _STRING_CONSTANTS:
                raise ModelError(
                    f"{_described(node)} has no readable value; export the model again"
                )


def _standard(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def _define(tensor: Tensor, names: Names) -> Tensor:
    if not tensor.name:
        raise ModelError("an input or a weight has no name; export the model again")
    if names.setdefault(tensor.name, tensor) is not tensor:
        raise ModelError(f"tensor {tensor.name!r} has two producers; export the model again")
    return tensor


def _connect_if_defined(node: Node, inputs: list[Any], names: Names) -> bool:
    """Give a node its inputs, and return True, if `names` has them all."""
    for index, name in enumerate(inputs):  # a list that is filled in place has no spare room
        inputs[index] = names.get(name) if name else ABSENT
    if not all(inputs):
        return False
    node.inputs = inputs
    for index, tensor in enumerate(inputs):
        if tensor.uses:
            tensor.uses.append((node, index))
        elif tensor is not ABSENT:
            tensor.uses = [(node, index)]
    return True


def _outer_tensor(name: str, reader: Node, outer: list[Names]) -> Tensor:
    for names in outer:
        if name in names:
            return names[name]
    who = "the graph returns" if reader is reader.scope.exit else f"{_described(reader)} reads"
    raise ModelError(f"{who} {name!r}, which nothing produces; export the model again")


def _check_operands(node: Node) -> None:
    signature = node.signature
    if signature and (
        len(node.inputs) not in signature.input_counts
        or len(node.outputs) not in signature.output_counts
        or (ABSENT in node.inputs and any(node.input(i) is ABSENT for i in signature.required))
    ):
        raise ModelError(
            f"{_described(node)} has too few or too many inputs or outputs for the model's opset;"
            " export the model again"
        )


def _described(node: Node) -> str:
    return f"node {node.name!r} ({node.op})" if node.name else f"a {node.op} node"


def _in_running_order(scope: Scope) -> Iterator[Node]:
    for node in scope.nodes:
        for body in node.bodies:
            yield from _in_running_order(body)
        yield node


def _check_text(names: list[str]) -> None:
    if bytes in set(map(type, names)):  # protobuf hands out bytes where decoding fails
        name = next(name for name in names if not isinstance(name, str))
        raise ModelError(f"the name {name!r} is not UTF-8; export the model again")


def _unique_tensor_names(scopes: list[Names]) -> tuple[Names, list[Tensor]]:
    """All tensors by name, and those that got a new name because a subgraph repeated theirs.

    The first tensor of a name keeps it, so those of the main graph are never renamed.
    """
    names = scopes[0]
    tensors = (tensor for scope in scopes[1:] for tensor in scope.values())
    repeated = [tensor for tensor in tensors if names.setdefault(tensor.name, tensor) is not tensor]
    namer = Namer(names if repeated else ())
    for tensor in repeated:
        tensor.name = namer.fresh(tensor.name)
        names[tensor.name] = tensor
    return names, repeated


def _name_nodes(nodes: list[Node]) -> list[Node]:
    """Give a new name to each node whose own is missing or repeated, and return those nodes."""
    first: dict[str, Node] = {}
    unnamed = [n for n in nodes if not n.name or first.setdefault(n.name, n) is not n]
    namer = Namer(first if unnamed else ())
    for node in unnamed:
        node.name = namer.fresh(node.name or f"{node.proto.op_type}_{node.output.name}")
    return unnamed

"""Make each weight a plain stored tensor that its readers see directly, and store it once."""

from __future__ import annotations

import math
from functools import partial
from itertools import chain

import numpy as np

from afe_onnx.analysis.linear import LARGE_SIZE, WEIGHT_USES
from afe_onnx.analysis.ops import row_of
from afe_onnx.analysis.walks import is_float, origin, reach, reads
from afe_onnx.errors import ModelError
from afe_onnx.frontend.rebuild import rebuilt
from afe_onnx.ir.constants import view_of
from afe_onnx.ir.graph import Graph, Node, Tensor
from afe_onnx.ir.ports import Port, is_enterable, ports
from afe_onnx.ir.rewrite import Rewrite
from afe_onnx.ir.weight import Array, ComputedWeight, Weight, dtype_of

_HEAD = 64  # values that tell most weights apart


def with_sparse_weights_dense(graph: Graph) -> Graph:
    """Store a layer's sparse weight whole, unless even 8 bits would then take more room."""
    rewrite = Rewrite(graph)
    stored = (
        pair
        for s in graph.scopes
        for pair in zip(s.sparse, s.proto.sparse_initializer, strict=True)
    )
    constants = (
        (n.output, n.attribute("sparse_value")) for n in graph.nodes_of("Constant") if n.output.fill
    )
    for tensor, sparse in chain(stored, constants):
        values, indices = map(graph.model.weight_in, (sparse.values, sparse.indices))
        uses = reads(tensor, lambda node: node.op in ("Identity", "Transpose"))
        is_weight = any(index in row_of(node.op).indices(*WEIGHT_USES) for node, index in uses)
        shape, is_fed = tuple(sparse.dims), tensor in tensor.scope.inputs
        if (
            is_weight
            and not is_fed
            and math.prod(shape) <= max(values.nbytes + indices.nbytes, LARGE_SIZE)
        ):
            dense = ComputedWeight(
                values.element, shape, partial(_dense, tensor, values, indices, shape)
            )
            rewrite.redirect(
                tensor, rewrite.add_weight(f"{tensor.name}_dense", dense, tensor.scope)
            )
    return rebuilt(rewrite) if rewrite.edits.rewired else graph


def _dense(tensor: Tensor, values: Weight, indices: Weight, shape: tuple[int, ...]) -> Array:
    dense, places = np.zeros(shape, dtype_of(values.element)), indices.array()
    try:
        flat = np.ravel_multi_index(tuple(places.T), shape) if places.ndim == 2 else places
        dense.reshape(-1)[flat] = values.array()
    except (IndexError, ValueError, TypeError) as error:
        raise ModelError(
            f"the sparse tensor {tensor.name!r} has wrong indices; export the model again"
        ) from error
    return dense


def with_carried_weights_hoisted(graph: Graph) -> Graph:
    """Let a loop's body read a weight directly, where it hands that state on unchanged."""
    rewrite = Rewrite(graph)
    for node in graph.nodes_of("Loop", "Scan"):
        constant = [port for port in ports(node) if _is_constant(graph, port)]
        for port in constant[: len(node.outputs) - 1]:  # a node needs a result
            for target in port.targets:
                rewrite.redirect(target, port.fed[0].name)
            for copy in reach(port.targets[0].readers, _copies):
                if copy.op == "Identity":
                    rewrite.bypass(copy)
            rewrite.drop_port(port)
    # An inner loop's weight is a constant only once the outer loop's is.
    return with_carried_weights_hoisted(rebuilt(rewrite)) if rewrite.edits.dropped else graph


def _is_constant(graph: Graph, port: Port) -> bool:
    view = view_of(graph, port.fed[0])
    is_matrix = view is not None and view.rank > 1 and is_float(view.tensor)
    return is_matrix and len(port.targets) == 2 and _unchanged(port.fed[1]) is port.targets[0]


def _copies(node: Node) -> list[Node]:
    return node.output.readers if node.op == "Identity" else []


def _unchanged(tensor: Tensor) -> Tensor:
    """The tensor that this one is, through Identity nodes and loops that hand it on."""
    tensor = origin(tensor, lambda node: node.op == "Identity")
    for port in ports(tensor.producer) if tensor.producer else ():
        if port.targets[1:] == [tensor] and _unchanged(port.fed[1]) is port.targets[0]:
            return _unchanged(port.fed[0])
    return tensor


def with_equal_weights_shared(graph: Graph) -> Graph:
    """Store a large weight once where several subgraphs hold a copy, as they do after folding."""
    alike: dict[object, list[tuple[Tensor, Weight]]] = {}
    for tensor in graph.tensors.values() if graph.scopes[1:] else ():
        weight, is_inner = tensor.weight, tensor.scope.owner and is_enterable(tensor.scope)
        if weight and weight.size > LARGE_SIZE and is_inner and is_float(tensor) and tensor.uses:
            key = weight.element, weight.shape, weight.read(0, _HEAD).tobytes()
            alike.setdefault(key, []).append((tensor, weight))
    rewrite = Rewrite(graph)
    for (first, weight), *others in alike.values():
        if twins := [t for t, w in others if t.scope is not first.scope and _are_equal(weight, w)]:
            name = rewrite.add_weight(f"{first.name}_shared", weight)
            for tensor in (first, *twins):
                rewrite.redirect(tensor, name)
    return rebuilt(rewrite) if rewrite.edits.rewired else graph


def _are_equal(one: Weight, other: Weight) -> bool:
    return all(one.read(*span).tobytes() == other.read(*span).tobytes() for span in one.spans())

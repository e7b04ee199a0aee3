"""A thin index over a model: who makes each tensor, who reads it, its type and its scope.

Names are unique across all scopes, and nodes are in an order in which they can run. Only the
frontend changes a Graph; later stages describe their changes to a Rewrite.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from onnx import GraphProto, NodeProto, ValueInfoProto, helper

from afe_onnx.ir.model import Model
from afe_onnx.ir.types import UNKNOWN, Signature, precision_of
from afe_onnx.ir.weight import Ranges, Weight

if TYPE_CHECKING:
    from afe_onnx.ir.fixed_scale import FixedScale

EXIT = "<output>"
SHAPE_READERS = frozenset(("Shape", "Size"))  # their results are static, whatever they read
T = TypeVar("T")


@dataclass(eq=False, slots=True, repr=False)
class Tensor:
    """A value of the graph: an input, a weight or a node's result."""

    name: str
    scope: Scope
    producer: Node | None = None
    type: str = UNKNOWN
    weight: Weight | None = None  # its value, if it is an initializer or a Constant's output
    fill: Weight | None = None  # the values in a ConstantOfShape or a sparse Constant
    is_static: bool = False  # made only of constants and shapes
    uses: list[Operand] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"Tensor({self.name!r})"

    @property
    def readers(self) -> list[Node]:
        """The nodes that read it, once for each of its `uses`."""
        return [node for node, _ in self.uses]

    @property
    def is_activation(self) -> bool:
        """Whether it carries float data that depends on the model's inputs."""
        return not self.is_static and (not self.type or precision_of(self.type) is not None)

    @property
    def is_model_input(self) -> bool:
        """Whether it is an input of the main graph, and not a weight."""
        return self.producer is None and self.scope.owner is None and not self.is_static


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """One operator of the graph, with the Tensors that it reads and makes."""

    name: str
    op: str  # "Conv", or with its domain where it is not a standard operator: "com.acme.Conv"
    stored_at: int  # among the nodes of its scope's protobuf; -1 for a scope's exit
    scope: Scope
    signature: Signature | None
    inputs: list[Tensor]
    outputs: list[Tensor]
    bodies: tuple[Scope, ...] = ()
    position: int = 0  # in Graph.nodes
    output: Tensor = field(init=False)  # the first output, or ABSENT; stored for speed

    def __post_init__(self) -> None:
        self.output = self.outputs[0] if self.outputs else ABSENT

    def __repr__(self) -> str:
        return f"Node({self.name!r})"

    @property
    def proto(self) -> NodeProto:
        """For its attributes; its names may be out of date. Holding each would cost much room."""
        return self.scope.stored_nodes[self.stored_at] if self.stored_at >= 0 else NodeProto()

    def input(self, index: int) -> Tensor:
        """The input of this index, or ABSENT if the node has none there."""
        return self.inputs[index] if index < len(self.inputs) else ABSENT

    def attribute(self, name: str, default: Any = None) -> Any:
        """An attribute's value; `default` if it is missing or of another kind than `default`."""
        for attribute in self.proto.attribute:
            if attribute.name == name and not attribute.ref_attr_name:
                value = helper.get_attribute_value(attribute)
                return value if default is None or type(value) is type(default) else default
        return default


Operand = tuple[Node, int]


@dataclass(eq=False, repr=False)
class Scope:
    """The main graph, or a subgraph of the node `owner`."""

    proto: GraphProto
    owner: Node | None
    inputs: list[Tensor] = field(default_factory=list)
    initializers: list[Tensor] = field(default_factory=list)
    sparse: list[Tensor] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    declared: list[tuple[Tensor, ValueInfoProto]] = field(default_factory=list)

    def __post_init__(self) -> None:
        # The scope's outputs are this node's inputs, so being returned is a use like any other.
        self.exit = Node(EXIT, EXIT, -1, self, None, [], [])
        self.stored_nodes = self.proto.node

    @property
    def outputs(self) -> list[Tensor]:
        """The tensors that it returns."""
        return self.exit.inputs


# An optional operand that is left out. Its scope comes second, since a Scope's exit refers to it.
ABSENT = Tensor("", cast(Scope, None), is_static=True)
ABSENT.scope = Scope(GraphProto(), None)


class FormerNode(NamedTuple):
    """What a promote list needs to know of a node that was folded, replaced or removed."""

    name: str
    op: str
    proto: NodeProto
    heirs: tuple[Node | Tensor, ...]  # what does its work now; nothing, if it is simply gone


@dataclass(eq=False, repr=False)
class Graph:
    """The nodes and tensors of a model, those of its subgraphs included."""

    model: Model
    opset: int
    scopes: list[Scope]  # the main graph comes first
    nodes: list[Node]  # of all scopes; a subgraph's nodes come just before their owner
    tensors: dict[str, Tensor]
    fixed_scales: dict[Node, FixedScale] = field(default_factory=dict)
    aliases: dict[str, list[Node]] = field(default_factory=dict)  # more names that a list may use
    former_nodes: dict[str, FormerNode] = field(default_factory=dict)
    # For the name of each tensor that is gone, the nodes or tensors that do its work now.
    former_tensors: dict[str, tuple[Node | Tensor, ...]] = field(default_factory=dict)
    ranges: Ranges | None = None  # of its float tensors, once samples have been run
    renamed_nodes: Collection[Node] = ()  # their protos hold names that were missing or repeated
    _facts: dict[object, object] = field(default_factory=dict)

    @property
    def main(self) -> Scope:
        """The scope of the main graph."""
        return self.scopes[0]

    @property
    def inputs(self) -> list[Tensor]:
        """The inputs that a caller must feed, which leaves out those that have a default value."""
        defaults = set(self.main.initializers) | set(self.main.sparse)
        return [tensor for tensor in self.main.inputs if tensor not in defaults]

    def nodes_of(self, *ops: str) -> Iterator[Node]:
        """The nodes of these operators, one operator after the other, each in running order."""
        by_op = self.fact(_by_op)
        return chain.from_iterable(by_op.get(op, ()) for op in ops)

    @property
    def brings_scales(self) -> bool:
        """Whether the model states scales of its own, which afe must then leave as they are."""
        return bool(self.fixed_scales)

    @property
    def fixes_activations(self) -> bool:
        """Whether some of those scales are for activations, and not all for weights."""
        return bool(self.fixed_activations)

    @property
    def fixed_activations(self) -> dict[Node, FixedScale]:
        """The fixed scales that are not those of weights."""
        return self.fact(_fixed_activations)

    def fixes_scale(self, node: Node | None) -> bool:
        """Whether a node only rounds its input, by a scale that the model states."""
        return node in self.fixed_scales

    def fact(self, analysis: Callable[..., T], *arguments: object) -> T:
        """`analysis(graph, *arguments)`, computed once however many rules ask."""
        key = (analysis, *arguments)
        if key not in self._facts:
            self._facts.setdefault(key, analysis(self, *arguments))  # all threads get the first
        return cast(T, self._facts[key])

    def forget(self, *analyses: Callable[..., object]) -> None:
        """Free the room of some facts. They are computed again if they are asked for."""
        for analysis in analyses:
            self._facts.pop((analysis,), None)


def nodes_by_name(graph: Graph) -> dict[str, Node]:
    """All nodes by their names. Ask with `graph.fact(nodes_by_name)`."""
    return {node.name: node for node in graph.nodes}


def _fixed_activations(graph: Graph) -> dict[Node, FixedScale]:
    return {node: fixed for node, fixed in graph.fixed_scales.items() if not fixed.of_weight}


def _by_op(graph: Graph) -> dict[str, list[Node]]:
    by_op: dict[str, list[Node]] = {}
    for node in graph.nodes:
        by_op.setdefault(node.op, []).append(node)
    return by_op


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    """The graphs in a node's attributes."""
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        else:
            yield from attribute.graphs


def with_subgraphs(graph: GraphProto) -> Iterator[GraphProto]:
    """A graph, and all that lie inside it."""
    yield graph
    for body in (body for node in graph.node for body in subgraphs(node)):
        yield from with_subgraphs(body)


# How values cross the border of a subgraph. Nothing else needs to know If, Loop or Scan.


class Port(NamedTuple):
    """Operands that feed a value across, and the tensors that receive it. All share one type."""

    sources: list[Operand]
    targets: list[Tensor]

    @property
    def fed(self) -> list[Tensor]:
        """The tensors that its sources read."""
        return [node.inputs[index] for node, index in self.sources]


def ports(node: Node) -> list[Port]:
    """The ports of an If, a Loop or a Scan. Any other node, or a malformed one, has none."""
    if node.op == "If":
        if any(len(body.outputs) != len(node.outputs) for body in node.bodies):
            return []
        return [
            Port([(body.exit, index) for body in node.bodies], [output])
            for index, output in enumerate(node.outputs)
        ]
    if node.op not in ("Loop", "Scan") or len(node.bodies) != 1:
        return []
    (body,) = node.bodies
    # A Loop's inputs start with a count and a condition, and its body's outputs with a condition.
    skip_in, skip_out = (2, 1) if node.op == "Loop" else (0, 0)
    carried = len(node.inputs) - skip_in - node.attribute("num_scan_inputs", 0)
    if (
        len(body.inputs) != len(node.inputs)
        or len(body.outputs) != len(node.outputs) + skip_out
        or not 0 <= carried <= len(node.outputs)
    ):
        return []
    found = [
        Port(
            [(node, skip_in + index), (body.exit, skip_out + index)],
            [body.inputs[skip_in + index], node.outputs[index]],
        )
        for index in range(carried)
    ]
    found += [
        Port([(node, i)], [body.inputs[i]]) for i in range(skip_in + carried, len(body.inputs))
    ]
    return found + [
        Port([(body.exit, skip_out + index)], [node.outputs[index]])
        for index in range(carried, len(node.outputs))
    ]


def is_enterable(scope: Scope) -> bool:
    """Whether values can be carried out of a scope: it lies inside If, Loop and Scan alone."""
    owner = scope.owner
    return owner is None or (bool(ports(owner)) and is_enterable(owner.scope))

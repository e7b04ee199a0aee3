"""What a composite is, and the walks that find its members."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum

from afe_onnx.analysis.walks import source, users
from afe_onnx.ir.graph import Node, Tensor

_MOST_NODES = 32  # twice the longest form that an exporter writes


class Kind(StrEnum):
    """The function that a composite computes."""

    LAYER_NORM = "LayerNorm"
    RMS_NORM = "RMSNorm"
    L2_NORM = "L2Norm"
    GELU = "GELU"
    SILU = "SiLU"
    HARD_SWISH = "HardSwish"
    SOFTMAX = "Softmax"

    @property
    def is_norm(self) -> bool:
        """Whether it divides by the size of a row."""
        return self in (Kind.LAYER_NORM, Kind.RMS_NORM, Kind.L2_NORM)


@dataclass(frozen=True, eq=False)
class Composite:
    """Nodes that compute a function of one tensor. Nothing else reads their inner results.

    Nodes that compute only constants or shapes are never members. `form` is "erf", "tanh" or
    "quick" for a GELU. For a norm it is "standard" if the norm has the usual formula, and
    "variant" if it has a further factor or puts its epsilon elsewhere.
    """

    kind: Kind
    nodes: tuple[Node, ...]  # in running order
    input: Tensor
    form: str = ""
    axes: tuple[int, ...] | None = None  # of a norm or a Softmax; None if they are not spelled out
    epsilon: Tensor | None = None
    gain: Tensor | None = None
    bias: Tensor | None = None
    is_exact: bool = True  # False for an activation whose constants are only near the usual ones

    @property
    def last(self) -> Node:
        """The member that gives the result."""
        return self.nodes[-1]

    @property
    def output(self) -> Tensor:
        """The result."""
        return self.last.output


def enclosed(last: Node, start: Tensor | None = None) -> tuple[tuple[Node, ...], Tensor] | None:
    """The nodes that compute `last` from a single tensor, in running order, and that tensor.

    The tensor is `start` or a Cast of it; without a `start`, it is the nearest one that will do.
    Returns None if there is none, or if another node reads one of the inner results.
    """
    nodes, frontier = [last], set(operands(last))
    while len(frontier) > 1 or (start and start not in map(source, frontier)):
        latest = max(frontier, key=_position, default=None)
        node = latest and latest.producer
        if not node or node.scope is not last.scope or len(nodes) == _MOST_NODES:
            return None
        nodes.append(node)
        frontier = frontier.difference(node.outputs).union(operands(node))
    inner = (reader for node in nodes[1:] for tensor in node.outputs for reader, _ in tensor.uses)
    if not frontier or not all(reader in nodes for reader in inner):
        return None
    return tuple(reversed(nodes)), frontier.pop()


def operands(node: Node) -> list[Tensor]:
    """A node's inputs that depend on the model's inputs."""
    read = node.inputs[: 1 if node.op == "CastLike" else None]
    return [tensor for tensor in read if not _is_constant(tensor)]


def constant_of(node: Node) -> Tensor | None:
    """A node's first input that does not depend on the model's inputs."""
    return next((t for t in node.inputs if t.name and _is_constant(t)), None)


def sole_user(node: Node) -> Node | None:
    """The node that reads a node's result, through any Casts; None unless there is just one."""
    readers = users(node.output)
    return readers[0] if len(readers) == 1 else None


def _is_constant(tensor: Tensor) -> bool:
    """Whether a tensor is static, or only takes its type from one that is not.

    ONNX's own expansions write constants so, as in Sqrt(CastLike(2, x)).
    """
    for op in ("Sqrt", "CastLike"):
        if tensor.producer and tensor.producer.op == op:
            tensor = tensor.producer.inputs[0]
    return tensor.is_static


def _position(tensor: Tensor) -> int:
    return tensor.producer.position if tensor.producer else -1

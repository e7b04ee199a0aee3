"""Which nodes feed which, across subgraphs too. Constants and shapes carry no data here."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from afe_onnx.analysis.walks import reach
from afe_onnx.ir.graph import Graph, Node, Tensor

Passes = Callable[[Node], bool]


class Paths(NamedTuple):
    """The nodes on all paths from some nodes to others."""

    starts: set[Node]
    inner: set[Node]
    ends: set[Node]


class Flow:
    """The edges between the nodes that compute on a model's inputs. Ask with `graph.fact(Flow)`.

    With `loops`, what a body returns also feeds its next iteration. Without, there is no cycle.
    """

    def __init__(self, graph: Graph, loops: bool = False) -> None:
        self._loops = loops
        self.nodes = [node for node in graph.nodes if not all(t.is_static for t in node.outputs)]
        self.feeds: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        self.fed_by: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for tensor in node.outputs:
                for reader in self.readers(tensor):
                    self.feeds[node].append(reader)
                    self.fed_by[reader].append(node)

    def readers(self, tensor: Tensor) -> Iterator[Node]:
        """The nodes that read a tensor's values, inside the bodies that it is passed to as well."""
        pending = [] if tensor.is_static else [tensor]
        seen = set(pending)
        for current in pending:
            for reader, index in current.uses:
                if reader.op == "CastLike" and index == 1:  # which reads only the type
                    continue
                is_returned = reader is reader.scope.exit
                node = reader.scope.owner if is_returned else reader
                if node is None or node not in self.feeds:
                    continue
                yield node
                if node.bodies and (self._loops or not is_returned):
                    passed = [t for body in node.bodies for t in body.inputs if t not in seen]
                    pending += passed
                    seen.update(passed)

    def after(self, starts: Iterable[Node], through: Passes | None = None) -> set[Node]:
        """The nodes that these feed. The walk goes on past each node that `through` accepts."""
        return _reached(self.feeds, starts, through)

    def before(self, ends: Iterable[Node], through: Passes | None = None) -> set[Node]:
        """The nodes that feed these. The walk goes on past each node that `through` accepts."""
        return _reached(self.fed_by, ends, through)

    def paths(self, starts: set[Node], ends: set[Node], through: Passes) -> Paths:
        """The paths from any of `starts` to any of `ends` whose inner nodes `through` accepts."""
        ahead = self.before(ends, through)
        behind = self.after(starts & ahead, lambda node: node in ahead and through(node))
        return Paths(starts & ahead, set(filter(through, ahead & behind)), ends & behind)


def _reached(
    edges: Mapping[Node, list[Node]], starts: Iterable[Node], through: Passes | None
) -> set[Node]:
    firsts = (node for start in starts for node in edges.get(start, ()))
    return set(reach(firsts, lambda n: edges.get(n, ()) if through is None or through(n) else ()))

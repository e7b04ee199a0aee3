"""The weights of an MCT export keep the grids of their holders."""

from __future__ import annotations

from collections.abc import Iterator

from afe_onnx.analysis.walks import origin, reads
from afe_onnx.ir.constants import view_of
from afe_onnx.ir.graph import Graph, Node, Tensor
from afe_onnx.ir.plan import Place, Plan, Rank
from afe_onnx.ir.precision import Precision

_VIEWS = ("Identity", "Transpose")


def weight_holder(graph: Graph, tensor: Tensor) -> Node | None:
    """The holder that a weight comes through, behind any Identity or Transpose; or None."""
    node = origin(tensor, lambda node: node.op in _VIEWS).producer if tensor.is_static else None
    return node if node in graph.holders else None


def held_weights(plan: Plan) -> Iterator[tuple[Place, Precision]]:
    """Each place where a holder's weight is rounded, and to what precision.

    That is at every reader, unless the list makes that reader float.
    """
    graph = plan.graph
    for node, holder in graph.holders.items():
        if not holder.holds_weight:
            continue
        if view_of(graph, node.output) is None or graph.main.exit in node.output.readers:
            yield node.output, holder.precision
            continue
        for operand in reads(node.output, lambda n: n.op in _VIEWS and view_of(graph, n.output)):
            choice = plan.nodes.get(operand[0])
            is_float = choice and not choice.precision.has_grid and choice.rank is Rank.USER
            if not is_float and operand not in plan.operands:
                yield operand, holder.precision

"""How values cross the border of a subgraph. Nothing else needs to know If, Loop or Scan."""

from typing import NamedTuple

from afe_onnx.ir.graph import Node, Operand, Scope, Tensor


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

"""Write an Einsum of two operands as a MatMul between layout operators."""

from __future__ import annotations

import math

from onnx import helper

from afe_onnx.analysis.shapes import shapes
from afe_onnx.ir.builder import Builder
from afe_onnx.ir.graph import Node
from afe_onnx.ir.rewrite import Rewrite


def expand_einsum(rewrite: Rewrite, node: Node) -> None:
    """It stays as it is unless its shapes are fixed and it is a plain, batched product."""
    known = rewrite.graph.fact(shapes)
    dims = [known.get(tensor) or (None,) for tensor in (*node.inputs, node.output)]
    given, arrow, result = node.attribute("equation", b"").decode().replace(" ", "").partition("->")
    written = [*given.split(","), result]
    if not arrow or len(written) != 3 or len(dims) != 3:
        return
    terms = [_spelled(term, len(shape)) for term, shape in zip(written, dims, strict=True)]
    pairs = {
        pair
        for term, shape in zip(terms, dims, strict=True)
        for pair in zip(term, shape, strict=False)
    }
    size = {axis: length for axis, length in pairs if length}
    is_summed_alone = any(sum(axis in term for term in terms) == 1 for axis in size)
    if len(size) != len(pairs) or is_summed_alone or any(len({*t}) < len(t) for t in terms):
        return
    first, second, result = terms
    batch = [axis for axis in result if axis in first and axis in second]
    rows, columns = ([a for a in result if a not in other] for other in (second, first))
    summed = [axis for axis in first if axis not in result]
    build = Builder(rewrite, node)

    def matrices(index: int, *groups: list[str]) -> str:
        order = [terms[index].index(axis) for group in (batch, *groups) for axis in group]
        moved = build.add("Transpose", node.inputs[index].name, perm=order)
        lengths = [math.prod(map(size.__getitem__, group)) for group in (batch, *groups)]
        return build.add("Reshape", moved, build.integers(lengths[not batch :]))

    product = build.add("MatMul", matrices(0, rows, summed), matrices(1, summed, columns))
    build.nodes[-1].name = node.name  # so that a list's line means the product
    made = batch + rows + columns
    apart = build.add("Reshape", product, build.integers([size[axis] for axis in made]))
    name, order = rewrite.fresh_node_name(f"{node.name}_result"), list(map(made.index, result))
    build.append(helper.make_node("Transpose", [apart], [node.output.name], name, perm=order))


def _spelled(term: str, rank: int) -> str:
    """The term with a digit for each axis that an ellipsis stands for, counted from the last."""
    return term.replace("...", "9876543210"[10 - (rank - len(term) + 3) :])

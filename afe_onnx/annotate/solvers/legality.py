"""Which operands of a node change type together, and whether its schema lets them."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from afe_onnx.ir.graph import Node
from afe_onnx.ir.precision import Precision
from afe_onnx.ir.types import Signature, precision_of, with_precision

# Their float operands are scales or bit patterns, or must match tensors in their attributes.
_UNTOUCHED = (
    "ai.onnx.ml.",
    "BitCast",
    "DequantizeLinear",
    "DynamicQuantizeLinear",
    "QLinear",
    "QuantizeLinear",
)


class Binding(NamedTuple):
    """The operands that take the node's precision. The others keep their types."""

    current: Precision
    inputs: frozenset[int]
    outputs: frozenset[int]
    obstacle: str | None = None  # why the precision cannot change


def type_attribute(node: Node) -> str | None:
    """The attribute that names the type of a node's result."""
    return _type_attribute(node.signature) if node.signature else None


@cache
def _type_attribute(signature: Signature) -> str | None:
    names = ("to", "dtype", "output_datatype")
    return next((name for name in names if name in signature.attributes), None)


def binding(node: Node, low: Precision, opset: int) -> Binding | None:
    """Which of a node's operands follow its precision; None if none is float32 or `low`."""
    types = [tensor.type for tensor in node.inputs + node.outputs]
    found = enumerate(map(precision_of, types))
    choices = (low, Precision.FLOAT32)
    precisions = {index: p for index, p in found if p and p in choices}
    if not precisions:
        return None
    count = len(node.inputs)
    main = next((index for index in precisions if index >= count), next(iter(precisions)))
    current = precisions[main]
    followers = [index for index, precision in precisions.items() if precision is current]
    obstacle = None
    if node.op.startswith(_UNTOUCHED) or node.bodies:
        obstacle = f"{node.op} keeps its types"
    elif node.signature:
        other = low if current is Precision.FLOAT32 else Precision.FLOAT32
        followers = _followers(node, node.signature, types, followers, main, other)
        if not followers:
            followers, obstacle = [main], f"{node.op} has no {other} form at opset {opset}"
    inputs = frozenset(index for index in followers if index < count)
    outputs = frozenset(index - count for index in followers if index >= count)
    return Binding(current, inputs, outputs, obstacle)


def _followers(
    node: Node,
    signature: Signature,
    types: list[str],
    floats: list[int],
    main: int,
    other: Precision,
) -> list[int]:
    """The operands that change type with `main`, numbered through the inputs and then outputs.

    The list is empty if the schema does not allow the change.
    """
    count = len(node.inputs)
    variables = signature.input_variables(count) + signature.output_variables(len(node.outputs))
    groups: dict[str, list[int]] = {}
    for index in floats:
        groups.setdefault(variables[index], []).append(index)

    def are_legal(indices: list[int]) -> bool:
        kinds = {(types[index], variables[index]) for index in indices}  # a Concat may have many
        return all(with_precision(t, other) in signature.allowed[name] for t, name in kinds)

    is_fused = signature.schema is None
    if is_fused and ("" in groups or any(t.name and not t.type for t in node.outputs)):
        return []  # the installed onnxruntime does not say what would change with it
    if not all(spelling.startswith("tensor") for spelling in {types[index] for index in floats}):
        # A sequence and its items have two type variables, but one element type.
        is_settable = floats[0] < count + bool(type_attribute(node))
        return floats if is_settable and are_legal(floats) else []
    followers = []
    for variable, group in groups.items():
        is_main = variable == variables[main]
        legal = are_legal(group)
        if group[0] >= count:  # no input decides this result's type
            if not is_main and ("stash_type" in signature.attributes or (is_fused and not legal)):
                continue  # a norm's statistics
            if not (legal and (is_fused or type_attribute(node) or node.op.startswith("Constant"))):
                return []
        elif is_main and not legal:
            return []
        elif not is_main and (not legal or signature.settings.issuperset(group)):
            continue
        followers += group
    unknown = (i for i, t in enumerate(node.inputs + node.outputs) if t.name and not t.type)
    return [] if any(variables[index] in groups for index in unknown) else followers

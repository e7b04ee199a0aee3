"""The changes that a Rewrite has collected, for the Emitter to apply."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from onnx import AttributeProto, NodeProto

from afe_onnx.ir.graph import Node, Scope, Tensor
from afe_onnx.ir.model import Model
from afe_onnx.ir.weight import Weight


@dataclass
class Edits:
    """Plain data: Rewrite's methods say what each field means."""

    stored: Model  # the input's weights, and those that new attributes point to
    rewired: dict[Node, dict[int, str]] = field(default_factory=dict)
    dropped: dict[Node, set[int]] = field(default_factory=dict)  # inputs, which others move up to
    bypassed: set[Node] = field(default_factory=set)
    inserted: dict[Node | Scope, list[NodeProto]] = field(default_factory=dict)
    homes: dict[str, Scope] = field(default_factory=dict)  # of inserted nodes' outputs
    attributes: dict[Node, list[AttributeProto]] = field(default_factory=dict)
    elements: dict[str, int] = field(default_factory=dict)
    weights: dict[Tensor, Weight] = field(default_factory=dict)
    added: dict[Scope, list[tuple[str, Weight]]] = field(default_factory=dict)
    declared: dict[Scope, list[str]] = field(default_factory=dict)
    opsets: dict[str, int | None] = field(default_factory=dict)  # None removes the import
    metadata: dict[str, str] = field(default_factory=dict)
    initializers_as_constants: set[Tensor] = field(default_factory=set)
    replaced: dict[Node, list[NodeProto]] = field(default_factory=dict)  # by nothing, if removed
    inlined: dict[Node, Scope] = field(default_factory=dict)
    outputs: dict[Node, list[str]] = field(default_factory=dict)
    dropped_attributes: dict[Node, set[str]] = field(default_factory=dict)
    shapes: dict[str, Sequence[int | None]] = field(default_factory=dict)
    unlisted: set[Tensor] = field(default_factory=set)  # what ceases to be an input

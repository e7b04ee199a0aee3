"""The layers of an integer target, each of which runs as one kernel."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from afe_onnx.analysis.composites import composites
from afe_onnx.analysis.linear import Linear
from afe_onnx.analysis.masks import masks
from afe_onnx.analysis.operands import signals
from afe_onnx.analysis.ops import OPS, PRODUCTS
from afe_onnx.analysis.walks import origin, reads
from afe_onnx.annotate.solvers.groups import Groups
from afe_onnx.ir.constants import view_of
from afe_onnx.ir.graph import Node, Operand, Scope, Tensor, is_enterable
from afe_onnx.ir.plan import Choice, Limit, Rank, tensor_at
from afe_onnx.ir.precision import Precision
from afe_onnx.ir.types import precision_of
from afe_onnx.ir.weight import Extent
from afe_onnx.targets.kernels import Kernel
from afe_onnx.targets.target import Target

_HUGE_MASK = 5e3  # beside it, even 16 bits leave the scores no fine steps


@dataclass(eq=False)
class Layer:
    """A node and those that are fused into it."""

    nodes: list[Node]
    sites: list[Tensor]  # the tensors that leave it
    limit: Limit | None = None
    operands: list[Operand] = field(default_factory=list)  # that its kernel computes with

    @property
    def head(self) -> Node:
        """Its first node, whose operator selects the kernel."""
        return self.nodes[0]

    @property
    def op(self) -> str:
        """The operator of that node."""
        return self.head.op


class Layers:
    """All layers of a graph in running order, and the connections between them."""

    def __init__(self, groups: Groups, limits: Mapping[Node, Limit]) -> None:
        self.groups, self.graph, self.limits = groups, groups.graph, limits
        self.is_held = self.graph.fixes_activations
        self.by_site: dict[Tensor, Layer] = {}
        self.by_node: dict[Node, Layer] = {}
        self._layers: list[Layer] = []
        shared = groups.limits(limits)
        for node in self.graph.nodes:
            if not groups.target.rounds_activations and not self._has_weight(node):
                continue
            if sites := [site for site in groups.sites.get(node, ()) if self.is_data(site)]:
                if sites[0] not in self.by_site:
                    self._layers.append(Layer([], sites, shared.get(sites[0])))
                    self.by_site.update(dict.fromkeys(sites, self._layers[-1]))
                self.by_node[node] = self.by_site[sites[0]]
                self.by_node[node].nodes.append(node)
        for layer in self._layers:
            layer.operands = self._operands(layer)
        # A composite begins before the layers that make its other inputs; all end in order.
        self._layers.sort(key=lambda layer: layer.nodes[-1].position)

    def __iter__(self) -> Iterator[Layer]:
        return iter(self._layers)

    def _has_weight(self, node: Node) -> bool:
        """A small factor on the left does not count: it is mostly a fixed transform."""
        layers = Linear.all_of(self.graph, node) if node.op in OPS else ()
        return any(layer.slot or layer.is_large or node.op not in PRODUCTS for layer in layers)

    def _operands(self, layer: Layer) -> list[Operand]:
        head = layer.head
        if head in self.groups.ends:
            return []
        composite = self.graph.fact(composites).get(head)
        if composite and composite.last in layer.nodes and len(layer.nodes) > 1:
            return [use for use in composite.input.uses if use[0] in layer.nodes]
        product = self.adder_of(head)
        unrounded = product.sites if product else []
        return [(head, index) for index, tensor in signals(head) if tensor not in unrounded]

    def adder_of(self, node: Node) -> Layer | None:
        """The product whose kernel performs this Add of a skip connection, if there is one."""
        target = self.groups.target
        if node.op != "Add" or self.is_held or not all(t.is_activation for t in node.inputs):
            return None
        for tensor in node.inputs:
            layer = self.by_site.get(tensor)
            is_bare = layer is not None and len(layer.nodes) == len(tensor.uses) == 1
            if layer and is_bare and target.kernel(layer.op, target.lowest).adds_residual:
                return layer
        return None

    @staticmethod
    def is_data(tensor: Tensor) -> bool:
        """Whether it is a float tensor, and so could be rounded."""
        return tensor.type.startswith("tensor") and precision_of(tensor.type) is not None

    def origin(self, tensor: Tensor) -> Tensor:
        """The tensor that this one comes from, through any layout operators."""
        return origin(tensor, self.groups.passes)

    def readers(self, tensor: Tensor) -> list[Operand]:
        """The operands that read a tensor's values, looking through any layout operators."""
        return reads(tensor, self.groups.passes)

    def has_range(self, tensor: Tensor) -> bool:
        """Whether a tensor has a range to make a grid from.

        A float model without samples counts as having all, since its plan then needs no scales.
        """
        if self.graph.fixes_scale(self.origin(tensor).producer):
            return True
        if view_of(self.graph, tensor):
            return True
        if self.graph.ranges is None:
            return not self.graph.brings_scales
        extent = self.graph.ranges.get(tensor.name)
        return extent is not None and extent.finite and not self._is_masked(tensor, extent)

    def _is_masked(self, tensor: Tensor, extent: Extent) -> bool:
        return extent.peak > _HUGE_MASK and tensor in self.graph.fact(masks).masked

    @cached_property
    def _reached(self) -> set[Scope]:
        ranges = self.graph.ranges or {}
        computed = (t for t in self.graph.tensors.values() if t.is_activation and t.name in ranges)
        return {self.graph.main, *(tensor.scope for tensor in computed)}

    def lacks_range(self, layer: Layer) -> str | None:
        """Why the samples keep a layer off integers whoever asks, or None if they do not."""
        target = self.groups.target
        if self.is_held or not target.has_fixed_scales or target.only_stores(layer.head):
            return None
        if (owner := layer.head.scope.owner) and not is_enterable(layer.head.scope):
            is_measured = self.graph.ranges is not None
            return f"afe cannot measure inside {owner.op}" if is_measured else None
        operands, ranges = (
            [tensor_at(operand) for operand in layer.operands],
            self.graph.ranges or {},
        )
        for tensor in (t for t in [*operands, *layer.sites] if not self.has_range(t)):
            if (
                (extent := ranges.get(tensor.name))
                and self._is_masked(tensor, extent)
                and extent.finite
            ):
                return "no grid holds an attention mask beside the scores"
            if extent:
                return "the samples take it to infinity or NaN"
            if layer.head.scope in self._reached:
                return "one of its tensors is empty on the samples"
            return "the samples never reach it"
        extents = (ranges.get(tensor.name) for tensor in operands if tensor.is_activation)
        if any(extent and not extent.peak for extent in extents):
            return "it reads nothing but zeros on the samples"
        return None


# What the layers that read a tensor ask of it.

_SELECTING = ("Gather", "Slice", "Split")  # what they pick may span less than the whole


@dataclass
class Demands:
    """Answers what a tensor's readers need, by the layers' current precisions in `choices`."""

    target: Target
    layers: Layers
    choices: dict[Layer, Choice]

    def kernel(self, layer: Layer | None) -> Kernel | None:
        """A layer's kernel; None if it runs in a float."""
        if layer is None or not (precision := self.choices[layer].precision).has_grid:
            return None
        return self.target.kernel_of(layer.head, precision)

    def widths(self, tensor: Tensor) -> list[Precision]:
        """The precision at which each reader takes a tensor. A fixed scale takes any."""
        graph = self.layers.graph
        kernels = (
            self._reading(use)
            for use in self.layers.readers(tensor)
            if not graph.fixes_scale(use[0])
        )
        return [kernel.inputs if kernel else Precision.FLOAT32 for kernel in kernels]

    def round_alike(self, tensor: Tensor, width: Precision) -> bool:
        """Whether one rounding to this width, ahead of any layout operator, serves all readers."""
        usual = self.target.quantization.activations
        schemes = (
            k.scheme_at(*use) for use in self.layers.readers(tensor) if (k := self._reading(use))
        )
        is_usual = all(scheme == usual for scheme in schemes)
        return set(self.widths(tensor)) == {width} and is_usual and not self._is_picked_from(tensor)

    def raised(self, tensor: Tensor, own: Choice) -> Choice:
        """The precision of a layer's result: `own`, or higher if the list raises all its readers.

        A promoted layer would gain little if its input were first rounded to the lower precision.
        """
        readers = [self.layers.by_node.get(node) for node, _ in self.layers.readers(tensor)]
        requests = [self.choices[layer] for layer in readers if layer]
        if own.rank is Rank.USER or len(requests) < len(readers):
            return own
        least = min(requests, key=lambda choice: choice.precision.bits, default=own)
        is_asked = all(request.rank is Rank.USER for request in requests)
        if not is_asked or least.precision.bits <= own.precision.bits:
            return own
        precision = least.precision.activations if least.precision.has_grid else Precision.FLOAT32
        return least._replace(
            precision=precision, reason="the promote list raises all of its readers"
        )

    def _reading(self, operand: Operand) -> Kernel | None:
        product = self.layers.adder_of(operand[0])
        if product and tensor_at(operand) in product.sites:  # it never leaves that kernel
            return None
        return self.kernel(self.layers.by_node.get(operand[0]))

    def _is_picked_from(self, tensor: Tensor) -> bool:
        moves = [node for node in tensor.readers if self.layers.groups.passes(node)]
        return any(n.op in _SELECTING or self._is_picked_from(n.output) for n in moves)

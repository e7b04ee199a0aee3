"""Choose the precision of each layer for an integer target."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property

from afe_onnx.analysis.composites import composites
from afe_onnx.analysis.linear import LARGE_SIZE, Linear
from afe_onnx.analysis.modulation import modulated_weights
from afe_onnx.analysis.operands import bias_of, signals
from afe_onnx.analysis.ops import BARE_PRODUCTS, INTEGER_PRODUCTS, PRODUCTS
from afe_onnx.analysis.quantized import is_quantized, own_products
from afe_onnx.analysis.walks import is_float
from afe_onnx.annotate.solvers.groups import fused_groups, held_groups
from afe_onnx.annotate.solvers.integers.fixed import FixedWidths
from afe_onnx.annotate.solvers.integers.halves import has_half_rest
from afe_onnx.annotate.solvers.integers.layers import Layer, Layers
from afe_onnx.annotate.solvers.integers.widths import Widths
from afe_onnx.annotate.solvers.resolver import PinResolver, fixed_choices
from afe_onnx.calibrate.transforms.estimate_ranges import EstimatedRanges
from afe_onnx.ir.constants import View, view_of
from afe_onnx.ir.graph import Graph, Node, Tensor
from afe_onnx.ir.plan import Choice, Constraints, Pin, Plan, Rank, Subject, Switch, tensor_at
from afe_onnx.ir.precision import Precision
from afe_onnx.targets.steps import step_of
from afe_onnx.targets.target import Target


class QuantizeSolver:
    """Chooses each layer's precision, and then has `Widths` place the rounding.

    A pin applies to a group of nodes, which is one layer, or all that lie behind one fixed scale.
    """

    def __init__(self, graph: Graph, target: Target, constraints: Constraints) -> None:
        self.graph, self.target, self.constraints = graph, target, constraints
        self.fixed = graph.fixed_activations
        whole = bool(target.quantization.completed.fuses_composites)
        fused = fused_groups(graph, target, self.fixed, set(self._unfused()), whole)
        self.groups = held_groups(graph, target, self.fixed) if self.fixed else fused
        self.all = Layers(fused, constraints.limits)
        self.limits = self.groups.limits(constraints.limits)

    def _unfused(self) -> Iterator[Subject]:
        """The nodes and tensors that must not fuse with the layer ahead of them."""
        # What the target raises stands alone, so that the product ahead of it can stay low.
        for subject, choice in self.constraints.pins:
            if choice.precision is not self.target.lowest and not self.fixed:
                yield subject
        # Some kernels take in a MatMul's bias, but no mask or table.
        if self.target.quantization.completed.fuses_any_add:
            return
        for node in self.graph.nodes_of(*BARE_PRODUCTS):
            if bias_of(self.graph, node) is None:
                yield from (reader for reader in node.output.readers if reader.op == "Add")

    def layers(self) -> list[Node]:
        """One node for each layer that a line of a list could raise."""
        if not self.target.rounds_activations:
            return [layer.head for layer in self.all]
        return self.groups.layers()

    def solve(self, pins: Iterable[Pin]) -> Plan:
        """A plan without scales, under the target's pins and these."""
        plan = Plan(self.graph, self.target.name)
        if is_quantized(self.graph):
            plan.warnings.append("the model is already quantized, and stays as it is")
            return plan
        is_whole, pins = self.target.rounds_activations, list(pins)
        self._add_pins(resolver := self._own_pins.copy(), pins)
        choices, stored = self._choose(resolver)
        named = {t: c for t, c in resolver.winners.items() if t not in self.all.by_site}
        plan.warnings = resolver.warnings()
        widths = FixedWidths if self.graph.brings_scales else Widths
        widths(plan, self.target, self.all, choices, named, stored).settle()
        if is_whole:
            plan.switches = list(dict.fromkeys(self._switches(plan)))
        else:
            self._leave_activations_out(plan)
        is_free = self.target.widens_weights and not self.graph.brings_scales
        if is_free and self.target.quantization.all_weights:
            store_stray_weights(plan, [*self.constraints.pins, *pins])
        if not is_whole:
            plan.warnings += self._about_stored_weights(plan)
        plan.warnings += self._about_unmeasured_products()
        plan.warnings += self._about_estimates(plan)
        if found := Counter(node.op for node in self.graph.nodes_of(*INTEGER_PRODUCTS)):
            names = ", ".join(f"{count} {op}" for op, count in found.items())
            plan.warnings.append(
                f"the model is already quantized ({names}), and those nodes stay as they are;"
                " start from its float original"
            )
        if Precision.FLOAT32 not in self.target.precisions:
            self._leave_floats_out(plan)
        return plan

    @cached_property
    def _own_pins(self) -> PinResolver[Tensor]:
        """Those of the model and the target, with which each list of a search begins."""
        resolver: PinResolver[Tensor] = PinResolver(self.target)
        for node, choice in fixed_choices(self.graph, self.target).items():
            resolver.add([node.output], choice)
        self._add_pins(resolver, self.constraints.pins)
        return resolver

    def _add_pins(self, resolver: PinResolver[Tensor], pins: Iterable[Pin]) -> None:
        is_whole = self.target.rounds_activations
        can_choose = self.all.is_data if is_whole else self.all.by_site.__contains__
        for subject, choice in pins:
            resolver.add(filter(can_choose, self.groups.named_by(subject, choice)), choice)

    def _choose(
        self, resolver: PinResolver[Tensor]
    ) -> tuple[dict[Layer, Choice], dict[Layer, Precision]]:
        """Each layer's precision: its winning pin or its default, within its limits.

        A layer that is not measured computes in float, but its weights can still be stored small.
        """
        choices: dict[Layer, Choice] = {}
        stored: dict[Layer, Precision] = {}
        on_integers: set[Tensor] = set()
        for layer in self.all:
            key, limit = self._key(layer), layer.limit
            if key not in resolver.winners:
                resolver.add([key], self._default(layer, on_integers, choices))
            winner = resolver.winners[key]
            if (fault := self._unmeasured.get(layer)) and not self._is_settled(layer, winner):
                asked = self.target.fit(winner.precision, layer.op)
                extent = (self.graph.ranges or {}).get(layer.sites[0].name)
                is_sound = extent is None or extent.finite
                if asked.has_grid and self.target.quantization.all_weights and is_sound:
                    stored[layer] = self.target.kernel(layer.op, asked).weights
                exact = (
                    self.target.highest if self.target.format.marks_halves else Precision.FLOAT32
                )
                resolver.add([key], Choice(exact, fault, "samples", Rank.SCHEMA))
            if self.fixed:
                limit = self.limits.get(key)
            if limit:
                resolver.restrict(key, limit)
            choices[layer] = choice = resolver.winners[key]
            if step_of(winner.origin).stores_weights and self.target.quantization.all_weights:
                stored[layer] = Precision.INT8
            if choice.precision.has_grid:
                kernel = self.target.kernel_of(layer.head, choice.precision)
                if kernel.result.has_grid and not kernel.float_result:
                    on_integers.update(layer.sites)
        for tensor in list(resolver.winners):
            # A pin on a layout operator, which belongs to no layer.
            if tensor not in self.all.by_site and tensor.producer in self.constraints.limits:
                resolver.restrict(tensor, self.constraints.limits[tensor.producer])
        return choices, stored

    def _is_settled(self, layer: Layer, winner: Choice) -> bool:
        """Whether a pin has put a layer in a float that holds its values, so it needs no grid."""
        if not winner.precision.is_half:
            return winner.rank is Rank.RULE and winner.precision is Precision.FLOAT32
        if winner.rank is Rank.DEFAULT and has_half_rest(self.target):
            return True  # the rules of that float decide
        tensors = (*map(tensor_at, layer.operands), *layer.sites)
        extents = filter(None, ((self.graph.ranges or {}).get(t.name) for t in tensors))
        is_pinned = winner.rank in (Rank.RULE, Rank.USER)
        return is_pinned and all(extent.peak <= winner.precision.largest for extent in extents)

    @cached_property
    def _unmeasured(self) -> dict[Layer, str]:
        return {layer: fault for layer in self.all if (fault := self.all.lacks_range(layer))}

    def _key(self, layer: Layer) -> Tensor:
        """The site that a pin on this layer goes to."""
        named = self.groups.named_by(layer.head, Choice(Precision.FLOAT32, "", rank=Rank.RULE))
        return next(filter(self.all.is_data, named), layer.sites[0])

    def _default(
        self, layer: Layer, on_integers: set[Tensor], choices: dict[Layer, Choice]
    ) -> Choice:
        """The choice for a layer that no pin names."""
        target, node = self.target, layer.head
        table = view_of(self.graph, node.inputs[0]) if node.op == "Gather" else None
        if table and table.weight.size > LARGE_SIZE:
            return Choice(target.lowest, "it reads a large table", "target")
        if target.only_stores(node):
            if not any(weight.is_large for weight in Linear.all_of(self.graph, node)):
                return Choice(
                    target.highest, "it has no integer kernel, and no large weight", "target"
                )
            least = next((p for p in target.ladder if not p.needs_blocks), target.highest)
            return Choice(
                least, f"its weights are stored in {least}; it computes in float", "target"
            )
        product = self.all.adder_of(node)
        if product and choices[product].precision is target.lowest:
            return Choice(target.lowest, f"the {product.op} ahead of it adds its residual")
        follows = node.op in target.operators.follow and node not in self.graph.fact(composites)
        if follows and all(self.all.origin(tensor) in on_integers for _, tensor in signals(node)):
            return Choice(target.lowest, "all of its inputs are integers")
        rest = target.operators.rest or target.highest
        if rest.has_grid:
            return Choice(rest, f"{target.name} runs all other operators in {rest}", "target")
        if not target.rounds_activations:
            return Choice(rest, "it is no matrix product, and no large table", "target")
        return Choice(rest, "it has no integer form, or a float input", "target")

    def _switches(self, plan: Plan) -> Iterator[Switch]:
        for node, own in plan.nodes.items():
            is_stored = own.precision.has_grid and self.target.only_stores(node)
            runs_at = Precision.FLOAT32 if is_stored else own.precision.activations
            for tensor in node.inputs:
                choice = plan.tensors.get(tensor)
                is_inner = choice is None and tensor.producer in plan.nodes
                made = choice.precision if choice else Precision.FLOAT32
                if tensor.is_activation and not is_inner and made is not runs_at:
                    yield Switch(tensor, made, runs_at)

    def _leave_activations_out(self, plan: Plan) -> None:
        """For a target that quantizes only weights, reduce the plan to those and their readers."""
        plan.nodes = {n: choice for n, choice in plan.nodes.items() if n in self.all.by_node}
        plan.tensors = {t: choice for t, choice in plan.tensors.items() if t.is_static}

    def _about_stored_weights(self, plan: Plan) -> list[str]:
        if packed := sum(1 for _ in self.graph.nodes_of("com.microsoft.MatMulNBits")):
            return [f"the model's {packed} MatMulNBits nodes stay as they are"]
        if plan.nodes or plan.operands:
            return []
        if any(node.output.is_static for node in self.graph.nodes_of("DequantizeLinear")):
            return ["the model's weights are integers already, and keep their values"]
        return ["no product or table has a stored weight, so nothing is quantized"]

    def _leave_floats_out(self, plan: Plan) -> None:
        """For a target without float32, remove float32 nodes from the plan, and warn of them."""
        floats = [n for n, choice in plan.nodes.items() if choice.precision is Precision.FLOAT32]
        layers = self.all.by_node
        if computing := [node for node in floats if node in layers and layers[node].operands]:
            plan.warnings.append(
                f"{self.target.name} has no float32, but {computing[0].name!r} is not rounded:"
                f" {plan.nodes[computing[0]].reason} ({len(computing)} in all)"
            )
        for node in floats:
            del plan.nodes[node]

    def _about_estimates(self, plan: Plan) -> list[str]:
        if not isinstance(self.graph.ranges, EstimatedRanges):
            return []
        uncovered = (t for t in plan.held if not self.graph.fixes_scale(t.producer))
        estimated = [tensor for tensor in uncovered if tensor in self.all.by_site]
        if not estimated:
            return []
        return [
            f"no holder covers {estimated[0].name!r} ({len(estimated)} in all), so its range is"
            " estimated from the holders ahead of it; give --data to measure it"
        ]

    def _about_unmeasured_products(self) -> list[str]:
        products = own_products(self.graph, self.target.operators.low)
        layers = filter(None, map(self.all.by_node.get, products))
        faults = map(self._unmeasured.get, layers)
        reasons = Counter(filter(None, faults))
        return [f"a product stays float32: {why} ({n} in all)" for why, n in reasons.items()]


# Store as integers the large weights that are read outside any layer with a weight.

_STORED = Choice(Precision.INT8, "it is a product's weight")
_WITHOUT_DATA = Choice(Precision.FLOAT32, "its input is made of constants and shapes alone")


def store_stray_weights(plan: Plan, pins: Iterable[Pin]) -> None:
    """Their readers still compute in float. A rule or a list keeps such a weight wider."""
    graph = plan.graph
    asked: dict[Subject, Precision] = {
        subject: choice.precision.weights
        for subject, choice in pins
        if choice.rank > Rank.DEFAULT and step_of(choice.origin).guards_weights
    }
    for node in graph.nodes_of(*PRODUCTS):
        layer = Linear.of(graph, node) if node.output.is_static else None
        if not layer or not layer.is_large or not _is_sound(layer.view):
            continue
        # A first state of zeros meets the weight of all later steps, and shares its integers.
        stored = plan.tensors.get(layer.view.tensor, _STORED)
        if stored.precision.needs_blocks and not layer.fits_blocks:
            stored = _STORED
        if stored.precision.has_grid and asked.keys().isdisjoint(
            [node, node.output, layer.view.tensor]
        ):
            plan.operands[node, 1], plan.nodes[node] = stored.precision, _WITHOUT_DATA
            plan.tensors[layer.view.tensor] = stored
    for operand, product in graph.fact(modulated_weights).items():
        view = view_of(graph, tensor_at(operand))
        assert view, "it is a stored weight"
        subjects = (view.tensor, operand[0], operand[0].output, product, product.output)
        widths = (asked[subject] for subject in subjects if subject in asked)
        precision = max([Precision.INT8, *widths], key=lambda width: width.bits)
        if precision.has_grid and _is_sound(view) and operand not in plan.operands:
            plan.operands[operand] = precision
            plan.tensors[view.tensor] = _STORED._replace(precision=precision)


def _is_sound(view: View) -> bool:
    return is_float(view.tensor) and view.weight.extent.finite

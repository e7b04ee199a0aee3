"""What the layers that read a tensor ask of it."""

from __future__ import annotations

from dataclasses import dataclass

from afe_onnx.annotate.solvers.integers.layers import Layer, Layers
from afe_onnx.ir.graph import Operand, Tensor
from afe_onnx.ir.plan import Choice, Rank
from afe_onnx.ir.precision import Precision
from afe_onnx.targets.kernels import Kernel
from afe_onnx.targets.target import Target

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
        return self.kernel(self.layers.by_node.get(operand[0]))

    def _is_picked_from(self, tensor: Tensor) -> bool:
        moves = [node for node in tensor.readers if self.layers.groups.passes(node)]
        return any(n.op in _SELECTING or self._is_picked_from(n.output) for n in moves)

"""A Format says what a form of output can state: Casts, scales or marks.

`lowering/` has the code that writes and reads each one, under the format's name.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, TypeAlias

from afe_onnx.analysis.ops import LOOKUPS, PRODUCTS
from afe_onnx.ir.plan import Plan
from afe_onnx.ir.precision import Precision
from afe_onnx.ir.rewrite import Rewrite

if TYPE_CHECKING:
    from afe_onnx.targets.target import Target

SolverName = Literal["inherit", "cut", "quantize", "regions", "layerwise"]
# The text or bytes of each file beside the model, by its suffix.
Sidecars: TypeAlias = Mapping[str, Any]
Lowering: TypeAlias = Callable[[Rewrite, Plan, Any], Sidecars | None]  # it takes the Target last


@dataclass(frozen=True)
class Format:
    """What the three kinds share."""

    has_grids: ClassVar[bool] = False  # its plans hold scales and zero points
    has_layers: ClassVar[bool] = True  # a line of a list means a whole layer, not a single node
    leaves_scales: ClassVar[bool] = False  # a compiler measures the model, and rounds it

    name: str
    solver: SolverName
    unread_keys: tuple[str, ...]  # keys or tables of a target that mean nothing to it
    own_keys: tuple[str, ...] = ()  # keys that no other format reads
    suffixes: tuple[str, ...] = ()  # of the files that it writes beside the model
    writes_pairs: bool = False  # of Q/DQ nodes, which a runtime's optimizer will rewrite
    marks_halves: bool = False  # a compiler rounds its 16-bit floats, so no schema limits them
    names_layers: bool = False  # it states each layer's precision, and not each tensor's
    plugin: Lowering | None = None  # writes in its place, perhaps in a form that afe cannot read
    additions: tuple[Lowering, ...] = ()  # write more, after it

    def then(self, lowering: Lowering) -> Self:
        """This format, with a function that adds to what it writes."""
        return replace(self, additions=(*self.additions, lowering))

    def fault(self, target: Target) -> str | None:
        """Why a target cannot be written in this form, if it cannot."""
        raise NotImplementedError

    def is_for_onnxruntime(self, target: Target) -> bool:
        """Whether a target's output is meant to run in onnxruntime's default session as it is."""
        return False


@dataclass(frozen=True)
class CastFormat(Format):
    """Each tensor has a float type, and Casts stand between them."""

    has_layers = False

    def fault(self, target: Target) -> str | None:
        if not target.lowest.is_half or target.precisions[1:] not in ((), (Precision.FLOAT32,)):
            return "precisions: Casts need float16 or bfloat16, then float32 if the device has it"
        return None

    def is_for_onnxruntime(self, target: Target) -> bool:
        return target.lowest is Precision.FLOAT16 and not self.plugin  # it lacks kernels for BF16


@dataclass(frozen=True)
class MarkFormat(Format):
    """The model stays float, and says which precision a compiler should give each part."""

    leaves_scales = True

    def fault(self, target: Target) -> str | None:
        is_built = "marks.build" not in self.unread_keys and "marks" not in self.unread_keys
        if is_built and target.marks.build not in (None, *target.precisions):
            return f"marks.build: choose from {', '.join(target.precisions)}"
        if any(p.needs_blocks or p.weights is not p for p in target.precisions):
            what = "a map of layers" if self.suffixes else "a mark"
            return f"precisions: {what} cannot say int4 or w8a16"
        return None


@dataclass(frozen=True)
class ScaleFormat(Format):
    """Each rounded tensor has its scales and zero points."""

    has_grids = True

    def is_for_onnxruntime(self, target: Target) -> bool:
        return self.writes_pairs and target.quantization.barriers  # which only its optimizer needs

    def fault(self, target: Target) -> str | None:
        if self.suffixes and Precision.BFLOAT16 in target.precisions:
            return "precisions: an encodings file has no bfloat16"
        for precision in filter(lambda p: p.has_grid, target.precisions):
            kernel = target.usual_kernel(precision)
            if kernel.dynamic and not self.writes_pairs:
                return (
                    "kernels: only Q/DQ nodes can compute a scale at run time; leave `dynamic` out"
                )
            if target.quantization.power_of_two and (kernel.dynamic or kernel.weights.needs_blocks):
                return "quantization.power_of_two: it needs fixed scales, and 8 bits or more"
            if not precision.is_integer and (fault := _minifloat_fault(target, precision)):
                return fault
            if coarse := next((p for p in (kernel.inputs, kernel.result) if p.needs_blocks), None):
                return f"precisions: {coarse} is for weights alone; extend the target weights"
        if not target.lowest.has_grid or sum(p.is_half for p in target.precisions) > 1:
            return "precisions: quantization needs an integer type, and may add floats"
        if target.rounds_activations:
            return None
        for op in (*PRODUCTS, *LOOKUPS):
            kernels = (target.kernel(op, p) for p in target.precisions if p.has_grid)
            if any(kernel.inputs.has_grid or kernel.result.has_grid for kernel in kernels):
                return (
                    f"kernels: where MatMul reads floats, give {op} float inputs and a float result"
                )
        return None


def _minifloat_fault(target: Target, precision: Precision) -> str | None:
    kernel, options = target.usual_kernel(precision), target.quantization
    schemes = {kernel.input_scheme, kernel.weight_scheme}
    is_plain = schemes == {"symmetric"} and kernel.bias == "float" and not options.barriers
    is_alone = sum(each.has_grid for each in target.precisions) == 1
    is_new = (target.normalize.min_opset or 0) >= precision.opset
    if is_plain and is_alone and is_new and target.format.writes_pairs and not kernel.dynamic:
        return None
    return f"precisions: {precision} needs the settings of the target fp8; extend that"


_NOT_OF_SCALES = ("casts", "marks", "fuses_attention")
_NOT_OF_MARKS = ("casts", "marks.build", "fuses_attention")
QDQ = ScaleFormat("qdq", "quantize", _NOT_OF_SCALES, writes_pairs=True)
ENCODINGS = ScaleFormat(
    "encodings",
    "quantize",
    _NOT_OF_SCALES,
    own_keys=("quantization.encodings_version",),
    suffixes=(".encodings",),
)
LAYER_MAP = MarkFormat(
    "layer_map", "layerwise", ("casts", "marks"), suffixes=(".layers.json",), names_layers=True
)
# A plugin's lowering gets the first that has its solver.
_BUILT_IN = (
    MarkFormat("marks", "inherit", _NOT_OF_MARKS),
    CastFormat("casts", "cut", ("quantization", "kernels", "fusions", "marks", "fuses_attention")),
    QDQ,
    ENCODINGS,
    MarkFormat("regions", "regions", ("casts",), names_layers=True),
    ScaleFormat("marked_qdq", "quantize", _NOT_OF_MARKS, writes_pairs=True, marks_halves=True),
    LAYER_MAP,
)
FORMATS = {form.name: form for form in _BUILT_IN}


def plugin_format(lowering: Lowering, solver: SolverName) -> Format:
    """A Format that writes with a plugin's function, and is otherwise its solver's built-in one."""
    base = next(form for form in _BUILT_IN if form.solver == solver)
    return replace(base, plugin=lowering, writes_pairs=False)

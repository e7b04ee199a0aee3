"""Steps: the rules, transforms and refiners that a target can name, and the traits of each.

A built-in step is the function of its name in `annotate/rules/`, `transforms/` or `refiners/`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any, Literal

Kind = Literal["rules", "transforms", "refiners"]  # the key of a target that lists it
KINDS: tuple[Kind, ...] = ("rules", "transforms", "refiners")


@dataclass(frozen=True)
class Step:
    """Other code asks for these traits, and never for a step's name."""

    kind: Kind
    name: str
    plugin: Callable[..., Any] | None = None  # a plugin's own function
    reads_ranges: bool = False  # so they are measured first, where there are samples
    learns: bool = False  # it uses more of the samples than ranges, and `--plain` leaves it out
    needs_check: bool = False  # it costs run time, and so needs samples to hold back
    needs_grids: bool = False  # it means nothing to a format without scales
    for_cpu: bool = False  # it trades float arithmetic for accuracy, which pays on a CPU
    # Of rules.
    is_free: bool = False  # to lower what it raises would gain nothing
    guards_weights: bool = True  # a weight that only the nodes it raises read stays wide too
    stores_weights: bool = False  # what it raises computes in float, from weights stored small
    keeps_range: bool = False  # what it raises would not fit the low type, so outputs stay high too
    guards_overflow: bool = False  # without it, a model that overflows is not refused
    typical_rows: Literal["inputs", "results"] | None = None  # of matrix products, to measure
    # Of transforms.
    finds_regions: bool = False  # whose channels are then measured and rescaled together
    shapes_inputs: bool = False  # with samples it is chosen for each region, and not by structure
    # Of refiners.
    studies: bool = True  # it learns in the run that all refiners share

    @staticmethod
    def of(kind: Kind, step: str | Callable[..., Any]) -> Step:
        """A built-in step by its name, or a plugin's function as a step."""
        if isinstance(step, str):
            return STEPS[step]
        name = getattr(step, "__name__", "rule")
        return Step(kind, name, step, reads_ranges=True, learns=kind == "refiners")

    def function(self, homes: Iterable[ModuleType]) -> Callable[..., Any]:
        """The plugin's function, or that of its name in one of these modules."""
        found = (getattr(home, self.name, None) for home in homes)
        return self.plugin or next(filter(callable, found))


_rule, _transform = partial(Step, "rules"), partial(Step, "transforms")
_balancer = partial(_transform, learns=True, needs_grids=True, finds_regions=True)
_refiner = partial(Step, "refiners", learns=True, needs_grids=True)

# The few steps that another part applies, or reads the results of.
FLOAT_FRAMES = _rule("float_frames", for_cpu=True, is_free=True, stores_weights=True)
TIED_TABLE = _rule("tied_table", is_free=True)
SMOOTH = _balancer("smooth")
ROTATE = _transform("rotate", learns=True, for_cpu=True, shapes_inputs=True)
SCALE_ROWS = _transform("scale_rows", learns=True, for_cpu=True, shapes_inputs=True)
MSE_RANGES, GPTQ = _refiner("mse_ranges"), _refiner("gptq")
ZERO_SUM = _refiner("zero_sum", studies=False)
BIAS_CORRECTION, SIZE_BUDGET = _refiner("bias_correction"), _refiner("size_budget")
OWN_SAMPLES = _refiner("own_samples", studies=False)
RAISE_WORST = _refiner("raise_worst", needs_grids=False, studies=False)

_BUILT_IN = (
    _rule("written_out_norm"),
    _rule("exp_into_reduction"),
    _rule("tiny_guard"),
    _rule("long_sum"),
    _rule("loop_accumulator"),
    _rule("exact_ancestors"),
    _rule("log_spectrum"),
    _rule("sampling_grid"),
    _rule("index_arithmetic"),
    _rule("quantized_product"),
    _rule("masked_scores"),
    _rule("masked_softmax"),
    _rule("residual_stream"),
    _rule("feedforward_activation"),
    _rule("large_scores"),
    _rule("constant_out_of_range", keeps_range=True),
    _rule("activation_out_of_range", keeps_range=True, guards_overflow=True),
    _rule("small_changes"),
    _rule("unlike_ranges", reads_ranges=True),
    _rule("long_softmax", learns=True, typical_rows="inputs"),
    _rule("huge_activations", learns=True, typical_rows="inputs"),
    TIED_TABLE,
    _rule("wide_stream"),
    _rule("coarse_results", typical_rows="results"),
    _rule("float_attention", for_cpu=True, is_free=True, guards_weights=False),
    _rule("float_stem", learns=True, needs_check=True, for_cpu=True, is_free=True),
    FLOAT_FRAMES,
    _transform("estimate_ranges", reads_ranges=True),
    _transform("expand_tables"),
    _transform("fuse_gelu"),
    _transform("fuse_norms"),
    _transform("shorten_hard_swish"),
    _transform("fold_scalars"),
    _transform("fp16_masks"),
    _transform("fold_variances"),
    _transform("tie_weights", learns=True, for_cpu=True),
    _transform("fuse_softmax"),
    _transform("scale_streams", reads_ranges=True),
    _transform("scale_norms", reads_ranges=True),
    _transform("scale_spectra", reads_ranges=True),
    _transform("small_masks"),
    _transform("plain_reshapes"),
    ROTATE,
    SCALE_ROWS,
    _balancer("equalize"),
    SMOOTH,
    _balancer("center"),
    MSE_RANGES,
    GPTQ,
    ZERO_SUM,
    BIAS_CORRECTION,
    SIZE_BUDGET,
    OWN_SAMPLES,
    RAISE_WORST,
)
STEPS = {step.name: step for step in _BUILT_IN}


def names_of(kind: Kind) -> list[str]:
    """Those of the built-in steps of one kind."""
    return [name for name, step in STEPS.items() if step.kind == kind]


def step_of(origin: str) -> Step:
    """The step that is a choice's origin. Any other origin gives one without traits."""
    return STEPS.get(origin) or Step("rules", origin)

"""Refiners improve on min-max ranges and nearest rounding. Each asks a Study for its probes."""

from __future__ import annotations

from collections.abc import Callable

from afe_onnx.errors import blaming_plugin
from afe_onnx.quantize.refiners.effects import size_budget
from afe_onnx.quantize.refiners.gptq import gptq_rounding
from afe_onnx.quantize.refiners.means import bias_correction
from afe_onnx.quantize.refiners.ranges import mse_ranges
from afe_onnx.quantize.refiners.study import Study
from afe_onnx.targets.target import RefinerName, step_name

REFINERS: dict[RefinerName, Callable[[Study], object]] = {
    "mse_ranges": mse_ranges,
    "gptq": gptq_rounding,
    "zero_sum": lambda study: None,  # it needs no samples, so `Grids` applies it
    "bias_correction": bias_correction,
    "size_budget": size_budget,
    "raise_worst": lambda study: None,  # it depends on the list, and so comes later
}


def ask_refiners(study: Study) -> None:
    """Let the target's refiners ask. None runs without held-back samples to check it on."""
    for step in dict.fromkeys(study.target.refiners) if study.runs.split.held_back else ():
        if isinstance(step, str):
            REFINERS[step](study)
        else:
            with blaming_plugin(f"the refiner {step_name(step)}", study.target.name):
                step(study)

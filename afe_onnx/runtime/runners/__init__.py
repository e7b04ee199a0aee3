"""Run a saved model on a real toolchain, and learn what the toolchain made of it."""

from afe_onnx.runtime.runners.registry import (
    RunnerLike,
    is_installed,
    load_runner,
    name_of,
    runner_names,
)
from afe_onnx.runtime.runners.runner import Runner

__all__ = ["Runner", "RunnerLike", "is_installed", "load_runner", "name_of", "runner_names"]

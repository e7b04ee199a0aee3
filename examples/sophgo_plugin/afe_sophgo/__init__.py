"""An afe target and runner for TPU-MLIR, Sophgo's open compiler."""

from dataclasses import replace
from pathlib import Path

from afe_onnx.targets import load_target
from afe_sophgo.runner import TpuMlirRunner
from afe_sophgo.tables import write_tables

__all__ = ["TARGET", "TpuMlirRunner"]

TARGET = replace(
    load_target(Path(__file__).with_name("sophgo.toml")),
    lowering=write_tables,
    runner=TpuMlirRunner,
)

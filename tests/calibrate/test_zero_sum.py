"""The rounding of a Conv's kernels."""

import numpy as np
import pytest
from onnx import TensorProto

from afe_onnx import annotate_model
from afe_onnx.calibrate.disk_cache import DiskCache
from afe_onnx.calibrate.weights import zero_sum_kernels
from afe_onnx.ir.grid import Grid
from afe_onnx.ir.weight import ArrayWeight
from afe_onnx.targets import load_target
from tests.helpers import normal, parse, run
from tests.networks import sqnr

WEIGHT = normal(32, 16, 3, 3)
PEAKS = np.abs(WEIGHT).max((1, 2, 3))


def test_the_value_nearest_to_halfway_goes_the_other_way():
    kernels = np.float32([[[0.3, 0.4, 0.2, 5.0], [-0.3, -0.2, 1.6, 0.1], [0.1, 0.1, 0.1, 0.1]]])
    rounded = zero_sum_kernels(
        DiskCache(), ArrayWeight(TensorProto.FLOAT, kernels), Grid.symmetric(127, 127)
    )
    assert rounded.array().tolist() == [[[0, 1, 0, 5], [0, 0, 1, 0], [0, 0, 0, 0]]]


@pytest.mark.parametrize("grid", [Grid.symmetric(PEAKS, 127, 0), Grid.from_range(-2, 2.5, 255)])
def test_any_stretch_reads_the_same_values_on_the_grid(grid):
    rounded = zero_sum_kernels(DiskCache(), ArrayWeight(TensorProto.FLOAT, WEIGHT), grid)
    whole = rounded.array()
    assert np.array_equal(rounded.read(140, 1003), whole.reshape(-1)[140:1003])
    assert np.array_equal(grid.rounded(rounded).array(), whole)
    steps = (whole - WEIGHT) / grid.scale.reshape(-1, 1, 1, 1)
    assert np.abs(steps).max() < 1 and np.abs(steps.sum((2, 3))).max() < 0.501


def test_a_smooth_image_gains_without_samples():
    model = parse("g (float[1,16,8,8] x) => (float[1,32,6,6] y) { y = Conv(x, w) }", w=WEIGHT)
    feeds = {"x": normal(1, 16, 1, 1) + normal(1, 16, 8, 8, scale=0.05)}
    shaped, nearest = (
        sqnr(run(model, feeds)[0], run(annotate_model(model, target).to_proto(), feeds)[0])
        for target in ("dynamic", load_target("dynamic", without="zero_sum"))
    )
    assert shaped > nearest + 6

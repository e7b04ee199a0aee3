"""Each probe gives the statistic that it promises, however the tensor is laid out."""

import numpy as np
import pytest

from afe_onnx.frontend import load_graph
from afe_onnx.ir.weight import Extent
from afe_onnx.runtime.execute.probes import Channels, Rows, observe
from afe_onnx.runtime.execute.runs import Runs, Split
from tests.helpers import mlp, normal

ALL = Extent(-np.inf, np.inf)


@pytest.mark.parametrize(
    ("shape", "axis"), [((1, 5, 3, 2), 1), ((2, 5, 7), 1), ((2, 3, 5), -1), ((1, 5), -1)]
)
def test_channels_have_their_extents_and_moments(shape, axis):
    fitted, held_back = normal(*shape, seed=1), 3 * normal(*shape, seed=2)
    probe = Channels(None, axis, 5, True, ALL)
    probe.add(fitted, False)
    probe.add(held_back, True)
    first, second = (np.moveaxis(each, axis, -1).reshape(-1, 5) for each in (fitted, held_back))
    both = np.concatenate([first, second])
    np.testing.assert_array_equal(probe.low, [first.min(0), both.min(0)])
    np.testing.assert_array_equal(probe.high, [first.max(0), both.max(0)])
    np.testing.assert_allclose(probe.mean, first.mean(0), atol=1e-6)
    np.testing.assert_allclose(probe.square, np.square(first).mean(0), rtol=1e-5)
    assert probe.extent == Extent(both.min(), both.max())


def test_channels_that_no_sample_reaches_have_no_extent():
    probe = Channels(None, 1, 2, True, Extent(-3, 3))
    assert probe.extent is None and probe.extent_after(np.ones(2), np.zeros(2)) is None


@pytest.mark.parametrize("count", [8, 200])
def test_more_samples_give_no_more_rows(count):
    graph, runs = load_graph(mlp()), Runs([{"x": normal(50, 8)}] * count, Split.of(count))
    (probe,) = observe(graph, [Rows([graph.tensors["r0"]], -1, 8, 80, runs)], runs, "")
    assert 78 <= sum(map(len, probe.take())) <= 80


def test_rows_are_kept_by_their_part_unless_they_are_not_finite():
    samples = [{"x": np.full((2, 8), value, np.float32)} for value in (1, np.inf, 3, 4, 5)]
    graph, runs = load_graph(mlp()), Runs(samples, Split.of(5))
    (probe,) = observe(graph, [Rows([graph.tensors["x"]], -1, 8, 80, runs)], runs, "")
    assert [part[:, 0].tolist() for part in probe.take()] == [[1, 1, 3, 3, 5, 5], [4, 4]]


def test_rows_are_all_kept_where_later_samples_have_more():
    samples = [{"x": np.full((count, 8), count, np.float32)} for count in (1, 2, 9)]
    graph, runs = load_graph(mlp()), Runs.over(samples)
    (probe,) = observe(graph, [Rows([graph.tensors["x"]], -1, 8, 80, runs)], runs, "")
    assert probe.take()[0][:, 0].tolist() == [1] + [2] * 2 + [9] * 9

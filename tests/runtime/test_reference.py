"""The float model runs each sample once, however many steps ask for its outputs."""

from collections import Counter
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

from afe_onnx import annotate_model
from afe_onnx.frontend import load_graph
from afe_onnx.runtime.execute.probes import Range, observe
from afe_onnx.runtime.execute.runs import Runs, Split
from afe_onnx.runtime.execute.session import Session
from afe_onnx.runtime.metrics import reference
from afe_onnx.runtime.metrics.reference import Reference
from afe_onnx.targets import load_target
from tests.helpers import mlp, normal, parse

GRAPH = load_graph(parse("g (float[1] x) => (float[1] y) { a = Neg(x) y = Add(a, a) }"))
RUNS = Runs([{"x": np.float32([value])} for value in range(8)], Split.of(8))


@pytest.fixture
def computed():
    """How often each tensor has come out of a session so far."""
    with patch.object(Session, "run", autospec=True, side_effect=Session.run) as run:
        yield lambda: Counter(name for call in run.call_args_list for name in call.args[1])


def values(known, *indices):
    return [outputs["y"].item() for outputs in known.outputs(RUNS.only(indices))]


def test_samples_ahead_join_the_first_run(computed):
    known = Reference(GRAPH, ahead=[6])
    assert values(known, 2, 1) == [-2, -4] and computed()["y"] == 3
    assert values(known, 2, 6) == [-4, -12] and computed()["y"] == 3
    assert values(known, 1, 5) == [-2, -10] and computed()["y"] == 4


def test_a_pass_goes_on_to_the_outputs_only_for_the_samples_that_are_wanted(computed):
    known, inner = Reference(GRAPH), Range(GRAPH.tensors["a"])
    runs = RUNS.only(range(1, 8))
    list(observe(GRAPH, [inner, *known.probes(runs, RUNS.only([3, 7]))], runs, ""))
    assert values(known, 3, 7) == [-6, -14] and inner.extent[:2] == (-7, -1)
    assert computed() == {"a": 7, "y": 2}


def test_one_run_of_the_original_checks_the_transforms_and_gives_the_verdict():
    def copied(graph):
        return load_graph(mlp(64))

    target = replace(load_target("weights"), transforms=(copied,))
    samples = [{"x": normal(8, 64, seed=seed)} for seed in range(32)]
    real = reference.simulated_outputs
    with patch.object(reference, "simulated_outputs", side_effect=real) as simulated:
        verdict = annotate_model(mlp(64), target, data=samples).verdict
    assert [call.args[1].indices for call in simulated.call_args_list] == [[3, 4, 7, 9, 22, 26]]
    assert verdict.is_unseen and verdict.samples == 4

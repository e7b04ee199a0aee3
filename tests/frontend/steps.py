"""What the tests of the frontend's steps share."""

import tempfile
from pathlib import Path

import numpy as np
import onnx

from afe_onnx.frontend import load_graph
from afe_onnx.ir.storage import writer
from tests.helpers import run, sample


def proto_of(graph):
    with tempfile.TemporaryDirectory() as folder:
        writer.save(graph.model, Path(folder, "model.onnx"))
        proto = onnx.load(Path(folder, "model.onnx"))
    onnx.checker.check_model(proto, full_check=True)
    return proto


def applied(step, model, *arguments, feeds=None, tolerance=1e-5):
    """The graph after a step, once its results have been checked against the model's."""
    graph = step(load_graph(model), *arguments)
    feeds = sample(model) if feeds is None else feeds
    for expected, actual in zip(run(model, feeds), run(proto_of(graph), feeds), strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
    return graph


def ops(graph):
    return [node.op for node in graph.nodes if node.op != "Constant"]


def ints(*values):
    return np.array(values, np.int64)

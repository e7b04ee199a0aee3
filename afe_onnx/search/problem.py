"""Set a search up: what its lines may name, what each costs, and the reference outputs."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from afe_onnx.analysis.ops import PRODUCTS, UPSAMPLING
from afe_onnx.analysis.outputs import output_traits
from afe_onnx.analysis.quantized import is_quantized
from afe_onnx.analysis.rotations import own_products
from afe_onnx.analysis.shapes import depth_of_product
from afe_onnx.annotate.planner import Planner
from afe_onnx.compare.advice import simulation_graph
from afe_onnx.errors import ModelError
from afe_onnx.frontend.float_model import float_original
from afe_onnx.ir.graph import Graph, Node, Tensor
from afe_onnx.ir.model import Model
from afe_onnx.ir.plan import Choice
from afe_onnx.ir.rewrite import Rewrite
from afe_onnx.ir.weight import Extent, Ranges
from afe_onnx.pipeline.job import Job
from afe_onnx.quantize.refinements import Refinements
from afe_onnx.runtime.accuracy import Accuracy, Metric
from afe_onnx.runtime.calibrate import Progress
from afe_onnx.runtime.metrics import Outputs, as_array
from afe_onnx.runtime.session import Feeds
from afe_onnx.runtime.simulator import Simulator
from afe_onnx.search.objective import Objective
from afe_onnx.search.units import Unit, find_units
from afe_onnx.targets.target import Target
from afe_onnx.version import __version__


@dataclass
class Problem:
    """All that a worker needs, by name, so that it can be pickled."""

    model: Model
    target: Target
    ranges: Ranges | None
    refinements: Refinements
    kept: list[tuple[bool, str, Choice]]  # the user's pins: whether a node, its name, the choice
    units: list[Unit]
    macs: dict[str, int]
    samples: list[Feeds]
    references: list[Outputs]
    objective: Objective
    providers: Sequence[str]


def build_problem(
    job: Job,
    samples: list[Feeds],
    metric: Metric,
    providers: Sequence[str],
    progress: Progress | None,
) -> Problem:
    """The Problem of a calibrated job. Its reference outputs are those that `compare` uses."""
    graph, target = job.graph, job.target
    if target.format.has_grids and is_quantized(graph):
        raise ModelError("the model is already quantized; search on its float original")
    if progress:
        progress("running the float model", 0, 0)
    planner = Planner(graph, target)
    units = find_units(planner, planner.precisions(job.pins))
    graph = simulation_graph(job, samples, providers, progress)
    macs = _all_macs(graph, samples[0], providers)
    original = float_original(job.source)
    reference = Simulator(original, providers=providers)
    references: list[Outputs] = [reference.run(feeds)[0] for feeds in samples]
    itself = Accuracy(original.fact(output_traits), metric)
    for outputs, feeds in zip(references, samples, strict=True):
        itself.add(outputs, outputs, feeds)
    itself.require_evidence()
    return Problem(
        Rewrite(graph).finish(),
        target,
        graph.ranges,
        job.refinements,
        [(isinstance(subject, Node), subject.name, choice) for subject, choice in job.pins],
        units,
        macs,
        samples,
        references,
        Objective(metric, original.fact(output_traits)),
        providers,
    )


def _all_macs(graph: Graph, feeds: Feeds, providers: Sequence[str]) -> dict[str, int]:
    products = own_products(graph, PRODUCTS)
    outermost = (node for node in products if node.scope is graph.main)
    taps = [t for node in outermost for t in (*node.inputs[:2], node.output) if not t.weight]
    tapped = Simulator(graph, taps=taps, providers=providers).run(feeds)[1]
    shapes = {tensor: values.shape for tensor, values in tapped.items()}
    return {node.name: _macs(node, shapes) for node in products}


def _macs(node: Node, measured: dict[Tensor, tuple[int, ...]]) -> int:
    """A product's MACs on the first sample. In a subgraph, it counts one for each weight."""
    first, second = (t.weight.shape if t.weight else measured.get(t) for t in node.inputs[:2])
    if first is None or second is None or node.output not in measured:
        return math.prod(second or first or ())
    if node.op in UPSAMPLING:
        return math.prod(first) * math.prod(second[1:])
    return math.prod(measured[node.output]) * (depth_of_product(node, first, second) or 0)


def fingerprint(problem: Problem) -> str:
    """A hash of everything that a score depends on."""
    digest = hashlib.blake2b(digest_size=16)
    digest.update(problem.model.proto.SerializeToString(deterministic=True))
    target = problem.target
    code = [
        _name_of(each)
        for each in (target.lowering, *target.rules, *target.transforms, *target.refiners)
    ]
    digest.update(_identity(problem))
    data = {f.name: getattr(target, f.name) for f in fields(target)} | dict.fromkeys(
        ("lowering", "rules", "transforms", "refiners")
    )
    kept = [(is_node, name, choice.precision) for is_node, name, choice in problem.kept]
    digest.update(repr((__version__, code, data, kept, problem.units, problem.providers)).encode())
    for values in [*problem.samples, *problem.references]:  # the references stand for the weights
        for name, value in values.items():
            digest.update(name.encode() + as_array(value).tobytes())
    return digest.hexdigest()


def _identity(problem: Problem) -> bytes:
    """Two of a user's metrics may share a name, so each is known by the scores that it gives."""
    random = np.random.default_rng(0)

    def disturbed(value: Any, size: float) -> Any:
        if not isinstance(value, np.ndarray) or value.dtype.kind != "f" or not value.size:
            return value
        noise = random.normal(0, size * Extent.of(value).peak, value.shape)
        return (value + noise).astype(value.dtype)

    metric, references, scores = problem.objective.metric, problem.references, []
    if not (function := metric.function):
        return repr((metric.name, metric.skips_padding)).encode()
    for size in (1e-4, 1e-2, 1):
        outputs = [{name: disturbed(v, size) for name, v in each.items()} for each in references]
        scores.append(float(function(references, outputs)))
    return repr((metric.name, scores)).encode()


def _name_of(code: object) -> str:
    """A function's repr holds its address, which differs from run to run."""
    return code if isinstance(code, str) else getattr(code, "__qualname__", type(code).__qualname__)

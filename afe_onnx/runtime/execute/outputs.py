"""A model's outputs for each sample: from one session for all of it, or a piece at a time."""

from __future__ import annotations

import time
from collections import ChainMap
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from afe_onnx.frontend.index import index_model
from afe_onnx.ir.graph import Graph, Tensor
from afe_onnx.ir.rewrite import Rewrite
from afe_onnx.runtime.execute.noise import with_fixed_noise
from afe_onnx.runtime.execute.pieces import constant_tensors
from afe_onnx.runtime.execute.replay import Replay, Run, as_fed
from afe_onnx.runtime.execute.runs import Runs
from afe_onnx.runtime.execute.session import Feeds, Session
from afe_onnx.runtime.execute.simulator import Simulation
from afe_onnx.runtime.execute.spool import Spool
from afe_onnx.runtime.execute.taps import Fusion, Tapping, tapped_stages
from afe_onnx.runtime.metrics.difference import Outputs
from afe_onnx.runtime.samples.inputs import in_own_types

ENOUGH_SECONDS = 0.1  # for a time to be more than noise
_MOST_REPEATS = 20


def default_session(graph: Graph, providers: Sequence[str] = (), threads: int = 0) -> Run:
    """The whole model, as onnxruntime optimizes it when nobody has configured it."""
    graph = with_fixed_noise(graph)
    session = Session(Rewrite(graph).finish(), providers, threads, optimizes=True)
    names = [tensor.name for tensor in graph.main.outputs]

    def run(feeds: Feeds) -> Outputs:
        return dict(zip(names, session.run(names, in_own_types(graph, feeds)), strict=True))

    return run


def simulated_run(graph: Graph, providers: Sequence[str] = ()) -> Run:
    """The whole model as it is written, with each 16-bit tensor really rounded."""
    run = Simulation(graph).load(providers)
    return lambda feeds: run({name: as_fed(value) for name, value in feeds.items()})


def outputs_from(run: Run, runs: Runs, label: str) -> Iterator[Outputs]:
    """Each sample's outputs. In a recorded sequence, the model reads its own."""
    return map(Replay(run), runs.reporting(label))


class TimedOutputs:
    """The same on disk, with the `seconds` of each run."""

    def __init__(self, run: Run, runs: Runs, label: str) -> None:
        times: list[float] = []

        def timed(feeds: Feeds) -> Outputs:
            start = time.perf_counter()
            outputs = run(feeds)
            times.append(time.perf_counter() - start)
            return outputs

        self._outputs = Spool(outputs_from(timed, runs, label))
        count, first = len(times), next(iter(runs))
        timed(first)  # again, since the first run also allocates
        while sum(times[1:]) < ENOUGH_SECONDS and len(times) < count + _MOST_REPEATS:
            timed(first)
        self.seconds = [min(times[count:]), *times[1:count]]

    def __iter__(self) -> Iterator[Outputs]:
        return iter(self._outputs)


def simulated_outputs(graph: Graph, runs: Runs, fusion: Fusion = Fusion.NONE) -> Iterator[Outputs]:
    """The outputs of a model's Simulation, as they are computed. A Spool can keep them."""
    if runs.has_states:  # each run needs the one before to be complete
        return outputs_from(simulated_run(graph, runs.providers), runs, "checking")
    return outputs_in_pieces(index_model(Simulation(graph).model), runs, fusion)


def outputs_in_pieces(graph: Graph, runs: Runs, fusion: Fusion) -> Iterator[Outputs]:
    """The same for a graph just as it stands. Outputs of an early stage wait for the last."""
    outputs = computed_outputs(graph)
    if not outputs:
        yield from ({} for _ in runs)
        return
    tapping = Tapping(dict.fromkeys(outputs, 0), lambda tap: [tap], fusion=fusion)
    missing, early = set(outputs), list[Spool[dict[str, Any]]]()
    for tensors, taps in tapped_stages(graph, tapping, runs, "checking"):
        missing.difference_update(tensors)
        by_run = groupby(taps, lambda tap: tap.run)
        found = ({tap.tensor.name: tap.values[0] for tap in some} for _, some in by_run)
        if not missing:
            for parts in zip(found, *early, strict=True):
                joined = ChainMap(*parts)
                yield {tensor.name: joined[tensor.name] for tensor in outputs}
        elif spool := Spool(found):
            early.append(spool)


def computed_outputs(graph: Graph) -> list[Tensor]:
    """A constant output has no error."""
    constant = graph.fact(constant_tensors)
    return [tensor for tensor in dict.fromkeys(graph.main.outputs) if tensor not in constant]

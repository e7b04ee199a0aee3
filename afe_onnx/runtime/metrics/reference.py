"""A float model's outputs, of which none is computed twice."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from afe_onnx.analysis.outputs import output_traits
from afe_onnx.analysis.quantized import has_halves
from afe_onnx.ir.graph import Graph, Tensor
from afe_onnx.runtime.execute.noise import RANDOM
from afe_onnx.runtime.execute.outputs import computed_outputs, simulated_outputs
from afe_onnx.runtime.execute.probes import Probe
from afe_onnx.runtime.execute.runs import Runs
from afe_onnx.runtime.execute.spool import Spool
from afe_onnx.runtime.execute.taps import Fusion, Tap
from afe_onnx.runtime.metrics.difference import Outputs
from afe_onnx.runtime.metrics.evaluator import Evaluator


class Reference:
    """Keeps the outputs on disk, by the index of their sample.

    The samples `ahead` will be asked for later. They join the first run, which spares a load.
    """

    def __init__(
        self, graph: Graph, fusion: Fusion = Fusion.FAST, ahead: Iterable[int] = ()
    ) -> None:
        self.graph, self._fusion, self._ahead = graph, fusion, set(ahead)
        self._names = [tensor.name for tensor in computed_outputs(graph)]
        self._values, self._places = Spool[Any](), defaultdict[int, dict[str, int]](dict)

    def probes(self, runs: Runs, wanted: Runs) -> list[Probe]:
        """Probes with which a pass over `runs` gives the outputs of `wanted`, where it can."""
        graph, indices = self.graph, set(wanted.indices)
        if any(graph.nodes_of(*RANDOM)) or graph.fact(has_halves) or runs.has_states:
            return []  # only a simulation fixes the noise, rounds the halves and passes states on
        by_run = {run: index for run, index in enumerate(runs.indices) if index in indices}
        return [_Output(tensor, by_run, self._keep) for tensor in computed_outputs(graph)]

    def has(self, runs: Runs) -> bool:
        """Whether it knows the outputs of all these samples."""
        return not self._missing(runs.indices)

    def outputs(self, runs: Runs) -> Iterable[Outputs]:
        """Those of some samples, which can be read again and again."""
        if not self.has(runs):
            missing = runs.only(self._missing(self._ahead.union(runs.indices)))
            found = simulated_outputs(self.graph, missing, self._fusion)
            for index, outputs in zip(missing.indices, found, strict=True):
                for name in self._names:
                    self._keep(index, name, outputs[name])
        places = [{name: self._places[i][name] for name in self._names} for i in runs.indices]
        return _Kept(self._values, places)

    def evaluator(self, runs: Runs) -> Evaluator:
        """Scores other models against this one."""
        return Evaluator(self.graph.fact(output_traits), runs.spooled(), self.outputs(runs))

    def _missing(self, indices: Iterable[int]) -> list[int]:
        return [index for index in indices if len(self._places[index]) < len(self._names)]

    def _keep(self, index: int, name: str, values: Any) -> None:
        self._places[index][name] = self._values.append(values)


@dataclass
class _Kept:
    values: Spool[Any]
    places: list[dict[str, int]]

    def __iter__(self) -> Iterator[Outputs]:
        return ({name: self.values[at] for name, at in each.items()} for each in self.places)


class _Output(Probe):
    def __init__(
        self, tensor: Tensor, indices: Mapping[int, int], keep: Callable[[int, str, Any], None]
    ) -> None:
        super().__init__(tensor)
        self.runs, self._indices, self._keep = indices.keys(), indices, keep

    def add_run(self, tap: Tap, is_held_back: bool) -> None:
        if tap.run in self._indices:
            self._keep(self._indices[tap.run], self.tensor.name, tap.values[0])

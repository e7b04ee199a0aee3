"""The one way to look inside a run: all samples pass through one stage after another.

A stage is as many pieces as fit in memory together. Between two stages, the samples wait on disk.
While one stage runs, the next one loads.
"""

from __future__ import annotations

import ctypes
import platform
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Set
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from enum import Enum, auto
from itertools import chain, pairwise
from threading import Event
from typing import Any, NamedTuple

import numpy as np

from afe_onnx.frontend import index_model
from afe_onnx.ir.graph import Graph, Tensor, is_enterable
from afe_onnx.ir.model import Model
from afe_onnx.runtime.execute.pieces import Piece, stages, weight_bytes
from afe_onnx.runtime.execute.runs import Runs
from afe_onnx.runtime.execute.session import THREADS, Feeds, Session
from afe_onnx.runtime.execute.simulator import Simulation
from afe_onnx.runtime.execute.spool import Spool
from afe_onnx.runtime.execute.subgraphs import unpacked_excerpt, unpacked_values
from afe_onnx.runtime.execute.threads import worker_count
from afe_onnx.runtime.samples.inputs import in_own_types

_ROOM = 1 << 30  # bytes of activations, for samples that run at once
_WORTH_TRIMMING = 256 << 20  # bytes of weights; less leaves few holes, and trimming takes time
_STAGES_TO_A_TRIM = 8
_WORTH_PREPACKING = 16  # runs; fewer gain less than the copy of a float weight costs


class Fusion(Enum):
    """How far onnxruntime may rewrite a piece."""

    NONE = auto()  # each node runs as it is written
    FAST = auto()  # only where that saves time
    DEFAULT = auto()  # as in a session that nobody has configured


class Tap(NamedTuple):
    """A tensor's values in one run: none in a branch that it skips, and many in a loop."""

    tensor: Tensor
    run: int
    values: list[Any]


class Tapping(NamedTuple):
    """What to look at in a run, and how."""

    costs: Mapping[Tensor, int]  # the tensors, each with the bytes that its reader will hold
    # Sees each tap as it is made, and returns what to keep of it. It is called on several threads,
    # but for one tensor in the order of the runs.
    reduce: Callable[[Tap], Iterable[Tap]]
    excerpts: Container[Tensor] = ()  # of which, in a subgraph, an excerpt is enough
    settings: Feeds | None = None  # fed in every run
    fusion: Fusion = Fusion.FAST
    rare: Container[Tensor] = ()  # those that only `rare_runs` need
    rare_runs: Set[int] = frozenset()


def tapped_stages(
    graph: Graph, tapping: Tapping, runs: Runs, label: str
) -> Iterator[tuple[list[Tensor], Iterator[Tap]]]:
    """For each stage its tapped tensors, and what is kept of their taps. Read that at once."""
    states: Iterable[Feeds] = (in_own_types(graph, feeds) for feeds in runs)
    done, is_large = 0, graph.fact(weight_bytes) > _WORTH_TRIMMING

    def taps(stage: _Stage, states: Iterable[Feeds], onward: Spool[Feeds]) -> Iterator[Tap]:
        for count, (state, kept) in enumerate(stage.run(states), 1):
            onward.append(state)
            yield from kept
            runs.report(label, done + len(tensors) * count // len(runs), len(tapping.costs))

    with ThreadPoolExecutor(worker_count()) as loader:
        # A device would copy the weights of such a model in each run.
        is_as_written = tapping.fusion is Fusion.NONE and not runs.providers
        cut = stages(
            graph, tapping.costs, tapping.excerpts, tapping.rare, is_as_written, runs.are_variants
        )
        loading = (_Stage(pieces, tapping, runs, loader) for pieces in cut)
        for number, stage in enumerate(_one_ahead(loading)):
            if is_large and number % _STAGES_TO_A_TRIM == 0:
                _trim_heap()
            tensors, onward = stage.taps, Spool[Feeds]()
            yield tensors, taps(stage, states, onward)
            states, done = onward, done + len(tensors)


def _trim_heap() -> None:
    """Give back the holes that glibc keeps between long-lived blocks. Each stage leaves some."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _one_ahead(items: Iterable[_Stage]) -> Iterator[_Stage]:
    """Each item, once the next one has been made."""
    return (item for item, _ in pairwise(chain(items, [None])) if item)


def simulated_taps(
    simulation: Simulation,
    reduce: Callable[[Tensor, Any], Any],
    runs: Runs,
    label: str,
    settings: Feeds | None = None,
) -> Iterator[Tap]:
    """What `reduce` makes of each tap of a simulation. In a subgraph it gets an excerpt."""
    graph, meant = index_model(simulation.model), dict[Tensor, list[Tensor]]()
    for tensor, name in simulation.taps.items():
        if is_enterable(graph.tensors[name].scope):
            meant.setdefault(graph.tensors[name], []).append(tensor)

    def reduced(tap: Tap) -> Iterator[Tap]:
        for tensor in meant[tap.tensor]:
            yield Tap(tensor, tap.run, [reduce(tensor, values) for values in tap.values])

    tapping = Tapping(dict.fromkeys(meant, 0), reduced, meant, settings, Fusion.NONE)
    for _, taps in tapped_stages(graph, tapping, runs, label):
        yield from taps


_Result = tuple[Feeds, list[Tap]]  # what later stages read, and what is kept of the taps


class _Stage:
    """Some pieces in their sessions. Several samples pass through at once, and none overtakes."""

    def __init__(self, pieces: list[Piece], tapping: Tapping, runs: Runs, loader: Executor) -> None:
        self._pieces, self._tapping = pieces, tapping
        self.taps = [tensor for piece in pieces for tensor in piece.taps]
        self._width = 1 if runs.providers else worker_count()  # a device takes one run at a time
        self._state_bytes = _ROOM // 2  # the most that a sample holds; a guess until one has run
        # Variants that differ only in a later stage share the first one's work here.
        self._shares_first = runs.are_variants and len(pieces) == 1 and not pieces[0].has_noise
        self._first: tuple[Feeds, Feeds] | None = None
        self._sessions = [loader.submit(self._load, piece, runs) for piece in pieces]

    def _load(self, piece: Piece, runs: Runs) -> Callable[[Feeds], list[Any]] | None:
        if not piece.outputs:
            return None
        fusion = self._tapping.fusion
        count = len(self._tapping.rare_runs if piece.is_tail else runs)
        is_worth_fusing = fusion is Fusion.FAST and piece.gains_by_optimizing
        is_worth_packing = piece.has_integers or count >= _WORTH_PREPACKING
        session = Session(
            piece.model,
            runs.providers,
            threads=THREADS if runs.providers else max(THREADS // (count or 1), 1),
            optimizes=fusion is Fusion.DEFAULT or is_worth_fusing,
            # Sessions that each kept their memory would together hold every activation.
            keeps_memory=len(self._pieces) == 1,
            # It changes the order of sums, which only the fast way may.
            prepacks=fusion is not Fusion.FAST or is_worth_packing,
        )
        weights = _only_outputs(piece.weights) if piece.weights else {}
        return lambda feeds: session.run(piece.outputs, feeds | weights)

    def run(self, states: Iterable[Feeds]) -> Iterator[_Result]:
        running: deque[Future[_Result]] = deque()
        before: list[Event] = []
        with ThreadPoolExecutor(self._width) as pool:
            for index, state in enumerate(states):
                own = [Event() for _ in self._pieces]
                running.append(pool.submit(self._pass, index, state, before, own))
                before = own
                while running and len(running) >= min(self._width + 1, _ROOM // self._state_bytes):
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        self._sessions, self._first = [], None

    def _pass(self, index: int, state: Feeds, before: list[Event], own: list[Event]) -> _Result:
        """Each event says that a sample's taps of one piece are reduced."""
        kept: list[Tap] = []
        peak = 1
        try:
            for place, piece in enumerate(self._pieces):
                if before and piece.has_noise:  # each run takes a session's next draws
                    before[place].wait()
                is_needed = not piece.is_tail or index in self._tapping.rare_runs
                state = state | self._outputs(place, index, state) if is_needed else {}
                peak = max(peak, sum(getattr(values, "nbytes", 0) for values in state.values()))
                if before:
                    before[place].wait()
                with np.errstate(all="ignore"):
                    for tensor in piece.taps if is_needed else ():
                        kept += self._tapping.reduce(
                            Tap(tensor, index, self._values(piece, tensor, state))
                        )
                own[place].set()
                state = {name: state[name] for name in piece.passed_on if name in state}
        finally:
            for event in own:  # after a failure too, or the next sample would wait for ever
                event.set()
        self._state_bytes = peak
        return state, kept

    def _outputs(self, place: int, index: int, state: Feeds) -> Feeds:
        piece, run = self._pieces[place], self._sessions[place].result()
        if run is None:
            return {}
        known = state | (self._tapping.settings or {})
        feeds = {name: known[name] for name in piece.inputs if name in known}
        if self._first and _are_equal(feeds, self._first[0]):
            return self._first[1]
        outputs = dict(zip(piece.outputs, run(feeds), strict=True))
        if index == 0 and self._shares_first:
            self._first = feeds, outputs
        return outputs

    def _values(self, piece: Piece, tensor: Tensor, state: Feeds) -> list[Any]:
        if vector := piece.exposed.get(tensor):
            unpacked = unpacked_excerpt if tensor in self._tapping.excerpts else unpacked_values
            return unpacked(state[vector])
        return [state[tensor.name]] if tensor.name in state else []


def _only_outputs(model: Model) -> Feeds:
    """Those of a model without inputs."""
    names = [output.name for output in model.proto.graph.output]
    return dict(zip(names, Session(model, keeps_memory=False).run(names, {}), strict=True))


def _are_equal(feeds: Feeds, others: Feeds) -> bool:
    return feeds.keys() == others.keys() and all(
        type(values) is type(others[name]) is np.ndarray and np.array_equal(values, others[name])
        for name, values in feeds.items()
    )

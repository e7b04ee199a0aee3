"""What a refiner works with: it asks for probes, and learns from each when it is finished."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from afe_onnx.calibrate.calibration import Refinements
from afe_onnx.calibrate.disk_cache import DiskCache
from afe_onnx.calibrate.matrices import Matrix, RoundingError
from afe_onnx.errors import blaming_plugin
from afe_onnx.ir.graph import Node, Tensor, is_enterable
from afe_onnx.ir.plan import Plan
from afe_onnx.ir.weight import Array, Extent
from afe_onnx.runtime.execute.probes import Probe, Rows, observe
from afe_onnx.runtime.execute.runs import Runs
from afe_onnx.runtime.execute.threads import worker_count
from afe_onnx.targets.target import Target

P = TypeVar("P", bound=Probe)
T = TypeVar("T")
MOST_ROWS = 4096  # of a product's input, that any refiner reads
_ROOM = 56 << 20  # bytes for each core, of tasks that run or wait; a larger task runs alone


@dataclass
class InputRows:
    """Rows that products read: some to fit to, and some held back."""

    fitted: Array
    held_back: Array
    derived: dict[object, Any] = field(default_factory=dict)  # for their other readers to reuse


_Learner = Callable[[InputRows], None]
_Inputs = tuple[tuple[Tensor, ...], int, int]  # with the axis and the number of their channels


@dataclass
class Study:
    """One run over the samples, which serves all refiners. `plan` is the one without a list."""

    plan: Plan
    target: Target
    runs: Runs
    found: Refinements = field(default_factory=Refinements)
    disk: DiskCache = field(default_factory=DiskCache)
    errors: dict[str, RoundingError] = field(default_factory=dict)  # of the weights that GPTQ saw
    estimated: Collection[Tensor] = ()  # whose ranges this very run has yet to measure
    afterwards: list[Callable[[], None]] = field(default_factory=list)
    _learners: dict[Probe, Callable[[Any], object]] = field(default_factory=dict)
    _rows: dict[_Inputs, list[tuple[int, _Learner]]] = field(default_factory=dict)
    _tasks: deque[tuple[Future[Any], int, Callable[[Any], object]]] = field(default_factory=deque)
    _pool: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(worker_count()))

    def watch(self, tensor: Tensor, add: Callable[[Array, bool], object]) -> None:
        """Have `add` called with each value of an activation, and whether it is held back."""
        blamed = blaming_plugin("a refiner", self.target.name)(add)
        self.ask(_Watcher(tensor, blamed), lambda probe: None)

    def clip(self, tensor: Tensor, low: float, high: float) -> None:
        """Let a tensor's 8-bit grid span this range."""
        self.found.ranges[tensor.name] = Extent(float(low), float(high))

    def ask(self, probe: P, learn: Callable[[P], object]) -> None:
        """Have a probe fed, and then passed to `learn`."""
        if is_enterable(probe.tensor.scope):
            self._learners[probe] = learn

    def ask_rows(self, nodes: list[Node], matrix: Matrix, count: int, learn: _Learner) -> None:
        """Ask for so many rows of what some products read. Readers of one input share theirs."""
        tensors = tuple(dict.fromkeys(node.inputs[0] for node in nodes if is_enterable(node.scope)))
        if tensors:
            self._rows.setdefault((tensors, matrix.axis, matrix.inputs), []).append((count, learn))

    def start(self, task: Callable[[], T], nbytes: int, take: Callable[[T], object]) -> None:
        """Run a long task beside others. `take` gets the results in order, on this thread."""
        room = _ROOM * worker_count()
        self._make_room(room - nbytes)
        self._tasks.append((self._pool.submit(task), nbytes, take))
        self._make_room(room)

    def _make_room(self, left: int) -> None:
        while self._tasks and sum(nbytes for _, nbytes, _ in self._tasks) > left:
            future, _, take = self._tasks.popleft()
            take(future.result())

    def matrices(self) -> Iterator[tuple[Node, Matrix]]:
        """The products of an activation and a weight that the plan rounds."""
        for node in self.plan.graph.nodes:
            is_rounded = (node, 1) in self.plan.grids and node.inputs[0].is_activation
            if is_rounded and (matrix := Matrix.of(self.plan.graph, node)):
                yield node, matrix

    def run(self) -> None:
        """Run the samples. Rows come last, since what is learned from them depends on ranges."""
        for key, requests in self._rows.items():
            counts, learners = zip(*requests, strict=True)
            self.ask(Rows(*key, max(counts), self.runs), partial(_share_rows, learners))
        with self._pool:
            for probe in observe(self.plan.graph, self._learners, self.runs, "refining"):
                self._learners[probe](probe)
            self._make_room(-1)
        for step in self.afterwards:
            step()


def _share_rows(learners: Iterable[_Learner], probe: Rows) -> None:
    rows = InputRows(*probe.take())
    if len(rows.fitted) and len(rows.held_back):
        for learn in learners:
            learn(rows)


class _Watcher(Probe):
    def __init__(self, tensor: Tensor, add: Callable[[Array, bool], object]) -> None:
        super().__init__(tensor)
        self._add = add
        self.stands_alone = False  # a plugin's function may share its state among tensors

    def add(self, values: Any, is_held_back: bool) -> None:
        self._add(values, is_held_back)

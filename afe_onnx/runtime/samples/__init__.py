"""Samples, checked against a model's inputs and read one at a time."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set, Sized
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from afe_onnx.analysis.caches import Dims, past_dims
from afe_onnx.errors import DataError, NoSamplesError, nearest
from afe_onnx.frontend.inline import with_functions_inlined
from afe_onnx.ir.graph import Graph
from afe_onnx.ir.storage.access import note_inputs
from afe_onnx.runtime.execute.replay import Run
from afe_onnx.runtime.execute.session import Feeds
from afe_onnx.runtime.execute.simulator import Simulation
from afe_onnx.runtime.metrics.difference import as_array
from afe_onnx.runtime.recording.files import is_recording, new_arrays
from afe_onnx.runtime.samples.arrays import ONLY_INPUT, Record
from afe_onnx.runtime.samples.checks import Survey, suspicions
from afe_onnx.runtime.samples.files import Source, find_sources
from afe_onnx.runtime.samples.images import Images, PathLike
from afe_onnx.runtime.samples.inputs import (
    Column,
    count_runs,
    empty_past,
    model_inputs,
)
from afe_onnx.runtime.samples.recorded import RecordedSequence, sequences_for
from afe_onnx.runtime.samples.text import Text

Item = PathLike | Images | Text | Mapping[str, Any]
Data = Item | Iterable[Item]
MAX_SAMPLES = 1_000_000  # in one array
_NONE = "there are no samples; give at least one"
_PATHS = (str, os.PathLike, Images, Text)


class Samples:
    """The feeds of each run. 16-bit float inputs are fed as float32, as simulations take them."""

    def __init__(self, data: Data, graph: Graph, original: Graph | None = None) -> None:
        """`original` is the model that `graph` was made from, which a recording was made with."""
        self._original, self._survey = original or graph, Survey(graph)
        self.graph, self._inputs = graph, model_inputs(graph)
        self._items = _items(data, self._original)
        listed = self._items if isinstance(self._items, list) else []
        self.files = [file for item in listed if isinstance(item, Source) for file in item.files]
        self.files += (item.path for item in listed if isinstance(item, RecordedSequence))
        note_inputs(self.files)
        self._seen: set[str] = set()  # the labels of the runs that have been read
        self._suspects: dict[str, list[str]] = {}  # for each doubt, the runs that raise it

    def replayable(self) -> Samples:
        """Keep what a generator gives, for callers that read the samples twice."""
        self._items = list(self._items)
        return self

    @property
    def count(self) -> int:
        """The number of runs; 0 for a generator that has not been kept."""
        if not isinstance(self._items, list):
            return len(self._items) if isinstance(self._items, Sized) else 0
        return sum(self.lengths)

    @cached_property
    def lengths(self) -> list[int]:
        """The number of runs in each sequence. A sample that is not recorded is one of its own."""
        found: list[int] = []
        for item, count in zip(self._items, self._counts, strict=True):
            found += [count] if isinstance(item, RecordedSequence) else [1] * count
        return found

    @cached_property
    def _counts(self) -> list[int]:
        """The number of runs in each item."""
        return [
            len(item.runs)
            if isinstance(item, RecordedSequence)
            else sum(count for *_, count in self._records(number, item))
            for number, item in enumerate(self._items, 1)
        ]

    @cached_property
    def digests(self) -> list[tuple[bytes, int]]:
        """For each sequence, a hash of what it feeds, and its number of runs."""
        found: list[tuple[bytes, int]] = []
        for number, item in enumerate(self._items, 1):
            if isinstance(item, RecordedSequence):
                fed = (digest_of(new_arrays(item.path, run)) for run in item.runs)
                found.append((b"".join(fed), len(item.runs)))
                continue
            for _, columns, count in self._records(number, item):
                runs = ({c.input.name: c.run(i)[1] for c in columns} for i in range(count))
                found += ((digest_of(feeds), 1) for feeds in runs)
        return found

    @property
    def warnings(self) -> list[str]:
        """A line for each kind of suspect sample, among those that have been read."""
        lines = []
        for doubt, labels in self._suspects.items():
            more = f" and {len(labels) - 1:,} more" if len(labels) > 1 else ""
            lines.append(f"{labels[0]}{more}: {doubt}")
        return lines + self._survey.doubts()

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each input, which all runs must share."""
        found: dict[str, tuple[tuple[int, ...], str]] = {}
        for label, feeds in self.replayable()._runs():
            for name, value in feeds.items():
                if isinstance(value, np.ndarray):
                    shape, first = found.setdefault(name, (value.shape, label))
                    if value.shape != shape:
                        raise DataError(
                            f"input {name!r} has the shape {list(shape)} in {first}, but"
                            f" {list(value.shape)} in {label}; give samples of one shape"
                        )
        return {name: shape for name, (shape, _) in found.items()}

    def __iter__(self) -> Iterator[Feeds]:
        return (feeds for _, feeds in self._runs())

    def picked(self, indices: Iterable[int]) -> Iterator[Feeds]:
        """Some of the runs, in their order. The files of the others are not opened."""
        if not any(self._counts):
            raise DataError(_NONE)
        wanted, start = set(indices), 0
        for number, (item, count) in enumerate(zip(self._items, self._counts, strict=True), 1):
            if own := {run for run in range(count) if start + run in wanted}:
                yield from (feeds for _, feeds in self._runs_of(number, item, own))
            start += count

    def _runs(self) -> Iterator[tuple[str, Feeds]]:
        is_empty = True
        for number, item in enumerate(self._items, 1):
            for run in self._runs_of(number, item):
                is_empty = False
                yield run
        if is_empty:
            raise DataError(_NONE)

    def _runs_of(
        self, number: int, item: object, wanted: Set[int] | None = None
    ) -> Iterator[tuple[str, Feeds]]:
        """The label and the feeds of each of an item's runs, or of those in `wanted`."""
        if isinstance(item, RecordedSequence):
            for step in islice(item.steps(self._run_original), max(wanted) + 1 if wanted else None):
                if wanted is None or step.index in wanted:
                    yield f"{item.path} (run {step.index + 1})", step
            return
        start = 0
        for whole, columns, count in self._records(number, item):
            for index in range(count):
                if wanted is None or start + index in wanted:
                    label = f"{whole} (run {index + 1})" if count > 1 else whole
                    yield label, self._feeds(label, columns, index)
            start += count

    def _feeds(self, label: str, columns: list[Column], index: int) -> Feeds:
        given, feeds = {}, {}
        for column in columns:
            given[column.input.name], feeds[column.input.name] = column.run(index)
        if label not in self._seen:
            self._seen.add(label)
            for doubt in suspicions(given, feeds):
                self._suspects.setdefault(doubt, []).append(label)
            self._survey.add(label, feeds)
        left_out = [f.name for f in self._inputs if f.is_required and f.name not in feeds]
        return feeds | {n: empty_past(self._past[n], self._inputs, feeds) for n in left_out}

    def _run_original(self, feeds: Feeds) -> Mapping[str, Any]:
        return self._simulation(feeds)

    @cached_property
    def _simulation(self) -> Run:
        return Simulation(with_functions_inlined(self._original)).load()

    def _records(self, number: int, item: object) -> Iterator[tuple[str, list[Column], int]]:
        """Each record's label, its arrays and its number of runs, without reading any values."""
        records: Iterable[Record]
        if isinstance(item, Source):
            records = item.records(self._inputs)
        elif isinstance(item, Mapping):
            records = [(f"sample {number}", item)]
        else:
            raise DataError(f"sample {number} is not a dict from input names to arrays")
        for label, values in records:
            named = self._named(label, values)
            columns = [Column(named[f.name], f, label) for f in self._inputs if f.name in named]
            if (count := count_runs(columns, label)) > MAX_SAMPLES:
                raise DataError(f"{label} holds more than {MAX_SAMPLES:,} runs; give fewer")
            yield label, columns, count

    @cached_property
    def _past(self) -> dict[str, Dims]:
        return self._original.fact(past_dims)

    def _named(self, label: str, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """The arrays by their inputs' names, once it is sure that none is missing."""
        missing = [fed.name for fed in self._inputs if fed.is_required and fed.name not in values]
        if missing and self._past.keys().isdisjoint(values):  # half a cache is a mistake
            missing = [name for name in missing if name not in self._past]
        if not missing:
            return values
        if list(values) in ([ONLY_INPUT], ["arr_0"]):
            if len(missing) == 1:
                return dict(zip(missing, values.values(), strict=True))
            raise DataError(
                f"{label} holds one unnamed array, but the inputs are {_listed(missing)};"
                " save them by name with numpy.savez"
            )
        known = {fed.name for fed in self._inputs}
        unused = [str(key) for key in values if key not in known]
        advice = nearest(missing[0], unused, 1) or "; save one array for each input"
        held = _listed([*unused, *(key for key in values if key in known)]) or "nothing"
        raise NoSamplesError(f"{label} holds {held}, and lacks the input {missing[0]!r}{advice}")


def digest_of(feeds: Mapping[str, Any]) -> bytes:
    """A hash of one run's arrays."""
    digest = hashlib.sha1(usedforsecurity=False)
    for name, value in sorted(feeds.items()):
        array = as_array(value)
        digest.update(repr((name, array.shape)).encode())
        digest.update(repr(array.tolist()).encode() if array.dtype == object else array.tobytes())
    return digest.digest()


def _items(data: Data, graph: Graph) -> Iterable[object]:
    """Paths are looked up at once, while a generator of feeds is left to run later."""
    if isinstance(data, (*_PATHS, Mapping)):
        data = [data]
    if not isinstance(data, Iterable):
        raise DataError("data is a path, a list of paths, or dicts from input names to arrays")
    if isinstance(data, Iterator):
        head = list(islice(data, 1))
        data = chain(head, data)
        data = list(data) if head and isinstance(head[0], _PATHS) else data
    if not isinstance(data, list | tuple | set):
        return data
    return [each for item in data for each in _looked_up(item, graph)]


def _looked_up(item: object, graph: Graph) -> Sequence[object]:
    if isinstance(item, Text):
        return [item.source(graph)]
    if isinstance(item, str | os.PathLike) and is_recording(Path(item)):
        return sequences_for(Path(item), graph)
    return find_sources(item) if isinstance(item, str | os.PathLike | Images) else [item]


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names[:8])) + (" and more" if len(names) > 8 else "")

"""Samples that a model accepts, but that are probably not what the user meant."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from afe_onnx.ir.graph import Graph
from afe_onnx.ir.weight import Array, Extent

_WILD = 16  # times the size of all other samples
_STATE = re.compile("state|hidden|memory|cache|past|^[hc]_?(0|in|n)?$", re.IGNORECASE)
_LEAST_ROW = 32  # pixels, for neighbours to tell a layout


def suspicions(given: Mapping[str, Any], feeds: Mapping[str, Any]) -> Iterator[str]:
    """What is odd about one run, as it was given and as it is fed."""
    arrays = {name: a for name, a in feeds.items() if isinstance(a, np.ndarray) and a.size > 1}
    floats = {name: array for name, array in arrays.items() if array.dtype.kind == "f"}
    # A state, a mask or token types may well be zero, beside a first input that is not.
    telling = dict(list(arrays.items())[:1]) | floats
    if telling and not any(np.count_nonzero(array) for array in telling.values()):
        yield f"input {next(iter(telling))!r} is all zeros; give real data"
    for name, array in floats.items():
        if given[name].dtype == np.uint8 and array.max() > 1:
            yield (
                f"input {name!r} holds uint8 pixels, but the model takes floats;"
                " normalize them as in training, or save them as float32 if it takes 0 to 255"
            )
        if _is_interleaved(array):
            yield (
                f"input {name!r} looks like an image with its channels last,"
                " but the model takes them first; transpose it"
            )


def _is_interleaved(array: Array) -> bool:
    """Whether RGB seems interleaved: a value is then closer to the third next than to the next."""
    if array.ndim != 4 or array.shape[1] != 3 or min(array.shape[2:]) < _LEAST_ROW:
        return False
    plane = array[0, 0]
    with np.errstate(all="ignore"):
        first, third = (np.abs(plane[:, step:] - plane[:, :-step]).mean() for step in (1, 3))
    return bool(third < 0.7 * first)


class Survey:
    """What is odd about a set of runs, though each of them may be fine."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._peaks: dict[str, dict[str, float]] = {}  # of each float input, by the run's label

    def add(self, label: str, feeds: Mapping[str, Any]) -> None:
        """Take note of one run."""
        for name, array in feeds.items():
            if isinstance(array, np.ndarray) and array.dtype.kind == "f" and array.size > 1:
                self._peaks.setdefault(name, {})[label] = Extent.of(array).peak

    def doubts(self) -> list[str]:
        """A line for each input with a wild sample, and one for the states that are always zero."""
        found = [line for name in self._peaks if (line := self._wild(name))]
        zero = [name for name, peaks in self._peaks.items() if not any(peaks.values())]
        if len(zero) < len(self._graph.inputs) and (states := list(filter(self._is_state, zero))):
            more = f" and {len(states) - 1} more" if states[1:] else ""
            found.append(
                f"the state {states[0]!r}{more} is zero in all samples, so later steps"
                " may go wrong; give samples from the middle of a sequence too"
            )
        return found

    def _wild(self, name: str) -> str | None:
        ranked = sorted(self._peaks[name].items(), key=lambda pair: -pair[1])
        for count in range(1, max(len(ranked) // 10, len(ranked) > 2) + 1):
            (label, peak), usual = ranked[0], ranked[count][1]
            if 0 < _WILD * usual < ranked[count - 1][1] and "mask" not in name:
                more = f" and {count - 1} more" if count > 1 else ""
                return (
                    f"{label}{more}: input {name!r} reaches {peak:.3g}, and only {usual:.3g} in"
                    " the other samples; prepare all alike, or leave it out"
                )
        return None

    def _is_state(self, name: str) -> bool:
        """Whether an input has such a name, or an output is declared just as it is."""
        proto = self._graph.main.proto
        own = next(info.type for info in proto.input if info.name == name)
        is_returned = any(info.type == own for info in proto.output) and "mask" not in name
        return is_returned or bool(_STATE.search(name))

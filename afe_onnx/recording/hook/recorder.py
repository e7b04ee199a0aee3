"""Save what a program feeds to its onnxruntime sessions. docs/recording.md describes the files.

This runs inside the program, so it imports nothing of afe, and lets no error of its own escape.
"""

from __future__ import annotations

import ctypes
import hashlib
import inspect
import io
import json
import os
import random
import sys
import threading
import time
from collections import OrderedDict
from contextlib import contextmanager, suppress
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

SUFFIX, MODEL_FILE = ".runs", "model.json"
LONGEST = 256  # runs of one sequence; a longer stream goes on in a new one
_MOST_BRANCHES = 8
_REMEMBERED = 1024  # outputs that may yet come back as inputs
_ELEMENTS = {1: "f4", 2: "u1", 3: "i1", 6: "i4", 7: "i8", 9: "?", 10: "f2", 11: "f8"}  # of ONNX
_LISTED = {"tensor(float)": "f4", "tensor(double)": "f8", "tensor(int32)": "i4"}
_PART, _PARTS = 1 << 16, 128  # of a model, for its digest


def digest_of(model: bytes | os.PathLike[str] | str) -> str:
    """A model's identity: its size, and all of its bytes or else parts spread over them."""
    with io.BytesIO(model) if isinstance(model, bytes) else open(model, "rb") as file:
        size = file.seek(0, os.SEEK_END)
        digest = hashlib.sha256(str(size).encode())
        for start in range(0, size, max(size // _PARTS, _PART)):
            file.seek(start)
            digest.update(file.read(_PART))
    return digest.hexdigest()[:16]


def _fingerprint(array: Any) -> object:
    """What tells a float tensor from others, quickly. None for one that may be equal by chance."""
    if not isinstance(array, np.ndarray) or array.dtype.kind != "f" or not array.size:
        return None
    some = array.flat[:: array.size // 61 | 1]
    return (array.shape, some.tobytes()) if np.count_nonzero(some) else None


class _Sequence:
    """Runs of which each takes an output of an earlier one. Without a file it is not kept."""

    def __init__(self, path: Path | None) -> None:
        self.path, self.length = path, 0
        self.last: dict[str, Any] = {}  # the value that each input was last stored with

    def encoded(self, feeds: dict[str, Any], links: dict[str, tuple[int, str]]) -> bytes:
        """A line of JSON that says where each input comes from, and then the new arrays."""
        sources: dict[str, object] = {}
        arrays = io.BytesIO()
        for name, value in feeds.items():
            old = self.last.get(name)
            if name in links:
                sources[name] = links[name]
            elif old is not None and old.dtype == value.dtype and np.array_equal(old, value):
                sources[name] = "same"
            else:
                sources[name], self.last[name] = "new", value.copy()
                np.save(arrays, value, allow_pickle=False)
        header = json.dumps({"inputs": sources, "bytes": arrays.tell()})
        return header.encode() + b"\n" + arrays.getvalue()


class _Model:
    """Chooses which sequences of one model to keep: `keep` for each branch, all as likely."""

    def __init__(self, folder: Path, name: str, keep: int) -> None:
        folder.mkdir(exist_ok=True)
        (folder / MODEL_FILE).write_text(json.dumps({"name": name}))
        self._folder, self._keep, self._random = folder, keep, random.Random(0)
        self._kept: dict[str, list[_Sequence]] = {}
        self._counts: dict[str, int] = {}
        self._outputs: OrderedDict[object, tuple[_Sequence, int, str]] = OrderedDict()

    def place(self, feeds: dict[str, Any]) -> tuple[_Sequence, dict[str, tuple[int, str]]]:
        """The sequence that a run belongs to, and the step and output behind each state input."""
        marks = {name: _fingerprint(value) for name, value in feeds.items()}
        found = {name: self._outputs[mark] for name, mark in marks.items() if mark in self._outputs}
        for name in found:
            self._outputs.move_to_end(marks[name])
        sequence = min((each[0] for each in found.values()), key=lambda s: s.length, default=None)
        if sequence is None or sequence.length >= LONGEST:
            return self._new_sequence(feeds), {}
        return sequence, {name: each[1:] for name, each in found.items() if each[0] is sequence}

    def note(self, sequence: _Sequence, outputs: dict[str, Any]) -> None:
        """Remember a run's outputs, to know them if they come back."""
        for name, value in outputs.items():
            if mark := _fingerprint(value):
                self._outputs[mark] = sequence, sequence.length, name
                self._outputs.move_to_end(mark)
        sequence.length += 1
        while len(self._outputs) > _REMEMBERED:
            self._outputs.popitem(last=False)

    def _new_sequence(self, feeds: dict[str, Any]) -> _Sequence:
        # Flags and empty inputs are what usually picks a branch.
        flags = [
            (name, value.tolist() if value.size else None)
            for name, value in sorted(feeds.items())
            if not value.size
            or (value.dtype.kind, value.size) == ("b", 1)
            or (value.dtype.kind in "iu" and not value.ndim)
        ]
        branch = hashlib.sha256(repr(flags).encode()).hexdigest()[:4]
        if branch not in self._kept and len(self._kept) >= _MOST_BRANCHES:
            branch = "more"
        kept, count = self._kept.setdefault(branch, []), self._counts.get(branch, 0)
        self._counts[branch] = count + 1
        # Reservoir sampling, in which the very first stays.
        slot = count if count < self._keep else self._random.randint(1, count)
        if slot >= self._keep:
            return _Sequence(None)
        sequence = _Sequence(self._folder / f"{time.time_ns():020}-{os.getpid()}-{branch}{SUFFIX}")
        for old in kept[slot : slot + 1]:
            with suppress(OSError):
                os.unlink(old.path or "")
            old.path, old.last = None, {}
        for other in kept[:-2]:  # only a live sequence is worth its copies
            other.last = {}
        kept[slot : slot + 1] = [sequence]
        return sequence


class Recorder:
    """Wraps onnxruntime's classes, so that each run is seen."""

    def __init__(self, folder: str, keep: int) -> None:
        self._folder, self._keep = Path(folder), keep
        self._models: dict[str, _Model] = {}
        self._lock, self._has_failed = threading.Lock(), False
        self._wrapped: list[tuple[type, str, Any]] = []

    def attach(self, ort: Any) -> None:
        """Start to record."""
        self._wrap(ort.InferenceSession, "__init__", self._open)
        for name in ("run", "run_with_ort_values"):
            self._wrap(ort.InferenceSession, name, self._run)
        self._wrap(ort.InferenceSession, "run_with_iobinding", self._run_bound)
        for name in ("bind_cpu_input", "bind_ortvalue_input", "bind_input"):
            self._wrap(ort.IOBinding, name, _bind_input)
        for name in ("bind_output", "bind_ortvalue_output"):
            self._wrap(ort.IOBinding, name, _bind_output)
        for name, key in (
            ("clear_binding_inputs", "_afe_inputs"),
            ("clear_binding_outputs", "_afe_outputs"),
        ):
            self._wrap(ort.IOBinding, name, partial(_clear, key))
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start_afresh)

    def detach(self) -> None:
        """Stop."""
        while self._wrapped:
            setattr(*self._wrapped.pop())

    def _start_afresh(self) -> None:
        self._models, self._lock = {}, threading.Lock()

    def _wrap(self, owner: type, name: str, around: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @wraps(original)
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            return around(original, *arguments, **keywords)

        self._wrapped.append((owner, name, original))
        setattr(owner, name, wrapper)

    @contextmanager
    def _harmless(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._has_failed:
                self._has_failed = True
                print(f"warning: afe could not record some runs: {error}", file=sys.stderr)

    def _open(self, original: Any, session: Any, *arguments: Any, **keywords: Any) -> None:
        original(session, *arguments, **keywords)
        with self._harmless(), self._lock:
            self._model_of(session)  # now, since the file may be gone by the first run

    def _model_of(self, session: Any) -> _Model:
        if "_afe_model" not in vars(session):
            path = session._model_path
            name = os.path.basename(path) if path else "a model in memory"
            session._afe_model = digest_of(path or session._model_bytes), name
        digest, name = session._afe_model
        if digest not in self._models:
            self._models[digest] = _Model(self._folder / digest, name, self._keep)
        return self._models[digest]

    def _run(self, original: Any, session: Any, *arguments: Any, **keywords: Any) -> Any:
        keys = (
            "output_names",
            "input_feed" if original.__name__ == "run" else "input_dict_ort_values",
        )
        given = {**dict(zip(keys, arguments)), **keywords}

        def named(results: Any) -> dict[str, Any]:
            names = given.get(keys[0]) or [output.name for output in session.get_outputs()]
            return dict(zip(names, results))

        run = partial(original, session, *arguments, **keywords)
        return self._recorded(session, given.get(keys[1], {}), run, named)

    def _run_bound(self, original: Any, session: Any, *arguments: Any, **keywords: Any) -> Any:
        binding = arguments[0] if arguments else keywords["iobinding"]

        def named(_: None) -> dict[str, Any]:
            names = vars(binding).get("_afe_outputs", {})
            return dict(zip(names, binding.copy_outputs_to_cpu()))

        run = partial(original, session, *arguments, **keywords)
        return self._recorded(session, vars(binding).get("_afe_inputs", {}), run, named)

    def _recorded(
        self,
        session: Any,
        given: Any,
        run: Callable[[], Any],
        named: Callable[[Any], dict[str, Any]],
    ) -> Any:
        """Inputs are read first, since a run may overwrite them, and saved only if it succeeds."""
        feeds = None
        with self._harmless():
            feeds = {name: _as_array(session, name, value) for name, value in given.items()}
        results = run()
        with self._harmless(), self._lock:
            if feeds:
                model = self._model_of(session)
                sequence, links = model.place(feeds)
                if sequence.path:
                    record = sequence.encoded(feeds, links)
                    with sequence.path.open("ab") as file:
                        file.write(record)
                outputs = named(results).items()
                model.note(
                    sequence, {n: v.numpy() if hasattr(v, "numpy") else v for n, v in outputs}
                )
        return results


def _as_array(session: Any, name: str, value: Any) -> Any:
    """A fed value as an array. One in a buffer that a run could write to is copied."""
    if callable(value):
        return value()
    if isinstance(value, list):  # onnxruntime reads it in the input's own type
        kinds = {each.name: each.type for each in session.get_inputs()}
        value = np.asarray(value, _LISTED.get(kinds.get(name, "")))
    array = value.numpy().copy() if hasattr(value, "is_tensor") else np.asarray(value)
    if array.dtype.kind == "O" and not all(isinstance(item, (str, bytes)) for item in array.flat):
        raise TypeError("an input is no tensor")
    return array.astype(str) if array.dtype.kind == "O" else array


def _bind_input(original: Any, binding: Any, *arguments: Any, **keywords: Any) -> None:
    original(binding, *arguments, **keywords)
    name, *rest = list(
        inspect.signature(original).bind(binding, *arguments, **keywords).arguments.values()
    )[1:]
    vars(binding).setdefault("_afe_inputs", {})[name] = partial(_at, *rest) if rest[1:] else rest[0]


def _at(device: str, _: int, element: Any, shape: Any, address: int) -> Any:
    """The values of an input that was bound by its address."""
    if device != "cpu":
        raise TypeError(f"an input lies on the device {device}; record a run on the CPU")
    dtype = np.dtype(_ELEMENTS[element] if isinstance(element, int) else element)
    data = ctypes.string_at(address, int(np.prod(shape)) * dtype.itemsize)
    return np.frombuffer(data, dtype).reshape(tuple(shape))


def _bind_output(original: Any, binding: Any, *arguments: Any, **keywords: Any) -> None:
    original(binding, *arguments, **keywords)
    vars(binding).setdefault("_afe_outputs", {})[
        arguments[0] if arguments else keywords["name"]
    ] = None


def _clear(key: str, original: Any, binding: Any) -> None:
    original(binding)
    vars(binding).pop(key, None)

"""An output says how it was made, in its metadata. That holds no path and no sample."""

from __future__ import annotations

import hashlib
import json
from contextlib import suppress
from functools import reduce
from typing import Any

from afe_onnx.driver.job import Job
from afe_onnx.ir.graph import Graph
from afe_onnx.ir.model import Model
from afe_onnx.targets.idle_keys import changed_keys
from afe_onnx.targets.registry import built_in, load_target
from afe_onnx.targets.target import Target
from afe_onnx.version import __version__

KEY = "afe"
# To read all of a larger model would add a third to a conversion that only copies it.
_WHOLE_BYTES = 8 << 20
_STRETCHES, _STRETCH = 2, 1024  # of each weight of such a model, and the values in each


def record_provenance(job: Job, output: Model) -> None:
    """Put the record into the output. If that is its source over again, the old record stays."""
    source, earlier = job.source.model, _record_of(job.source.model)
    is_again = earlier.get("target") == job.target.name
    if is_again and output.proto.graph.node == source.proto.graph.node:
        return
    record = {
        "version": __version__,
        "target": job.target.name,
        "options": _options(job),
        # A model that afe converts again still comes from the first one.
        "source": earlier.get("source") or job.source.fact(source_digest),
    }
    entries = output.unpacked[0].metadata_props
    entry = next((each for each in entries if each.key == KEY), None) or entries.add(key=KEY)
    entry.value = json.dumps(record)


def source_digest(graph: Graph) -> str:
    """A hash of a model's graph and weights. Of a large model, it takes parts of each weight."""
    model = graph.model
    digest = hashlib.sha256(model.proto.SerializeToString(deterministic=True))
    is_small = sum(weight.nbytes for weight in model.weights) <= _WHOLE_BYTES
    for weight in model.weights:
        step = max(weight.size // _STRETCHES, _STRETCH)
        parts = ((at, min(at + _STRETCH, weight.size)) for at in range(0, weight.size, step))
        for start, stop in weight.spans() if is_small else parts:
            digest.update(weight.read(start, stop).tobytes())
    return digest.hexdigest()[:32]


def _record_of(model: Model) -> dict[str, Any]:
    with suppress(KeyError, ValueError, TypeError, RecursionError):
        return dict(json.loads(model.metadata[KEY]))
    return {}


def _options(job: Job) -> dict[str, Any]:
    """Those that differ from the default."""
    options = job.options
    found = {
        "promote": [f"{match.selector} {match.choice.precision}" for match in job.matches],
        "samples": job.runs and sum(map(len, job.runs.split)),
        "metric": options.metric and options.metric.name,
        "goal": options.goal,
        "opset": options.opset,
        "shape": {name: list(map(int, dims)) for name, dims in (options.shapes or {}).items()},
        "keep-io-types": None if options.keep_io_types else False,
        "set": _settings(job.target),
    }
    return {key: value for key, value in found.items() if value not in (None, [], {})}


def _settings(target: Target) -> dict[str, Any]:
    """The keys in which a target differs from the built-in one of its name."""
    if target.name not in built_in():
        return {}
    keys = changed_keys(target, load_target(target.name))
    return {key: _plain(reduce(getattr, key.split("."), target)) for key in keys}


def _plain(value: Any) -> Any:
    """For JSON. Code goes by its name, since its repr holds an address or a path."""
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, str | int | bool | None):
        return value
    if isinstance(value, float):
        return value if abs(value) < float("inf") else str(value)
    return getattr(value, "__name__", None) or type(value).__name__

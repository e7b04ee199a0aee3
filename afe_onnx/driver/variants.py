"""Beside each float model of a folder, write the variants that transformers.js looks for."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from afe_onnx.driver.choose import Conversion, Referee
from afe_onnx.driver.folder import Entry, FolderResult, Member, members, models_in, naming
from afe_onnx.driver.library import PathLike, annotate_model
from afe_onnx.errors import ModelError
from afe_onnx.frontend import load_graph
from afe_onnx.ir.floats import usual_float_flags
from afe_onnx.ir.storage.access import one_run
from afe_onnx.ir.storage.text import read_config
from afe_onnx.ir.storage.writer import MAX_INLINE_BYTES
from afe_onnx.runtime.execute.runs import Progress
from afe_onnx.runtime.samples import Data

# The end of each variant's name, with its `dtype` in transformers.js and the target that makes it.
VARIANTS = {
    "_fp16": ("fp16", "fp16"),
    "_quantized": ("q8", "dynamic"),
    "_q4": ("q4", "weights"),
    "_q4f16": ("q4f16", "weights-fp16"),
}
_OTHERS = ("_int8", "_uint8", "_bnb4", "_q8", "_q2", "_q2f16", "_q1", "_q1f16")  # are only copied
_CONFIG, _SECTION, _EXTERNAL = (
    Path("config.json"),
    "transformers.js_config",
    "use_external_data_format",
)


@dataclass
class Variants:
    """The new folder, and for each float model its size and its variants by their names."""

    output: FolderResult
    models: dict[Path, tuple[int, dict[Path, Conversion]]]


@one_run()
@usual_float_flags()
def make_variants(
    folder: PathLike, data: Data | None = None, progress: Progress | None = None
) -> Variants:
    """With samples, each variant is calibrated on them, and its time and accuracy are measured."""
    source = Path(folder)
    floats = [n for n in models_in(source) if not n.stem.endswith((*VARIANTS, *_OTHERS))]
    if not floats:
        raise ModelError(f"{source} holds variants alone; put the float model beside them")
    config, entries, found = _Config(source), dict[Path, Entry](), {}
    for model in members(source, None, data, names=floats):
        with naming(model.name):
            found[model.name] = model.nbytes, _variants(source, model, config, entries, progress)

    def is_stale(name: Path) -> bool:
        """An earlier variant, or one of its weight files."""
        return name.with_name(re.sub(r"[._]data(_\d+)?$", "", name.name)) in entries

    return Variants(FolderResult(source, entries, (), config.changes(), is_stale), found)


def _variants(
    folder: Path,
    model: Member,
    config: _Config,
    entries: dict[Path, Entry],
    progress: Progress | None,
) -> dict[Path, Conversion]:
    path, found = folder / model.name, {}
    referee = None if model.data is None else Referee(load_graph(path), model.data, None, None)
    for ending, (_, target) in VARIANTS.items():
        name = model.name.with_stem(model.name.stem + ending)
        if progress:
            progress(f"writing {name.name}", 0, 0)
        result = annotate_model(path, target, data=model.data, progress=progress)
        entries[name] = Entry(result, config.data_files(name, result.nbytes), result.warnings)
        found[name] = referee.candidate(result) if referee else Conversion(target, result.nbytes)
    return found


class _Config:
    """What config.json tells transformers.js about the files, which must stay true."""

    def __init__(self, folder: Path) -> None:
        path = folder / _CONFIG
        self._document = read_config(path, ModelError) if path.is_file() else {}
        section = self._document.get(_SECTION) or {}
        if not isinstance(section, dict):
            raise ModelError(f"{_SECTION} in {path} is no JSON object; download it again")
        self._section: dict[str, Any] = dict(section)

    def data_files(self, model: Path, nbytes: int) -> dict[str, int]:
        """The weight files that transformers.js will fetch for a model."""
        told = self._section.get(_EXTERNAL)
        count = told.get(model.name, told.get(model.stem)) if isinstance(told, dict) else told
        if not count and nbytes > MAX_INLINE_BYTES:
            count = -(-nbytes // MAX_INLINE_BYTES)
            self._section[_EXTERNAL] = (told or {}) | {model.name: count}
        endings = (f"_{index}" if index else "" for index in range(int(count or 0)))
        return {f"{model.name}_data{ending}": 1 for ending in endings}

    def changes(self) -> Mapping[Path, str]:
        """The new file, if it differs. Every variant takes its cache in float32."""
        if isinstance(types := self._section.get("kv_cache_dtype"), dict):
            own = {dtype for dtype, _ in VARIANTS.values()}
            self._section["kv_cache_dtype"] = {k: v for k, v in types.items() if k not in own}
        if self._section == (self._document.get(_SECTION) or {}):
            return {}
        text = json.dumps(self._document | {_SECTION: self._section}, indent=2, ensure_ascii=False)
        return {_CONFIG: text + "\n"}

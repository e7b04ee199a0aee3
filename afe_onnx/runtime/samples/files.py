"""Find the samples that paths stand for."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from afe_onnx.errors import DataError
from afe_onnx.runtime.samples.arrays import Record, read_arrays, read_tensor, reading
from afe_onnx.runtime.samples.images import SUFFIXES as IMAGE_SUFFIXES
from afe_onnx.runtime.samples.images import Images, PathLike, read_images
from afe_onnx.runtime.samples.inputs import Input
from afe_onnx.runtime.samples.lists import read_list

_LIST_SUFFIXES = (".txt", ".list", ".lst")
_TEST_SET = re.compile(r"test_data_set_(\d+)")
_TEST_INPUT = re.compile(r"input_(\d+)\.pb")


@dataclass(frozen=True)
class Source:
    """Files that belong together, and how to read them for a model's inputs."""

    files: Sequence[Path]
    records: Callable[[Sequence[Input]], Iterable[Record]]


def find_sources(item: PathLike | Images) -> list[Source]:
    """The sources in a file or a folder, or in all that an Images names."""
    images = item if isinstance(item, Images) else Images(item)
    paths = [images.paths] if isinstance(images.paths, str | os.PathLike) else images.paths
    sources: list[Source] = []
    pictures: list[Path] = []
    for path in map(Path, paths):
        with reading(path):
            for found in _in_folder(path, images is item) if path.is_dir() else [path]:
                if _is_image(found):
                    pictures.append(found)
                elif found.is_dir():
                    sources.append(_test_set(found))
                elif found.suffix.lower() in _LIST_SUFFIXES:
                    sources += _listed(found, pictures)
                else:
                    sources.append(Source([found], partial(_arrays, found)))
    if pictures:
        sources.append(Source(pictures, partial(read_images, pictures, images)))
    elif images is item:
        raise DataError("the samples hold no image; leave out the options for images")
    return sources


def _in_folder(folder: Path, wants_images: bool) -> list[Path]:
    """A folder gives one kind of sample, since other files beside them are labels or settings."""
    entries = _visible(folder)
    arrays, documents = _ending(entries, ".npz", ".npy"), _ending(entries, ".json")
    images = list(filter(_is_image, entries))
    if images or (wants_images and not arrays):
        # A preview or a logo must not hide the folders of images beside it.
        images = max(images, _images_below(folder), key=len)
    kinds = [
        images if wants_images else [],
        arrays,
        _numbered([entry for entry in entries if entry.is_dir()], _TEST_SET),
        [folder] if _numbered(entries, _TEST_INPUT) else [],
        [entry for entry in entries if entry.name.lower() == "input_list.txt"],
        documents if len(documents) >= len(images) else images,
    ]
    if found := next(filter(None, kinds), None) or _images_below(folder):
        return found
    raise DataError(
        f"{folder} holds no .npz, .npy or .json file, image, test_data_set_0 or input_list.txt;"
        " save samples with numpy.savez"
    )


def _visible(folder: Path) -> list[Path]:
    return [entry for entry in sorted(folder.iterdir()) if not entry.name.startswith(".")]


def _ending(entries: list[Path], *suffixes: str) -> list[Path]:
    return [entry for entry in entries if entry.suffix.lower() in suffixes]


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def _images_below(folder: Path) -> list[Path]:
    """The images one level down, as where each class has a folder."""
    folders = [entry for entry in _visible(folder) if entry.is_dir()]
    return [file for inner in folders for file in _visible(inner) if _is_image(file)]


def _numbered(entries: list[Path], pattern: re.Pattern[str]) -> list[Path]:
    numbers = {
        entry: int(match[1]) for entry in entries if (match := pattern.fullmatch(entry.name))
    }
    return sorted(numbers, key=numbers.__getitem__)


def _arrays(file: Path, inputs: Sequence[Input]) -> Iterator[Record]:
    return read_arrays(file)


def _listed(path: Path, pictures: list[Path]) -> list[Source]:
    """A list's lines. Those that name a single image are added to `pictures` instead."""
    sources = [Source([path], lambda inputs: ())]
    for line in read_list(path):
        if len(line.files) == 1 and _is_image(line.files[0]):
            pictures += line.files
        else:
            sources.append(Source(line.files, line.records))
    return sources


def _test_set(folder: Path) -> Source:
    """ONNX's test data. Its tensors have the inputs' names, or else are in the inputs' order."""
    files = _numbered(_visible(folder), _TEST_INPUT)

    def records(inputs: Sequence[Input]) -> Iterator[Record]:
        tensors = [read_tensor(file) for file in files]
        known = {fed.name for fed in inputs}
        in_order = [fed.name for fed in inputs if fed.is_required]
        if len(tensors) == len(in_order) and not any(name in known for name, _ in tensors):
            tensors = [(name, array) for name, (_, array) in zip(in_order, tensors, strict=True)]
        named = zip(files, tensors, strict=True)
        yield str(folder), {name or file.name: array for file, (name, array) in named}

    return Source(files, records)

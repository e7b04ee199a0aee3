"""Turn image files into the arrays that a model takes. Pillow is imported only to decode one."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args

import numpy as np

from afe_onnx.analysis.ops import CONV_PRODUCTS, UPSAMPLING
from afe_onnx.analysis.walks import origin
from afe_onnx.errors import DataError
from afe_onnx.ir.graph import Node, Tensor
from afe_onnx.ir.weight import Array
from afe_onnx.runtime.samples.arrays import ONLY_INPUT, LazyArray, Record, reading
from afe_onnx.runtime.samples.inputs import Input

if TYPE_CHECKING:
    from PIL.Image import Image

PathLike = str | os.PathLike[str]
Resize = Literal["stretch", "crop", "pad"]

MAX_PIXELS = 120_000_000
SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # by the number of channels
_ORIENTATION = 0x0112  # EXIF's tag
_KEEP_LAYOUT = {
    *("Add", "BatchNormalization", "Cast", "DequantizeLinear", "Div", "Identity", "Mul", "Pad"),
    *("QuantizeLinear", "Resize", "Sub"),
}


@dataclass(frozen=True)
class Images:
    """Image files or folders, each fed as (pixel - mean) / std, with pixels from 0 to 255.

    `mean` and `std` are one number, or one for each channel in the model's order. `size` is a
    height and a width, for a model that leaves them open.
    """

    paths: PathLike | Sequence[PathLike]
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    _: KW_ONLY
    bgr: bool = False
    resize: Resize = "stretch"
    size: tuple[int, int] | None = None


def read_images(files: Sequence[Path], how: Images, inputs: Sequence[Input]) -> Iterator[Record]:
    """A record for each batch. The first images fill up the last batch of a fixed size."""
    required = [fed for fed in inputs if fed.is_required]
    if len(required) != 1:
        names = ", ".join(repr(fed.name) for fed in required[:8])
        raise DataError(
            f"{files[0]} is an image, but the model's inputs are {names};"
            " save all of them by name with numpy.savez"
        )
    decoder = _Decoder(how, required[0], files[0])
    for start in range(0, len(files), decoder.batch):
        batch = [files[(start + index) % len(files)] for index in range(decoder.batch)]
        yield str(batch[0]), {ONLY_INPUT: decoder.array(batch)}


class _Decoder:
    """The user's options, checked against the model's input."""

    def __init__(self, how: Images, fed: Input, first: Path) -> None:
        self._how, self._dims = how, fed.dims or ["?"] * 4
        self._where = f"{first} is an image, but the input {fed.name!r} takes {fed.dims}"
        if len(self._dims) not in (3, 4) or not fed.tensor.type.startswith("tensor"):
            raise DataError(f"{self._where}; save samples with numpy.savez")
        if how.resize not in get_args(Resize):
            raise DataError(f"resize is one of {', '.join(get_args(Resize))}, not {how.resize!r}")
        batch = self._dims[0] if len(self._dims) == 4 else 1
        self.batch = batch if isinstance(batch, int) else 1
        self._is_planar, self._channels = self._layout(fed.tensor)
        self._size = self._fixed_size()
        self._takes_pixels = fed.dtype.kind in "iu" and how.mean is None and how.std is None
        if not self._takes_pixels:
            if how.mean is None or how.std is None:
                raise DataError(
                    f"{first} is an image; give --image-mean and --image-std as the model was"
                    " trained, on the scale of 0 to 255 (for ImageNet 123.675,116.28,103.53 and"
                    " 58.395,57.12,57.375; for pixels from 0 to 1, 0 and 255)"
                )
            self._mean = self._per_channel(how.mean, "--image-mean")
            self._std = self._per_channel(how.std, "--image-std")
            if (self._std < 1).any():
                raise DataError(
                    "--image-std is below 1, but it and --image-mean are on the scale of 0 to 255;"
                    " multiply both by 255"
                )

    def _layout(self, tensor: Tensor) -> tuple[bool, int]:
        """Whether the channels come first, and how many there are."""
        first, last = self._dims[-3], self._dims[-1]
        if (first in _MODES) != (last in _MODES):
            return (True, int(first)) if first in _MODES else (False, int(last))
        pending, seen = [(tensor, True)], set()
        for current, is_planar in pending:  # the shape does not tell, but the first Conv does
            for node in current.readers:
                if (
                    node.op in CONV_PRODUCTS
                    and node.op not in UPSAMPLING
                    and (channels := _channels_read(node)) in _MODES
                ):
                    return is_planar, channels
                is_turn = node.op == "Transpose" and node.attribute("perm") == [0, 3, 1, 2]
                if (is_turn or node.op in _KEEP_LAYOUT) and node not in seen:
                    seen.add(node)
                    pending.append((node.output, is_planar and not is_turn))
        raise DataError(
            f"{self._where}, which does not show where 1, 3 or 4 channels lie;"
            " fix the model's shapes, or save samples with numpy.savez"
        )

    def _fixed_size(self) -> list[int | None]:
        """The height and the width, where the model or the user sets them."""
        declared = self._dims[-2:] if self._is_planar else self._dims[-3:-1]
        sizes = [dim if isinstance(dim, int) else None for dim in declared]
        if (given := self._how.size) is None:
            return sizes
        if len(given) != 2 or min(given) < 1 or given[0] * given[1] > MAX_PIXELS:
            raise DataError(
                f"--image-size is a height and a width, of {MAX_PIXELS:,} pixels or less"
            )
        if any(size not in (None, wanted) for size, wanted in zip(sizes, given, strict=True)):
            raise DataError(f"--image-size is {list(given)}, but the model takes {self._dims}")
        return list(given)

    def _per_channel(self, given: float | Sequence[float], option: str) -> Array:
        with reading(option), np.errstate(over="ignore"):
            values = np.asarray(given, np.float32).ravel()
        if values.size not in (1, self._channels) or not np.isfinite(values).all():
            raise DataError(
                f"{option} takes one finite number, or one for each of the model's"
                f" {self._channels} channels"
            )
        return values

    def array(self, files: list[Path]) -> LazyArray:
        """These images as one batch. Where the size is open, it follows the first of them."""
        height, width = self._size
        if height is None or width is None:
            own_width, own_height = _upright_size(files[0])
            scale = height / own_height if height else width / own_width if width else 1
            height = height or max(round(own_height * scale), 1)
            width = width or max(round(own_width * scale), 1)
        if height * width > MAX_PIXELS:
            raise DataError(
                f"{files[0]} would be scaled to more than {MAX_PIXELS:,} pixels; give --image-size"
            )
        one = (
            (self._channels, height, width) if self._is_planar else (height, width, self._channels)
        )
        shape = (len(files), *one)[-len(self._dims) :]
        return LazyArray(shape, partial(self._read, files, (width, height)))

    def _read(self, files: list[Path], size: tuple[int, int], rows: slice) -> Array:
        pixels = np.stack([self._pixels(file, size) for file in files])
        if self._how.bgr and self._channels > 1:
            pixels = pixels[..., [2, 1, 0, 3][: self._channels]]
        values = pixels if self._takes_pixels else (pixels - self._mean) / self._std
        return values.transpose(0, 3, 1, 2) if self._is_planar else values

    def _pixels(self, file: Path, size: tuple[int, int]) -> Array:
        from PIL import ImageOps
        from PIL.Image import Resampling

        image = _decoded(file, _MODES[self._channels])
        with reading(file):
            if self._how.resize == "stretch":
                image = image.resize(size, Resampling.BILINEAR)
            else:
                fit = ImageOps.fit if self._how.resize == "crop" else ImageOps.pad
                image = fit(image, size, Resampling.BILINEAR)
        return np.atleast_3d(np.asarray(image))


def _channels_read(conv: Node) -> int:
    # Through a holder, a Cast or a DequantizeLinear.
    weights = origin(conv.input(1), lambda node: node.inputs and not node.output.weight)
    shape = weights.weight.shape if weights.weight else ()
    return shape[1] * int(conv.attribute("group", 1)) if len(shape) == 4 else 0


@contextmanager
def _opened(file: Path) -> Iterator[Image]:
    from PIL import Image

    too_large = DataError(f"{file} has more than {MAX_PIXELS:,} pixels; scale it down")
    with reading(file), warnings.catch_warnings(action="ignore"):
        try:
            with Image.open(file, formats=_FORMATS) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise too_large
                yield image
        except Image.DecompressionBombError:
            raise too_large from None


def _upright_size(file: Path) -> tuple[int, int]:
    with _opened(file) as image:
        is_on_its_side = image.getexif().get(_ORIENTATION) in (5, 6, 7, 8)
        return (image.height, image.width) if is_on_its_side else image.size


def _decoded(file: Path, mode: str) -> Image:
    """An image with 8 bits to a channel, turned upright as its camera says."""
    from PIL import Image, ImageOps

    with _opened(file) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I"):  # 16 bits, which Pillow would clip at 255
            image = Image.fromarray(np.rint(np.asarray(image) / 257).clip(0, 255).astype(np.uint8))
        return image.convert(mode)

"""The options that name samples. A command gets them as one argument, `data`."""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import Any

import click

from afe_onnx.cli.options import PATH, Command, Option, with_options


def _numbers(context: click.Context, parameter: click.Parameter, text: str | None) -> Any:
    """Numbers as they are pasted from a training script: 1,2,3 or [1, 2, 3]."""
    if text is None:
        return None
    try:
        return [float(word) for word in text.strip("[]() ").replace(",", " ").split()]
    except ValueError:
        raise click.BadParameter("give one number, or one for each channel: 124,116,104") from None


def _size(context: click.Context, parameter: click.Parameter, text: str | None) -> Any:
    if text is None:
        return None
    if match := re.fullmatch(r"(\d{1,9})(?:[,x] ?(\d{1,9}))?", text.strip()):
        return int(match[1]), int(match[2] or match[1])
    raise click.BadParameter("give a height and a width, such as 480,640")


_IMAGE_OPTIONS = (
    click.option(
        "--image-mean",
        callback=_numbers,
        metavar="R,G,B",
        help="Subtracted from each pixel of an image, on the scale of 0 to 255.",
    ),
    click.option(
        "--image-std",
        callback=_numbers,
        metavar="R,G,B",
        help="Each pixel is then divided by this.",
    ),
    click.option("--image-bgr", is_flag=True, help="The model takes blue first, as from OpenCV."),
    click.option(
        "--image-resize",
        type=click.Choice(["stretch", "crop", "pad"]),
        help="How to fit an image to the model's size.  [default: stretch]",
    ),
    click.option(
        "--image-size",
        callback=_size,
        metavar="H,W",
        help="The image size, if the model does not fix it.",
    ),
)


def _sample_options(is_required: bool) -> Option:
    paths = click.option(
        "-d",
        "--data",
        type=PATH,
        multiple=True,
        metavar="SAMPLES",
        help="A recording, arrays (.npz, .npy, .json), images, an input_list.txt, or a folder.",
    )
    lines = click.option(
        "--text",
        type=PATH,
        metavar="FILE",
        help="Lines of text, for a model with a tokenizer.json.",
    )

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_data(
            *arguments: Any, data: tuple[Path, ...], text: Path | None, **rest: Any
        ) -> None:
            keys = ("mean", "std", "bgr", "resize", "size")
            given = {key: value for key in keys if (value := rest.pop(f"image_{key}"))}
            if is_required and not data and not text:
                raise click.UsageError(
                    "Missing option '-d' / '--data'; `afe record` makes samples."
                )
            command(*arguments, data=_data(list(data), given, text), **rest)

        return with_options(with_data, (paths, lines, *_IMAGE_OPTIONS))

    return decorate


def _data(paths: list[Path], image_options: dict[str, Any], text: Path | None) -> object:
    if text:
        from afe_onnx.runtime.samples.text import Text

        if image_options:
            raise click.UsageError("give --text or images, not both")
        return [*paths, Text(text)]
    if not image_options:
        return paths or None
    if not paths:
        raise click.UsageError(f"--image-{next(iter(image_options))} needs images; give --data")
    from afe_onnx.runtime.samples.images import Images

    return Images(paths, **image_options)


data = _sample_options(is_required=False)
required_data = _sample_options(is_required=True)

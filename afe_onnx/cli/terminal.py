"""All printing goes through here, so that no control character of a model reaches a terminal."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterable, Sequence

import click


def printable(text: str) -> str:
    """The text with its control characters escaped."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(line: str = "") -> None:
    """Print a line to stdout."""
    click.echo(printable(line))


def say_json(document: object) -> None:
    """Print a JSON document to stdout."""
    click.echo(json.dumps(document, indent=2))


def complain(level: str, message: str) -> None:
    """Print a message to stderr, with a prefix such as "error: " on each line."""
    for line in message.split("\n"):
        to_stderr(f"{level}: {printable(line)}\n")


def to_stderr(text: str) -> None:
    """Write text that holds none of a model's own."""
    try:
        click.echo(text, err=True, nl=False)
    except OSError:  # stderr is closed; discard it, or the flush at exit would fail too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def warn(warnings: Iterable[str]) -> None:
    """Print each warning to stderr, on one line."""
    for warning in warnings:
        complain("warning", printable(warning))


def table(rows: Iterable[Sequence[object]], indent: str = "") -> None:
    """Print rows to stdout, in aligned columns."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), 72) for column in zip(*cells, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
    click.echo("".join(f"{indent}{line}\n" for line in lines), nl=False)


def counted(count: int, noun: str) -> str:
    """A count with its noun, such as "1 node" or "2 switches"."""
    plural = "es" if noun.endswith("ch") else "s"
    return f"{count:,} {noun}{'' if count == 1 else plural}"


def size(count: int) -> str:
    """A number of bytes with a unit, such as "1.5 MB"."""
    for unit, step in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= step:
            return f"{count / step:.1f} {unit}"
    return f"{count} B"

"""Take the marks off a line of a promote list that was pasted from Markdown."""

from __future__ import annotations

import re
from collections.abc import Callable

_LAYOUT = re.compile(r"(```|~~~)\w*|[-:| ]*--[-:| ]*")  # a fence, a rule, or a table's ruler
_BULLET = re.compile(r"(?:[-*+\u2022]|\d{1,6}[.)])\s+(?:\[[xX]\]\s+)?(?=[^&\s])")
_CODE, _BOLD = re.compile(r"`([^`]+)`"), re.compile(r"\*\*([^*]+)\*\*")
_BAR, _ESCAPE = re.compile(r"(?<!\\)\|"), re.compile(r"\\([_*])")


def table_row(line: str) -> list[str] | None:
    """The cells of a table's row; none for a line that is mere layout, and None for any other."""
    if _LAYOUT.fullmatch(line):
        return []
    if not line.startswith("|") and (" | " not in line or "re:" in line or " #" in line):
        return None
    return [cell.strip().replace("\\|", "|") for cell in _BAR.split(line.removeprefix("|"))]


def plain(
    text: str, is_name: Callable[[str], object], is_precision: Callable[[str], object]
) -> str:
    """A `*` is also a glob, so it goes only where a request follows, or around a whole word."""
    if (bullet := _BULLET.match(text)) and not is_precision(text[bullet.end() :]):
        text = text[bullet.end() :]

    def unbold(found: re.Match[str]) -> str:
        word = found[1].strip("`")
        is_word = (
            is_name(word) or is_precision(word) or word.lower() in ("layer", "name", "precision")
        )
        return found[1] if is_word or word != found[1] or ":" in word else found[0]

    text = _CODE.sub(r"\1", _BOLD.sub(unbold, text))
    return text if "re:" in text else _ESCAPE.sub(r"\1", text)

"""Write reference.md from the code: `python docs/generate.py`. A test checks that it is current."""

import inspect
import re
from collections.abc import Iterable, Iterator
from dataclasses import fields
from pathlib import Path
from typing import Literal, get_args, get_origin, get_type_hints

import click

from afe_onnx.annotate import rules
from afe_onnx.calibrate import refiners, transforms, weights
from afe_onnx.cli import afe
from afe_onnx.driver.compile import own_samples
from afe_onnx.driver.search.mending import raise_worst_layers
from afe_onnx.targets.format import FORMATS
from afe_onnx.targets.kernels import KernelRow, Quantization
from afe_onnx.targets.registry import built_in, load_target
from afe_onnx.targets.steps import (
    KINDS,
    OWN_SAMPLES,
    RAISE_WORST,
    STEPS,
    ZERO_SUM,
    Kind,
    Step,
    names_of,
)
from afe_onnx.targets.target import Casts, Fallback, Marks, Normalize, Operators, Target

HEAD = """# Reference

`python docs/generate.py` writes this page from the code. `afe inspect --why NAME` shows the rule
that raised a layer, and `--without NAME` turns off a rule, a transform or a refiner.
"""
TABLES = {
    "": Target,
    "operators.": Operators,
    "quantization.": Quantization,
    "kernels.": KernelRow,
    "fallbacks.": Fallback,
    "marks.": Marks,
    "casts.": Casts,
    "normalize.": Normalize,
}


def section(title: str, lines: Iterable[str]) -> str:
    return f"\n## {title}\n\n" + "".join(f"- {' '.join(line.split())}\n" for line in lines)


def options() -> Iterator[str]:
    """Each with the commands that have it. Those of `autocast` are ModelOpt's."""
    found: dict[tuple[str, str], list[str]] = {}
    for name, command in afe.commands.items():
        for option in command.params if name != "autocast" else ():
            if isinstance(option, click.Option):
                flags = "/".join([*option.opts, *option.secondary_opts])
                found.setdefault((flags, option.help or ""), []).append(name)
    for (flags, text), names in sorted(found.items(), key=lambda item: item[0][0].split("--")[1]):
        yield f"`{flags}` ({', '.join(names)}): {text.replace('<', '&lt;')}"


def keys() -> Iterator[str]:
    """A key's meaning is the comment beside its field, or above it."""
    for prefix, table in TABLES.items():
        source, kinds = inspect.getsource(table), get_type_hints(table)
        for name in (field.name for field in fields(table) if field.name != "solver"):
            above, beside = re.findall(rf"((?:    # .*\n)*)    {name}: .*?(?:# (.*))?\n", source)[0]
            words = get_args(kinds[name]) if get_origin(kinds[name]) is Literal else ()
            words = tuple(FORMATS) if name == "lowering" else words
            choices = f" ({', '.join(words)})" if words else ""
            if f"{name}." not in TABLES or name in ("kernels", "fallbacks"):
                yield f"`{prefix}{name}`{choices}: {beside or above.replace('    # ', '')}"


def first_paragraph(subject: object) -> str:
    return inspect.getdoc(subject).split("\n\n")[0]


def steps(kind: Kind) -> Iterator[str]:
    """A step's meaning is the first paragraph of its function."""
    homes = (*rules.HOMES, *transforms.HOMES, *refiners.HOMES)
    applied_elsewhere = {
        ZERO_SUM: weights.zero_sum_kernels,
        OWN_SAMPLES: own_samples,
        RAISE_WORST: raise_worst_layers,
    }
    for step in (STEPS[name] for name in names_of(kind)):
        subject = applied_elsewhere.get(step) or step.function(homes)
        yield f"`{step.name}`: {first_paragraph(subject)} {targets_with(step)}"


def targets_with(step: Step) -> str:
    targets = map(load_target, built_in())
    names = [t.name for t in targets if step in t.steps]
    others = [name for name in built_in() if name not in names]
    return f"({', '.join(names)})" if len(names) <= len(others) else f"(not {', '.join(others)})"


def page() -> str:
    sections = {
        "Options": options(),
        "Keys of a target": keys(),
        **{kind.title(): steps(kind) for kind in KINDS},
    }
    return HEAD + "".join(section(title, lines) for title, lines in sections.items())


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(page(), "utf-8")

"""What every runner offers."""

from __future__ import annotations

import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

from afe_onnx.errors import AfeError, DataError, ModelError, TargetError, first_line
from afe_onnx.frontend import load_graph
from afe_onnx.runtime.runners.products import is_product
from afe_onnx.runtime.runners.remote import Remote
from afe_onnx.runtime.samples.inputs import in_own_types


class Runner(ABC):
    """A saved model, compiled by one toolchain. A subclass gives `compile` and `execute`."""

    toolchain: ClassVar[str] = "the runner"  # its name in messages
    requires: ClassVar[str] = ""  # a module that may not be installed
    install: ClassVar[str] = ""  # the command that installs that module
    environment: ClassVar[str] = ""  # a variable that names the folder of its own Python
    reads_sidecars: ClassVar[bool] = True

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.graph = load_graph(path)
        self.fallbacks: list[str] = []  # the nodes that were left to the CPU
        self.precisions: dict[str, str] = {}  # of each product's activations, by the node's name
        self.notes: list[str] = []  # what a reader of the results should know
        with _refused(ModelError, f"{self.toolchain} cannot load {path}"):
            self.compile()
        products = (node.name for node in self.graph.nodes if is_product(node))
        if unseen := [name for name in products if name not in self.precisions]:
            self.notes.append(
                f"{self.toolchain} does not show the precision of {len(unseen):,} of the"
                f" products, such as {unseen[0]!r}"
            )

    @abstractmethod
    def compile(self) -> None:
        """Load the model at `path`, and fill `precisions`, `fallbacks` and `notes`."""

    @abstractmethod
    def execute(self, feeds: dict[str, Any]) -> list[Any]:
        """The outputs in the model's order, for feeds that have the model's own types."""

    @classmethod
    def python(cls) -> Path | None:
        """The Python of its `environment`, if that is installed."""
        folder = os.environ.get(cls.environment)
        places = (os.path.join(folder, part) for part in ("bin", "Scripts", "")) if folder else ()
        found = shutil.which("python", path=os.pathsep.join(places))
        return Path(found).absolute() if found else None

    def start(self, script: str | os.PathLike[str], **variables: str) -> Callable[..., Any]:
        """Load a script in that Python. `call("name", *arguments)` then runs its functions."""
        if (python := self.python()) is None:
            raise TargetError(
                f"{self.toolchain} needs a Python environment; set {self.environment}"
            )
        return Remote(python, Path(script), variables)

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Each output by its name. Float feeds may be float32, whatever the model takes."""
        typed = in_own_types(self.graph, feeds)
        with _refused(DataError, f"{self.toolchain} fails on a sample"):
            names = (output.name for output in self.graph.main.proto.output)
            return dict(zip(names, self.execute(typed), strict=True))


@contextmanager
def _refused(refusal: type[AfeError], what: str) -> Iterator[None]:
    try:
        yield
    except (AfeError, MemoryError):
        raise
    except Exception as error:  # the toolchains' errors have no common base
        raise refusal(f"{what}: {first_line(error)}") from error

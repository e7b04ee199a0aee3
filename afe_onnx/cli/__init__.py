"""The `afe` command. Each subcommand parses, calls the library, and prints.

Modules here import the library inside their functions, so that `afe --help` is instant.
"""

from __future__ import annotations

import gc
import os

import click

from afe_onnx.cli import (
    annotate,
    autocast,
    choose,
    compare,
    inspect,
    normalize,
    record,
    search,
    targets,
)
from afe_onnx.cli.process import (
    clean_up_when_terminated,
    discard_stdout,
    repair_streams,
    share_one_heap,
)
from afe_onnx.cli.terminal import complain
from afe_onnx.errors import AfeError, first_line
from afe_onnx.ir.storage.access import one_run
from afe_onnx.ir.storage.scratch import clear_scratch
from afe_onnx.version import __version__

REFUSED = 1


class _Commands(click.Group):
    """Turns a refusal into lines on stderr and exit code 1, with no traceback."""

    def invoke(self, ctx: click.Context) -> object:
        try:
            with one_run():
                return super().invoke(ctx)
        except AfeError as error:
            complain("error", str(error))
        except MemoryError:
            complain("error", "out of memory; give fewer or smaller samples, or free some")
        raise SystemExit(REFUSED)


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="afe")
def afe() -> None:
    """A precision compiler for ONNX models.

    \b
    Examples:
      afe annotate --target qdq --data samples/ model.onnx
      afe compare model.onnx model.qdq.onnx --data test/
    """


for module in (record, annotate, inspect, compare, search, normalize, targets, autocast):
    afe.add_command(module.command)
afe.add_command(choose.choose_command)
afe.add_command(choose.variants_command)


def main() -> None:
    """Set up the process, and run the command line."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    repair_streams()
    clean_up_when_terminated()
    clear_scratch()
    share_one_heap()
    # A graph is millions of long-lived objects. Frequent collections would only waste time on them.
    gc.set_threshold(2_000_000, 50, 100)
    try:
        afe(prog_name="afe")
    except OSError as error:  # a write outside afe's own outputs, above all to stdout
        discard_stdout()
        where = f"{error.filename}: " if error.filename else ""
        complain("error", f"{where}{first_line(error)}; check the disk, or free some space")
        raise SystemExit(REFUSED) from None
    finally:
        gc.freeze()  # skip the collection at exit too

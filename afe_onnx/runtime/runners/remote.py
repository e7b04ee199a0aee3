"""Call a script that runs in another Python environment."""

from __future__ import annotations

import contextlib
import os
import subprocess
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from afe_onnx.runtime.runners import serve
from afe_onnx.storage.scratch import scratch_folder

_OWN_PYTHON = ("PYTHONHOME", "PYTHONPATH", "VIRTUAL_ENV")
_LOG_TAIL = 2000  # bytes


class Remote:
    """A process with a working folder of its own. Both last as long as this object."""

    def __init__(self, python: Path, script: Path, variables: Mapping[str, str]) -> None:
        env = {name: value for name, value in os.environ.items() if name not in _OWN_PYTHON}
        env["PATH"] = os.pathsep.join([str(python.parent), env.get("PATH", "")])
        stack = contextlib.ExitStack()
        weakref.finalize(self, stack.close)
        folder = stack.enter_context(scratch_folder())
        self._log = Path(folder, "output.log")
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [python, serve.__file__, script.absolute()],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=folder,
                env=env | dict(variables),
                text=True,
            )
        stack.callback(self._process.communicate)
        stack.callback(self._process.kill)

    def __call__(self, function: str, *arguments: object) -> Any:
        """Arguments and results may hold what JSON holds, and numpy arrays."""
        calls, answers = self._process.stdin, self._process.stdout
        assert calls and answers, "both are pipes"
        with contextlib.suppress(BrokenPipeError):
            calls.write(serve.encoded([function, arguments]))
            calls.flush()
        if not (line := answers.readline()):
            code = self._process.wait()
            said = self._log.read_bytes()[-_LOG_TAIL:].decode(errors="replace").strip()
            raise RuntimeError(
                f"its process ends with code {code}: {said.rpartition(os.linesep)[2]}"
            )
        if "error" in (answer := serve.decoded(line)):
            raise RuntimeError(answer["error"])
        return answer["value"]

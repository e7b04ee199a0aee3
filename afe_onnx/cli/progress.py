"""Show the stage of a long run, and the time that it has left."""

from __future__ import annotations

import sys
import threading
import time

from afe_onnx.cli.terminal import to_stderr

_REDRAW_SECONDS, _REPORT_SECONDS = 1, 5  # a run that ends sooner shows nothing
_BAR_WIDTH = 24


class ProgressBar:
    """A progress callback. On a terminal it draws a bar, which is erased when its block ends.

    With `reports`, a log gets a line every few seconds. A thread draws, since one step may be long.
    """

    def __init__(self, reports: bool = False) -> None:
        self._is_terminal, self._is_shown = sys.stderr.isatty(), False
        self._is_wanted, self._ended = self._is_terminal or reports, threading.Event()
        self._thread = threading.Thread(target=self._show, daemon=True)
        self._label, self._done, self._total = "reading the model", 0, 0
        self._since = self._last = time.monotonic()
        self._first = 0  # the steps that were done at `_since`

    def __enter__(self) -> ProgressBar:
        if self._is_wanted:
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        if self._is_wanted:
            self._thread.join()
        if self._is_shown:
            to_stderr(f"\r{'':<78}\r")

    def __call__(self, label: str, done: int, total: int) -> None:
        """Note a step. A total of 0 means that it is unknown."""
        self._last = time.monotonic()
        if done < self._done or (label != self._label and total != self._total):
            self._since, self._first = self._last, done
        self._label, self._done, self._total = label, done, total

    def text(self) -> str:
        """The stage, and the time left where its steps so far tell that; else the time spent."""
        done, total, now = self._done, self._total, time.monotonic()
        if not 0 < done < total:
            return f"{self._label}, {_duration(now - self._since)} so far"
        bar = f"[{'#' * (_BAR_WIDTH * done // total):-<{_BAR_WIDTH}}] " * self._is_terminal
        text = f"{self._label} {bar}{done}/{total}"
        if done == self._first:
            return text
        left = (self._last - self._since) / (done - self._first) * (total - done)
        return f"{text}, about {_duration(max(left - (now - self._last), 1))} left"

    def _show(self) -> None:
        while not self._ended.wait(_REDRAW_SECONDS if self._is_terminal else _REPORT_SECONDS):
            self._is_shown = self._is_terminal
            to_stderr(
                f"\r{self.text():<78}\r" if self._is_terminal else f"progress: {self.text()}\n"
            )


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"

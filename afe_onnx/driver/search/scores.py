"""Each candidate is scored once: scores are kept, and written down so that a search can resume."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from afe_onnx.annotate.chooser import Candidate
from afe_onnx.driver.search.scorer import Trial
from afe_onnx.driver.search.workers import Workers
from afe_onnx.errors import OutputError, first_line
from afe_onnx.ir.storage.access import check_output
from afe_onnx.runtime.execute.runs import Progress

_USUAL, _FEW = 80, 8  # simulations of a whole search, and those that follow any step
_HEADING = "afe search journal"


class OutOfTimeError(Exception):
    """The search has used its `max_seconds`."""


class Journal:
    """A heading that says which problem it is for, then a line for each score."""

    def __init__(self, path: Path | None, fingerprint: str) -> None:
        self.path, self.scores = path, dict[str, float]()
        heading = f"{_HEADING} {fingerprint}"
        if path is None:
            return
        check_output(path)
        try:
            lines = path.read_text(errors="replace").split("\n") if path.exists() else [""]
            if lines[0] and not lines[0].startswith(_HEADING):
                raise OutputError(f"{path} is not a search's journal; move it away")
            if lines[0] == heading:
                for line in lines[1:-1]:  # the last may be cut short
                    with contextlib.suppress(ValueError, TypeError):
                        key, score = json.loads(line)
                        self.scores[key] = float(score)
            if self.scores:
                self._append("\n" if lines[-1] else "")
            else:
                path.touch(0o600)  # no one else needs it
                path.write_text(heading + "\n")
        except OSError as error:
            raise OutputError(
                f"cannot write {path}: {first_line(error)}; choose another place"
            ) from error

    def note(self, key: str, score: float) -> None:
        """Keep a score, and write it down."""
        self.scores[key] = score
        self._append(json.dumps([key, score]) + "\n")

    def _append(self, text: str) -> None:
        if self.path:  # a full disk costs the chance to resume, not the search
            with contextlib.suppress(OSError), self.path.open("a") as file:
                file.write(text)

    def discard(self) -> None:
        """Remove the file, once the search is over."""
        if self.path:
            self.path.unlink(missing_ok=True)


@dataclass
class ScoreCache:
    """Asks the workers only for what neither this run nor the journal knows."""

    workers: Workers
    journal: Journal
    progress: Progress | None = None
    deadline: float = math.inf
    seen: dict[Trial, float] = field(default_factory=dict)
    _lists: set[Candidate] = field(default_factory=set)

    @property
    def simulated(self) -> int:
        """How many lists this run has simulated, on whichever samples."""
        return len(self._lists)

    def errors(self, trials: Sequence[Trial], label: str) -> list[float]:
        """The error of each trial. `label` says what they are for."""
        keys = {trial: _key(trial) for trial in trials if trial not in self.seen}
        new = [trial for trial, key in keys.items() if key not in self.journal.scores]
        size = 2 * self.workers.width
        for batch in (new[start : start + size] for start in range(0, len(new), size)):
            if self.progress:
                self.progress(label, self.simulated, max(_USUAL, self.simulated + _FEW))
            if time.monotonic() > self.deadline:
                raise OutOfTimeError
            for trial, error in zip(batch, self.workers.scores(batch), strict=True):
                self.journal.note(keys[trial], error)
            self._lists.update(trial.candidate for trial in batch)
        self.seen.update((trial, self.journal.scores[key]) for trial, key in keys.items())
        return [self.seen[trial] for trial in trials]


def _key(trial: Trial) -> str:
    text = json.dumps([sorted(trial.candidate), trial.samples, trial.is_additive])
    return hashlib.blake2b(text.encode(), digest_size=10).hexdigest()

"""Which samples calibration fits to, which it checks its choices on, and which it never sees."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle
from operator import add
from random import Random
from typing import NamedTuple

from afe_onnx.runtime.execute.session import Feeds
from afe_onnx.runtime.execute.spool import Spool
from afe_onnx.runtime.samples import Samples, digest_of

Progress = Callable[[str, int, int], None]  # what is going on, steps done, steps in all or 0

HELD_BACK_EVERY, UNSEEN_EVERY = 4, 8
_MOST_SCORED = 32
_UNSEEN_PLACES = (4, 1, 6, 2, 5, 0)  # in each eight; they vary, since samples often come in cycles


class Split(NamedTuple):
    """The indices of the samples."""

    fitted: tuple[int, ...]
    held_back: tuple[int, ...]
    unseen: tuple[int, ...] = ()

    @staticmethod
    def of(count: int, spares_some: bool = False) -> Split:
        """Every fourth sample is held back. With `spares_some`, one in eight stays unseen."""
        held_back = range(HELD_BACK_EVERY - 1, count, HELD_BACK_EVERY)
        starts = range(0, count - UNSEEN_EVERY + 1, UNSEEN_EVERY) if spares_some else ()
        unseen = tuple(map(add, starts, cycle(_UNSEEN_PLACES)))
        fitted = sorted(set(range(count)).difference(held_back, unseen))
        return Split(tuple(fitted), tuple(held_back), unseen)

    @staticmethod
    def of_samples(samples: Samples | Spool[Feeds], spares_some: bool = False) -> Split:
        """The same by whole sequences. Where those are too few, they are cut into stretches.

        A repeated sample is left out: its copy would seem to confirm what was fitted to it.
        """
        sequences = _distinct(samples)
        if len(sequences) >= UNSEEN_EVERY:
            groups = sequences
        else:
            step = max(sum(map(len, sequences)) // UNSEEN_EVERY, 1)
            groups = [
                each[at : at + step] for each in sequences for at in range(0, len(each), step)
            ]
        fitted, held_back, unseen = (
            tuple(i for g in part for i in groups[g]) for part in Split.of(len(groups), spares_some)
        )
        return Split(fitted, held_back, unseen)


def _distinct(samples: Samples | Spool[Feeds]) -> list[range]:
    """The runs of each sequence that differs from all before it."""
    if isinstance(samples, Samples):
        digests = samples.digests
    else:
        digests = [(digest_of(feeds), 1) for feeds in samples]
    found, start = dict[bytes, range](), 0
    for digest, length in digests:
        found.setdefault(digest, range(start, start + length))
        start += length
    return list(found.values())


@dataclass(frozen=True)
class Runs:
    """Some of the samples, which can be read again and again, and how to run them."""

    samples: Iterable[Feeds]  # all of them
    split: Split
    providers: Sequence[str] = ()
    progress: Progress | None = None
    are_linked: bool = False  # they are copies of recorded runs that read each other's outputs
    are_variants: bool = False  # of the first, from which each differs only in some inputs

    @staticmethod
    def over(samples: Collection[Feeds]) -> Runs:
        """All of some samples, on the CPU."""
        return Runs(samples, Split(tuple(range(len(samples))), ()))

    def report(self, label: str, done: int = 0, total: int = 0) -> None:
        """Say what is going on, if anyone listens."""
        if self.progress:
            self.progress(label, done, total)

    def reporting(self, label: str) -> Iterator[Feeds]:
        """The samples, each of which is reported once it has been dealt with."""
        for count, feeds in enumerate(self, 1):
            yield feeds
            self.report(label, count, len(self))

    @cached_property
    def indices(self) -> list[int]:
        """For each run, that of its sample."""
        return sorted([*self.split.fitted, *self.split.held_back])

    @cached_property
    def is_held_back(self) -> list[bool]:
        """For each run."""
        held_back = set(self.split.held_back)
        return [index in held_back for index in self.indices]

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[Feeds]:
        if isinstance(self.samples, Samples):
            return self.samples.picked(self.indices)
        wanted = set(self.indices)
        return (feeds for index, feeds in enumerate(self.samples) if index in wanted)

    def only(self, indices: Iterable[int]) -> Runs:
        """Other samples of the same set."""
        return replace(self, split=Split(tuple(indices), ()))

    @property
    def unseen(self) -> Runs:
        """Those to give a verdict on."""
        return self.to_score(self.split.unseen)

    def to_score(self, indices: Sequence[int]) -> Runs:
        """Enough of some samples for a score. A sequence is run whole, so that its drift counts."""
        if self.has_states:
            return self.only(indices)
        return self.only(indices).thinned(_MOST_SCORED)

    def thinned(self, count: int, also: Iterable[int] = ()) -> Runs:
        """About so many of these samples, chosen with a seed, and `also` those of some indices.

        The same share is held back.
        """
        share, random = min(count / (len(self) or 1), 1), Random(0)
        wanted = set(also)
        for part in self.split.fitted, self.split.held_back:
            wanted.update(random.sample(part, math.ceil(share * len(part))))
        fitted, held_back = (tuple(sorted(wanted.intersection(part))) for part in self.split[:2])
        return replace(self, split=Split(fitted, held_back))

    def of(self, samples: Collection[Feeds] | Spool[Feeds]) -> Runs:
        """Other samples, none of them held back, to run in the same way."""
        split = Split(tuple(range(len(samples))), ())
        return replace(self, samples=samples, split=split, are_linked=self.has_states)

    def spooled(self) -> Runs:
        """These samples alone, read once. Decoding an image or replaying a state takes time."""
        places = [[i for i, held in enumerate(self.is_held_back) if held == s] for s in (0, 1)]
        return replace(self.of(Spool(self)), split=Split(tuple(places[0]), tuple(places[1])))

    @property
    def has_states(self) -> bool:
        """Whether some runs read the outputs of earlier ones."""
        return self.are_linked or (
            isinstance(self.samples, Samples)
            and bool(self.samples.files)
            and max(self.samples.lengths) > 1
        )

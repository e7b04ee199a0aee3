"""How close a model's outputs stay to the original's, by the metric that suits its task."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import neg
from typing import Literal, NamedTuple, get_args

import numpy as np

from afe_onnx.analysis.outputs import OutputTraits
from afe_onnx.errors import AfeError, DataError
from afe_onnx.ir.weight import CHUNK, Array
from afe_onnx.runtime.metrics.boxes import Head, find_head, mismatch
from afe_onnx.runtime.metrics.difference import (
    BROKEN_DB,
    EXACT_DB,
    Difference,
    Outputs,
    decibels,
    power_above_level,
    ratio,
    scored_pairs,
)
from afe_onnx.runtime.metrics.spectrum import is_waveform, spectral_distance

BROKEN_KL = 1000.0  # stands for infinity, which JSON lacks
_LEAST_PROBABILITY = 1e-6  # a rounded probability may be zero, which has no logarithm

_SURE_CLASS = 0.3  # the mean probability of the best class
_MANY_CLASSES, _WIDEST_LOGITS = 100, 20  # so many columns are no regression; a row's deviation
_FEW_COLUMNS, _ENOUGH_ROWS = 16, 16  # to judge a regression column by column
RUINED_DB = 6.0  # an output below this is ruined, whatever a metric says of the others
# Takes the original's outputs and another model's, one dict for each sample. Higher is better.
UserMetric = Callable[[Sequence[Outputs], Sequence[Outputs]], float]
Grade = Literal["good", "fair", "poor"]
Sums = tuple[float, float]  # an amount of error, and the amount of signal that it is part of


class Pair(NamedTuple):
    """One output on one sample, without its padding. Classes lie along the last axis."""

    expected: Array
    actual: Array
    are_probabilities: bool = False
    are_scores: bool = False  # probabilities, logits or labels
    lengths: Array | None = None  # of each text, where padding was left out of a batch of tokens


def _noise(pair: Pair) -> Sums:
    difference = Difference.between(pair.expected, pair.actual)
    return difference.noise, difference.signal


def _noise_beside_change(pair: Pair) -> Sums:
    noise, signal = _noise(pair)
    return noise, power_above_level(pair.expected, signal)


def _angle(pair: Pair) -> Sums:
    return 1 - Difference.between(pair.expected, pair.actual).cosine, 1


def _divergence(pair: Pair) -> Sums:
    if pair.expected.shape != pair.actual.shape:
        return math.inf, 1
    if pair.expected.dtype.kind != "f":
        return _disagreement(pair)
    want, got = (a.reshape(-1, a.shape[-1]) for a in pair[:2])
    total, step = 0.0, max(CHUNK // want.shape[1], 1)
    with np.errstate(invalid="ignore"):
        for start in range(0, len(want), step):
            (p, odds, whole), (q, _, other) = (
                _shifted_logits(a[start : start + step], pair) for a in (want, got)
            )
            p -= q
            means = np.einsum("rc,rc->r", odds, np.where(odds == 0, 0, p)) / whole
            total += float((means + np.log(other / whole)).sum(where=~np.isnan(whole)))
    return math.inf if math.isnan(total) else max(total, 0.0), len(want)


def _shifted_logits(rows: Array, pair: Pair) -> tuple[Array, Array, Array]:
    """Each row less its maximum, the exponentials of that, and their sum."""
    rows = rows.astype(np.result_type(rows, np.float32))
    if pair.are_probabilities:
        rows = np.log(np.maximum(rows, _LEAST_PROBABILITY))
    rows -= rows.max(-1, keepdims=True)
    odds = np.exp(rows)
    return rows, odds, odds.sum(-1, np.float64)


def _disagreement(pair: Pair) -> Sums:
    want, got = pair[:2]
    if want.shape != got.shape:
        return 1, 1
    if want.dtype.kind == "f":
        want, got = want.argmax(-1), np.where(np.isnan(got).any(-1), -1, got.argmax(-1))
    return int(np.sum(want != got)), want.size


def _spectra(pair: Pair) -> Sums:
    return spectral_distance(pair.expected, pair.actual)


def _capped(error: float) -> float:
    return min(error, BROKEN_KL)


def _complement(value: float) -> float:
    return 1 - value


def _relative_noise(db: float) -> float:
    return float(10 ** (-max(db, BROKEN_DB) / 10))


@dataclass(frozen=True)
class Metric:
    """A figure of accuracy. Underneath it is an error, which is zero for equal outputs."""

    name: str
    wording: str
    measure: Callable[[Pair], Sums]
    to_value: Callable[[float], float]
    to_error: Callable[[float], float]
    is_pooled: bool = False  # over the samples; otherwise the worst sample counts
    needs_scores: bool = False
    skips_padding: bool = True
    function: UserMetric | None = None  # a user's own, in place of `measure`
    good: float = math.nan  # the values from which a result is good, and below which it is poor
    poor: float = math.nan
    has_frames: bool = False  # one sample has so many that it is enough to rank layers on

    def merged(self, old: Sums, new: Sums) -> Sums:
        """What `measure` gave for two sets of samples, as one."""
        pooled = old[0] + new[0], old[1] + new[1]
        return pooled if self.is_pooled else max(new, old, key=lambda sums: ratio(*sums))

    def describe(self, value: float) -> str:
        """A value with its unit, such as "31.2 dB" or "KL 0.012"."""
        words = {EXACT_DB: "exact", BROKEN_DB: "broken", BROKEN_KL: "broken"}
        return (not self.function and words.get(value)) or self.wording.format(value)

    def reaches(self, value: float, goal: float) -> bool:
        """Whether a value is at least as good as a goal."""
        return self.to_error(value) <= self.to_error(goal)


SQNR = Metric(
    "sqnr", "{:.1f} dB", _noise_beside_change, decibels, _relative_noise, good=20, poor=14
)
KL = Metric("kl", "KL {:.3g}", _divergence, _capped, float, True, True, good=0.1, poor=0.25)
_ONE_LESS = _complement, _complement
TOP1 = Metric("top1", "top-1 {:.1%}", _disagreement, *_ONE_LESS, True, True, good=0.95, poor=0.8)
COSINE = Metric("cosine", "cosine {:.6f}", _angle, *_ONE_LESS, good=0.995, poor=0.98)
BOXES = Metric("boxes", "box overlap {:.3f}", _noise, *_ONE_LESS, True, good=0.9, poor=0.75)
SPECTRUM = Metric(
    "spectrum",
    "spectra {:.2f} dB apart",
    _spectra,
    _capped,
    float,
    is_pooled=True,
    good=1.5,
    poor=3,
    has_frames=True,
)
METRICS = {metric.name: metric for metric in (SQNR, KL, TOP1, COSINE, BOXES, SPECTRUM)}
# The figure of `--min-sqnr` and `sqnr_db`, in which padding and levels count.
PLAIN_SQNR = replace(SQNR, measure=_noise, skips_padding=False)
POOLED_SQNR = replace(SQNR, is_pooled=True)
# Labels have no KL, and the share of them that changes stands in for it.
_ADDITIVE_KL = replace(KL, name="additive kl")


def additive_form(metric: Metric) -> Metric:
    """A similar metric that is smooth, and in which the errors of layers add up."""
    if metric is SPECTRUM:  # two waveforms may differ in phase and in length
        return metric
    return _ADDITIVE_KL if metric.needs_scores else POOLED_SQNR


def metric_named(name: str | UserMetric, goal: float | None = None) -> Metric:
    """One of `METRICS` or a caller's function, once it is sure that it can take the goal."""
    if not isinstance(name, str):
        own = getattr(name, "name", None) or getattr(name, "__name__", "metric")
        return Metric(own, "{:.4g}", _noise, neg, neg, function=name)
    if name not in METRICS:
        raise AfeError(f"there is no metric {name!r}; choose from {', '.join(METRICS)}")
    metric = METRICS[name]
    if goal is not None and not metric.to_error(goal) >= 0:
        bound = "at least 0" if metric in (KL, SPECTRUM) else "at most 1, such as 0.99"
        raise AfeError(f"{name} cannot be {goal:g}; give a goal of {bound}")
    return metric


def asked_metric(name: str | UserMetric | None, goal: float | None) -> Metric | None:
    """The metric of a library call, in which a goal alone is one for the SQNR."""
    return metric_named(name or "sqnr", goal) if name or goal is not None else None


class Accuracy:
    """Adds up a metric, one sample at a time. The worst output counts.

    With no metric it takes the mean KL divergence for class scores, the agreement for labels, and
    otherwise the SQNR over all samples. Two forms of a model compare by `error`; less is better.
    An output that is empty or all NaN in the original proves nothing, and is passed over.
    """

    def __init__(self, traits: OutputTraits, metric: Metric | None = None) -> None:
        self.traits, self._metric = traits, metric
        self.head: Head | None = None  # how a detector's outputs are read
        self.count = 0  # of the samples that proved something
        self._sums: dict[str, Sums] = {}
        self._ignored: dict[str, Sums] = {}  # the noise of the outputs that the metric leaves out
        self._kept: tuple[list[Outputs], list[Outputs]] = [], []  # for a user's function
        self._answers: dict[str, Sums] = {}  # the rows of class scores that change their best class
        self._embeddings: dict[str, Sums] = {}  # the noise in the mean of each text's tokens
        self._rows: dict[tuple[str, int], list[Array]] = {}  # of each regression, from both models

    @property
    def metric(self) -> Metric:
        """The one that was given, or that the first sample chose."""
        return self._metric or POOLED_SQNR

    def add(self, expected: Outputs, actual: Outputs, feeds: Outputs) -> None:
        """Count one sample: the original's outputs, the other model's, and their inputs."""
        if self.metric.function:
            for kept, outputs in zip(self._kept, (expected, actual), strict=True):
                kept.append(outputs)
            self.count += 1
            return
        found = dict(
            pairs(self.traits, expected, actual, feeds if self.metric.skips_padding else {})
        )
        if not found:
            return
        metric = self._metric = self._metric or _suited(found)
        if metric is POOLED_SQNR:  # beside other outputs, the distance of two labels means nothing
            found = {n: p for n, p in found.items() if n not in self.traits.labels} or found
        if metric is BOXES:
            self.head = self.head or find_head(expected)
            measured = self._objects(expected, actual)
        else:
            scored = _scores(found, metric) if metric.needs_scores else found
            if metric is SPECTRUM:
                scored = _waveforms(found, self._sums)
            measured = {name: metric.measure(pair) for name, pair in scored.items()}
        self.count += any(any(sums) for sums in measured.values()) or metric is not BOXES
        for name, sums in measured.items():
            self._sums[name] = metric.merged(self._sums.get(name, (0, 0)), sums)
            pair = found.get(name)
            if pair and metric is KL:
                self._answers[name] = TOP1.merged(
                    self._answers.get(name, (0, 0)), _disagreement(pair)
                )
            if pair and metric is POOLED_SQNR and pair.lengths is not None and not pair.are_scores:
                old = self._embeddings.get(name, (0, 0))
                self._embeddings[name] = metric.merged(old, _noise(_means(pair, pair.lengths)))
            if pair and metric is POOLED_SQNR and self._is_regression(name, pair):
                rows = np.stack(pair[:2]).reshape(2, -1, _columns(pair.expected))
                self._rows.setdefault((name, rows.shape[-1]), []).append(rows)
        for name, pair in found.items():
            if name not in measured and pair.expected.shape == pair.actual.shape:
                self._ignored[name] = POOLED_SQNR.merged(
                    self._ignored.get(name, (0, 0)), _noise(pair)
                )

    def _objects(self, expected: Outputs, actual: Outputs) -> dict[str, Sums]:
        if self.head is None:
            return {}
        if self.head.is_broken(expected, actual):
            return dict.fromkeys(self.head.outputs, (1e9, 1e9))  # no other sample makes up for it
        sums = mismatch(self.head.objects(expected), self.head.objects(actual))
        return dict.fromkeys(self.head.outputs, sums)

    def _is_regression(self, name: str, pair: Pair) -> bool:
        """Whether each of an output's few columns is a quantity of its own."""
        want, got = pair[:2]
        most = _FEW_COLUMNS if name in self.traits.logits else 1
        return want.shape == got.shape and want.ndim <= 2 and _columns(want) <= most

    def _column_errors(self) -> Iterator[float]:
        """Columns have units and levels of their own, which only many rows show."""
        for parts in self._rows.values():
            want, got = np.concatenate(parts, axis=1)
            if len(want) >= _ENOUGH_ROWS:
                columns = (Pair(*both) for both in zip(want.T, got.T, strict=True))
                yield from (ratio(*_noise_beside_change(c)) for c in columns if c.expected.any())

    @property
    def ruined(self) -> list[str]:
        """The outputs that the metric leaves out, and that are mostly noise."""
        ignored = (item for item in self._ignored.items() if item[0] not in self._sums)
        return [name for name, sums in ignored if decibels(ratio(*sums)) < RUINED_DB]

    @property
    def error(self) -> float:
        """Zero for equal outputs. The errors of separate layers roughly add up."""
        if function := self.metric.function:
            score = float(function(*self._kept))
            return math.inf if math.isnan(score) else -score
        errors = (ratio(*sums) for sums in (*self._sums.values(), *self._embeddings.values()))
        return max([0.0, *errors, *self._column_errors()])

    @property
    def error_unless_ruined(self) -> float:
        """What a goal is about: no other output may be lost on the way to it."""
        return math.inf if self.ruined else self.error

    @property
    def value(self) -> float:
        """The figure in the metric's own unit."""
        return self.metric.to_value(self.error)

    @property
    def grade(self) -> Grade | None:
        """None under a user's function, of which only its author knows what is good."""
        metric, (changed, rows) = self.metric, self._worst_answers
        if metric.function:
            return None
        # A few rows may change by chance, so only many changes make a result poor.
        allowed = TOP1.to_error(TOP1.poor) * rows
        is_unfaithful = changed > allowed + 2 * math.sqrt(allowed * TOP1.poor)
        if self.ruined or is_unfaithful or not metric.reaches(self.value, metric.poor):
            return "poor"
        return "good" if metric.reaches(self.value, metric.good) and changed <= allowed else "fair"

    @property
    def metric_to_mend(self) -> Metric:
        """The metric whose good value would mend it: top-1, where only the answers fall short."""
        is_good = self.metric.reaches(self.value, self.metric.good)
        return TOP1 if self._answers and is_good and not self.ruined else self.metric

    @property
    def _worst_answers(self) -> Sums:
        return max(self._answers.values(), key=lambda sums: ratio(*sums), default=(0, 0))

    @property
    def severity(self) -> tuple[int, float]:
        """Of two runs of one model, the worse has the greater."""
        return (None, *get_args(Grade)).index(self.grade), self.error

    def require_evidence(self) -> None:
        """Raises a DataError if no sample has proved anything."""
        if self.count:
            return
        if self._metric is not BOXES or not (self._ignored or self.head):
            raise DataError("the original's outputs are empty or NaN on all samples; give others")
        if self.head:
            raise DataError(
                "the original finds no object in the samples; give some that have objects"
            )
        raise AfeError(
            "boxes finds no detector in the outputs: it needs one of 4 columns beside scores, or a"
            " joined one as YOLO's; give another metric, or your own as FILE.py:FUNCTION"
        )

    def __str__(self) -> str:
        figure, kept = self.metric.describe(self.value), 1 - ratio(*self._worst_answers)
        if any(ratio(*sums) == self.error > 0 for sums in self._embeddings.values()):
            return f"{figure} after pooling"
        return figure if kept >= TOP1.poor else f"{figure} with {TOP1.describe(kept)}"


def _means(pair: Pair, lengths: Array) -> Pair:
    """An encoder's embeddings: the mean of each text's tokens, in which errors need not cancel."""
    lengths = lengths[lengths > 0]
    starts = np.cumsum(lengths) - lengths
    want, got = (np.add.reduceat(a, starts, dtype=float) / lengths[:, None] for a in pair[:2])
    return Pair(want, got)


def _columns(values: Array) -> int:
    return int(values.shape[-1]) if values.ndim > 1 else 1


def pairs(
    traits: OutputTraits, expected: Outputs, actual: Outputs, feeds: Outputs
) -> Iterator[tuple[str, Pair]]:
    """Each scored output, without the positions that a mask among the feeds calls padding."""
    for name, want, got in scored_pairs(expected, actual):
        is_comparable = want.shape == got.shape
        if name in traits.labels and np.isfinite(got).all():
            want, got = want.astype(np.int64), got.astype(np.int64)
        elif name in traits.amounts and want.dtype.kind in "iu":
            want, got = want.astype(np.float64), got.astype(np.float64)
        if is_comparable and want.ndim == 4 and _sums_to_one(np.moveaxis(want, 1, -1)):
            want, got = np.moveaxis(want, 1, -1), np.moveaxis(got, 1, -1)  # classes for each pixel
        is_labels, is_probabilities = want.dtype.kind != "f", _sums_to_one(want)
        is_logits = name in traits.logits and 0 < want.ndim < 4 and want.shape[-1] > 1
        keep = _positions_to_keep(traits, want, feeds) if is_comparable else None
        if keep is not None:
            want, got = want[keep], got[keep]
        if is_comparable and is_void(want):
            continue
        is_scores = is_labels or is_probabilities or is_logits
        lengths = keep.sum(1) if keep is not None and want.ndim == 2 else None
        yield name, Pair(want, got, is_probabilities, is_scores, lengths)


def _sums_to_one(values: Array) -> bool:
    if values.dtype.kind != "f" or not values.ndim or values.shape[-1] < 2 or not values.size:
        return False
    return bool(values.flat[0] >= 0 and values.min() >= 0 and np.allclose(values.sum(-1), 1, 0.01))


def is_void(values: Array) -> bool:
    """Whether an output is empty or all NaN."""
    return not values.size or bool(np.isnan(values.flat[0]) and np.isnan(values).all())


def _positions_to_keep(traits: OutputTraits, output: Array, feeds: Outputs) -> Array | None:
    """A mask of an output's first two axes. With a cache, the model's mask also covers the past."""
    pasts = {0, *(v.shape[2] for v in feeds.values() if isinstance(v, np.ndarray) and v.ndim == 4)}
    if output.ndim <= 1:
        return None
    for name in traits.masks:
        mask = np.asarray(feeds.get(name))
        fits = mask.ndim == 2 and len(mask) == len(output)
        if not fits or (past := mask.shape[1] - output.shape[1]) not in pasts:
            continue
        if (keep := _tokens(name, mask)) is not None:
            # If only zeros were left, the mask would have been read the wrong way round.
            return keep[:, past:] if output[keep[:, past:]].any() else None
    return None


def _tokens(name: str, mask: Array) -> Array | None:
    """Where a mask has tokens and no padding. None if it is no mask, or could mean either."""
    if not np.isin(mask, (0, 1)).all():
        return np.asarray(mask == 0) if mask.max() <= 0 else None  # it is added to the scores
    if "key_padding" in name:  # PyTorch's convention
        return np.asarray(mask == 0)
    if "attention" in name and "pad" not in name and mask.any():
        return np.asarray(mask != 0)
    # Frameworks disagree on any other name, but padding seldom comes first.
    return np.asarray(mask == mask[0, 0]) if (mask[:, 0] == mask[0, 0]).all() else None


def _suited(found: dict[str, Pair]) -> Metric:
    """KL if all outputs are scores or a cache, of rank 4; else SQNR, which also sees boxes."""
    if all(pair.expected.dtype.kind != "f" for pair in found.values()):
        return TOP1
    if any(not pair.are_scores and is_waveform(pair.expected) for pair in found.values()):
        return SPECTRUM
    others = [pair for pair in found.values() if not pair.are_scores]
    scores = {n: p for n, p in found.items() if p.are_scores and p.expected.dtype.kind == "f"}
    is_sure = all("logit" in name.lower() or _picks_a_class(pair) for name, pair in scores.items())
    return KL if scores and is_sure and all(p.expected.ndim == 4 for p in others) else POOLED_SQNR


def _picks_a_class(pair: Pair) -> bool:
    """A last product may give features or a regression too, whose errors KL would miss."""
    if pair.are_probabilities:
        return True
    rows = pair.expected.reshape(-1, pair.expected.shape[-1])[:64]
    with np.errstate(all="ignore"):
        best, spread = (1 / _shifted_logits(rows, pair)[2]).mean(), rows.std(-1).mean()
    return bool(rows.shape[1] >= _MANY_CLASSES and best > _SURE_CLASS and spread < _WIDEST_LOGITS)


def _scores(found: dict[str, Pair], metric: Metric) -> dict[str, Pair]:
    """The outputs that are class scores; all of them if afe sees none, since the user asked."""
    usable = {n: p for n, p in found.items() if p.expected.dtype.kind == "f" or metric != KL}
    scores = {name: pair for name, pair in usable.items() if pair.are_scores}
    rows = {n: p for n, p in usable.items() if p.expected.ndim and p.expected.shape[-1] > 1}
    if not scores and not rows:
        raise AfeError(f"no output holds class scores, which {metric.name} needs; use sqnr")
    return scores or rows


def _waveforms(found: dict[str, Pair], known: Container[str]) -> dict[str, Pair]:
    """The outputs that hold sound, even if this sample is silent; or else the longest."""
    waves = {n: p for n, p in found.items() if n in known or is_waveform(p.expected)}
    longest = max(found, key=lambda name: found[name].expected.shape[-1:])
    return waves or {longest: found[longest]}

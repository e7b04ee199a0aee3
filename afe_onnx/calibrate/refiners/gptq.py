"""GPTQ's rounding: each input channel's rounding error is made up for by the channels after it.

Where two inputs go together, a weight that is rounded down for one can be rounded up for the other.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from afe_onnx.analysis.linear import Linear, weight_readers
from afe_onnx.analysis.operands import result_of
from afe_onnx.analysis.ops import LOOKUPS, RECTIFIERS
from afe_onnx.calibrate.calibration import RefinedWeight
from afe_onnx.calibrate.disk_cache import CachedWeight
from afe_onnx.calibrate.grids import Grids
from afe_onnx.calibrate.matrices import Matrix, OnGrid, RoundingError
from afe_onnx.calibrate.pairs import PAIR_LIMIT
from afe_onnx.calibrate.refiners.study import MOST_ROWS, InputRows, Study
from afe_onnx.calibrate.weights import block_grid
from afe_onnx.ir.graph import Node
from afe_onnx.ir.grid import Grid, Spec
from afe_onnx.ir.plan import Plan
from afe_onnx.ir.weight import Array, ArrayWeight

_PANEL = 128  # columns of the Hessian that are factored at once
_BLOCK = 96  # channels whose errors are passed on at once
_NEGLIGIBLE = 0.01  # of a channel's error, that rounding it along with others may add
_VALUES = 1 << 22  # of a weight that are rounded together
_LEAST_DAMPING, _MOST_DAMPING = 0.01, 0.5
_NOISE, _FEW_ROWS = 0.5, 4
_ROUNDOFF = 1e-4  # of the Hessian, whose sums are float32
_MOST_INPUTS = 1 << 14  # the Hessian has so many rows and columns
_ROWS_FOR_8_BITS = 2048  # more gained nothing on seven real models
_WORTH_IT = 0.2  # the weights' error, beside that of the activations


def gptq(study: Study) -> None:
    """GPTQ's rounding: each input channel's rounding error is made up for by the channels after it.

    Ask for the rows that each weight meets, in all the products that read it.
    """
    graph, readers = study.plan.graph, dict[Spec, list[Node]]()
    matrices = dict(study.matrices())
    for node in matrices:
        readers.setdefault(study.plan.specs[node, 1], []).append(node)
    alike: dict[object, list[_Weight]] = {}  # those that meet the same rows
    # Beside 4-bit weights, the error of 8-bit ones is too small to repay the time.
    most_bits = min([8, *(spec.bits for spec in readers if spec.precision.needs_blocks)])
    for spec, nodes in readers.items():
        matrix = matrices[nodes[0]]
        # A product that reads it the other way round would need a second copy.
        uses = weight_readers(graph, matrix.view.tensor)
        layers = (Linear.of(graph, *use) for use in uses if use[0].op not in LOOKUPS)
        is_alike = all(
            x and x.slot == 1 and (x.stored_axes.inputs == 1) == matrix.is_transposed
            for x in layers
        )
        fits = matrix.is_plain and matrix.inputs <= _MOST_INPUTS
        if is_alike and fits and spec.bits <= most_bits:
            key = frozenset(node.inputs[0] for node in nodes), matrix.axis, matrix.inputs
            alike.setdefault(key, []).append(_Weight(nodes, matrix, spec))
    for weights in alike.values():
        nodes, matrix, _ = weights[0]
        count = MOST_ROWS if any(w.spec.bits < 8 for w in weights) else _ROWS_FOR_8_BITS
        study.ask_rows(nodes, matrix, count, partial(_start, study, weights))


class _Weight(NamedTuple):
    nodes: list[Node]
    matrix: Matrix
    spec: Spec


class _Rounded(NamedTuple):
    weight: _Weight
    error: RoundingError
    refined: RefinedWeight | None  # None where the nearest steps are as good


def _start(study: Study, weights: list[_Weight], rows: InputRows) -> None:
    grids = [Grids(study.plan.graph, study.target).of(weight.spec) for weight in weights]
    largest = max(weight.matrix.view.weight.size for weight in weights)
    nbytes = 4 * (rows.fitted.shape[1] ** 2 + 2 * rows.fitted.size + 2 * largest)

    def take(results: list[_Rounded]) -> None:
        for (_, matrix, spec), error, refined in results:
            if refined:
                study.found.weights[spec.key] = refined
            if spec.precision is study.target.lowest:
                study.errors[matrix.view.tensor.name] = error

    study.start(lambda: list(_rounded(study, weights, grids, rows)), nbytes, take)


def _rounded(
    study: Study, weights: list[_Weight], grids: list[Grid], rows: InputRows
) -> Iterator[_Rounded]:
    factor = None
    for weight, grid in zip(weights, grids, strict=True):
        matrix, values = weight.matrix, weight.matrix.read()
        if not _weights_matter(study.plan, weight.nodes[0], rows.fitted, values, grid):
            continue
        try:
            factor = factor or HessianFactor(rows.fitted)
        except np.linalg.LinAlgError:  # then the nearest steps stay
            return
        own = None
        if grid.block:
            stored = ArrayWeight(TensorProto.FLOAT, matrix.as_stored(values))
            own = block_grid(study.disk, weight.spec, factor.importance, stored)
        laid_out = matrix.on(values, own or grid)
        steps = factor.round(laid_out, bool(weight.spec.pairings))
        error, nearest = laid_out.errors(rows.held_back, steps)
        refined = None
        if error.relative < nearest.relative:
            refined = RefinedWeight(CachedWeight(study.disk, matrix.as_stored(steps)), own)
        yield _Rounded(weight, min(error, nearest), refined)


def _weights_matter(plan: Plan, product: Node, rows: Array, weight: Array, grid: Grid) -> bool:
    """GPTQ is slow, and gains little where rounded inputs and results make most of the error."""
    data = plan.grid((product, 0)) if (product, 0) in plan.operands else None
    result = result_of(plan.graph, product)
    if len(result.readers) == 1 and result.readers[0].op in RECTIFIERS:
        result = result.readers[0].output
    of_activations = _step(plan.grid(result)) ** 2
    if step := _step(data):
        of_activations += step**2 * np.einsum("io,io->", weight, weight) / weight.shape[1]
    if not of_activations:
        return True
    of_weights = np.square(grid.scale, dtype=np.float64).mean() * rows.var(0).sum()
    return bool(of_weights >= _WORTH_IT * of_activations)


def _step(grid: Grid | None) -> float:
    """That of an activation's grid; 0 where it has none, or no even and fixed one."""
    return float(grid.scale) if grid and not grid.is_dynamic and not grid.minifloat else 0


class HessianFactor:
    """The Cholesky factor of a product's damped input Hessian, from some of its input rows."""

    def __init__(self, rows: Array) -> None:
        self.order = np.argsort(-np.einsum("rc,rc->c", rows, rows), kind="stable")
        # Cholesky's factor of the reversed order is an upper one of this order.
        rows = rows.take(self.order[::-1], axis=1)
        gram = rows.T @ rows
        # With few rows, correlations are mostly noise, so damp more.
        damping = np.clip(_NOISE * rows.shape[1] / len(rows), _LEAST_DAMPING, _MOST_DAMPING)
        usual, diagonal = _usual_energy(rows), np.einsum("ii->i", gram)
        diagonal += damping * (usual + 0.1 * np.median(usual)) + _ROUNDOFF * diagonal
        diagonal += 1e-9 * diagonal.max() + 1e-30
        lower = _cholesky_in_place(gram)
        pivots = np.diagonal(lower).copy()
        lower /= pivots
        # What is left of a channel's error, once the later channels have made up for it.
        self.importance = np.empty_like(pivots)
        self.importance[self.order[::-1]] = np.square(pivots / pivots.max())
        self.shares = lower[::-1, ::-1]  # [j, k]: how much of channel j's error channel k takes
        # The place of each channel's partner in a pair. The last of an odd number has none.
        self._partners = np.append(np.argsort(self.order), len(lower))[self.order ^ 1]
        self._turns = {start: self._turns_from(start) for start in range(0, len(lower), _BLOCK)}

    def _turns_from(self, start: int) -> list[slice]:
        """Cut a block into runs of channels that hardly make up for each other.

        Each run is rounded at once, since numpy is slow on one short row after another.
        """
        block = slice(start, start + _BLOCK)
        links = np.square(self.shares[block, block])
        links[self._partners[block] == start + np.arange(len(links))[:, None]] = np.inf
        # [j, k]: what channel k loses in a run that begins with channel j
        lost = np.cumsum(np.triu(links, 1)[::-1], axis=0)[::-1]
        firsts = [0]
        for channel, earliest in enumerate((lost > _NEGLIGIBLE).sum(0).tolist()):
            if earliest > firsts[-1]:
                firsts.append(channel)
        return [slice(*ends) for ends in pairwise([*firsts, len(links)])]

    def round(self, laid_out: OnGrid, bounds_pairs: bool = False) -> Array:
        """The integers, as [inputs, outputs]."""
        weight, scale, zero_point, grid = laid_out
        steps = np.empty(weight.shape, grid.dtype)
        for part in column_parts(weight):
            own = OnGrid(
                weight[self.order, part], _columns(scale, part), _columns(zero_point, part), grid
            )
            steps[self.order, part] = self._round(own, bounds_pairs)
        return steps

    def _round(self, laid_out: OnGrid, bounds_pairs: bool) -> Array:
        """The weight is overwritten with its error."""
        weight, scale, zero_point, grid = laid_out
        steps = np.zeros((len(weight) + 1, weight.shape[1]), np.float32)  # one for no partner
        blocks = self.order // (grid.block or len(weight))
        for start, turns in self._turns.items():
            rows = slice(start, start + turns[-1].stop)
            shares = np.ascontiguousarray(self.shares[: rows.stop, rows].T)
            aims = weight[rows] + shares[:, :start] @ weight[:start]
            shares, errors, own = shares[:, start:], weight[rows], steps[rows]
            scales, zero_points = scale[blocks[rows]], zero_point[blocks[rows]]
            lows, highs = grid.low - zero_points, grid.high - zero_points
            for turn in turns:
                aim = aims[turn] + shares[turn, : turn.start] @ errors[: turn.start]
                aim = grid.nearest(aim / scales[turn])
                if bounds_pairs:
                    other = steps[self._partners[rows][turn]]
                    np.minimum(np.maximum(aim, -PAIR_LIMIT - other), PAIR_LIMIT - other, out=aim)
                np.minimum(np.maximum(aim, lows[turn], out=aim), highs[turn], out=own[turn])
                errors[turn] -= own[turn] * scales[turn]
        steps = steps[:-1]
        return np.asarray(steps + zero_point[blocks] if zero_point.any() else steps)


def _usual_energy(rows: Array) -> Array:
    """Of each channel, with no row counting for more than a few others.

    An attention's sink is far larger than all other tokens, and alike in every text. To damp by its
    energy would leave its error in place.
    """
    sizes = np.einsum("rc,rc->r", rows, rows)
    limit = _FEW_ROWS * (np.median(sizes) or sizes.max() or 1)
    return np.asarray(np.einsum("rc,rc,r->c", rows, rows, limit / np.maximum(sizes, limit)))


def _cholesky_in_place(matrix: Array) -> Array:
    """The lower factor. numpy's own would take four times the memory, in two float64 copies."""
    for start in range(0, len(matrix), _PANEL):
        stop = min(start + _PANEL, len(matrix))
        panel = matrix[start:, start:stop]
        panel -= matrix[start:, :start] @ matrix[start:stop, :start].T
        corner = np.linalg.cholesky(panel[: stop - start].astype(np.float64))
        panel[stop - start :] = panel[stop - start :] @ np.linalg.inv(corner).T.astype(np.float32)
        panel[: stop - start], matrix[:start, start:stop] = corner, 0
    return matrix


def _columns(values: Array, part: slice) -> Array:
    return values if values.shape[1] == 1 else values[:, part]


def column_parts(weight: Array) -> Iterator[slice]:
    """A large weight is worked on a few columns at a time."""
    width = max(_VALUES // len(weight), 1)
    return (slice(start, start + width) for start in range(0, weight.shape[1], width))

"""What an annotated model costs in accuracy, under strict simulation."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from afe_onnx.driver.compare.advice import Compared, helpful_lines, proposals
from afe_onnx.driver.compare.layers import LayerError, Overflow, TensorErrors, find_layers
from afe_onnx.driver.compare.outputs import OutputFigures, OutputTable, Scores
from afe_onnx.driver.compare.timing import time_ratio
from afe_onnx.driver.compare.toolchain import (
    ToolchainFigures,
    open_runner,
    toolchain_figures,
)
from afe_onnx.driver.job import Job
from afe_onnx.driver.library import Result
from afe_onnx.driver.reading import Annotated, Way, graph_of, read_back
from afe_onnx.errors import BrokenOutputError
from afe_onnx.frontend import ModelLike, load_graph
from afe_onnx.frontend.fake_quant import with_fake_quant_as_holders
from afe_onnx.frontend.float_model import float_original
from afe_onnx.frontend.inline import with_functions_inlined
from afe_onnx.ir.floats import usual_float_flags
from afe_onnx.ir.graph import Graph
from afe_onnx.runtime.execute.outputs import outputs_from
from afe_onnx.runtime.execute.pieces import weight_bytes
from afe_onnx.runtime.execute.runs import Progress, Runs, Split
from afe_onnx.runtime.execute.spool import Spool
from afe_onnx.runtime.metrics.accuracy import (
    BOXES,
    PLAIN_SQNR,
    Metric,
    UserMetric,
    additive_form,
    asked_metric,
)
from afe_onnx.runtime.metrics.difference import Outputs
from afe_onnx.runtime.metrics.evaluator import Evaluator
from afe_onnx.runtime.runners import Runner, RunnerLike, load_runner, name_of
from afe_onnx.runtime.samples import Data, Samples
from afe_onnx.targets.registry import TargetLike, load_target
from afe_onnx.targets.target import Target

_FEW = 3  # samples show the layers at fault, in a job that is not small
_SMALL_BYTES, _SMALL_COUNT = 1 << 23, 32  # of the weights and the samples


@dataclass
class Comparison:
    """What `compare_models` found. Its fields are the keys of `afe compare --json`."""

    sqnr_db: float  # the worst over outputs and samples
    samples: int
    outputs: list[OutputFigures]
    overflow: Overflow | None  # the first tensor that turns infinite or NaN
    layers: list[LayerError]
    promote: list[str]  # lines that were seen to mend the overflows or the worst layers
    default_session_sqnr_db: float | None = None  # of a Q/DQ model, as onnxruntime optimizes it
    files: list[str] = field(default_factory=list)  # that were read from beside the model
    warnings: list[str] = field(default_factory=list)
    metric: str | None = None
    score: float | None = None  # by that metric: the worst of the simulation and the real runs
    reached: bool | None = None  # whether that is as good as the goal
    simulated_score: float | None = None
    default_session_score: float | None = None
    on: ToolchainFigures | None = None
    # Its run time over the original's, in the default session. No two runs give the same.
    time_ratio: float | None = field(default=None, compare=False)
    read_as: str | None = None  # how the metric `boxes` has read the outputs
    is_simulated: bool = True  # if not, `sqnr_db` and `outputs` are the runner's

    @property
    def worst_sqnr_db(self) -> float:
        """The worst of the simulation's figure and those of the real runs."""
        real = self.default_session_sqnr_db, self.on.sqnr_db if self.on else None
        return min(figure for figure in (self.sqnr_db, *real) if figure is not None)

    def to_dict(self) -> dict[str, Any]:
        """What `afe compare --json` prints."""
        return asdict(self)


def compare_models(
    original: ModelLike,
    annotated: ModelLike | Result,
    data: Data,
    *,
    target: TargetLike = "sima",
    providers: Sequence[str] = (),
    progress: Progress | None = None,
    metric: str | UserMetric | None = None,
    goal: float | None = None,
    on: RunnerLike | None = None,
) -> Comparison:
    """Simulate `annotated` on the samples, and measure its error against `original` in float.

    `target` is the one that `annotated` was written for; a built-in format is found without it.
    `metric` is "sqnr", "kl", "top1", "cosine", "boxes", or a function for which higher is better.
    `on` is a runner that also runs the model, by its name or as a class.
    """
    chosen = asked_metric(metric, goal)
    loaded = load_target(target)
    model = annotated.job if isinstance(annotated, Result) else annotated
    return compare(original, model, data, loaded, providers, progress, chosen, goal, on)


@usual_float_flags()
def compare(
    original: ModelLike,
    annotated: ModelLike | Job,
    data: Data,
    target: Target,
    providers: Sequence[str],
    progress: Progress | None,
    metric: Metric | None,
    goal: float | None,
    on: RunnerLike | None,
    show: Callable[[Comparison], None] = lambda result: None,
) -> Comparison:
    """Like `compare_models`, but takes a loaded target and metric.

    `show` gets the result as soon as it has the accuracy and the time, before its layers.
    """
    if on:
        load_runner(on)  # report a missing toolchain before any long run
    source = with_functions_inlined(with_fake_quant_as_holders(load_graph(original)))
    graph = graph_of(annotated, source)
    samples = Samples(data, graph, source).replayable()
    runs = Runs(samples, Split(tuple(range(samples.count)), ()), providers, progress)
    output = read_back(annotated, graph, source, target, runs, is_run=bool(on))
    reference = float_original(source)
    if output.is_for_onnxruntime and output.target.format.has_grids:
        evaluator = Evaluator.as_deployed(reference, runs)
    else:
        evaluator = Evaluator.of(reference, runs)
    runner = open_runner(on, annotated) if on else None
    ways, faults = _outputs(output, source, evaluator.runs, runner)
    scores = {way: Scores.of(evaluator, outputs, metric) for way, outputs in ways.items()}
    shown: Way = "simulation" if output.is_simulated else "runner"
    (scores[shown].asked or scores[shown].plain).require_evidence()

    table = OutputTable(reference, evaluator.cases(ways[shown]))
    result = Comparison(scores[shown].sqnr_db, samples.count, table.rows(), None, [], [])
    result.files, result.is_simulated = [str(path) for path in output.files], output.is_simulated
    result.warnings = [*output.warnings, *samples.warnings, *faults, *table.warnings]
    if real := scores.get("default session"):
        result.default_session_sqnr_db, result.default_session_score = real.sqnr_db, real.score
    if on and runner:
        figures = toolchain_figures(
            name_of(on), runner, scores["runner"], output.plan, output.target
        )
        unread = () if runner.reads_sidecars else output.reading.sidecars
        figures.notes += (f"it does not read the {end} file" for end in unread)
        result.on = figures
    if metric:
        _add_score(result, scores, metric, goal, bool(faults) or output.reading.is_foreign)
    del runner  # and its session
    if output.is_simulated:
        result.time_ratio = time_ratio(reference, output, evaluator, ways.get("default session"))
    show(result)
    if output.is_simulated:
        job = annotated if isinstance(annotated, Job) else None
        case = Compared(
            output, source, job, samples, ways["simulation"], _is_small(source, evaluator.runs)
        )
        _explain(result, case, evaluator, table.sqnr_db, metric)
    return result


def _outputs(
    output: Annotated, source: Graph, runs: Runs, runner: Runner | None
) -> tuple[dict[Way, Iterable[Outputs]], list[str]]:
    """The outputs in each way that the model runs, and what keeps it from running as it should."""
    ways, faults = dict[Way, Iterable[Outputs]](), []
    if output.is_simulated:
        try:
            ways = output.outputs(source, runs, is_timed=True)
        except BrokenOutputError as error:
            ways, faults = output.simulated(runs), [str(error)]
    if runner:
        ways["runner"] = Spool(outputs_from(runner.run, runs, "running on the toolchain"))
    return ways, faults


def _add_score(
    result: Comparison, scores: dict[Way, Scores], metric: Metric, goal: float | None, fails: bool
) -> None:
    """The worst of all ways counts."""
    asked = [each.asked for each in scores.values() if each.asked]
    result.metric, result.score = metric.name, max((a.value for a in asked), key=metric.to_error)
    result.simulated_score = scores["simulation"].score if result.is_simulated else None
    result.read_as = asked[0].head.wording if asked[0].head else None
    ruined = dict.fromkeys(name for accuracy in asked for name in accuracy.ruined)
    result.warnings += (f"{metric.name} leaves out {name!r}, which is ruined" for name in ruined)
    if goal is not None:
        result.reached = metric.reaches(result.score, goal) and not ruined and not fails


def _is_small(source: Graph, runs: Runs) -> bool:
    """Whether every step can afford every sample."""
    sample_bytes = sum(getattr(value, "nbytes", 0) for value in next(iter(runs)).values())
    return source.fact(weight_bytes) + len(runs) * sample_bytes <= _SMALL_BYTES


def _explain(
    result: Comparison,
    case: Compared,
    evaluator: Evaluator,
    sqnr_db: list[float],
    metric: Metric | None,
) -> None:
    """Add the layers at fault and the lines that help. A large job takes a few samples for it."""
    count, worst = len(sqnr_db), sqnr_db.index(min(sqnr_db))
    # From all over, since neighbours are often alike.
    step = math.ceil(count / (_SMALL_COUNT if case.is_small else _FEW - 1))
    places = sorted({*range(0, count, step), worst})
    errors = TensorErrors(float_original(case.source), case.output)
    errors.run(few := evaluator.only(places).runs)
    result.overflow, result.layers = errors.overflow, find_layers(errors)
    if proposed := proposals(errors, result.layers):
        judge = metric or PLAIN_SQNR
        if judge.needs_scores or judge is BOXES:  # they move in steps
            judge = additive_form(judge)
        tried = places if case.is_small else [worst]
        simulated = (outputs for place, outputs in enumerate(case.simulated) if place in tried)
        real = (judged := evaluator.only(tried)).score(simulated, judge).error
        result.promote = helpful_lines(proposed, case, few, judged, judge, real)

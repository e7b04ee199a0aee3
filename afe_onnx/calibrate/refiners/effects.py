"""Give 8 bits to the 4-bit weights whose error costs most at the model's output.

This measures that cost, and `annotate/constraints.py` spends the budget.
Rounding a product's result to a step adds noise of a known size, and a run shows what the output
makes of it. Products that do one job at a like depth are tested together.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np
from onnx import TensorProto, helper

from afe_onnx.analysis.linear import weight_readers
from afe_onnx.analysis.outputs import output_traits
from afe_onnx.calibrate.refiners.study import Study
from afe_onnx.frontend.index import index_model
from afe_onnx.frontend.opset import with_opset_from
from afe_onnx.ir.graph import Graph, Tensor
from afe_onnx.ir.model import Model
from afe_onnx.ir.rewrite import Rewrite
from afe_onnx.ir.types import element_of
from afe_onnx.runtime.execute.outputs import simulated_outputs
from afe_onnx.runtime.execute.taps import Fusion
from afe_onnx.runtime.metrics.evaluator import Evaluator

_MOST_TESTS = 24
_QUIET = 1e-3  # the step of a product that is not under test, beside its own
_ROUND_OPSET = 11


def size_budget(study: Study) -> None:
    """Give 8 bits to the 4-bit weights whose error costs most at the model's output.

    Once GPTQ has measured each product's own error, weigh that by its effect at the output.
    """
    if study.target.quantization.size_budget:
        study.afterwards.append(lambda: study.found.losses.update(_losses(study)))


def _losses(study: Study) -> dict[str, float]:
    graph, errors = with_opset_from(study.plan.graph, _ROUND_OPSET), study.errors
    groups = _groups(
        graph, [name for name, error in errors.items() if error.typical > 0], len(study.runs)
    )
    if len(groups) < 2:
        return {name: error.relative for name, error in errors.items()}
    sizes = {name: math.sqrt(12) * errors[name].typical for name in chain(*groups)}
    model, levels = _with_noise(graph, groups, sizes)
    (feeds,) = study.runs.only(study.runs.split.held_back[:1])
    calm = feeds | dict.fromkeys(levels, np.array(_QUIET, np.float32))
    tests = [calm, *(calm | {level: np.array(1, np.float32)} for level in levels)]
    runs = replace(study.runs.of(tests), are_linked=False, are_variants=True)
    outputs = simulated_outputs(index_model(model), runs, Fusion.FAST)
    quiet = Evaluator(graph.fact(output_traits), study.runs.of([feeds]), [next(outputs)])
    losses: dict[str, float] = {}
    for group, noisy in zip(groups, outputs, strict=True):
        accuracy = quiet.score([noisy])
        whole = sum(errors[name].relative for name in group) or 1
        losses |= {name: accuracy.error * errors[name].relative / whole for name in group}
    return losses


def _groups(graph: Graph, names: list[str], count: int) -> list[list[str]]:
    """The weights by their shape and their place in a block, each kind cut into runs by depth."""
    readers = {name: weight_readers(graph, graph.tensors[name])[0][0] for name in names}
    kinds: dict[object, list[str]] = {}
    siblings = Counter[Tensor]()
    for name in sorted(names, key=lambda name: readers[name].position):
        node, weight = readers[name], graph.tensors[name].weight
        siblings[data := node.inputs[0]] += 1
        kinds.setdefault((weight and weight.shape, len(data.uses), siblings[data]), []).append(name)
    most = min(_MOST_TESTS, max(count, _MOST_TESTS // 3))
    if len(kinds) > most:
        return [part.tolist() for part in np.array_split(list(chain(*kinds.values())), most)]
    parts = (np.array_split(kind, min(most // len(kinds), len(kind))) for kind in kinds.values())
    return [part.tolist() for part in chain(*parts)]


def _with_noise(
    graph: Graph, groups: list[list[str]], sizes: dict[str, float]
) -> tuple[Model, list[str]]:
    """The model with a new input for each group, which scales the steps of its products."""
    rewrite = Rewrite(graph)
    levels = [rewrite.fresh_name("level") for _ in groups]
    for level, group in zip(levels, groups, strict=True):
        for name in group:
            size = rewrite.add_weight("size", np.array(sizes[name], np.float32))
            for node, _ in weight_readers(graph, graph.tensors[name]):
                add = partial(rewrite.insert, node.output, output="noise")
                step = add("Cast", [add("Mul", [level, size])], to=element_of(node.output.type))
                rounded = add("Round", [add("Div", [node.output.name, step])])
                rewrite.redirect(node.output, add("Mul", [rounded, step]))
    model = rewrite.finish()
    for level in levels:
        model.proto.graph.input.append(helper.make_tensor_value_info(level, TensorProto.FLOAT, []))
    return model, levels

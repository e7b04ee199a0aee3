import json
from dataclasses import replace
from importlib import metadata
from importlib.metadata import EntryPoint
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime import InferenceSession

from afe_onnx import Runner, TargetError, annotate_model, check_target, compare_models
from afe_onnx.driver import reading
from afe_onnx.errors import ModelError
from afe_onnx.runtime.execute.outputs import default_session
from afe_onnx.runtime.runners import registry
from afe_onnx.runtime.runners.onnxruntime import OnnxRuntimeRunner
from afe_onnx.targets import Target, load_target
from afe_onnx.targets.registry import built_in
from tests.helpers import mlp, normal, sample


class Wrong(OnnxRuntimeRunner):
    def execute(self, feeds):
        return [output / 2 for output in super().execute(feeds)]


class Floating(OnnxRuntimeRunner):
    def compile(self):
        super().compile()
        self.precisions = dict.fromkeys(self.precisions, "float32")


class Partial(OnnxRuntimeRunner):
    def compile(self):
        super().compile()
        self.fallbacks = ["pool"]


def on(runner):
    return load_target("qdq", settings=[f'runner="{runner}"'])


def test_the_runners_of_the_built_in_targets():
    runners = {name: runner for name in built_in() if (runner := load_target(name).runner)}
    assert runners == {
        "dynamic": "onnxruntime",
        "fp16-only": "qnn",
        "qdq": "onnxruntime",
        "qnn": "qnn",
        "weights": "onnxruntime",
        "weights-fp16": "onnxruntime",
    }


@pytest.mark.parametrize("name", ["qdq", "weights"])
def test_the_kit_uses_a_runner_that_is_installed(name):
    assert [check for check in check_target(name) if "runs on" in check] == [
        f"runs on onnxruntime ({model})" for model in ("branches", "holders", "residual")
    ]


def test_a_runner_that_is_not_installed_is_skipped(afe):
    assert not [check for check in check_target(on("acme")) if "acme" in check]
    printed = afe("targets check qdq --set runner=acme")
    assert "skipped  runs on acme: the runner is not installed" in printed
    assert printed.endswith("passes 15 checks; 1 skipped\n")


class Blind(Runner):
    """Opens its model late, and shows no precision."""

    def compile(self):
        pass

    def execute(self, feeds):
        return InferenceSession(self.path).run(None, feeds)


class Deaf(Blind):
    def compile(self):
        self.precisions = {node.name: "int8" for node in self.graph.nodes_of("Conv", "MatMul")}


def test_the_kit_fails_a_compiler_that_ignores_the_list():
    with pytest.raises(TargetError, match=r"Deaf obeys the list .* float16, but runs in int8"):
        check_target(replace(load_target("rknn"), runner=Deaf))
    passed = check_target(replace(load_target("rknn"), runner=Blind))
    assert [sum(word in check for check in passed) for word in ("runs on", "obeys the")] == [3, 0]


class Scaling(Blind):
    def execute(self, feeds):
        [percent] = self.path.with_suffix(".bin").read_bytes()
        return [output * percent / 100 for output in super().execute(feeds)]


BINARY = Target("own", ("int8", "int16"), lambda rewrite, plan, target: {".bin": bytes([90])})


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_runner_gets_a_plugins_binary_file(is_saved, tmp_path):
    result = annotate_model(mlp(), BINARY)
    annotated = result.save(tmp_path / "out.onnx")[0] if is_saved else result
    found = compare_models(mlp(), annotated, sample(mlp()), target=BINARY, on=Scaling).on
    assert (found.runner, found.mismatches) == ("Scaling", [])
    assert found.sqnr_db == pytest.approx(20, abs=0.01)


def test_a_file_that_afe_cannot_read_has_the_runners_figures_alone(afe, monkeypatch):
    for module, name in (registry, "Scaling"), (metadata, "BINARY"):
        entry = EntryPoint("own", f"{__name__}:{name}", "")
        monkeypatch.setattr(module, "entry_points", lambda group, entry=entry: [entry])
    onnx.save(mlp(), "in.onnx")
    np.savez("x.npz", **sample(mlp()))
    annotate_model("in.onnx", BINARY).save("out.onnx")
    line = "compare in.onnx out.onnx -d x.npz -t own"
    assert "run it with --on" in afe(line, code=1)
    printed = afe(f"{line} --on own --html page.html")
    assert "on own: 20.0 dB on 1 sample" in printed
    assert "in the simulation" not in printed + Path("page.html").read_text()
    found = json.loads(afe(f"{line} --on own --json"))
    assert found["sqnr_db"] == found["outputs"][0]["sqnr_db"] == pytest.approx(20, abs=0.01)
    assert (found["is_simulated"], found["layers"], found["time_ratio"]) == (False, [], None)


def test_a_file_does_not_take_the_runner_of_the_target_that_it_extends(tmp_path):
    (path := tmp_path / "npu.toml").write_text('format = 1\nextends = "qdq"')
    assert load_target(path).runner == ""


def float_model(rewrite, plan, target):
    rewrite.drop_holders()
    return {".txt": plan.to_json()}


@pytest.mark.parametrize("lowering", ["encodings", float_model])
def test_qdq_in_another_form_is_not_run_on_onnxruntime(lowering):
    assert len(check_target(replace(load_target("qdq"), lowering=lowering))) == 15


@pytest.mark.parametrize(
    ("runner", "fault"),
    [
        ("Wrong", "and the simulation"),
        ("Floating", "but runs in float32"),
        ("Partial", "falls back"),
    ],
)
def test_the_kit_fails_a_toolchain_that_departs_from_the_plan(runner, fault, monkeypatch):
    entry = EntryPoint("acme", f"{__name__}:{runner}", registry.ENTRY_POINT_GROUP)
    monkeypatch.setattr(registry, "entry_points", lambda group: [entry])
    with pytest.raises(TargetError, match=f"acme .*{fault}"):
        check_target(on("acme"))


def test_a_default_session_that_fails_leaves_the_simulation(monkeypatch):
    def without_integers(graph, providers):
        if any(graph.nodes_of("QuantizeLinear")):
            raise ModelError("no such kernel")
        return default_session(graph, providers)

    feeds = {"x": normal(4, 64)}
    result = annotate_model(mlp(64), "qdq", data=feeds)
    simulated = compare_models(mlp(64), result, feeds).sqnr_db
    monkeypatch.setattr(reading, "default_session", without_integers)
    compared = compare_models(mlp(64), result, feeds)
    assert (compared.sqnr_db, compared.default_session_sqnr_db) == (simulated, None)
    assert "fails in onnxruntime's default session" in compared.warnings[0]
    assert "no such kernel" in compared.warnings[0]

from dataclasses import replace
from importlib.metadata import EntryPoint

import pytest

from afe_onnx import TargetError, check_target
from afe_onnx.runtime.runners import registry
from afe_onnx.runtime.runners.onnxruntime import OnnxRuntimeRunner
from afe_onnx.targets import load_target
from afe_onnx.targets.registry import built_in
from tests.helpers import needs_ort_1_19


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
    }


@pytest.mark.parametrize("name", ["qdq", pytest.param("weights", marks=needs_ort_1_19)])
def test_the_kit_uses_a_runner_that_is_installed(name):
    assert [check for check in check_target(name) if "runs on" in check] == [
        f"runs on onnxruntime ({model})" for model in ("branches", "holders", "residual")
    ]


def test_the_kit_names_a_runner_that_is_not_installed():
    assert "the runner acme is not installed" in check_target(on("acme"))[0]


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
    with pytest.raises(TargetError, match=f"runs on acme .*{fault}"):
        check_target(on("acme"))

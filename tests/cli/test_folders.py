"""A folder as the model."""

import json
from pathlib import Path

import onnx
import pytest

from afe_onnx import record
from tests.helpers import mlp, nodes
from tests.recording.programs import feed, plain


def listing(folder):
    return sorted(p.relative_to(folder).as_posix() for p in Path(folder).rglob("*") if p.is_file())


def document(printed):
    return json.JSONDecoder().raw_decode(printed, printed.index("{"))[0]


@pytest.fixture(autouse=True)
def folder(afe):
    plain("model/a.onnx", 64)
    Path("model/parts").mkdir()
    model = mlp(96)
    model.metadata_props.add(key="sample_rate", value="16000")
    onnx.save(model, "model/parts/b.onnx", save_as_external_data=True, location="b.bin")
    Path("model/config.json").write_text("{}")


def test_models_are_converted_other_files_copied_and_old_weights_left(afe):
    printed = afe("annotate -t fp16 model/")
    assert listing("model.fp16") == ["a.onnx", "afe-files", "config.json", "parts/b.onnx"]
    converted = onnx.load("model.fp16/parts/b.onnx")
    assert nodes(converted, "Cast")
    assert (converted.metadata_props[0].key, converted.metadata_props[0].value) == (
        "sample_rate",
        "16000",
    )
    assert printed.count("3 of 3") == 2


def test_the_links_of_a_cache_are_followed(afe):
    Path("snapshot").mkdir()
    for name in ("parts/b.onnx", "parts/b.bin", "config.json"):
        Path("snapshot", Path(name).name).symlink_to(Path("../model", name))
    afe("annotate -t fp16 snapshot -o new")
    assert listing("new") == ["afe-files", "b.onnx", "config.json"]
    assert not Path("new/config.json").is_symlink()


@pytest.mark.parametrize(
    ("target", "outcome", "op"),
    [("qdq", "computed at run time", "DynamicQuantizeLinear"), ("tensorrt", "stays float", "Relu")],
)
def test_a_model_without_samples_is_named_and_gets_what_it_can(afe, target, outcome, op):
    with record("runs"):
        feed("model/a.onnx", 16, 64)
    printed = afe(f"annotate -t {target} model -d runs -o new")
    [warning] = [line for line in printed.splitlines() if "no sample is for it" in line]
    assert "b.onnx" in warning
    assert outcome in warning
    assert nodes(onnx.load("new/a.onnx"), "QuantizeLinear")
    assert nodes(onnx.load("new/parts/b.onnx"), op)
    scores = document(afe("compare model new -d runs --json"))["models"]
    assert list(scores) == ["a.onnx"]
    assert 20 < scores["a.onnx"]["sqnr_db"] < 60


def test_a_recording_of_none_of_the_models_is_refused(afe):
    with record("runs"):
        feed(plain("other.onnx"), 1)
    assert "holds runs of other.onnx" in afe("annotate -t qdq model -d runs -o new", code=1)


def test_a_line_may_say_which_file_it_is_for(afe):
    def raised(model):
        return [row["name"] for row in model["layers"] if "layers.txt" in row["origin"]]

    Path("layers.txt").write_text("b.onnx: m1 float32\nm2 float32\n")
    models = document(afe("inspect -t fp16 -p layers.txt model --json"))["models"]
    assert [len(raised(model)) for model in models.values()] == [1, 2]
    assert len(raised(document(afe("inspect -t fp16 -p layers.txt model/a.onnx --json")))) == 1


@pytest.mark.parametrize(
    ("line", "words"), [("c.onnx: m1", "which the folder lacks"), ("m7", "matches nothing")]
)
def test_a_line_for_no_model_is_refused(afe, line, words):
    Path("layers.txt").write_text(line)
    assert words in afe("annotate -t fp16 -p layers.txt model", code=1)


def test_a_failure_leaves_the_earlier_output_and_nothing_else(afe):
    afe("annotate -t fp16 model -o new")
    before = listing(".")
    Path("model/parts/b.onnx").write_text("no model")
    assert "b.onnx" in afe("annotate -t bf16 model -o new", code=1)
    assert listing(".") == before


@pytest.mark.parametrize("name", ["new/notes.txt", "new/config.json"])
def test_only_what_afe_wrote_is_replaced(afe, name):
    for _ in range(2):
        afe("annotate -t fp16 model -o new")
    Path(name).write_text("mine")
    assert "afe did not write" in afe("annotate -t fp16 model -o new", code=1)
    assert Path(name).read_text() == "mine"


def test_what_a_killed_run_left_is_removed(afe):
    plain(".new.afe-01234567.tmp/a.onnx")
    afe("annotate -t fp16 model -o new")
    assert not list(Path().glob(".*"))


@pytest.mark.parametrize("output", ["model", "model/new", "."])
def test_an_output_that_overlaps_the_input_is_refused(afe, output):
    assert "overlaps the input" in afe(f"annotate -t fp16 model -o {output}", code=1)

"""Where an output goes, and what it keeps of the file that it replaces."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from afe_onnx import OutputError, annotate_model
from afe_onnx.frontend import read_model
from afe_onnx.ir.storage import writer
from afe_onnx.ir.storage.access import private_mode
from afe_onnx.ir.storage.staging import write_text
from tests.helpers import ROOT, mlp, normal, weights

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="it has no modes and few symlinks")


@posix_only
@pytest.mark.parametrize("external", [False, True])
def test_an_output_keeps_its_mode_and_its_link(tmp_path, monkeypatch, external):
    if external:
        monkeypatch.setattr(writer, "MAX_INLINE_BYTES", 0)
    (store := tmp_path / "store").mkdir()
    for name in ("model.onnx", "plan.json", "list.txt"):
        (store / name).touch(0o600)
        (tmp_path / name).symlink_to(Path("store", name))
    model = mlp(64)
    texts = [(tmp_path / "plan.json", "plan")]
    writer.save(read_model(model), tmp_path / "model.onnx", texts=texts)
    write_text(tmp_path / "list.txt", "list")
    assert weights(onnx.load(store / "model.onnx"))["w0"].tolist() == weights(model)["w0"].tolist()
    assert [(store / name).read_text() for name in ("plan.json", "list.txt")] == ["plan", "list"]
    links = [path for path in tmp_path.iterdir() if path != store]
    assert [(p.is_symlink(), p.stat().st_mode & 0o777) for p in links] == [(True, 0o600)] * 3


@posix_only
@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("-", "no file to stdout"),
        ("new/", "there is no folder new/"),
        ("./", "it is a folder"),
        ("circle", "form a circle"),
        ("input", "is an input"),
        ("astray", "its folder does not exist"),
    ],
)
def test_an_odd_output_is_refused(afe, output, message):
    onnx.save(mlp(), "m.onnx")
    for link, target in {"circle": "circle", "input": "m.onnx", "astray": "no/m.onnx"}.items():
        Path(link).symlink_to(target)
    assert message in afe("annotate m.onnx -t fp16 -o", output, code=1)
    assert len(os.listdir()) == 4


@pytest.fixture
def inputs(afe):
    onnx.save(mlp(64), "m.onnx", save_as_external_data=True, location="m.bin")
    Path("samples").mkdir()
    np.savez("samples/s.npz", x=normal(4, 64))
    Path("base.toml").write_text('format = 1\nextends = "qdq"\n')
    Path("mine.toml").write_text('format = 1\nextends = "base.toml"\n')
    Path("metric.py").write_text("def score(expected, actual): return 1.0\n")
    Path("layers.txt").write_text("m1 float32\n")


METRIC = "--metric metric.py:score"


@pytest.mark.parametrize("victim", ["m.bin", "samples/s.npz", "base.toml", "metric.py"])
@pytest.mark.parametrize(
    "line",
    [
        f"annotate m.onnx {METRIC} --plan",
        f"search m.onnx {METRIC} --goal 0.5 -o",
        f"compare m.onnx m.onnx {METRIC} --html",
    ],
)
def test_no_command_replaces_any_input(afe, inputs, line, victim):
    before = Path(victim).read_bytes()
    assert "is an input" in afe(line, victim, "-t", "mine.toml", "-d", "samples", code=1)
    assert Path(victim).read_bytes() == before


@pytest.mark.parametrize("victim", ["m.bin", "samples/s.npz", "base.toml", "layers.txt"])
def test_a_result_remembers_its_inputs_and_no_other_runs(inputs, victim):
    result = annotate_model("m.onnx", "mine.toml", "layers.txt", "samples")
    with pytest.raises(OutputError, match="is an input"):
        result.save("out.onnx", plan=victim)
    assert annotate_model(mlp()).save(victim) == [Path(victim)]


@pytest.mark.parametrize(
    ("line", "output"),
    [
        ("annotate -t fp16 m.onnx", "m.fp16.onnx"),
        ("autocast --onnx_path m.onnx", "m.fp16.onnx"),
        ("normalize m.onnx", "m.normalized.onnx"),
        ("search -t qdq m.onnx -d samples --min-sqnr 10", "m.qdq.layers.txt"),
    ],
)
def test_a_default_name_replaces_only_what_afe_wrote(afe, inputs, line, output):
    for _ in range(2):
        afe(line)
    if output.endswith(".onnx"):
        onnx.save(onnx.load(output), output)
    else:
        Path(output).write_text(Path(output).read_text() + "m1 int16\n")
    assert "is not as afe wrote it" in afe(line, code=1)
    afe(line, "--output_path" if "autocast" in line else "-o", output)


def test_the_data_of_a_model_that_was_renamed_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "MAX_INLINE_BYTES", 0)
    writer.save(read_model(mlp(64)), tmp_path / "out.onnx")
    (tmp_path / "out.onnx").rename(tmp_path / "kept.onnx")
    with pytest.raises(OutputError, match="which another file has"):
        writer.save(read_model(mlp(96)), tmp_path / "out.onnx")
    assert weights(onnx.load(tmp_path / "kept.onnx"))["w0"].shape == (64, 64)


@posix_only
def test_a_write_protected_file_is_kept(afe, inputs):
    Path("released.onnx").touch(0o444)
    assert "write-protected" in afe("annotate -t fp16 m.onnx -o released.onnx", code=1)


@posix_only
@pytest.mark.parametrize(
    "line",
    [
        "annotate -t encodings m.onnx -d samples -o out/m.onnx --opset 21 --plan out/plan.json",
        "normalize m.onnx --shape x=4,64 -o out/m.onnx",
        "search -t qdq m.onnx -d samples --min-sqnr 90 --max-seconds 0 -o out/list.txt",
        "compare m.onnx m.onnx -d samples --html out/report.html",
        "inspect m.onnx --html out/report.html",
    ],
)
def test_outputs_are_as_private_as_the_weights(afe, inputs, line):
    Path("m.bin").chmod(0o600)
    Path("out").mkdir()
    Path("out/m.onnx" if "out/m.onnx" in line else line.split()[-1]).touch(0o644)
    afe(line)
    assert {path.stat().st_mode & 0o777 for path in Path("out").iterdir()} == {0o600}


@posix_only
def test_a_groups_right_does_not_pass_to_another_group(tmp_path):
    (source := tmp_path / "source").touch(0o640)
    group = source.stat().st_gid
    assert [private_mode(0o664, [source], each) for each in (group, group + 1)] == [0o660, 0o600]


@pytest.mark.parametrize("model", ["folder", "folder/m.onnx"])
def test_an_output_is_on_the_disk_before_it_replaces_another(afe, monkeypatch, model):
    Path("folder").mkdir()
    onnx.save(mlp(), "folder/m.onnx")
    afe(f"annotate -t fp16 {model} -o out")
    written = Path("out/m.onnx" if model == "folder" else "out")
    earlier, synced = written.stat().st_ino, []
    monkeypatch.setattr(
        os, "fsync", lambda file: synced.append((os.fstat(file).st_ino, written.stat().st_ino))
    )
    afe(f"annotate -t fp16 {model} -o out")
    assert (written.stat().st_ino, earlier) in synced


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="it needs a device that is always full")
@pytest.mark.parametrize("line", ["--help", "inspect examples/float.onnx --json"])
def test_a_full_disk_behind_stdout_gives_one_line(line):
    command = [sys.executable, "-m", "afe_onnx", *line.split()]
    with open("/dev/full", "w") as full:
        done = subprocess.run(command, cwd=ROOT, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "No space" in done.stderr

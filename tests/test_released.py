"""Run the manual and the example plugin of each release, which data/ holds unchanged.

What a command prints may change. Its exit code and the files that it writes may not. Commands that
name a download or a cluster are run on a small model in its place, or else only parsed.
"""

import hashlib
import re
import shlex
import shutil
import sys
from pathlib import Path

import onnx
import pytest

from tests.helpers import MCT, ROOT, install
from tests.test_docs import blocks, check_parses

RELEASED = ROOT / "tests/data/released"
SECOND = ROOT / "tests/data/released-16ae9f0"
PAGES = [(r, page) for r in (RELEASED, SECOND) for page in sorted(r.rglob("*.md")) if blocks(page)]
WROTE = re.compile(r"^wrote ([^:\n]+)", re.MULTILINE)


def promised_files(line, shown):
    """Those that the command says it wrote, and those that its options name."""
    words = shlex.split(line)
    flags = ("-o", "--output", "--plan", "--html")
    named = [words[index + 1] for index, word in enumerate(words) if word in flags]
    wrote = re.findall(WROTE, shown)
    return [Path(name) for name in [*named, *(n for names in wrote for n in names.split(", "))]]


def run_session(afe, session):
    for entry in re.split(r"^\$ ", session, flags=re.MULTILINE)[1:]:
        line, _, shown = entry.partition("\n")
        program, rest = line.split(" ", 1)
        if program == "cat":
            assert Path(rest).read_text()
            continue
        files = promised_files(rest, shown)
        for path in files:
            path.unlink(missing_ok=True)
        printed = afe(rest, code=int(shown.startswith("error:")))
        assert set(re.findall(WROTE, shown)) <= set(re.findall(WROTE, printed)), line
        for path in files:
            assert path.stat().st_size, line
            if path.suffix == ".onnx":
                onnx.checker.check_model(path, full_check=True)


@pytest.mark.parametrize(("release", "page"), PAGES, ids=lambda path: path.name)
def test_the_released_examples_still_run(afe, tmp_path, release, page):
    for folder in (tmp_path, tmp_path / "examples"):
        shutil.copytree(release / "examples", folder, dirs_exist_ok=True)
    Path("samples").mkdir()  # the reader's own, which commands that are only parsed name
    names = {}
    for language, text in blocks(page):
        if file := re.match(r"# (\w+\.\w+)\n", text):
            Path(file[1]).write_text(text)
        elif language == "console":
            run_session(afe, text)
        elif language == "python":
            exec(text, names)
        elif language == "sh":
            check_parses(text)


def test_the_released_commands_for_a_downloaded_model_still_run(afe):
    Path("onnx").mkdir()
    shutil.copy(RELEASED / "examples/float.onnx", "onnx/model.onnx")
    shutil.copy(RELEASED / "examples/residual.npz", "sample.npz")
    scripts = "".join(text for language, text in blocks(RELEASED / "README.md") if language == "sh")
    annotate, compare = re.findall(r"^afe (.*)", scripts, re.MULTILINE)
    assert afe(annotate).endswith("wrote onnx/model.fp16.onnx\n")
    afe(compare)
    assert "worst SQNR" in Path("report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("release", [RELEASED, SECOND], ids=lambda path: path.name)
def test_the_released_plugin_still_installs_and_works(afe, tmp_path, monkeypatch, release):
    install(release / "examples/tidl_plugin", tmp_path / "site")
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.delitem(sys.modules, "afe_tidl", raising=False)
    afe("annotate -t tidl -o out.onnx -p", MCT / "chain.layers.txt", MCT / "chain.onnx")
    assert afe("targets check tidl").endswith("tidl passes all 15 checks\n")
    assert Path(sys.modules.pop("afe_tidl").__file__).parent == tmp_path / "site"
    assert Path("out.16bit.txt").read_text() == "/relu2/Relu_output_0, /relu3/Relu_output_0\n"


@pytest.mark.parametrize(
    ("release", "expected"),
    [(RELEASED, (17, "eef617d31b2702e6")), (SECOND, (27, "43590840323b5841"))],
)
def test_the_released_files_are_unchanged(release, expected):
    files = sorted(path for path in release.rglob("*.*") if path.suffix != ".pyc")
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
    assert (len(files), digest[:16]) == expected

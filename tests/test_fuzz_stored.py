"""The files that afe writes and reads again: damaged, each is read or refused in one line."""

import contextlib
import io
import json
import shutil
from functools import cache

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from afe_onnx import AfeError, DataError, annotate_model, compare_models, search_list
from afe_onnx.annotate.lists import match_list
from afe_onnx.frontend import load_graph
from afe_onnx.runtime.samples import Samples
from afe_onnx.targets import load_target
from tests.helpers import ROOT, mlp, normal
from tests.test_fuzz import MANY, damaged

RECORDING = ROOT / "tests/data/formats/recording-1"
GRAPH = load_graph(RECORDING / "model.onnx")
FILES = sorted(path.relative_to(RECORDING) for path in RECORDING.glob("runs/**/*.*"))
SEQUENCE = next(path for path in FILES if path.suffix != ".json")
DATA = [{"x": normal(16, 8, seed=seed)} for seed in range(4)]
VALUES = st.recursive(
    st.sampled_from([None, True, -1, 0, 1, 2**70, 0.5, float("inf"), "", "new", "same", "x", "y"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("xy"), inner),
    max_leaves=4,
)


@st.composite
def altered(draw, value):
    """A JSON value with one part replaced or left out."""
    if not value or not isinstance(value, dict | list) or not draw(st.integers(0, 5)):
        return draw(VALUES)
    copy = value.copy()
    key = draw(st.sampled_from(list(copy) if isinstance(copy, dict) else range(len(copy))))
    if draw(st.integers(0, 5)):
        copy[key] = draw(altered(copy[key]))
    else:
        del copy[key]
    return copy


def read_recording(folder, name, content):
    shutil.copytree(RECORDING, folder, dirs_exist_ok=True)
    (folder / name).write_bytes(content)
    return list(Samples(folder / "runs", GRAPH))


@MANY
@given(name=st.sampled_from(FILES), data=st.data())
def test_a_recording_with_damaged_bytes(tmp_path_factory, name, data):
    content = data.draw(damaged((RECORDING / name).read_bytes()))
    with contextlib.suppress(AfeError):
        assert read_recording(tmp_path_factory.getbasetemp() / "bytes", name, content)


@MANY
@given(data=st.data())
def test_a_recording_with_an_altered_header(tmp_path_factory, data):
    file, runs = io.BytesIO((RECORDING / SEQUENCE).read_bytes()), []
    while line := file.readline():
        runs.append([header := json.loads(line), file.read(header["bytes"])])
    run = data.draw(st.sampled_from(range(len(runs))))
    runs[run][0] = data.draw(altered(runs[run][0]))
    content = b"".join(json.dumps(header).encode() + b"\n" + arrays for header, arrays in runs)
    with contextlib.suppress(AfeError):
        assert read_recording(tmp_path_factory.getbasetemp() / "headers", SEQUENCE, content)


def test_a_recorded_array_that_claims_a_terabyte(tmp_path):
    fields = {"descr": "<f4", "fortran_order": False, "shape": (1 << 19, 1 << 19)}
    np.lib.format.write_array_header_1_0(array := io.BytesIO(), fields)
    header = json.dumps({"inputs": {"x": "new"}, "bytes": array.tell()}).encode()
    with pytest.raises(DataError, match="is damaged"):
        read_recording(tmp_path, SEQUENCE, header + b"\n" + array.getvalue())


@cache
def encoded(version):
    target = load_target("encodings", settings=[f"quantization.encodings_version={version}"])
    return annotate_model(mlp(), target, data=DATA)


@settings(max_examples=settings().max_examples // 2)
@given(version=st.sampled_from(["1.0.0", "0.6.1"]), data=st.data())
def test_altered_encodings(tmp_path_factory, version, data):
    model, sidecar = encoded(version).save(tmp_path_factory.getbasetemp() / "encoded.onnx")
    sidecar.write_text(json.dumps(data.draw(altered(json.loads(sidecar.read_text())))))
    with contextlib.suppress(AfeError), np.errstate(all="ignore"):
        assert compare_models(mlp(), model, DATA[0]).samples == 1


@settings(max_examples=settings().max_examples // 5)
@given(data=st.data())
def test_an_altered_calibration_is_made_again(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "calibration"
    expected = search_list(mlp(), "qdq", DATA, 1, calibration=path)
    kept = onnx.load(path)
    entry = kept.metadata_props[-1]
    seal, _, record = entry.value.partition(" ")
    entry.value = f"{seal} {json.dumps(data.draw(altered(json.loads(record))))}"
    onnx.save(kept, path)
    assert search_list(mlp(), "qdq", DATA, 1, calibration=path) == expected


@MANY
@given(st.lists(st.sampled_from([*"|*`-+:\\_ \n#", "**", "```", "m0", "r*", "int16", "1.", "---"])))
def test_markdown(pieces):
    with contextlib.suppress(AfeError):
        for match in match_list("".join(pieces).split("\n"), load_graph(mlp()), load_target("qdq")):
            assert match.subjects

import base64
import io
import json
import zipfile

import numpy as np
import onnx
import pytest

from afe_onnx import DataError, annotate_model
from afe_onnx.frontend import load_graph
from afe_onnx.runtime.execute.ranges import measure
from afe_onnx.runtime.execute.runs import Runs
from afe_onnx.runtime.samples import Samples
from tests.helpers import mlp, parse

ONE = load_graph(parse("g (float[N,2] x) => (float[N,2] y) { y = Neg(x) }"))
TWO = load_graph(parse("g (float[N,2] x, int64[N] ids) => (float[N,2] y) { y = Gather(x, ids) }"))
X = np.float32([[1, 2]])


def test_every_format_gives_the_same_feeds(tmp_path):
    np.savez(tmp_path / "a.npz", x=X.astype(np.float64), unused=X)
    np.save(tmp_path / "b.npy", np.asfortranarray(X.astype(">f4")))
    np.save(buffer := io.BytesIO(), X)
    encoded = {"array": base64.b64encode(buffer.getvalue()).decode(), "polygraphy_class": "ndarray"}
    (tmp_path / "c.json").write_text(json.dumps([{"x": encoded}, {"x": [[1, 2]]}]), "utf-16")
    sources = [*sorted(tmp_path.iterdir()), tmp_path, {"x": X}, iter([{"x": X}])]
    found = [[(f["x"].dtype, f["x"].tolist()) for f in Samples(data, ONE)] for data in sources]
    assert found == [[(np.float32, [[1, 2]])] * count for count in (1, 1, 2, 2, 1, 1)]


def test_picking_runs_opens_no_file_of_the_others(tmp_path):
    for number in range(3):
        np.savez(tmp_path / f"{number}.npz", x=np.stack([X + 10 * number, X + 10 * number + 1]))
    samples = Samples(tmp_path, ONE)
    assert samples.count == 6
    (tmp_path / "1.npz").unlink()
    assert [feeds["x"][0, 0] for feeds in samples.picked([1, 4, 5])] == [2, 21, 22]


def test_int32_is_widened():
    (feeds,) = Samples({"x": X, "ids": np.int32([0])}, TWO)
    assert feeds["ids"].dtype == np.int64


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X, "idz": [0]}, "lacks the input 'ids'; did you mean 'idz'"),
        ({"x": [1], "ids": [0]}, r"input 'x' has the shape \[1\], but the model takes \['N', 2\]"),
        ({"x": X * np.nan, "ids": [0]}, "input 'x' holds NaN"),
        ({"x": np.array([{}], object), "ids": [0]}, "input 'x' holds pickled objects"),
        ({"x": [[1e300, 0]], "ids": [0]}, "input 'x' holds float64 values that"),
        ({"x": X, "ids": [0.5]}, "input 'ids' holds float64 values that"),
        ({"x": X, "ids": np.uint64([1 << 63])}, "input 'ids' holds uint64 values that"),
        ({"arr_0": X}, "one unnamed array"),
    ],
)
def test_bad_samples_name_the_file_and_the_input(tmp_path, arrays, message):
    np.savez(tmp_path / "bad.npz", **arrays)
    with pytest.raises(DataError, match=f"bad.npz.*{message}"):
        list(Samples(tmp_path, TWO))


def test_other_refusals(tmp_path, monkeypatch):
    with pytest.raises(DataError, match=r"holds no \.npz"):
        Samples(tmp_path, ONE)
    with pytest.raises(DataError, match="no samples"):
        list(Samples([], ONE))
    with pytest.raises(DataError, match="no provider 'abacus'"):
        annotate_model(mlp(2), "fp16", data={"x": X}, providers=["abacus"])
    np.savez_compressed(tmp_path / "big.npz", x=np.zeros((1000, 2)))
    monkeypatch.setattr("afe_onnx.runtime.samples.arrays.MAX_BYTES", 1000)
    with pytest.raises(DataError, match="larger than"):
        list(Samples(tmp_path, ONE))


def test_ranges_are_measured_inside_subgraphs_and_over_all_samples():
    model = parse("""g (float[2] x, bool c, int64 n) => (float[2] y) {
      a = If(c) <then_branch = t () => (float[2] p) { p = Neg(x) },
                 else_branch = e () => (float[2] q) { q = Abs(x) }>
      y = Loop(n, , a) <body = b (int64 i, bool go, float[2] s) => (bool on, float[2] d) {
        on = Identity(go) d = Add(s, s) }> }""")
    runs = [{"x": [1, 2], "c": True, "n": 3}, {"x": [-5, 0], "c": True, "n": 0}]
    graph = load_graph(model)
    ranges = {
        name: tuple(extent[:2])
        for name, extent in measure(graph, Runs.over(list(Samples(runs, graph)))).items()
    }
    assert ranges == {
        "x": (-5, 2),
        "p": (-2, 5),
        "a": (-2, 5),
        "s": (-8, -1),
        "d": (-16, -2),
        "y": (-16, 5),
    }


def test_an_empty_tensor_adds_nothing_to_a_range():
    graph = load_graph(parse("g (float[n] x) => (float[n] y) { y = Neg(x) }"))
    empty = {"x": np.float32([])}
    assert measure(graph, Runs.over([empty])) == {}
    assert measure(graph, Runs.over([empty, {"x": np.float32([2, 3])}]))["y"][:2] == (-3, -2)


def model_of(inputs):
    return load_graph(parse(f"g ({inputs}) => (int64 y) {{ y = Size(x) }}"))


def values(data, graph, name="x"):
    return [feeds[name].tolist() for feeds in Samples(data, graph)]


ROWS = np.arange(1, 13, dtype=np.float32).reshape(6, 2)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    ("dims", "given", "runs"),
    [
        ("1,2", (6, 2), (6, 1, 2)),
        ("1,2", (6, 1, 2), (6, 1, 2)),
        ("3,2", (6, 2), (2, 3, 2)),
        ("N,2", (6, 2), (1, 6, 2)),
        ("N,2", (2, 3, 2), (2, 3, 2)),
        ("1,6,2", (6, 2), (1, 1, 6, 2)),
        ("N,T,2", (6, 2), (1, 1, 6, 2)),
    ],
)
def test_stacked_samples_and_missing_batch_axes(tmp_path, save, order, dims, given, runs):
    array, graph = ROWS.reshape(given).copy(order), model_of(f"float[{dims}] x")
    save(tmp_path / "all.npz", x=array)
    for data in (tmp_path, {"x": array}):
        samples = Samples(data, graph)
        assert (samples.count, samples.shapes()) == (runs[0], {"x": runs[1:]})
        assert values(data, graph) == ROWS.reshape(runs).tolist()


def test_stacked_inputs_must_agree():
    graph = model_of("float[1,2] x, int64[N] ids")
    assert values({"x": ROWS, "ids": range(6)}, graph, "ids") == [[i] for i in range(6)]
    with pytest.raises(DataError, match="6 runs of the input 'x', but 1 of 'ids'"):
        values({"x": ROWS, "ids": [0, 1]}, graph)
    with pytest.raises(DataError, match="more than 1,000,000 runs"):
        values({"x": np.zeros((1_000_001, 1), np.int8)}, model_of("float[1] x"))


def test_several_paths_add_up(afe, tmp_path):
    for name, row in zip("ab", ROWS, strict=False):
        np.save(name, row)
    paths = [tmp_path / "b.npy", tmp_path / "a.npy"]
    assert values(paths, ONE) == values(iter(paths), ONE) == [[[3, 4]], [[1, 2]]]
    assert Samples(iter(paths), ONE).files == paths
    onnx.save(mlp(2), "m.onnx")
    assert json.loads(afe("compare m.onnx m.onnx -d a.npy -d b.npy --json"))["samples"] == 2


def test_a_generator_is_counted_once_it_is_kept():
    samples = Samples(({"x": ROWS[:count]} for count in (1, 2)), ONE)
    assert (samples.count, samples.replayable().count) == (0, 2)
    with pytest.raises(DataError, match=r"\[1, 2\] in sample 1, but \[2, 2\] in sample 2"):
        samples.shapes()


@pytest.mark.parametrize("names", [("", ""), ("x", "ids")])
def test_the_test_data_sets_of_onnx(tmp_path, names):
    for number in (2, 10):
        (folder := tmp_path / f"test_data_set_{number}").mkdir()
        arrays = {"input_0": X, "input_1": np.int64([number]), "output_0": X}
        for (file, array), name in zip(arrays.items(), (*names, "y"), strict=True):
            onnx.save_tensor(onnx.numpy_helper.from_array(array, name), folder / f"{file}.pb")
    assert (values(tmp_path, TWO, "ids"), values(folder, TWO, "ids")) == ([[2], [10]], [[10]])
    assert len(Samples(tmp_path, TWO).files) == 4


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
@pytest.mark.parametrize(
    "text",
    [
        "x:=raw/x.raw ids:=raw/ids.raw",
        "#y\r\n%y\r\n\r\n ids := raw\\ids.raw\tx:=raw\\x.raw \r\n",
        '"raw/x.raw" raw/ids.raw  # the first\n',
        "x:=raw/x.npy ids:=raw/ids.raw",
    ],
)
def test_input_lists(tmp_path, text, dtype):
    (raw := tmp_path / "raw").mkdir()
    X.tofile(raw / "x.raw")
    np.save(raw / "x.npy", X)
    np.array([7, -1], dtype).tofile(raw / "ids.raw")
    (tmp_path / "input_list.txt").write_bytes(text.encode())
    samples = Samples(tmp_path, model_of("float[N,2] x, int32[2] ids"))
    (feeds,) = samples
    assert (feeds["x"].tolist(), feeds["ids"].tolist()) == ([[1, 2]], [7, -1])
    assert len(samples.files) == 3


@pytest.mark.parametrize(
    ("text", "dims", "message"),
    [
        ("x:=gone.raw", "2", "list.txt:1: there is no file 'gone.raw'"),
        ("\na.raw", "3", r"list.txt:2: .* has 8 bytes, .* takes 12"),
        ("a.raw", "1,T", "a raw file has no shape"),
        ("a.raw a.raw", "2", "has 1 inputs, and the line names 2"),
        ("x:=a.raw x:=a.raw", "2", "once for each input"),
        ("image:=a.raw", "2", "holds 'image', and lacks the input 'x'"),
        ("# nothing", "2", "names no file"),
        pytest.param("a" * 70_000, "2", "longer than 65,536", id="long"),
    ],
)
def test_bad_input_lists(tmp_path, text, dims, message):
    X.tofile(tmp_path / "a.raw")
    (tmp_path / "list.txt").write_text(text)
    with pytest.raises(DataError, match=message):
        values(tmp_path / "list.txt", model_of(f"float[{dims}] x"))


def test_a_listed_path_that_fits_two_files_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "set").mkdir()
    for name in ("a.raw", "set/a.raw"):
        X.tofile(name)
    (tmp_path / "set/list.txt").write_text("a.raw")
    with pytest.raises(DataError, match="may mean"):
        Samples("set/list.txt", ONE)


def test_suspect_samples_are_named_once(tmp_path):
    for name, x in {"a": X * 0, "b": X * 0, "c": np.uint8([[0, 200]]), "d": X}.items():
        np.savez(tmp_path / name, x=x, ids=[0, 0])
    samples = Samples(tmp_path, TWO)
    assert len([*samples, *samples]) == 8
    zeros, pixels, wild = samples.warnings
    assert "c.npz: input 'x' reaches 200" in wild
    assert "a.npz and 1 more: input 'x' is all zeros" in zeros
    assert "c.npz: input 'x' holds uint8 pixels" in pixels


def test_a_photo_with_its_channels_last_is_suspect():
    planes = np.linspace(0, 1, 32 * 32).reshape(32, 32) + np.arange(3).reshape(3, 1, 1)
    for photo, count in ((planes, 0), (planes.transpose(1, 2, 0).reshape(3, 32, 32), 1)):
        samples = Samples({"x": photo}, model_of("float[1,3,32,32] x"))
        assert (len(list(samples)), len(samples.warnings)) == (1, count)


CACHE = "float[B,2,P,4]"
DECODERS = {
    "concatenated": f"""g (float[B,2,T,4] x, {CACHE} k, {CACHE} v) => ({CACHE} y, {CACHE} k2,
      {CACHE} v2) {{ n = Relu(x) k2 = Concat<axis=2>(k, n) v2 = Concat<axis=-2>(v, n)
      t = Transpose<perm=[0,1,3,2]>(k2) s = MatMul(x, t) y = MatMul(s, v2) }}""",
    "in a branch": f"""g (float[N,2,T,4] x, {CACHE} k, {CACHE} v) => ({CACHE} y, {CACHE} k2,
      {CACHE} v2) <bool c = {{1}}> {{ n = Relu(x) y, k2, v2 = If(c) <
      then_branch = t () => ({CACHE} a, {CACHE} b, {CACHE} d) {{
        b = Concat<axis=2>(k, n) d = Concat<axis=2>(v, n) a = Mul(b, d) }},
      else_branch = e () => ({CACHE} f, {CACHE} h, {CACHE} i) {{
        f = Neg(n) h = Neg(n) i = Neg(n) }}> }}""",
    "fused": """g (float[B,T,24] x, float[B,2,P,D] k, float[B,2,P,D] v) => (float[B,T,8] y,
      float[B,2,Q,D] k2, float[B,2,Q,D] v2) <int32[1] lengths = {0}, int32 total = {1}> {
      y, k2, v2 = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=2>(
        x, , , k, v, lengths, total) }""",
}


@pytest.mark.parametrize("kind", DECODERS)
def test_a_past_that_is_left_out_starts_empty(kind):
    model = parse(DECODERS[kind])
    model.opset_import.add(domain="com.microsoft", version=1)
    graph, x = load_graph(model), np.ones((3, 5, 24) if kind == "fused" else (3, 2, 5, 4))
    assert Samples({"x": x}, graph).shapes() == {"x": x.shape, "k": (3, 2, 0, 4), "v": (3, 2, 0, 4)}
    with pytest.raises(DataError, match="holds 'x', 'k', and lacks the input 'v'"):
        values({"x": x, "k": np.ones((3, 2, 1, 4))}, graph)


def test_an_input_that_is_only_concatenated_is_no_past():
    text = f"g ({CACHE} x, {CACHE} k) => ({CACHE} y) {{ n = Relu(x) y = Concat<axis=2>(k, n) }}"
    with pytest.raises(DataError, match="lacks the input 'k'"):
        values({"x": np.ones((1, 2, 1, 4))}, load_graph(parse(text)))


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_an_archive_that_unpacks_without_a_bound_is_refused(tmp_path, method):
    with zipfile.ZipFile(tmp_path / "x.npz", "w", method) as zipped, zipped.open("x.npy", "w") as x:
        np.save(x, np.ones((1, 2), np.float32))
    with pytest.raises(DataError, match="packed as numpy never does"):
        list(Samples(tmp_path / "x.npz", ONE))

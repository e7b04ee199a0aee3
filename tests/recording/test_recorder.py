"""What a recording keeps of a program's runs."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest

from afe_onnx import DataError, OutputError, record
from afe_onnx.frontend import load_graph
from afe_onnx.runtime.samples import Samples
from tests.helpers import normal, parse
from tests.recording.programs import accumulator, feed, plain, saved, stream

pytestmark = pytest.mark.usefixtures("afe")
X = normal(1, 8)


def recorded(model="model.onnx"):
    return list(Samples("runs", load_graph(model)))


def by_address(session, binding):
    binding.bind_input("x", "cpu", 0, np.float32, X.shape, X.ctypes.data)
    session.run_with_iobinding(binding)


def by_value(session, binding):
    binding.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(X))
    session.run_with_iobinding(iobinding=binding)


@pytest.mark.parametrize(
    "run",
    [
        lambda session, _: session.run(input_feed={"x": X}, output_names=["y"]),
        lambda session, _: session.run(None, {"x": X.tolist()}),
        lambda s, _: s.run_with_ort_values(None, {"x": ort.OrtValue.ortvalue_from_numpy(X)}),
        by_address,
        by_value,
    ],
)
@pytest.mark.parametrize("source", [str, lambda name: Path(name).read_bytes()])
def test_every_way_to_open_and_run_is_seen(run, source):
    with record("runs"):
        session = ort.InferenceSession(source(plain()))
        binding = session.io_binding()
        binding.bind_output("y")
        run(session, binding)
    [feeds] = recorded()
    np.testing.assert_array_equal(feeds["x"], X, strict=True)


def test_a_session_that_is_open_already_is_seen_only_inside_the_block():
    session = ort.InferenceSession(plain())
    with record("runs"):
        session.run(None, {"x": X})
    session.run(None, {"x": 2 * X})
    assert len(recorded()) == 1


def test_threads_lose_no_run():
    with record("runs"), ThreadPoolExecutor(4) as pool:
        session = ort.InferenceSession(plain())
        list(pool.map(lambda i: session.run(None, {"x": X + i}), range(40)))
    assert sorted(round((f["x"] - X).mean()) for f in recorded()) == list(range(40))


def test_a_run_that_fails_is_not_kept():
    with record("runs"):
        feed(plain(), 1)
        with pytest.raises(Exception, match="INVALID_ARGUMENT"):
            feed("model.onnx", 1, width=5)
    assert len(recorded()) == 1


def test_a_long_run_keeps_a_seeded_selection_of_early_and_late_steps():
    def kept():
        shutil.rmtree("runs", ignore_errors=True)
        with record("runs", keep=12):
            session = ort.InferenceSession(plain())
            for step in range(1000):
                session.run(None, {"x": np.full((1, 8), step, np.float32)})
        return [int(feeds["x"][0, 0]) for feeds in recorded()]

    steps = kept()
    assert (len(steps), steps[0]) == (12, 0)
    assert steps[-1] > 750
    assert kept() == steps


def test_a_rare_branch_is_kept():
    text = "g (float[1,8] x, bool[1] flag) => (float[1,8] y) { n = Neg(x) y = Where(flag, x, n) }"
    with record("runs", keep=4):
        session = ort.InferenceSession(saved(parse(text)))
        for step in range(500):
            session.run(None, {"x": X + step, "flag": np.array([step == 123])})
    assert sorted(feeds["flag"].item() for feeds in recorded()) == [False] * 4 + [True]


def test_states_are_not_stored_and_come_back_the_same():
    with record("runs"):
        fed = stream(accumulator(), 5) + stream("model.onnx", 3, seed=1)
    np.testing.assert_equal([dict(feeds) for feeds in recorded()], fed)
    assert Samples("runs", load_graph("model.onnx")).lengths == [5, 3]
    assert not any(fed[3]["state"].tobytes() in f.read_bytes() for f in Path().rglob("*.runs"))


def test_a_sequence_that_was_cut_off_keeps_its_whole_runs():
    with record("runs"):
        stream(accumulator(), 5)
    [file] = Path().rglob("*.runs")
    file.write_bytes(file.read_bytes()[:-3])
    assert len(recorded()) == 4


def test_a_damaged_recording_is_named():
    with record("runs"):
        feed(plain(), 1)
    next(Path().rglob("*.runs")).write_bytes(b"nonsense\n")
    with pytest.raises(DataError, match="is damaged"):
        recorded()


def test_a_model_is_known_by_its_content():
    with record("runs"):
        feed(plain(), 2)
    shutil.move("model.onnx", "moved.onnx")
    assert len(recorded("moved.onnx")) == 2
    with pytest.raises(DataError, match=r"holds runs of model\.onnx, and none of this other\.onnx"):
        recorded(accumulator("other.onnx"))


def test_a_second_recording_adds_only_what_is_new():
    for count in (2, 3):
        with record("runs"):
            feed(plain(), count)
    assert len(recorded()) == 3


def test_a_folder_of_something_else_is_refused():
    plain("runs/mine.onnx")
    with pytest.raises(OutputError, match="is no recording"), record("runs"):
        pass


def test_a_later_format_asks_for_an_upgrade():
    with record("runs"):
        feed(plain(), 1)
    Path("runs/afe-recording.json").write_text('{"format": 2}')
    with pytest.raises(DataError, match="format 2; upgrade afe"):
        recorded()

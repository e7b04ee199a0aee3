"""What the command does to its process, and the library does not."""

import os
import signal
import subprocess
import sys

import numpy as np
import onnx
import pytest

from tests.helpers import ROOT, mlp

VARIABLE = "ORT_DISABLE_TELEMETRY"


def python(script, **variables):
    environment = {name: value for name, value in os.environ.items() if name != VARIABLE}
    command = [sys.executable, "-c", script]
    return subprocess.run(
        command, env=environment | variables, cwd=ROOT, capture_output=True, text=True
    )


@pytest.mark.parametrize(("given", "expected"), [({}, "1"), ({VARIABLE: "0"}, "0")])
def test_the_command_turns_telemetry_off_unless_the_user_has_chosen(given, expected):
    script = f"""if True:
        import atexit, os, sys
        from afe_onnx.cli import main
        assert "onnxruntime" not in sys.modules
        atexit.register(lambda: print(os.environ["{VARIABLE}"]))
        sys.argv[1:] = ["--version"]
        main()"""
    assert python(script, **given).stdout.split()[-1] == expected


def test_the_library_leaves_the_environment_alone():
    script = f"""if True:
        import os, afe_onnx
        afe_onnx.annotate_model("examples/float.onnx", "fp16")
        print(os.environ.get("{VARIABLE}"))"""
    assert python(script).stdout == "None\n"


@pytest.mark.skipif(sys.platform == "win32", reason="it cannot start a process that way")
@pytest.mark.parametrize("is_closed", [True, False], ids=["closed", "unread"])
def test_a_run_that_warns_needs_no_stderr(tmp_path, is_closed):
    np.save(tmp_path / "zeros.npy", np.zeros((1, 8)))
    onnx.save(mlp(), tmp_path / "m.onnx")
    reader, writer = os.pipe()
    os.close(reader)
    arguments = ["annotate", "-t", "qdq", "-d", tmp_path / "zeros.npy", tmp_path / "m.onnx"]
    done = subprocess.run(
        [sys.executable, "-m", "afe_onnx", *arguments],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=writer,
        preexec_fn=(lambda: os.close(2)) if is_closed else None,
    )
    os.close(writer)
    assert (done.returncode, b"wrote" in done.stdout) == (0, True)


@pytest.mark.skipif(sys.platform == "win32", reason="there SIGTERM cannot be caught")
def test_sigterm_leaves_nothing_in_the_temporary_folder(tmp_path):
    (temporary := tmp_path / "temporary").mkdir()
    script = f"""if True:
        import os, signal, sys
        from afe_onnx.cli import main
        from afe_onnx.runtime.execute import session
        session._WORTH_MAPPING = -1  # as for a model that is too large to load from memory
        def terminate(pieces, file):
            print(file.name, flush=True)
            signal.raise_signal(signal.SIGTERM)
        session.write_pieces = terminate
        sys.argv[1:] = "annotate -t qdq -d examples/residual.npz examples/float.onnx -o".split()
        sys.argv.append({str(tmp_path / "out.onnx")!r})
        main()"""
    done = python(script, TMPDIR=str(temporary))
    assert done.stdout.startswith(str(temporary))
    assert (done.returncode, done.stderr, os.listdir(temporary)) == (-signal.SIGTERM, "", [])

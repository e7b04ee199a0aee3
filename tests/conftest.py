import re
import shlex

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, settings

from afe_onnx.cli import afe as command

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile(
    "long", settings.get_profile("quick"), derandomize=False, max_examples=3000
)
settings.load_profile("quick")


@pytest.fixture
def afe(tmp_path, monkeypatch):
    """Run a command line in an empty folder, and hold it to an exit code."""
    monkeypatch.chdir(tmp_path)

    def run(line, *more, code=0):
        result = CliRunner().invoke(
            command, [*shlex.split(line), *map(str, more)], catch_exceptions=False
        )
        assert result.exit_code == code, result.output
        return re.sub(r"(?m)^progress: .*\n", "", result.output)  # on a slow machine

    return run

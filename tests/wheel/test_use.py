"""A new user's first minutes with an installed package. The README lies beside this folder."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import tensord

PLACE = Path(__file__).parent.parent
PROGRAMS = Path(tensord.__file__).parent / "bin"


@pytest.fixture
def run():
    """Runs a command as a user who has no daemon yet."""
    with tempfile.TemporaryDirectory() as home:
        environment = {**os.environ, "XDG_RUNTIME_DIR": home, "HOME": home}
        environment.pop("TENSORD_SOCKET", None)

        def run(*command, status=0):
            ended = subprocess.run(command, env=environment, cwd=home, capture_output=True, text=True, timeout=300)
            assert ended.returncode == status, ended.stderr
            return ended.stdout + ended.stderr

        yield run
        run(PROGRAMS / "tensorctl", "--socket", f"{home}/tensord/tensord.sock", "stop", "--force")


def test_the_readmes_examples_print_what_they_say(run):
    blocks = re.findall(r"```python\n(.*?)```", (PLACE / "README.md").read_text(), re.DOTALL)
    program = "".join(block for block in blocks if "transformers" not in block)
    promised = re.findall(r"^print\(.*\)  # (.*)", program, re.MULTILINE)
    assert len(promised) == 2
    assert run(sys.executable, "-W", "error", "-c", program).splitlines() == promised


def test_a_value_outlives_its_writer_and_a_killed_daemon_and_an_error_is_one_line(run):
    run(
        sys.executable,
        "-c",
        "import os, tensord; c = tensord.connect(); c.put('x', b'kept'); os.kill(c.status()['pid'], 9)",
    )
    assert run(sys.executable, "-c", "import tensord; print(tensord.connect().get('x').tobytes())") == "b'kept'\n"
    assert re.fullmatch(r"tensorctl: .*'missing'.*\n", run(PROGRAMS / "tensorctl", "show", "missing", status=1))

"""Real daemons and processes for the tests."""

import contextlib
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import tensord

PATIENCE = 60
ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = Path(tensord.__file__).parent / "bin"


def eventually(condition, timeout=PATIENCE):
    """Waits until `condition()` is true and returns its value. Fails the test if that never happens."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} s"
        time.sleep(0.002)
    return value


def python_command(source, *arguments):
    return [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]


def run_python(source, *arguments, **options):
    """Runs a program in a new interpreter, and returns what it printed. It must succeed."""
    result = subprocess.run(
        python_command(source, *arguments), capture_output=True, text=True, timeout=2 * PATIENCE, **options
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@contextlib.contextmanager
def child(target, *arguments, method="fork"):
    """Runs a function in another process, which is killed if it outlasts the block."""
    process = multiprocessing.get_context(method).Process(target=target, args=arguments)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def finish(process):
    process.join(PATIENCE)
    assert process.exitcode == 0


def in_child(target, *arguments):
    """Runs a function, which may assert, in a forked process."""
    with child(target, *arguments) as process:
        finish(process)


def used_bytes(client):
    return client.pools()[0]["used_bytes"]


def code_in(page, language):
    """A page's fenced blocks of one language."""
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def check_config(text, folder):
    """What the daemon says of a config that it accepts."""
    (folder / "checked.toml").write_text(text)
    command = [PROGRAMS / "tensord", "--config", folder / "checked.toml", "--check-config"]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=PATIENCE).stdout


class Daemon:
    """A private daemon with one pool. As a context manager it checks that the daemon ends cleanly."""

    def __init__(self, capacity="2GiB", settings="", options=()):
        # A socket's path is limited to 107 bytes, which pytest's own folders can exceed.
        self._folder = tempfile.TemporaryDirectory(prefix="tensord-")
        folder = Path(self._folder.name)
        self.socket = str(folder / "socket")
        self._log = folder / "log"
        self._kills = 0
        config = folder / "tensord.toml"
        config.write_text(f'[pool.default]\nmemory = "shm"\ncapacity = "{capacity}"\n{settings}\n')
        with self._log.open("w") as log:
            command = [PROGRAMS / "tensord", "--config", config, "--socket", self.socket, *options]
            self._process = subprocess.Popen(
                command, stdout=log, stderr=log, env=os.environ | {"XDG_STATE_HOME": str(folder)}
            )
        eventually(lambda: "serving on" in self.log() or self._process.poll() is not None)
        assert self._process.poll() is None, self.log()

    @property
    def pid(self):
        """Of the keeper's child that serves."""
        return int(self.log().rpartition(" as pid ")[2].split()[0])

    def restart(self):
        """Kills that, and waits until the next one serves."""
        before = self.pid
        self._kills += 1
        os.kill(before, signal.SIGKILL)
        eventually(lambda: self.pid != before)

    @contextlib.contextmanager
    def stopped(self):
        """The process that serves is stopped for the length of the block."""
        pid = self.pid
        os.kill(pid, signal.SIGSTOP)
        try:
            eventually(lambda: Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("T"))
            yield
        finally:
            os.kill(pid, signal.SIGCONT)

    def log(self):
        return self._log.read_text()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._process.send_signal(signal.SIGTERM)
        self._process.send_signal(signal.SIGCONT)
        with self._folder:
            assert self._process.wait(PATIENCE) == 0, self.log()
            # The keeper would hide a crash.
            assert self.log().count("the daemon has died") == self._kills, self.log()


def assert_listed(lines, path):
    """The file has exactly these lines. With WRITE_LISTS set, those that it lacks are added to it first."""
    if "WRITE_LISTS" in os.environ:
        path.write_text("".join(f"{line}\n" for line in sorted({*lines, *path.read_text().splitlines()})))
    listed = set(path.read_text().splitlines())
    assert sorted(listed - lines) == [], f"these lines of {path.name} must stay true, once they are released"
    assert sorted(lines - listed) == [], f"if these are meant to be public, add them to {path.name} with WRITE_LISTS=1"

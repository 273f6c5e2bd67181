"""A keeper that is started through a link, which an upgrade turns to another version."""

import os
import signal
import subprocess
import tempfile
from pathlib import Path

from support import PATIENCE, eventually

CAPACITY = 512 << 20


class Service:
    def __init__(self, version):
        # A socket's path is limited to 107 bytes, which pytest's own folders can exceed.
        self._temporary = tempfile.TemporaryDirectory(prefix="tensord-")
        self._folder = Path(self._temporary.name)
        self.socket = str(self._folder / "socket")
        (self._folder / "config").write_text(f'[pool.default]\ncapacity = "{CAPACITY >> 20}MiB"\n')
        self.start(version)

    def start(self, version):
        self._install(version)
        self._kills = 0
        command = [self._folder / "tensord", "--config", self._folder / "config", "--socket", self.socket]
        with (self._folder / "log").open("w") as log:
            environment = os.environ | {"STATE_DIRECTORY": str(self._folder)}
            self._keeper = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
        self._await_daemon(None)

    def upgrade(self, version):
        """As the manual says. The keeper stays the one that it was."""
        before = self.pid
        self._install(version)
        self._keeper.send_signal(signal.SIGUSR2)
        self._await_daemon(before)

    def crash(self):
        before = self.pid
        self._kills += 1
        os.kill(before, signal.SIGKILL)
        self._await_daemon(before)

    def stop(self):
        self._keeper.terminate()
        assert self._keeper.wait(PATIENCE) == 0, self.log
        # The keeper would hide a crash.
        assert self.log.count("the daemon has died") == self._kills, self.log

    @property
    def log(self):
        return (self._folder / "log").read_text()

    @property
    def pid(self):
        """Of the keeper's child that serves, or None."""
        _, found, rest = self.log.rpartition(" as pid ")
        return int(rest.split()[0]) if found else None

    def _install(self, version):
        self._program = (version.prefix / "bin/tensord").resolve()
        (self._folder / "tensord").unlink(missing_ok=True)
        (self._folder / "tensord").symlink_to(self._program)

    def _await_daemon(self, before):
        eventually(lambda: self.pid != before or self._keeper.poll() is not None)
        assert self._keeper.poll() is None, self.log
        # If the program had refused what it found, the keeper would have gone back to the one before.
        assert Path(f"/proc/{self.pid}/exe").resolve() == self._program, self.log

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with self._temporary:
            try:
                self.stop()
            finally:
                self._keeper.kill()

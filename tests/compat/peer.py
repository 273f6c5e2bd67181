"""Drives a client of any version and language, so that one test serves them all.

Each program in peers/ reads a command from a line and answers it with one: "ok", what is shown below, or "error", a
code and a message. SEED and COUNT make a value (see `expected`). A description is a value's revision, the seed in its
meta, and a digest of each tensor. The value that was described most recently is the last one.

    put NAME SEED COUNT -> revision     get NAME, claim TICKET, load NAME PATH, make NAME SEED COUNT -> description
    remove NAME                         share -> a ticket for two claims of the last value
    keep (the last value)               kept -> description
    counter NAME (a writable zero)      add NAME -> the counter, after adding 1 under its lock
    sender CHANNEL, receiver CHANNEL    send SEED COUNT, forward, reply SEED COUNT -> how many it reached
    recv, request SEED COUNT -> description
    forked NAME -> first a line from a child, with the descriptions of the kept value and of the name
    report NAME -> fields of the status, the first pool, the name and the first channel
"""

import re
import socket
import subprocess
from pathlib import Path

import numpy as np
from support import PATIENCE

# In a slab, and in a segment of its own.
SMALL, LARGE = 100, 150_000


def elements(seed, count):
    return seed * 1_000_003 + np.arange(count, dtype="int64")


def expected(seed, count):
    """A description without its revision. An even seed makes a plain tensor, and an odd one a bundle with meta."""
    words = elements(seed, count).astype("uint64")
    tensors = [words, words[::-2]] if seed % 2 else [words]
    digests = [(tensor * np.arange(1, tensor.size + 1, dtype="uint64")).sum() for tensor in tensors]
    return [str(seed) if seed % 2 else "-", *map(str, digests)]


class Peer:
    def __init__(self, program, daemon_socket):
        self.name = program.name
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.settimeout(2 * PATIENCE)
            command = [*program.command, daemon_socket]
            self._process = subprocess.Popen(command, stdin=theirs, stdout=theirs, env=program.environment)
            self._lines = ours.makefile("rw")
        self._program = program

    def __repr__(self):
        return self.name

    def tell(self, *command):
        print(*command, file=self._lines, flush=True)

    def hear(self):
        answer = self._lines.readline().split()
        assert answer and answer[0] != "error", f"{self}: {' '.join(answer) or 'it has ended'}"
        return answer

    def ask(self, *command):
        self.tell(*command)
        return self.hear()

    def number(self, *command):
        (answer,) = self.ask(*command)
        return int(answer)

    def value(self, *command):
        """What to compare with `expected`."""
        return self.ask(*command)[1:]

    def error(self, *command):
        """The code that the command fails with, spelled alike for every language, as in "notfound"."""
        self.tell(*command)
        answer = self._lines.readline()
        match = re.match(r"error (\w+)", answer)
        assert match, f"{self}: {answer}"
        return match[1].replace("_", "").lower()

    def __enter__(self):
        return self

    def check_library(self):
        """A search path could silently give it another version's."""
        assert self.error("get", "no-such-name") == "notfound"
        assert str(self._program.library.resolve()) in Path(f"/proc/{self._process.pid}/maps").read_text()

    def __exit__(self, failure, *_):
        try:
            if failure is None:
                self._lines.close()
                assert self._process.wait(PATIENCE) == 0, self
        finally:
            self._process.kill()
            self._process.wait()

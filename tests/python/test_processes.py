"""How tensorctl shows Python's processes."""

import contextlib
import json
import os
import subprocess
import sys

import pytest
from support import PATIENCE, PROGRAMS

import tensord

SERVER = """
import multiprocessing, os, sys, tensord

def serve(parent):
    tensors = [tensord.connect().zeros(1 << 20, "uint8") for _ in range(2)]
    print(os.getpid(), flush=True)
    parent.recv() if parent else sys.stdin.read()

if __name__ == "__main__" and sys.argv[-1] in ("spawn", "forkserver"):
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context(sys.argv[-1]).Process(target=serve, args=[theirs]).start()
    ours.send(sys.stdin.read())
elif __name__ == "__main__":
    serve(None)
"""


def tensorctl(*words):
    return subprocess.check_output([PROGRAMS / "tensorctl", *words], text=True, timeout=PATIENCE)


@contextlib.contextmanager
def serving(folder, *words):
    """Gives the pid of a process that has two clients, until its standard input is closed."""
    command = [sys.executable, *words]
    with subprocess.Popen(command, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield process.stdout.readline().strip()


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        (["app/serve.py", "-m", "other"], "serve.py"),
        (["-u", "-X", "utf8", "-Wignore", "--", "app/serve.py"], "serve.py"),
        (["-um", "app.serve"], "app.serve"),
        (["app/serve.py", "spawn"], "serve.py"),
        (["app/serve.py", "forkserver"], "serve.py"),
        (["-c", "from app.serve import serve; serve(None)"], "python"),
    ],
)
def test_a_process_has_one_row_with_its_script_and_the_json_keeps_its_records(daemon, tmp_path, words, shown):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/serve.py").write_text(SERVER)
    with serving(tmp_path, *words) as pid:
        records = [record for record in json.loads(tensorctl("--json", "clients")) if record["pid"] == int(pid)]
        assert [record["command"][:6] for record in records] == ["python", "python"]
        for table in (tensorctl("clients"), tensorctl("top", "--interval", "0.01")):
            (row,) = (line.split() for line in table.splitlines() if line.split()[:1] == [pid])
            assert row[2:6] == ["2", "2", "2", "MiB"]
            assert row[-1] == (records[0]["command"] if shown == "python" else shown)


def test_a_channels_end_is_shown_with_its_script(daemon, tmp_path):
    (tmp_path / "work.py").write_text(
        "import subprocess, sys, tensord\n"
        "with tensord.connect() as client, client.receiver('jobs', group='workers'):\n"
        "    subprocess.run([sys.argv[1], 'channels', '--interval', '0.01'], check=True)\n"
    )
    table = subprocess.check_output([sys.executable, tmp_path / "work.py", PROGRAMS / "tensorctl"], text=True)
    row = table.splitlines()[1].split()
    assert (row[:3], row[-1]) == (["jobs", "in", "workers"], "work.py")


def test_holdings_are_the_records_of_tensorctl(client):
    revision = client.put("model", bytes(4096))
    with client.get("model"), client.zeros(256, "uint8"):
        ours, theirs = client.holdings(os.getpid()), json.loads(tensorctl("--json", "clients", str(os.getpid())))
    for record in ours + theirs:
        assert record.pop("age") > 0
    named = {"name": "model", "revision": revision, "current": True, "buffers": 1, "held_bytes": 4096}
    unnamed = {"name": None, "revision": None, "current": False, "buffers": 1, "held_bytes": 256}
    assert ours == theirs == [named, unnamed]
    with pytest.raises(tensord.InvalidArgument, match="pid must be"):
        client.holdings("1")

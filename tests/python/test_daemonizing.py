"""A process that closes all its descriptors keeps its tensors, and the library leaves alone what it opens next."""

import select
import subprocess
import textwrap

import numpy as np
import pytest
from support import PATIENCE, eventually, python_command, used_bytes

SIZE = 2 << 20

# Afterwards every number that the library had is a socket of the program's, with one byte waiting in it.
START = """
import os, socket, sys, numpy as np, tensord
client = tensord.connect()

pairs = []

def close_all():
    global pairs
    for one, other in pairs:
        one.detach(), other.detach()
    os.closerange(3, 4096)
    pairs = [socket.socketpair() for _ in range(40)]
    for one, other in pairs:
        one.send(b"a"), other.send(b"b")

def check_own_sockets():
    for one, other in pairs:
        one.send(b"c"), other.send(b"d")
        assert (one.recv(99), other.recv(99)) == (b"bd", b"ac")

def pause():
    print("paused", flush=True)
    sys.stdin.readline()
"""


@pytest.fixture
def start(daemon):
    """Runs a program up to its first pause(). It must succeed."""
    started = []

    def run(source):
        command = python_command(START + textwrap.dedent(source))
        started.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
        assert said(started[0]) == "paused"
        return started[0]

    yield run
    started[0].communicate(timeout=PATIENCE)
    assert started[0].returncode == 0


def said(process):
    assert select.select([process.stdout], [], [], PATIENCE)[0]
    return process.stdout.readline().strip()


def resume(process):
    process.stdin.write("\n")
    process.stdin.flush()
    return said(process)


def replace_often(client):
    for _ in range(4):
        client.put("a", np.full(SIZE, 9, "uint8"))
    client.remove("a")


@pytest.mark.parametrize(
    "steps",
    [
        "close_all()",
        "os.fork() and os._exit(0); close_all()",
        "close_all(); os.fork() and os._exit(0)",
        "close_all(); os.fork() and os._exit(0); close_all()",
    ],
)
def test_weights_stay_what_they_were_until_they_are_dropped(daemon, client, start, steps):
    client.put("a", np.full(SIZE, 7, "uint8"))
    process = start(f"""
        weights = client.get("a").numpy()
        {steps}
        pause()
        assert weights.min() == weights.max() == 7
        del weights
        pause()
        check_own_sockets()
        print("done", flush=True)
    """)
    replace_often(client)
    daemon.restart()
    replace_often(client)
    assert used_bytes(client) == SIZE
    assert resume(process) == "paused"
    eventually(lambda: used_bytes(client) == 0)
    assert resume(process) == "done"
    eventually(lambda: client.status()["clients"] == 0)


def test_the_client_and_its_tensors_go_on_working(client, start):
    process = start("""
        before = client.tensor(np.arange(4))
        close_all()
        client.put("after", np.arange(2))
        client.put("before", before, writable=True)
        client.put("ticket", before.share().encode())
        with before.write() as array:
            array += 1
        pause()
        client.close()
        del before, array
        check_own_sockets()
        print("done", flush=True)
    """)
    assert client.get("before").numpy().tolist() == [1, 2, 3, 4]
    assert client.get("after").numpy().tolist() == [0, 1]
    assert client.claim(client.get("ticket").tobytes().decode()).numpy().tolist() == [1, 2, 3, 4]
    assert resume(process) == "done"


def test_messages_stay_valid_and_ends_say_that_they_are_closed(client, start):
    sender = client.sender("frames")
    process = start("""
        receiver = client.receiver("frames")
        receiver.fileno()
        pause()
        frame = receiver.recv().value.numpy()
        close_all()
        try:
            receiver.recv()
        except tensord.Closed as error:
            assert "descriptors" in str(error)
        receiver.close()
        pause()
        assert frame.min() == frame.max() == 7
        del receiver, frame
        check_own_sockets()
        print("done", flush=True)
    """)
    sender.send(np.full(SIZE, 7, "uint8"))
    assert resume(process) == "paused"
    eventually(lambda: sender.send(np.full(SIZE, 9, "uint8")) == 0)
    replace_often(client)
    assert resume(process) == "done"


def test_a_child_keeps_its_tensors_when_its_parent_had_no_descriptor_left_for_it(client, start):
    client.put("a", np.full(SIZE, 7, "uint8"))
    process = start("""
        import contextlib, resource
        weights = client.get("a").numpy()
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        with contextlib.suppress(OSError):
            while True:
                os.dup(0)
        if os.fork():
            del weights
            client.close()
            os._exit(0)
        pause()
        assert weights.min() == weights.max() == 7
        del weights
        pause()
    """)
    assert process.wait(PATIENCE) == 0
    replace_often(client)
    assert resume(process) == "paused"
    eventually(lambda: used_bytes(client) == 0)

"""Under gevent, a call that waits lets the other greenlets run."""

import textwrap

import pytest
from support import run_python

PATCHED = "from gevent import monkey; monkey.patch_all()\n"
START = "import os, signal, sys, gevent, numpy as np, tensord\nclient = tensord.connect()\n"


def run_green(source, *arguments, patched=True):
    return run_python((PATCHED if patched else "") + START + textwrap.dedent(source), *arguments)


@pytest.mark.parametrize("patched", [True, False])
def test_greenlets_make_different_names_and_wait_for_one_that_another_makes(daemon, patched):
    program = """
        made = []
        def get(name):
            def make():
                made.append(name)
                gevent.sleep(0.01)
                return name.encode()
            return client.get_or_put(name, make).tobytes().decode()
        print(*[greenlet.get() for greenlet in [gevent.spawn(get, name) for name in "abcab"]], *sorted(made))
        try:
            gevent.spawn(client.get_or_put, "d", lambda: client.get_or_put("d", bytes)).get()
        except tensord.InvalidArgument:
            print("refused")
    """
    assert run_green(program, patched=patched) == "a b c a b a b c\nrefused\n"


def test_every_kind_of_wait_yields_to_the_greenlet_that_ends_it(daemon):
    program = """
        def ends(wait, end):
            waiting = [gevent.spawn(wait), gevent.spawn(wait)]
            gevent.idle()
            assert not any(greenlet.ready() for greenlet in waiting)
            end()
            gevent.joinall(waiting, raise_error=True)

        ends(lambda: client.get("name", None), lambda: client.put("name", b"x"))
        for spin in (0, None):
            receiver, sender = client.receiver(f"frames{spin}", spin=spin), client.sender(f"frames{spin}")
            ends(receiver.recv, lambda: [sender.send(b"x") for _ in range(2)])
            ends(lambda: sender.request(b"x"), lambda: [receiver.recv().reply(b"y") for _ in range(2)])
            for _ in range(8):
                sender.send(b"x")
            ends(lambda: sender.send(b"x"), lambda: [receiver.recv() for _ in range(10)])

        tensor = client.zeros(1)
        guard = tensor.write()
        guard.__enter__()
        def read():
            with tensor.read():
                pass
        ends(read, lambda: guard.__exit__(None, None, None))

        os.kill(int(sys.argv[1]), signal.SIGSTOP)
        ends(client.status, lambda: os.kill(int(sys.argv[1]), signal.SIGCONT))
        print("done")
    """
    assert run_green(program, daemon.pid) == "done\n"


def test_a_timeout_of_gevent_and_a_kill_end_a_wait(daemon):
    program = """
        receiver = client.receiver("frames")
        for wait in (lambda: client.get("name", None), receiver.recv):
            with gevent.Timeout(0.01, False):
                wait()
            waiting = gevent.spawn(wait)
            gevent.idle()
            waiting.kill()
        client.sender("frames").send(b"x")
        print(client.status()["waiting"], receiver.recv().value.tobytes())
    """
    assert run_green(program) == "0 b'x'\n"


def test_a_wait_stays_with_the_parent_of_a_fork(daemon):
    program = """
        receiver, sender = client.receiver("frames"), client.sender("frames")
        def wait(call):
            try:
                return call()
            except tensord.Closed:
                return None
        waiting = [gevent.spawn(wait, call) for call in (lambda: client.get("name", None), receiver.recv)]
        while client.status()["waiting"] == 0:
            gevent.idle()
        if (pid := os.fork()) == 0:
            assert [greenlet.get() for greenlet in waiting] == [None, None]
            client.put("name", b"from the child")
            os._exit(0)
        assert os.waitpid(pid, 0)[1] == 0
        sender.send(b"x")
        print(waiting[0].get().tobytes(), waiting[1].get().value.tobytes())
    """
    assert run_green(program) == "b'from the child' b'x'\n"


def test_the_progress_of_a_load_may_yield(daemon, tmp_path):
    program = """
        np.save(sys.argv[1], np.arange(8 << 20))
        def load(name):
            reports = []
            def progress(done, total):
                reports.append(done / total)
                gevent.sleep(0)
            return int(client.load(name, sys.argv[1], progress=progress).numpy().sum()), reports[-1]
        print({greenlet.get() for greenlet in [gevent.spawn(load, name) for name in "abc"]})
    """
    assert run_green(program, tmp_path / "array.npy") == str({(sum(range(8 << 20)), 1.0)}) + "\n"

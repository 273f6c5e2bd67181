"""Guards, and how waits meet signals, threads, asyncio and the interpreter's end."""

import asyncio
import contextlib
import multiprocessing
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import PATIENCE, Daemon, child, eventually, finish, in_child, run_python, used_bytes

import tensord


@contextlib.contextmanager
def held_by_child(guard):
    """Another process is inside `guard()` for the length of the block, and is then killed."""
    entered = multiprocessing.Event()

    def hold():
        with guard():
            entered.set()
            signal.pause()

    with child(hold):
        assert entered.wait(PATIENCE)
        yield


def test_write_guards_exclude_each_other_across_processes(client):
    t = client.zeros(1, "int64")

    def count():
        for _ in range(300):
            with t.write() as counter:
                seen = counter[0]
                os.sched_yield()
                counter[0] = seen + 1

    with child(count) as first, child(count) as second:
        count()
        finish(first)
        finish(second)
    assert (t.numpy()[0], t.version) == (900, 900)


def test_readers_share_the_lock_and_hold_off_a_writer(client):
    t = client.zeros(1)
    with held_by_child(t.read):
        with t.read(timeout=0) as array:
            assert not array.flags.writeable
        with pytest.raises(tensord.Timeout), t.write(timeout=0.01):
            pass
    with pytest.raises(ZeroDivisionError), t.write(PATIENCE):
        raise ZeroDivisionError
    with t.write(timeout=0):
        pass


def test_a_writer_that_dies_leaves_the_tensor_torn_until_it_is_rewritten(client):
    t = client.zeros(4)
    with held_by_child(t.write):
        pass
    with pytest.raises(tensord.Torn, match="allow_torn"), t.read(PATIENCE):
        pass
    for guard in (t.read(PATIENCE, allow_torn=True), t.write(PATIENCE)):
        with guard:
            assert guard.torn
    with (guard := t.read(timeout=0)):
        assert not guard.torn


# Each of these blocks a call for the length of its block, and gives that call.


@contextlib.contextmanager
def missing_name(client, tmp_path):
    yield lambda: client.get("name", timeout=None)


@contextlib.contextmanager
def missing_daemon(client, tmp_path):
    yield lambda: tensord.connect(tmp_path / "nothing", timeout=None)


@contextlib.contextmanager
def stopped_daemon(client, tmp_path):
    client.put("name", b"x")
    pid = client.status()["pid"]
    os.kill(pid, signal.SIGSTOP)
    yield lambda: client.get("name")
    os.kill(pid, signal.SIGCONT)
    client.remove("name")


@contextlib.contextmanager
def full_pool(client, tmp_path):
    with client.empty(12 << 20, "uint8"):
        yield lambda: client.empty(12 << 20, "uint8", timeout=None)


@contextlib.contextmanager
def name_being_made(client, tmp_path):
    making = multiprocessing.Event()
    with child(client.get_or_put, "name", lambda: (making.set(), signal.pause())):
        assert making.wait(PATIENCE)
        yield lambda: client.get_or_put("name", lambda: b"x")


@contextlib.contextmanager
def name_being_loaded(client, tmp_path):
    np.save(tmp_path / "array.npy", np.zeros(2))
    with name_being_made(client, tmp_path):
        yield lambda: client.load("name", tmp_path / "array.npy")


@contextlib.contextmanager
def lock_held_by_a_writer(client, tmp_path):
    with client.zeros(1) as t:
        with held_by_child(t.write):
            yield lambda: t.read().__enter__()
        with t.write(PATIENCE):
            pass


@contextlib.contextmanager
def lock_held_by_a_reader(client, tmp_path):
    with client.zeros(1) as t, held_by_child(t.read):
        yield lambda: t.write().__enter__()
        with t.read(PATIENCE):
            pass


@contextlib.contextmanager
def other_holder(client, tmp_path):
    with client.zeros(1) as t:
        client.put("name", t)
        yield t.reclaim
        client.remove("name")


@pytest.mark.parametrize(
    "obstacle",
    [
        missing_name,
        missing_daemon,
        stopped_daemon,
        full_pool,
        name_being_made,
        name_being_loaded,
        lock_held_by_a_writer,
        lock_held_by_a_reader,
        other_holder,
    ],
)
def test_a_wait_releases_the_gil_and_ctrl_c_ends_it_with_nothing_held(obstacle, tmp_path):
    def interrupt(socket):
        client = tensord.connect(socket)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with obstacle(client, tmp_path) as call:
            # The timer's thread can send the signal only if the wait has released the GIL.
            timer = threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT))
            with pytest.raises(KeyboardInterrupt):
                timer.start()
                call()
            timer.join()
        eventually(lambda: client.status()["waiting"] == 0 and used_bytes(client) == 0)
        with tensord.connect(socket) as other:
            assert other.get_or_put("name", lambda: b"free", timeout=PATIENCE).tobytes() == b"free"

    with Daemon("16MiB") as daemon:
        in_child(interrupt, daemon.socket)


def test_a_signal_handler_may_use_the_client_that_waits(client):
    def wait():
        signal.signal(signal.SIGALRM, lambda *_: client.put("name", b"handled"))
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        assert client.get("name", timeout=None).tobytes() == b"handled"

    in_child(wait)


def test_threads_share_a_client_while_one_waits(client):
    def churn(number):
        for step in range(200):
            client.put(f"name/{number}", np.full(100, step))
            assert client.get(f"name/{number}").numpy()[-1] == step

    def churn_in_threads():
        try:
            with ThreadPoolExecutor(3) as threads:
                list(threads.map(churn, range(3)))
            client.put("done", b"yes")
        except Exception:
            client.put("done", b"no")
            raise

    def wait():
        threading.Thread(target=churn_in_threads).start()
        assert client.get("done", timeout=None).tobytes() == b"yes"

    in_child(wait)


def test_closing_the_client_ends_another_threads_wait(client):
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(client.get, "name", PATIENCE)
        eventually(lambda: client.status()["waiting"] == 1)
        client.close()
        assert isinstance(waiting.exception(), tensord.Closed)


def test_get_async_leaves_the_loop_free_and_can_be_cancelled(client):
    async def until_waiting(count):
        await asyncio.to_thread(eventually, lambda: client.status()["waiting"] == count)

    async def main():
        # More than a default executor has threads.
        tasks = [asyncio.create_task(client.get_async(f"name/{number}", timeout=None)) for number in range(40)]
        await until_waiting(40)
        for task in tasks[1:]:
            task.cancel()
        await until_waiting(1)
        client.put("name/0", b"arrived")
        assert (await tasks[0]).tobytes() == b"arrived"
        with pytest.raises(tensord.NotFound):
            await client.get_async("missing")
        with pytest.raises(tensord.Timeout):
            await client.get_async("missing", timeout=0.01)

    asyncio.run(main())


def test_the_interpreter_exits_while_daemon_threads_wait_and_work(daemon):
    program = """
        import threading, numpy, tensord
        client = tensord.connect()
        kept = [client.zeros(4).numpy(), tensord.wrap(numpy.zeros(4)), numpy.from_dlpack(client.zeros(4))]
        def work():
            while True:
                client.put("busy", numpy.zeros(1000))
        threading.Thread(target=client.get, args=("name", None), daemon=True).start()
        threading.Thread(target=client.get_or_put, args=("made", work), daemon=True).start()
        threading.Thread(target=work, daemon=True).start()
        while client.status()["waiting"] == 0 or "busy" not in client:
            pass
        print("done")
    """
    assert run_python(program) == "done\n"

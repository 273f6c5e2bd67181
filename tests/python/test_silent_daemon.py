"""What calls do while the daemon is stopped."""

import asyncio
import contextlib
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import PATIENCE, Daemon, child, eventually, finish, in_child, run_python, used_bytes

import tensord

GRACE = 3
# For a machine that is busy. It is less than the next longer time that a call could have taken by mistake.
SLACK = 5


@pytest.fixture
def daemon():
    with Daemon("64MiB", options=["--watchdog", "0"]) as started:
        yield started


def outcome(call):
    """What the call raises or returns, and how long it takes."""
    start = time.monotonic()
    try:
        return call(), time.monotonic() - start
    except tensord.Error as error:
        return type(error), time.monotonic() - start


def channel(client, name, *values):
    """Both ends, with these values queued in buffers that the receiver has not seen."""
    receiver, sender = client.receiver(name), client.sender(name)
    for value in values:
        sender.send(value)
    return sender, receiver


def many_buffers(client):
    return {str(number): client.tensor(np.full(3, number)) for number in range(40)}


def calls_with_a_timeout(connect, tmp_path):
    """Each has a timeout of 1, and a client of its own."""
    np.save(tmp_path / "array.npy", np.zeros(2))
    big = np.zeros(2 << 20, "uint8")

    def on_client(call):
        client = connect()
        return lambda: call(client)

    def on_end(side, name, call, *values):
        ends = channel(connect(), name, *values)
        return lambda: call(ends[side])

    published = connect().zeros(1)
    published.share()
    return {
        "connect": lambda: connect(timeout=1),
        "get": on_client(lambda c: c.get("name", timeout=1)),
        "get_async": on_client(lambda c: asyncio.run(c.get_async("name", timeout=1))),
        "get_or_put": on_client(lambda c: c.get_or_put("made", lambda: b"x", timeout=1)),
        "load": on_client(lambda c: c.load("loaded", tmp_path / "array.npy", timeout=1)),
        "put": on_client(lambda c: c.put("put", big, timeout=1)),
        "share": on_client(lambda c: c.share(big, timeout=1)),
        "empty": on_client(lambda c: c.empty(100, timeout=1)),
        "zeros": on_client(lambda c: c.zeros(100, timeout=1)),
        "reclaim": lambda: published.reclaim(timeout=1),
        "recv": on_end(1, "a", lambda rx: rx.recv(timeout=1), b"x"),
        "recv_async": on_end(1, "b", lambda rx: asyncio.run(rx.recv_async(timeout=1)), b"x"),
        "send": on_end(0, "c", lambda tx: tx.send(big, timeout=1)),
        "send_async": on_end(0, "d", lambda tx: asyncio.run(tx.send_async(big, timeout=1))),
        "request": on_end(0, "e", lambda tx: tx.request(big, timeout=1)),
        "request_async": on_end(0, "f", lambda tx: asyncio.run(tx.request_async(big, timeout=1))),
    }


def test_calls_give_up_after_their_timeout_and_the_grace_or_after_30_s_without_one(daemon, client, tmp_path):
    calls = calls_with_a_timeout(lambda **options: tensord.connect(daemon.socket, **options), tmp_path)
    client.put("name", b"x")
    with ThreadPoolExecutor(len(calls) + 3) as threads:
        with daemon.stopped():
            for_ever = threads.submit(client.get, "name", None)
            patient = [threads.submit(outcome, call) for call in (lambda: client.get("name"), client.status)]
            outcomes = dict(zip(calls, threads.map(outcome, calls.values()), strict=True))
            for name, (result, seconds) in outcomes.items():
                assert result is tensord.Unavailable, name
                assert 1 + GRACE <= seconds < 1 + GRACE + SLACK, name
            for result, seconds in (future.result() for future in patient):
                assert result is tensord.Unavailable
                assert 30 <= seconds < 30 + SLACK
        assert for_ever.result().tobytes() == b"x"


def test_a_put_that_gave_up_takes_effect_once_and_whole(daemon, client):
    frozen, writable = client.tensor(np.full(9, 7)), client.tensor(np.full(9, 8))
    with daemon.stopped(), ThreadPoolExecutor(2) as threads:
        puts = [
            lambda: client.put("frozen", frozen, timeout=0.01),
            lambda: client.put("writable", writable, timeout=0.01, writable=True),
        ]
        assert [result for result, _ in threads.map(outcome, puts)] == [tensord.Unavailable] * 2
        assert not frozen.writable
        frozen.close()
    assert not writable.can_mut()
    assert client.get("writable").numpy().tolist() == [8] * 9
    # Its buffer may have been released before the daemon read the request.
    if "frozen" in client:
        assert client.get("frozen").numpy().tolist() == [7] * 9
        client.remove("frozen")
    client.remove("writable")
    writable.close()
    assert client.names() == []
    eventually(lambda: used_bytes(client) == 0)


def test_try_recv_gives_up_within_the_grace_and_keeps_the_message(daemon, client):
    values = {"tensor": np.arange(3), "parcel": many_buffers(client)}
    ends = [channel(client, name, value) for name, value in values.items()]
    with daemon.stopped(), ThreadPoolExecutor(2) as threads:
        for result, seconds in threads.map(outcome, [receiver.try_recv for _, receiver in ends]):
            assert result is tensord.Unavailable
            assert seconds < GRACE + SLACK
    tensor, parcel = (receiver.try_recv().value for _, receiver in ends)
    assert tensor.numpy().tolist() == [0, 1, 2]
    assert [parcel[key].numpy()[0] for key in parcel] == list(range(40))
    assert [(receiver.dropped, receiver.try_recv()) for _, receiver in ends] == [(0, None)] * 2


def test_async_calls_leave_their_loop_running_and_can_be_cancelled(daemon, client):
    sender, receiver = channel(client, "frames", b"kept")
    asker, asked = channel(client, "requests")
    client.put("name", b"x")

    async def main():
        with daemon.stopped():
            calls = [
                receiver.recv_async(),
                sender.send_async(np.zeros(2 << 20, "uint8")),
                asker.request_async(np.zeros(2 << 20, "uint8")),
                client.get_async("name", None),
            ]
            # None of them would ever return by itself.
            results = await asyncio.gather(*(asyncio.wait_for(call, 0.2) for call in calls), return_exceptions=True)
            assert [type(result) for result in results] == [asyncio.TimeoutError] * 4
            later = asyncio.ensure_future(receiver.recv_async())
            await asyncio.sleep(0)
        assert (await later).value.tobytes() == b"kept"

    in_thread = ThreadPoolExecutor(1).submit(asyncio.run, main())
    in_thread.result(PATIENCE)
    assert (receiver.try_recv(), asked.try_recv()) == (None, None)


@pytest.mark.parametrize("wait", ["name", "room"])
def test_a_timeout_runs_from_the_call_although_the_daemon_reads_it_late(daemon, client, wait):
    timeout = 4
    with client.empty(40 << 20, "uint8"), ThreadPoolExecutor(1) as threads:
        calls = {"name": lambda: client.get("name", timeout), "room": lambda: client.empty(10 << 20, timeout=timeout)}
        with daemon.stopped():
            start = time.monotonic()
            waiting = threads.submit(outcome, calls[wait])
            eventually(lambda: time.monotonic() > start + timeout + 0.5)
        result, seconds = waiting.result()
    assert result is {"name": tensord.Timeout, "room": tensord.OutOfMemory}[wait]
    assert seconds < 2 * timeout


def test_closing_an_end_ends_another_threads_wait_for_the_daemon(daemon, client):
    _, receiver = channel(client, "frames", b"x")
    with ThreadPoolExecutor(1) as threads, daemon.stopped():
        waiting = threads.submit(receiver.recv)
        eventually(waiting.running)
        receiver.close()
        assert isinstance(waiting.exception(PATIENCE), tensord.Closed)


@pytest.mark.parametrize("call", ["tensor.clone().numpy()", "tensor.torch()"])
def test_closing_a_client_leaves_a_call_of_its_tensor_alone(daemon, client, call):
    client.put("large", np.full(1 << 20, 7))
    program = """
        import os, signal, sys, gevent, torch, tensord
        from support import eventually
        client, pid = tensord.connect(sys.argv[1]), int(sys.argv[2])
        tensor = client.get("large")
        os.kill(pid, signal.SIGSTOP)
        try:
            eventually(lambda: ") T " in open(f"/proc/{pid}/stat").read())
            waiting = gevent.spawn(lambda: eval(sys.argv[3]))
            gevent.sleep(0)
            assert not waiting.ready()
            client.close()
        finally:
            os.kill(pid, signal.SIGCONT)
        assert (waiting.get() == 7).all()
    """
    run_python(program, daemon.socket, daemon.pid, call, cwd=os.path.dirname(__file__))


def test_dropping_closing_forking_and_exit_need_no_answer(daemon, client):
    program = """
        import os, signal, sys, tensord
        client, other = tensord.connect(sys.argv[1]), tensord.connect(sys.argv[1])
        tensors = [client.zeros(4) for _ in range(5000)]
        ends = [(c.receiver(str(number)), c.sender(str(number))) for number in range(20) for c in (client, other)]
        ends[0][1].send(b"borrowed")
        message = ends[0][0].recv()
        os.kill(int(sys.argv[2]), signal.SIGSTOP)
        for _ in range(3):
            if os.fork() == 0:
                os._exit(0 if message.value.tobytes() == b"borrowed" else 1)
            assert os.wait()[1] == 0
        del tensors, message
        ends[0][0].close()
        client.close()
        print("done")
    """
    try:
        assert run_python(program, daemon.socket, daemon.pid) == "done\n"
    finally:
        os.kill(daemon.pid, signal.SIGCONT)
    eventually(lambda: client.status()["clients"] == 0 and used_bytes(client) == 0)


def test_what_was_dropped_meanwhile_is_released_without_another_call(daemon, client):
    def drop():
        own = tensord.connect(daemon.socket)
        tensors = [own.zeros(4) for _ in range(5000)]
        with daemon.stopped():
            in_child(lambda: None)
            tensors.clear()
        own_threads = f"/proc/{os.getpid()}/task"
        eventually(lambda: used_bytes(client) == 0 and len(os.listdir(own_threads)) == 1)

    in_child(drop)


def overwrite_free_memory(client):
    taken = []
    with contextlib.suppress(tensord.OutOfMemory):
        while True:
            taken.append(client.tensor(np.zeros(2 << 20, "uint8")))


@pytest.mark.parametrize("parent_ends", [False, True])
def test_a_child_keeps_a_message_that_its_parent_only_had_on_loan(daemon, client, parent_ends):
    sender = client.sender("frames", min_receivers=1)

    def parent():
        own = tensord.connect(daemon.socket)
        receiver = own.receiver("frames")
        tensor = receiver.recv().value
        os.kill(daemon.pid, signal.SIGSTOP)
        if os.fork() == 0:
            own.get("overwritten", PATIENCE)
            own.put("seen", np.array([tensor.numpy().min(), tensor.ref_count]))
            os._exit(0)
        tensor.close()
        if not parent_ends:
            os.kill(daemon.pid, signal.SIGCONT)
            own.put("dropped", b"")
            os.wait()

    client.put("slab", b"x")
    with child(parent) as process:
        sender.send(np.full(2 << 20, 7, "uint8"))
        if parent_ends:
            # The child has the pipe by which join() would learn of it.
            eventually(lambda: process.exitcode == 0)
            os.kill(daemon.pid, signal.SIGCONT)
        else:
            client.get("dropped", None)
        overwrite_free_memory(client)
        client.put("overwritten", b"")
        assert client.get("seen", PATIENCE).numpy()[0] == 7
        finish(process)
    eventually(lambda: used_bytes(client) < 1 << 20)


def test_get_async_needs_no_thread(daemon, client):
    async def main():
        threads = len(os.listdir("/proc/self/task"))
        tasks = [asyncio.create_task(client.get_async(f"name/{number}", None)) for number in range(300)]
        while client.status()["waiting"] < 300:
            await asyncio.sleep(0)
        assert len(os.listdir("/proc/self/task")) == threads
        # Its replies, and those of the tasks, are read now by this thread and now by the other.
        putter = threading.Thread(target=lambda: [client.put(f"name/{n}", np.array([n])) for n in range(300)])
        putter.start()
        assert [tensor.numpy()[0] for tensor in await asyncio.gather(*tasks)] == list(range(300))
        putter.join()

    in_child(lambda: asyncio.run(main()))

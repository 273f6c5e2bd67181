"""Senders, receivers and their calls for asyncio."""

import asyncio
import os
import select
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
from support import PATIENCE, ROOT, child, eventually, finish, used_bytes

import tensord


def number(message):
    return int(message.value.numpy())


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE))


async def let_tasks_start():
    for _ in range(4):
        await asyncio.sleep(0)


@pytest.mark.parametrize("spin", [0, None])
def test_iteration_gives_all_of_another_process_in_order(client, spin):
    def send():
        with client.sender("c", min_receivers=1) as tx:
            for index in range(30):
                assert tx.send({"x": np.arange(index)}, {"index": str(index)}, PATIENCE) == 1

    with child(send) as process, client.receiver("c", until_closed=True, spin=spin) as rx:
        seen = [(m.sequence, m.meta["index"], m.value["x"].numpy().tolist()) for m in rx]
        finish(process)
    assert seen == [(index, str(index), list(range(index))) for index in range(30)]
    eventually(lambda: used_bytes(client) == 0)


@pytest.mark.parametrize("send", [lambda tx, t: tx.send(t), lambda tx, t: run(tx.send_async(t))])
def test_sending_freezes_a_tensor_and_its_arrays_and_leaves_others_alone(client, send):
    tx, rx, t, own = client.sender("c"), client.receiver("c"), client.zeros(3), np.zeros(3)
    array = t.numpy()
    assert send(tx, t) == send(tx, own) == 1
    assert (t.writable, array.flags.writeable, own.flags.writeable) == (False, False, True)
    with rx.recv(0) as message:
        assert not message.value.writable
    with pytest.raises(tensord.Closed):
        _ = message.value
    t.reclaim(PATIENCE)
    assert array.flags.writeable


def test_latest_counts_drops_and_the_descriptor_tells_of_messages(client):
    tx, rx = client.sender("c"), client.receiver("c", "latest")
    descriptor = rx.fileno()
    assert rx.try_recv() is None
    for index in range(5):
        tx.send(index)
    assert select.select([descriptor], [], [], PATIENCE)[0]
    assert (number(rx.recv(0)), rx.dropped) == (4, 4)
    (channel,) = client.channels()
    assert (channel["name"], channel["senders"][0]["messages"], channel["receivers"][0]["dropped"]) == ("c", 5, 4)


def test_arrays_of_a_tensor_refuse_writes_after_every_send(client):
    rx, tx = client.receiver("c"), client.sender("c")
    for count in range(4):
        tensor = client.empty((), "int64")
        array = tensor.numpy()
        array[...] = count
        assert tx.send(tensor) == 1
        assert not array.flags.writeable
        del tensor, array
        with rx.recv() as message:
            assert (number(message), message.sequence, message.meta, message.value.meta) == (count, count, {}, {})


@pytest.mark.parametrize("wrong", [{"policy": "newest"}, {"depth": -1}, {"depth": "8"}, {"depth": 0}, {"spin": "x"}])
def test_wrong_options_are_refused(client, wrong):
    with pytest.raises(tensord.InvalidArgument):
        client.receiver("c", **wrong)


def test_a_request_is_answered_or_unavailable(client):
    def serve():
        rx = client.receiver("c")
        message = rx.recv(PATIENCE)
        assert message.is_request
        assert message.reply(number(message) + 1, {"from": "child"})
        rx.recv(PATIENCE).close()

    with child(serve) as process, client.sender("c", min_receivers=1) as tx:
        answer = tx.request(1, timeout=PATIENCE)
        assert (number(answer), answer.meta) == (2, {"from": "child"})
        with pytest.raises(tensord.Unavailable):
            tx.request(1, timeout=PATIENCE)
        finish(process)


@pytest.mark.parametrize("spin", [0, None])
def test_ctrl_c_ends_a_wait(client, spin):
    rx = client.receiver("c", spin=spin)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        rx.recv(PATIENCE)


def test_concurrent_sends_keep_their_order_and_copy_once_with_no_thread(client):
    async def main():
        tx, rx = client.sender("c"), client.receiver("c", depth=1, until_closed=True)
        threads = threading.active_count()
        sends = asyncio.gather(*(tx.send_async(np.array(index)) for index in range(100)))
        sends.add_done_callback(lambda _: tx.close())
        await let_tasks_start()
        assert threading.active_count() == threads
        assert [number(message) async for message in rx] == list(range(100))
        assert await sends == [1] * 100

    run(main())
    (pool,) = client.pools()
    assert pool["hits"] + pool["misses"] == 100


def test_cancelled_calls_have_done_nothing(client):
    async def main():
        tx, rx = client.sender("c"), client.receiver("c", depth=1)
        first, second = (asyncio.create_task(rx.recv_async()) for _ in range(2))
        await let_tasks_start()
        tx.send(1)
        first.cancel()
        assert number(await second) == 1
        tx.send(2)
        third, fourth = (asyncio.create_task(tx.send_async(index)) for index in (3, 4))
        await let_tasks_start()
        third.cancel()
        assert [number(await rx.recv_async()) for _ in range(2)] == [2, 4]
        assert await fourth == 1

    run(main())


def test_requests_beyond_the_limit_wait_their_turn_and_each_gets_its_answer(client):
    def serve():
        rx = client.receiver("c", until_closed=True)
        for size in (256, 44):
            for message in reversed([rx.recv(PATIENCE) for _ in range(size)]):
                message.reply(-number(message))

    async def main():
        with client.sender("c", min_receivers=1) as tx:
            return await asyncio.gather(*(tx.request_async(index) for index in range(300)))

    with child(serve) as process:
        assert [number(answer) for answer in run(main())] == [-index for index in range(300)]
        finish(process)


def test_async_waits_end_at_a_timeout_a_dropped_request_and_close(client):
    async def main():
        tx, rx = client.sender("c"), client.receiver("c", depth=1)
        for call in (rx.recv_async, lambda timeout: tx.request_async(1, timeout=timeout)):
            with pytest.raises(tensord.Timeout):
                await call(0.01)
        with pytest.raises(tensord.Timeout, match="full"):
            await tx.send_async(2, timeout=0.01)
        rx.recv(0).close()
        request = asyncio.create_task(tx.request_async(3))
        (await rx.recv_async()).close()
        with pytest.raises(tensord.Unavailable):
            await request
        waits = [asyncio.create_task(call) for call in (client.receiver("d").recv_async(), tx.request_async(4))]
        await let_tasks_start()
        client.close()
        assert [type(error) for error in await asyncio.gather(*waits, return_exceptions=True)] == [tensord.Closed] * 2

    run(main())


def test_the_batching_example_gives_each_caller_its_own_answer(client, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples/python")
    import batching

    inputs = np.random.default_rng(1).random((40, batching.FEATURES), dtype=np.float32)

    async def ask(port, row):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(" ".join(map(str, row)).encode() + b"\n")
        line = await reader.readline()
        writer.close()
        return line

    async def main(port):
        assert (await ask(port, ["nonsense"])).startswith(b"error")
        return [
            [float(word) for word in line.split()] for line in await asyncio.gather(*(ask(port, x) for x in inputs))
        ]

    command = [sys.executable, batching.__file__]
    with (
        subprocess.Popen([*command, "model"]) as model,
        subprocess.Popen([*command, "front", "0"], stdout=subprocess.PIPE) as front,
    ):
        try:
            answers = run(main(int(front.stdout.readline().split()[-1])))
        finally:
            model.kill()
            front.kill()
    np.testing.assert_allclose(answers, batching.predict(inputs), atol=1e-4)

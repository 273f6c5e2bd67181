"""Work queues, batches and streamed answers."""

import asyncio
import os
import signal
import subprocess
import threading

import numpy as np
import pytest
from support import PATIENCE, PROGRAMS, child, eventually, in_child, used_bytes

import tensord


def number(message):
    return int(message.value.numpy())


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE))


def test_replicas_answer_each_request_once_and_a_killed_one_costs_a_retry(client, tmp_path):
    def replica():
        with tensord.connect().receiver("embed", group="replicas") as rx:
            while True:
                for message in rx.recv_batch(max_size=8, max_wait=0):
                    with (tmp_path / "log").open("a") as log:
                        print(number(message), file=log)
                    if number(message) == 100 and not (tmp_path / "died").exists():
                        (tmp_path / "died").touch()
                        os.kill(os.getpid(), signal.SIGKILL)
                    message.reply(np.array(2 * number(message)))

    async def ask(tx):
        return [number(m) for m in await asyncio.gather(*(tx.request_async(np.array(n)) for n in range(480)))]

    with child(replica), child(replica), child(replica), client.sender("embed", retries=1) as tx:
        eventually(lambda: len(client.channels()[0]["receivers"]) == 3)
        assert run(ask(tx)) == list(range(0, 960, 2))
        assert [end["group"] for end in client.channels()[0]["receivers"]] == ["replicas"] * 2
    assert sorted(map(int, (tmp_path / "log").read_text().split())) == sorted([*range(480), 100])
    eventually(lambda: used_bytes(client) == 0)


def test_a_replica_that_dies_of_an_exception_costs_a_retry(client):
    def replica():
        for _ in tensord.connect().receiver("c", group="g"):
            client.get("go", PATIENCE)
            raise SystemExit

    with child(replica) as process, client.sender("c", min_receivers=1, retries=1) as tx:
        parts, rx = tx.stream(b"prompt", timeout=PATIENCE), client.receiver("c", group="g")
        client.put("go", b"")
        process.join(PATIENCE)
        rx.recv(PATIENCE).reply(np.array(1))
        assert [number(m) for m in parts] == [1]


def test_tensorctl_shows_the_group(client):
    with client.receiver("c", group="replicas"), client.receiver("c"):
        assert [end["group"] for end in client.channels()[0]["receivers"]] == ["replicas", None]
        command = [PROGRAMS / "tensorctl", "channels", "--interval", "0.01"]
        assert "in replicas" in subprocess.check_output(command, text=True, timeout=PATIENCE)


@pytest.mark.parametrize(
    ("call", "cure"),
    [
        (lambda client: client.receiver("c", "latest", group="g"), "use the policy block"),
        (lambda client: client.receiver("c", group=""), "None for no group"),
        (lambda client: client.sender("c", retries=-1), "retries"),
        (lambda client: client.receiver("c").recv_batch(0), "at least 1"),
        (lambda client: client.receiver("c").recv_batch_async(0), "at least 1"),
        (lambda client: client.receiver("c").recv_batch(2, float("nan")), "NaN"),
    ],
)
def test_bad_arguments_are_refused(client, call, cure):
    with pytest.raises(tensord.InvalidArgument, match=cure):
        call(client)


@pytest.mark.parametrize(
    "receive", [lambda rx, *given: rx.recv_batch(*given), lambda rx, *given: run(rx.recv_batch_async(*given))]
)
def test_a_batch_ends_when_it_is_full_or_its_wait_is_over(client, receive):
    tx, rx = client.sender("c"), client.receiver("c")
    with pytest.raises(tensord.Timeout):
        receive(rx, 4, None, 0)
    for index in range(5):
        tx.send(np.array(index))
    assert [number(m) for m in receive(rx, 3, None)] == [0, 1, 2]
    assert [number(m) for m in receive(rx, 3, 0.001)] == [3, 4]


def test_a_cancelled_batch_loses_nothing(client):
    tx, rx = client.sender("c"), client.receiver("c")

    async def main():
        tx.send(np.array(0))
        gathering = asyncio.create_task(rx.recv_batch_async(3, None))
        while client.channels()[0]["receivers"][0]["queued"]:
            await asyncio.sleep(0)
        gathering.cancel()
        await asyncio.wait([gathering])
        tx.send(np.array(1))
        return await rx.recv_batch_async(2, None)

    assert [number(m) for m in run(main())] == [0, 1]


def test_a_cancelled_batch_goes_to_a_call_that_waits_not_to_a_child_and_else_counts_as_dropped(client):
    tx, rx = client.sender("c"), client.receiver("c")

    # With a buffer that it knows, the receiver has a message as soon as it has left the queue.
    tensor = client.zeros(1)
    tx.send(tensor)
    rx.recv(0)

    async def main():
        tx.send(tensor)
        tx.send(tensor)
        gathering = asyncio.create_task(rx.recv_batch_async(3, None))
        while client.channels()[0]["receivers"][0]["queued"]:
            await asyncio.sleep(0)
        waiting = asyncio.create_task(rx.recv_async())
        await asyncio.sleep(0)
        gathering.cancel()
        return await waiting

    def receive_in_child():
        with pytest.raises(tensord.Error):
            rx.recv(0)

    assert run(main()).sequence == 1
    in_child(receive_in_child)
    rx.close()
    assert rx.dropped == 1


def test_closing_a_sender_under_a_suspended_stream_leaves_the_loop_nothing_to_spin_on(client):
    tx, rx = client.sender("c"), client.receiver("c")

    async def main():
        parts = tx.stream_async(b"prompt")
        first = asyncio.ensure_future(anext(parts))
        request = await rx.recv_async()
        request.reply(b"part", more=True)
        await first
        descriptor = tx.fileno()
        tx.close()
        for _ in range(4):
            await asyncio.sleep(0)
        assert not asyncio.get_running_loop().remove_reader(descriptor)
        with pytest.raises(tensord.Closed):
            await anext(parts)

    run(main())


def test_a_batch_that_a_signal_interrupts_loses_nothing(client):
    def interrupt():
        eventually(lambda: client.channels()[0]["receivers"][0]["queued"] == 0)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    tx, rx = client.sender("c"), client.receiver("c")
    tx.send(np.array(7))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        rx.recv_batch(2, PATIENCE)
    assert number(rx.recv(0)) == 7


def test_a_stream_gives_its_parts_and_then_its_end_or_its_failure(client):
    tx, rx = client.sender("c"), client.receiver("c")
    for finish, last in ((lambda m: m.end(), []), (lambda m: m.reply(np.array(9)), [9])):
        parts = tx.stream(b"prompt", timeout=PATIENCE)
        request = rx.recv(0)
        assert request.reply(np.array(1), {"piece": "a"}, more=True) and finish(request)
        assert next(parts).meta == {"piece": "a"}
        assert [number(m) for m in parts] == last
        assert list(parts) == []

    parts = tx.stream(b"prompt", timeout=PATIENCE)
    request = rx.recv(0)
    request.reply(np.array(1), more=True)
    request.fail(ValueError("too long: \udcff"))
    assert number(next(parts)) == 1
    with pytest.raises(tensord.Failed, match=r"^too long: \\udcff$"):
        next(parts)


def test_leaving_the_loop_or_timing_out_cancels(client):
    tx, rx = client.sender("c"), client.receiver("c")
    requests = []

    def answer():
        requests.append(rx.recv(PATIENCE))
        requests[0].reply(b"part", more=True)

    threading.Thread(target=answer).start()
    for _ in tx.stream(b"prompt", timeout=PATIENCE):
        assert not requests[0].cancelled
        break
    assert requests[0].cancelled
    assert requests[0].reply(b"part", more=True) is False

    for call in (lambda: tx.request(b"late", timeout=0.01), lambda: list(tx.stream(b"late", timeout=0.01))):
        with pytest.raises(tensord.Timeout) as kept_traceback:
            call()
        assert rx.recv(0).cancelled, kept_traceback


def test_a_caller_that_dies_cancels(client):
    rx = client.receiver("c")
    with child(lambda: list(tensord.connect().sender("c").stream(b"prompt"))):
        request = rx.recv(PATIENCE)
        assert not request.cancelled
    eventually(lambda: request.cancelled)


def test_a_full_stream_raises_at_once_by_default(client):
    tx, rx = client.sender("c"), client.receiver("c")
    parts, request = tx.stream(b"prompt"), rx.recv(0)
    for index in range(256):
        request.reply(np.array(index), more=True)
    with pytest.raises(tensord.Timeout, match="yet to read"):
        request.reply(np.array(256), more=True)
    assert number(next(parts)) == 0
    assert request.reply(np.array(256), more=True) and request.end()
    assert [number(m) for m in parts] == list(range(1, 257))


def test_long_streams_share_one_loop_with_their_replica(client):
    tx, rx = client.sender("c"), client.receiver("c", group="g")

    async def generate(request):
        for index in range(number(request)):
            assert await request.reply_async(np.array(index), timeout=None, more=True)
        request.end()

    async def replica():
        await asyncio.gather(*map(generate, await rx.recv_batch_async(3, None)))

    async def read(count):
        return [number(part) async for part in tx.stream_async(np.array(count))]

    async def main():
        return await asyncio.gather(read(1000), read(0), read(600), replica())

    assert run(main()) == [list(range(1000)), [], list(range(600)), None]


def test_an_async_reply_waits_for_a_slow_caller_without_blocking_the_loop(client):
    tx, rx = client.sender("c"), client.receiver("c")
    parts, request = tx.stream(b"prompt"), rx.recv(0)

    async def main():
        for index in range(256):
            await request.reply_async(np.array(index), more=True)
        with pytest.raises(tensord.Timeout):
            await request.reply_async(np.array(-1), timeout=0.01, more=True)
        waiting = asyncio.create_task(request.reply_async(np.array(256), timeout=None, more=True))
        for _ in range(4):
            await asyncio.sleep(0)
        assert not waiting.done()
        assert number(next(parts)) == 0
        assert await waiting and request.end()

    run(main())
    assert [number(m) for m in parts] == list(range(1, 257))


def test_an_async_caller_that_is_cancelled_or_leaves_its_loop_cancels(client):
    tx, rx = client.sender("c"), client.receiver("c")

    async def read_one():
        async for _ in tx.stream_async(b"prompt"):
            break

    async def main():
        for stop in (lambda task, request: task.cancel(), lambda task, request: request.reply(b"part", more=True)):
            task = asyncio.create_task(read_one())
            request = await rx.recv_async()
            stop(task, request)
            while not request.cancelled:
                await asyncio.sleep(0)

        task = asyncio.create_task(tx.request_async(b"prompt"))
        (await rx.recv_async()).fail("too long")
        with pytest.raises(tensord.Failed, match="too long"):
            await task

    run(main())

"""Following names. tests/client/watch_test.cpp has the rules that need no disk and no Python."""

import asyncio

import numpy as np
import pytest
from support import PATIENCE, Daemon, run_python

import tensord


def pending(watch):
    """The names of the events that have come, each with whether it was removed."""
    events = []
    try:
        while True:
            event = watch.recv(0)
            events.append((event.name, event.removed))
    except tensord.Timeout:
        return events


def test_it_is_iterated_until_it_is_closed(client):
    first = client.put("lora/a", b"a")
    events = []
    with tensord.connect().watch("lora/") as watch:
        assert not watch.synced
        for event in watch:
            events.append(event)
            watch.close() if event.removed else client.remove(event.name)
        assert watch.synced
    assert events == [tensord.NameEvent("lora/a", first, False), tensord.NameEvent("lora/a", first, True)]
    with pytest.raises(tensord.Closed):
        watch.recv()
    with pytest.raises(tensord.InvalidArgument, match="prefix"):
        client.watch(b"lora/")


def test_asyncio_waits_without_blocking_and_loses_nothing_when_it_is_cancelled(daemon, client):
    async def collect(watch):
        return [event.name async for event in watch]

    async def until_one_call_waits():
        while client.status()["waiting"] != 1:
            await asyncio.sleep(0.001)

    async def main():
        watch = client.watch()
        with pytest.raises(tensord.Timeout):
            await watch.recv_async(0.01)
        cancelled = asyncio.create_task(watch.recv_async())
        await until_one_call_waits()
        client.put("a", b"a")
        cancelled.cancel()
        assert (await watch.recv_async()).name == "a"

        collector = asyncio.create_task(collect(watch))
        await until_one_call_waits()
        daemon.restart()
        client.put("b", b"b")
        await until_one_call_waits()
        watch.close()
        assert await collector == ["b"]

    asyncio.run(asyncio.wait_for(main(), PATIENCE))


def test_other_greenlets_run_while_it_waits(daemon):
    program = """
        import gevent, tensord
        client = tensord.connect()
        watch = client.watch()
        gevent.spawn(client.put, "a", b"a")
        print(watch.recv().name)
    """
    assert run_python(program) == "a\n"


def test_moving_to_the_disk_and_back_is_no_event_but_being_dropped_from_it_is(tmp_path):
    settings = f'disk = "{tmp_path}/disk"\ndisk_capacity = "8MiB"'
    block = np.ones(5 << 20, "uint8")
    with Daemon("8MiB", settings) as daemon, tensord.connect(daemon.socket) as client:
        watch = client.watch()
        client.put("first", block, evictable=True)
        assert pending(watch) == [("first", False)]
        client.empty(block.size, "uint8").close()
        assert not client.info("first")["resident"]
        assert pending(watch) == []
        client.get("first").close()
        assert pending(watch) == []

        client.put("second", block, evictable=True)
        assert pending(watch) == [("second", False)]
        client.empty(block.size, "uint8").close()
        assert pending(watch) == [("first", True)]
        client.put("second", b"small", persist=True)
        assert pending(watch) == [("second", False)]

    with Daemon("8MiB", settings) as daemon, tensord.connect(daemon.socket) as client:
        watch = client.watch()
        assert pending(watch) == [("second", False)]
        client.remove("second")
        assert pending(watch) == [("second", True)]

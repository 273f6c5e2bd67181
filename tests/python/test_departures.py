"""Senders that have left cost a receiver and the daemon nothing, however the receiver waits."""

import asyncio
import os
import resource
import select
from multiprocessing import Pipe
from pathlib import Path

import numpy as np
import pytest
from support import PATIENCE, child, eventually, finish, used_bytes

import tensord

DESCRIPTORS = 256
SENDERS = 400


# What earlier tests have left mapped in this process, and so in its children.
inherited_links = set()


def links_of(pid):
    return {line for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if "tensord-link" in line}


@pytest.fixture(autouse=True)
def note_inherited_links():
    inherited_links.update(links_of("self"))


def costs(pid):
    """A process's descriptors, and the links that it has mapped."""
    return len(os.listdir(f"/proc/{pid}/fd")), len(links_of(pid) - inherited_links)


def assert_comes_back_to(before, pid, links=0):
    # Some descriptors come with the first tensor, such as its segment's.
    eventually(lambda: costs(pid)[0] <= before[0] + links + 4 and costs(pid)[1] <= links)


def visit(daemon, *numbers):
    with tensord.connect(daemon.socket) as client, client.sender("c") as tx:
        for number in numbers:
            assert tx.send(np.array(number)) == 1


def hear(pipe):
    assert pipe.poll(PATIENCE)
    return pipe.recv()


def limit_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (DESCRIPTORS, DESCRIPTORS))


def by_polling(rx, is_last):
    while not is_last(eventually(rx.try_recv)):
        pass


def by_descriptor(rx, is_last):
    descriptor = rx.fileno()
    while select.select([descriptor], [], [], PATIENCE)[0]:
        if (message := rx.try_recv()) is not None and is_last(message):
            return


def by_async_for(rx, is_last):
    async def main():
        async for message in rx:
            if is_last(message):
                return

    asyncio.run(main())


@pytest.mark.parametrize("keeps", [False, True])
@pytest.mark.parametrize("receive", [by_polling, by_descriptor, by_async_for])
def test_a_receiver_that_never_sleeps_in_recv_outlasts_more_senders_than_it_has_descriptors(
    daemon, client, receive, keeps
):
    ours, theirs = Pipe()

    def receiver():
        limit_descriptors()
        rx, kept = client.receiver("c"), []

        def is_last(message):
            number = int(message.value.numpy())
            if keeps:
                kept.append(message.value.numpy())
            theirs.send(number)
            return number == SENDERS

        theirs.send(None)
        receive(rx, is_last)
        assert kept == (list(range(SENDERS + 1)) if keeps else [])

    with child(receiver) as process, client.sender("c", min_receivers=1) as staying:
        hear(ours)
        staying.send(np.array(0))
        assert hear(ours) == 0
        before = {pid: costs(pid) for pid in (process.pid, daemon.pid)}
        for number in range(1, SENDERS):
            visit(daemon, number)
            assert hear(ours) == number
            visit(daemon)
        for pid, cost in before.items():
            assert_comes_back_to(cost, pid, links=1)
        staying.send(np.array(SENDERS))
        finish(process)
    eventually(lambda: used_bytes(client) == 0)


@pytest.mark.parametrize(("policy", "arrive"), [("latest", 8), ("block", SENDERS)])
def test_an_idle_receiver_finds_what_its_policy_keeps(daemon, client, policy, arrive):
    ours, theirs = Pipe()

    def receiver():
        limit_descriptors()
        rx = client.receiver("c", policy, until_closed=True)
        rx.fileno()
        theirs.send(None)
        hear(theirs)
        assert [int(message.value.numpy()) for message in rx] == list(range(SENDERS - arrive, SENDERS))
        assert (rx.dropped, costs("self")[1]) == (SENDERS - arrive, 0)

    with child(receiver) as process:
        hear(ours)
        before, idle = costs(daemon.pid), costs(process.pid)
        for number in range(SENDERS):
            visit(daemon, number)
        assert_comes_back_to(before, daemon.pid, links=arrive)
        assert costs(process.pid) == idle
        ours.send(None)
        finish(process)
    assert_comes_back_to(before, daemon.pid)
    eventually(lambda: used_bytes(client) == 0)

"""Today's daemon takes over from a release's, under clients of both."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from peer import LARGE, SMALL, expected
from support import eventually

pytestmark = pytest.mark.parametrize("service", ["released daemon"], indirect=True)


def value_of(index, round_number):
    return 1000 * round_number + 2 * index + round_number % 2, LARGE if round_number % 3 == 0 else SMALL + round_number


class Ring:
    """Each peer works on a thread of its own, and checks all that it gets from the peer before it."""

    def __init__(self, peers):
        self._peers = peers
        self._rounds = [0] * len(peers)
        self._final_round = None
        self._lock = threading.Lock()
        self._tickets = {}
        self.counts = []
        peers[0].ask("counter", "counter")
        for index, peer in enumerate(peers):
            peer.ask("receiver", (index - 1) % len(peers))
            peer.ask("sender", index)

    def _begin_round(self, index):
        with self._lock:
            if self._rounds[index] == self._final_round:
                return None
            self._rounds[index] += 1
            return self._rounds[index]

    def _work(self, index):
        peer, before, revision = self._peers[index], (index - 1) % len(self._peers), 0
        while round_number := self._begin_round(index):
            own, others = value_of(index, round_number), value_of(before, round_number)
            earlier, revision = revision, peer.number("put", f"{index}-{round_number}", *own)
            assert revision > earlier
            assert peer.ask("get", f"{index}-{round_number}") == [str(revision), *expected(*own)]
            (self._tickets[index, round_number],) = peer.ask("share")
            assert peer.number("send", *own) == 1

            assert peer.value("recv") == expected(*others)
            if round_number == 3:
                peer.ask("keep")
            assert peer.value("get", f"{before}-{round_number}") == expected(*others)
            peer.ask("remove", f"{before}-{round_number}")
            for _ in range(2):
                assert peer.value("claim", self._tickets[before, round_number]) == expected(*others)
            assert peer.error("claim", self._tickets[before, round_number]) == "notfound"
            self.counts.append(peer.number("add", "counter"))
            if round_number >= 3:
                assert peer.value("kept") == expected(*value_of(before, 3))

    def await_rounds(self, count):
        goal = max(self._rounds) + count
        eventually(lambda: min(self._rounds) > goal or any(work.done() for work in self._working))
        for work in self._working:
            if work.done():
                work.result()

    def __enter__(self):
        self._threads = ThreadPoolExecutor(len(self._peers))
        self._working = [self._threads.submit(self._work, index) for index in range(len(self._peers))]
        return self

    def __exit__(self, *exception):
        with self._lock:
            self._final_round = max(self._rounds)
        with self._threads:
            for work in self._working:
                work.result()


def test_an_upgrade_under_load_loses_and_changes_nothing(service, peers, today):
    lasting = peers[0].ask("make", "lasting", 1, LARGE)
    with Ring(peers) as ring:
        ring.await_rounds(6)
        service.upgrade(today)
        ring.await_rounds(6)
        # The release's keeper now keeps what today's daemon has stored.
        service.crash()
        ring.await_rounds(6)
    assert sorted(ring.counts) == list(range(1, len(ring.counts) + 1))
    for peer in peers:
        assert peer.ask("get", "lasting") == lasting


def test_messages_outlive_an_upgrade_and_then_their_senders(service, peers, today):
    for index, peer in enumerate(peers):
        peer.ask("receiver", (index - 1) % len(peers))
        peer.ask("sender", index)
    for index, peer in enumerate(peers):
        peer.ask("send", index, LARGE)
    service.upgrade(today)
    for index, peer in enumerate(peers):
        peer.ask("sender", "elsewhere")
        peer.ask("put", f"name{index}", 100, LARGE)
    for index, peer in enumerate(peers):
        assert peer.value("recv") == expected((index - 1) % len(peers), LARGE), peer


def test_calls_that_the_old_daemon_never_answered_take_effect_after_an_upgrade(service, peers, today):
    os.kill(service.pid, signal.SIGSTOP)
    for index, peer in enumerate(peers):
        peer.tell("put", index, index, LARGE)
    service.upgrade(today)
    revisions = [peer.hear() for peer in peers]
    for index, revision in enumerate(revisions):
        assert peers[index - 1].ask("get", index) == revision + expected(index, LARGE)


def test_clients_go_on_after_a_full_stop_has_replaced_the_keeper_too(service, peers, today):
    for seed, peer in enumerate(peers):
        peer.ask("make", seed, seed, LARGE)
        peer.ask("keep")
    service.stop()
    for peer in peers:
        assert peer.error("get", 0) == "unavailable"
    service.start(today)
    with_new_values = [peer.ask("make", seed, 100 + seed, LARGE) for seed, peer in enumerate(peers)]
    for seed, peer in enumerate(peers):
        assert with_new_values[seed][1:] == expected(100 + seed, LARGE)
        assert [peer.ask("get", name) for name in range(len(peers))] == with_new_values
        assert peer.value("kept") == expected(seed, LARGE), peer

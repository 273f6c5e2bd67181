"""Clients of a release and of today work together, under the daemon of either."""

import itertools
import json
import subprocess

import numpy as np
from peer import LARGE, SMALL, elements, expected
from service import CAPACITY
from support import PATIENCE


def values():
    """Seeds and counts. Any four in a row are a tensor and a bundle, each small and large."""
    return zip(itertools.count(), itertools.cycle([SMALL, SMALL, LARGE, LARGE]))


def test_each_reads_the_names_and_tickets_of_each(peers):
    revision, fresh = 0, values()
    for writer in peers:
        for value in itertools.islice(fresh, 4):
            before, revision = revision, writer.number("put", "name", *value)
            assert revision > before
            for reader in peers:
                assert reader.ask("get", "name") == [str(revision), *expected(*value)], (writer, reader)
    for giver, taker in itertools.permutations(peers, 2):
        value = next(fresh)
        giver.ask("remove", "name")
        assert giver.value("make", "name", *value) == taker.value("make", "name", 0, 1) == expected(*value)
        (ticket,) = giver.ask("share")
        assert taker.value("claim", ticket) == giver.value("claim", ticket) == expected(*value), (giver, taker)
        assert taker.error("claim", ticket) == "notfound"


def test_each_attaches_to_a_file_that_another_has_loaded(peers, tmp_path):
    np.save(tmp_path / "file.npy", elements(2, LARGE))
    for index, first in enumerate(peers):
        loaded = first.ask("load", f"file{index}", tmp_path / "file.npy")
        assert loaded[1:] == expected(2, LARGE)
        for peer in peers:
            assert peer.ask("load", f"file{index}", tmp_path / "file.npy") == loaded, (first, peer)


def test_each_sends_to_each_and_gets_answers(peers):
    fresh = values()
    for index, (sender, receiver) in enumerate(itertools.permutations(peers, 2)):
        receiver.ask("receiver", index)
        sender.ask("sender", index)
        queued = list(itertools.islice(fresh, 4))
        assert [sender.number("send", *value) for value in queued] == [1] * 4
        assert [receiver.value("recv") for _ in queued] == [expected(*value) for value in queued], (sender, receiver)

        question, answer, _ = itertools.islice(fresh, 3)
        sender.tell("request", *question)
        assert receiver.value("recv") == expected(*question)
        assert receiver.number("reply", *answer) == 1
        assert sender.hear()[1:] == expected(*answer), (sender, receiver)


def test_a_forwarded_message_stays_whole_while_it_is_kept(peers):
    for round_number, first in enumerate(peers):
        chain = [first, *(peer for peer in peers[:: 1 if round_number % 2 else -1] if peer is not first)]
        for index, (sender, receiver) in enumerate(itertools.pairwise(chain)):
            receiver.ask("receiver", f"{round_number}-{index}")
            sender.ask("sender", f"{round_number}-{index}")
        # The later ones would get the first one's buffer, if that were taken for free.
        for seed in range(round_number, round_number + 6):
            first.ask("send", seed, LARGE)
            for peer in chain[1:]:
                assert peer.value("recv") == expected(seed, LARGE), peer
                peer.ask("forward" if peer is not chain[-1] else "keep" if seed == round_number else "kept")
        assert chain[-1].value("kept") == expected(round_number, LARGE), chain


def test_locks_exclude_each_other(peers):
    peers[0].ask("counter", "counter")
    for peer in peers * 50:
        peer.tell("add", "counter")
    assert sorted(int(peer.hear()[0]) for peer in peers * 50) == list(range(1, 50 * len(peers) + 1))


def test_a_forked_child_has_its_parents_tensors_and_a_client(peers):
    for seed, peer in enumerate(peers):
        peer.ask("put", "name", seed, LARGE)
        kept = peer.ask("get", "name")
        peer.ask("keep")
        revision = peer.ask("put", "name", seed + 1, LARGE)
        assert peer.ask("forked", "name") == [*kept, *revision, *expected(seed + 1, LARGE)], peer
        assert peer.hear() == ["ok"]


def test_records_have_their_fields_in_the_right_places(service, peers):
    revision = peers[0].number("put", "name", 0, 7)
    peers[0].ask("receiver", "channel")
    for peer in peers:
        fields = [service.pid, 1, "default", CAPACITY, revision, 7, "channel", 5]
        assert peer.ask("report", "name") == list(map(str, fields)), peer


def fields_of(document, path=""):
    """The path of every key in a JSON document."""
    if isinstance(document, list):
        return {field for item in document for field in fields_of(item, path)}
    items = document.items() if isinstance(document, dict) else []
    return {field for key, item in items for field in {f"{path}.{key}", *fields_of(item, f"{path}.{key}")}}


def test_tensorctl_does_the_same_and_keeps_its_json_fields(service, peers, release, today, tmp_path):
    peers[0].ask("receiver", "channel")
    peers[1].ask("sender", "channel")
    np.save(tmp_path / "in.npy", elements(2, SMALL))

    def fields(version):
        def run(*verb):
            command = [version.prefix / "bin/tensorctl", "--socket", service.socket, "--json", *verb]
            output = subprocess.check_output(command, cwd=tmp_path, timeout=PATIENCE)
            found.update(fields_of(document := json.loads(output), verb[0]))
            return document

        found = set()
        revision = run("put", "name", "in.npy", "--ttl", "600")["revision"]
        for peer in peers:
            assert peer.ask("get", "name") == [str(revision), *expected(2, SMALL)]
        assert [(name["name"], name["revision"], name["shape"]) for name in run("ls")] == [("name", revision, [SMALL])]
        assert len(run("show", "name")["holders"]) == len(run("clients")) == len(peers)
        assert run("get", "name", f"{version.name}.npy")["revision"] == revision
        assert np.array_equal(np.load(tmp_path / f"{version.name}.npy"), elements(2, SMALL))
        assert run("status")["pid"] == run("top", "--interval", "0.01")["status"]["pid"] == service.pid
        assert run("pools")[0]["capacity_bytes"] == CAPACITY
        assert run("channels", "--interval", "0.01")[0]["receivers"][0]["depth"] == 5
        assert run("metrics")
        assert run("rm", "name") == {"removed": ["name"]}
        assert run("trim")["trimmed_bytes"] >= 0
        return found

    assert fields(release) <= fields(today)

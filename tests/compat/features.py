"""What the protocol has gained since the first release. CONTRIBUTING.md has the steps for adding to it."""

import os
import signal
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pytest
from support import PATIENCE, eventually

import tensord


@dataclass
class Feature:
    # As in Hello.features and Welcome.features.
    name: str
    # What it adds to proto/tensord.proto, as "Message.field". A new message's own fields need not be listed.
    fields: Sequence[str] = ()
    # Functions of today's Python client, connected, that cannot do without it. Each must work on today's daemon, and
    # raise Unsupported on one that lacks the feature.
    uses: Sequence[Callable] = ()
    # Likewise, where the client does it the old way on such a daemon. Each must work on both, and asserts its result.
    fallbacks: Sequence[Callable] = ()


def wait_that_the_daemon_reads_late(client):
    daemon = client.status()["pid"]
    os.kill(daemon, signal.SIGSTOP)
    # Past the timeout, and within the grace.
    waker = threading.Timer(1, os.kill, (daemon, signal.SIGCONT))
    waker.start()
    with pytest.raises(tensord.Timeout):
        client.get("missing", timeout=0.1)
    waker.join()


def fork_with_a_message_on_loan(client):
    with client.receiver("frames") as receiver, client.sender("frames") as sender:
        sender.send(bytes([7]) * 100_000)
        tensor = receiver.recv().value
        if (child := os.fork()) == 0:
            try:
                client.get("overwritten", PATIENCE)
                os._exit(int(tensor.numpy().min()))
            finally:
                os._exit(1)
        tensor.close()
    eventually(lambda: not client.channels())
    others = [client.zeros(100_000, "uint8") for _ in range(20)]
    client.put("overwritten", others[0])
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def ask_for_a_pool_that_never_comes(client):
    with pytest.raises(tensord.NotFound, match="missing"):
        client.empty(1, pool="missing")


def use_memory_after_a_trim(client):
    client.zeros(4 << 20, "uint8").close()
    assert client.trim() >= 4 << 20
    assert not client.zeros(4 << 20, "uint8").numpy().any()


def use_many_names(client):
    first, second = client.put_many({"many/a": b"a", "many/b": b"b"})
    a, missing, b = client.get_many(["many/a", "many/z", "many/b"])
    assert (a.revision, missing, b.revision, b.tobytes()) == (first, None, second, b"b")
    assert client.contains_many(["many/z", "many/b"]) == [False, True]
    assert client.remove_many(["many/a", "many/z", "many/b"]) == 2


def persist_by_put(client):
    client.put("kept", b"value", persist=True)


def persist_in_a_batch(client):
    client.put_many({"kept/a": b"a", "kept/b": b"b"}, persist=True)


def persist_what_is_there(client):
    client.put("there", b"value")
    client.get_or_put("there", pytest.fail, persist=True)


def put_if_revision(client):
    revision = client.put("conditional", b"first")
    client.put("conditional", b"second", if_revision=revision)
    with pytest.raises(tensord.Changed):
        client.put("conditional", b"third", if_revision=revision)


def patch_a_name(client):
    client.put("patched", {"a": b"old", "b": b"old"}, evictable=True)
    client.patch("patched", {"a": b"new"})
    assert (client.get("patched")["a"].tobytes(), client.info("patched")["evictable"]) == (b"new", True)


def watch_a_name(client):
    with client.watch("watched") as watch:
        revision = client.put("watched", b"value")
        assert watch.recv(PATIENCE) == ("watched", revision, False)


def list_what_a_process_holds(client):
    client.put("held", b"value")
    with client.get("held"):
        assert "held" in [holding["name"] for holding in client.holdings(os.getpid())]


def join_a_group(client):
    with client.receiver("work", group="g") as member, client.sender("work") as sender:
        sender.send(b"job")
        assert member.recv(PATIENCE).value.tobytes() == b"job"


def stream_an_answer(client):
    with client.receiver("model") as receiver, client.sender("model") as sender:
        parts, request = sender.stream(b"prompt"), receiver.recv(PATIENCE)
        assert request.reply(b"part", more=True) and request.end()
        assert [part.value.tobytes() for part in parts] == [b"part"]


def reuse_memory_in_other_sizes(client):
    for size in (3 << 20, 5 << 20, 2 << 20):
        block = client.zeros(size, "uint8")
        assert not block.numpy().any()
        block.numpy()[:] = 1
        block.close()


DISKS = ["Put.persist", "Request.persist", "NameRecord.persistent", "NameRecord.only_on_disk"]
BATCHES = [f"Request.{verb}_many" for verb in ("put", "get", "contains", "remove")]
GROUPS = ["Join.streams", "Join.group", "LinkRecord.streams", "LinkRecord.group", "Links.lost", "EndRecord.group"]
HOLDINGS = ["Request.list_holds", "Reply.hold_list", "ListNames.held_by", "NameRecord.held"]

FEATURES = [
    Feature("batches", [*BATCHES, "Reply.revisions", "Reply.found_many"], fallbacks=[use_many_names]),
    Feature("disks", DISKS, uses=[persist_by_put, persist_in_a_batch, persist_what_is_there]),
    Feature("groups", GROUPS, uses=[join_a_group, stream_an_answer]),
    Feature("holdings", HOLDINGS, uses=[list_what_a_process_holds]),
    Feature("if-revision", ["Put.exactly"], uses=[put_if_revision]),
    Feature("patch", ["Put.keep_retention"], uses=[patch_a_name]),
    Feature("watch", ["Request.watch", "Request.unwatch", "Reply.name_changes"], uses=[watch_a_name]),
    Feature("sparse", ["Attachment.sparse", "Request.pin", "Reply.pinned"], fallbacks=[reuse_memory_in_other_sizes]),
    Feature("late-pools", fallbacks=[ask_for_a_pool_that_never_comes]),
    Feature("retirements", ["Attachment.keeps_memory"], fallbacks=[use_memory_after_a_trim]),
    Feature("expire", ["Request.expire"], fallbacks=[wait_that_the_daemon_reads_late]),
    Feature("fork-with-loans", ["Fork.first_loan", "Fork.loans"], fallbacks=[fork_with_a_message_on_loan]),
]

"""Many names at once."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import Daemon, eventually, used_bytes

import tensord

MIB = 1 << 20


def requests_of(client, call):
    before = client.status()["requests"]
    call()
    return client.status()["requests"] - before - 1


def test_they_give_what_the_single_calls_would(client):
    values = {"kv/a": np.arange(5), "kv/b": {"k": np.ones(2), "v": b"xy"}, "kv/c": {}}
    revisions = client.put_many(values, {"step": "4"}, ttl=600, evictable=True)
    assert revisions == sorted(set(revisions)) == [record["revision"] for record in client.list()]
    assert all(record["evictable"] and record["ttl"] for record in client.list())

    missing, a, b, c, again = client.get_many(iter(["kv/z", *values, "kv/a"]))
    assert (missing, a.numpy().tolist(), b["v"].tobytes(), len(c)) == (None, [0, 1, 2, 3, 4], b"xy", 0)
    assert [(one.revision, one.meta) for one in (a, b, c)] == [(revision, {"step": "4"}) for revision in revisions]
    assert again.data_ptr() == a.data_ptr()
    assert not a.writable
    assert client.contains_many(["kv/b", "kv", "", "kv/a"]) == [True, False, False, True]
    assert client.remove_many(["kv/a", "kv/z", "kv/a", "kv/c"]) == 2
    assert client.names() == ["kv/b"]
    assert (client.put_many({}), client.get_many([]), client.contains_many(()), client.remove_many([])) == (
        [],
        [],
        [],
        0,
    )


@pytest.mark.parametrize(("count", "requests"), [(256, 1), (600, 3)])
def test_a_round_trip_takes_256_names(client, count, requests):
    values = {f"kv/{number}": client.tensor([number]) for number in range(count)}
    assert requests_of(client, lambda: client.put_many(values)) == requests
    assert [int(value.numpy()[0]) for value in client.get_many(values)] == list(range(count))
    for call in (client.get_many, client.contains_many, client.remove_many):
        assert requests_of(client, lambda call=call: call(values)) == requests
    assert not client.names()


def test_long_names_and_meta_fit_the_messages(client):
    names = [f"{number:01024}" for number in range(1100)]
    client.put_many(dict.fromkeys(names, b"x"), {"text": "m" * 60_000})
    assert [len(value.meta["text"]) for value in client.get_many(names)] == [60_000] * len(names)


def test_more_segments_than_a_reply_has_descriptors(daemon, client):
    client.put_many({str(number): np.full(2 * MIB, number, "uint8") for number in range(40)})
    values = tensord.connect(daemon.socket).get_many(map(str, range(40)))
    assert all((value.numpy() == number).all() for number, value in enumerate(values))


@pytest.mark.parametrize("timeout", [0, None])
def test_a_batch_larger_than_the_pool_evicts_its_own_first_names(timeout):
    with Daemon("8MiB") as daemon, tensord.connect(daemon.socket) as client:
        values = {str(number): np.full(2 * MIB, number, "uint8") for number in range(10)}
        assert len(client.put_many(values, evictable=True, timeout=timeout)) == 10
        assert [value.numpy().max() for value in client.get_many(client.names())] == [6, 7, 8, 9]
        assert client.remove_many(values) == 4
        with pytest.raises(tensord.OutOfMemory, match="the first 4 of the 10 names have been put"):
            client.put_many(values, timeout=0.01)
        assert client.names() == ["0", "1", "2", "3"]


def test_a_failure_freezes_only_what_was_put(client):
    client.put("taken", b"old")
    tensors = {name: client.zeros(3) for name in ("first", "taken", "last")}
    arrays = [tensor.numpy() for tensor in tensors.values()]
    with pytest.raises(tensord.AlreadyExists, match=r"taken.*the first 1 of the 3 names have been put"):
        client.put_many(tensors, replace=False)
    assert [tensor.writable for tensor in tensors.values()] == [False, True, True]
    assert [array.flags.writeable for array in arrays] == [False, True, True]
    assert client.contains_many(tensors) == [True, True, False]
    assert client.get("taken").tobytes() == b"old"


def test_a_tensor_that_another_can_write_is_copied(daemon, client):
    contested = client.zeros(3)
    other = tensord.connect(daemon.socket).claim(client.share(contested))
    client.put_many({"before": b"b", "contested": contested, "after": b"a"})
    other.numpy()[:] = 7
    assert [value.tobytes() for value in client.get_many(["before", "contested", "after"])] == [b"b", bytes(12), b"a"]


def test_writable_names_share_their_writes(client):
    tensors = {"a": client.zeros(1), "b": client.zeros(1)}
    client.put_many(tensors, writable=True)
    tensors["b"].numpy()[0] = 7
    assert client.get("b", writable=True).numpy()[0] == 7


@pytest.mark.parametrize(
    ("call", "argument"),
    [
        ("put_many", {"new": b"x", "": b"x"}),
        ("put_many", {"new": b"x", 7: b"x"}),
        ("put_many", {"new": b"x", "bad": object()}),
        ("put_many", ["new"]),
        ("remove_many", ["a", "x" * 1025]),
        ("remove_many", "a"),
        ("get_many", "a"),
        ("get_many", [None]),
        ("contains_many", None),
    ],
)
def test_bad_input_changes_nothing(client, call, argument):
    client.put("a", b"x")
    with pytest.raises(tensord.InvalidArgument):
        getattr(client, call)(argument)
    assert client.names() == ["a"]


def test_each_takes_effect_once_across_restarts(daemon, client):
    names = [str(number) for number in range(1500)]

    def restart_often():
        for _ in range(6):
            before = client.status()["requests"]
            eventually(lambda before=before: client.status()["requests"] > before + 20)
            daemon.restart()

    with ThreadPoolExecutor(1) as threads, tensord.connect(daemon.socket) as worker:
        restarts = threads.submit(restart_often)
        while not restarts.done():
            revisions = worker.put_many({name: name.encode() for name in names}, replace=False)
            got = [(value.revision, value.tobytes().decode()) for value in worker.get_many(names)]
            assert got == list(zip(revisions, names, strict=True))
            assert worker.remove_many(names) == len(names)
        restarts.result()
    eventually(lambda: used_bytes(client) == 0)

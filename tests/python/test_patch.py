"""Changing some tensors of a name. tests/client/patch_test.cpp has the rules that need no disk and no Python."""

import numpy as np
import pytest
from support import Daemon, child, finish

import tensord


def lists(bundle):
    return {key: array.tolist() for key, array in bundle.numpy().items()}


@pytest.fixture
def start(tmp_path):
    return lambda: Daemon("8MiB", f'disk = "{tmp_path}/disk"')


def test_it_takes_arrays_and_pool_tensors_and_keeps_the_retention(client):
    first = client.put("policy", {"a": [1], "b": [2]}, {"step": "1"}, ttl=600, evictable=True)
    ttl = client.info("policy")["ttl"]
    pooled = client.tensor([3])
    array = pooled.numpy()
    revision = client.patch("policy", {"b": np.array([4]), "c": pooled}, {"loss": "0.5"}, if_revision=first)

    policy, info = client.get("policy"), client.info("policy")
    assert (lists(policy), policy.revision) == ({"a": [1], "b": [4], "c": [3]}, revision)
    assert policy.meta == {"step": "1", "loss": "0.5"}
    assert info["evictable"]
    assert info["ttl"] < ttl
    assert not array.flags.writeable
    with pytest.raises(tensord.Changed):
        client.patch("policy", {}, if_revision=first)
    with pytest.raises(tensord.InvalidArgument, match="must be a dict"):
        client.patch("policy", np.zeros(1))


def test_a_patched_name_is_not_taken_for_its_file(client, tmp_path):
    tensord.save({"a": [1]}, tmp_path / "file.safetensors")
    client.load("policy", tmp_path / "file.safetensors")
    client.patch("policy", {"a": [2]})
    with pytest.raises(tensord.AlreadyExists):
        client.load("policy", tmp_path / "file.safetensors")


def add_keys(socket, writer):
    client = tensord.connect(socket)
    for step in range(15):
        client.patch("policy", {f"{writer}{step}": [step]})


def test_patches_of_a_persistent_name_all_outlast_a_restart_and_a_full_stop(start):
    with start() as daemon, tensord.connect(daemon.socket) as client:
        first = client.put("policy", {"base": [0]}, persist=True)
    with start() as daemon, tensord.connect(daemon.socket) as client:
        assert not client.info("policy")["resident"]
        with child(add_keys, daemon.socket, "a") as one, child(add_keys, daemon.socket, "b") as other:
            client.get("policy", None, newer_than=first)
            daemon.restart()
            finish(one)
            finish(other)
    with start() as daemon, tensord.connect(daemon.socket) as client:
        expected = {f"{writer}{step}": [step] for writer in "ab" for step in range(15)}
        assert lists(client.get("policy")) == {"base": [0], **expected}
        assert client.info("policy")["persistent"]


def test_a_name_that_has_spilled_is_brought_back_and_its_old_copy_never_is(start):
    with start() as daemon, tensord.connect(daemon.socket) as client:
        client.put("block", {"large": np.ones(3 << 20, "uint8"), "step": [1]}, evictable=True)
        filler = client.empty(6 << 20, "uint8")
        assert not client.info("block")["resident"]
        with pytest.raises(tensord.OutOfMemory):
            client.patch("block", {"step": [2]}, timeout=0.01)
        filler.close()
        client.patch("block", {"step": [2]})
        block = client.get("block").numpy()
        assert (block["large"].all(), block["step"].tolist(), client.info("block")["evictable"]) == (True, [2], True)
    with start() as daemon, tensord.connect(daemon.socket) as client:
        assert client.names() == []


def test_a_packed_object_is_neither_patched_nor_a_patch(client):
    client.put("packed", tensord.pack({"head": np.zeros(2)}))
    client.put("pickled", tensord.pack({1, 2}, allow_pickle=True))
    client.put("plain", {"head": np.zeros(2)})
    for name, changes in (
        ("packed", {"head": np.ones(2)}),
        ("pickled", {"a": b"1"}),
        ("plain", tensord.pack({"a": 1})),
    ):
        with pytest.raises(tensord.InvalidArgument, match="pack the whole object"):
            client.patch(name, changes)

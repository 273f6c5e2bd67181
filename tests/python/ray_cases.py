"""tensord.ray on a real cluster. test_ray.py runs these, in this order: the last ends a node."""

import collections
import contextlib
import http.client
import json
import os
import runpy

import ray_cluster  # isort: skip
import numpy as np
import pack_support
import pytest
import ray
from ray._private import internal_api
from support import PATIENCE, ROOT, code_in, eventually, used_bytes

import tensord
from tensord import _core
from tensord.ray import broadcast, fetch

MIB = 1 << 20


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster.running() as nodes:
        yield nodes


@pytest.fixture
def nodes(cluster):
    yield cluster
    for node in cluster:
        for name in node.client.names():
            node.client.remove(name)


def counting(mebibytes):
    return np.arange(mebibytes * MIB // 4, dtype="uint32")


def assert_empty(node):
    assert node.client.names() == []
    eventually(lambda: used_bytes(node.client) == 0)


def described(tensor):
    return tensor.dtype, tensor.shape, tensor.strides, tensor.tobytes()


def test_values_arrive_as_they_were(nodes):
    here, there, _ = nodes
    table = there.client.tensor(np.arange(600, dtype="float32").reshape(20, 30))
    raw = there.client.tensor(np.arange(64, dtype="uint8"))
    bundle = {
        "z": table,
        "tied": table,
        "transposed": table.permute(1, 0),
        "backwards": table[::-1, 3:9:2],
        "scalar": np.float64(2.5),
        "none": np.zeros((0, 3), "int16"),
        "bfloat16": _core.in_buffer_of(raw, "bfloat16", [4, 2], [4, 2], 2, 0),
        "float4": _core.in_buffer_of(raw, "float4_e2m1fn", [8], [], 33, 1),
    }
    values = {"bundle": bundle, "view": table[5:2:-1, 7], "bytes": b"abc", "no keys": {}, "no bytes": b""}
    for name, value in values.items():
        there.client.put(name, value, {"über": name})
        sent, got = there.client.get(name), fetch(name)
        assert (type(got), got.meta) == (type(sent), {"über": name})
        if isinstance(sent, tensord.Bundle):
            assert [(key, described(t)) for key, t in got.items()] == [(key, described(t)) for key, t in sent.items()]
        else:
            assert described(got) == described(sent)
            assert not got.writable
        # What has arrived counts as equal to its source.
        assert broadcast(name, nodes=[there.id]) == []
    got = here.client.get("bundle")
    assert got["z"].data_ptr() == got["tied"].data_ptr() == got["transposed"].data_ptr()
    assert got["backwards"].data_ptr() == got["z"].data_ptr() + (19 * 30 + 3) * 4


def test_packed_objects_cross_by_name_and_as_arguments(nodes):
    here, there, _ = nodes
    request = {"id": "r1", "sizes": (2, None), "when": np.arange(1000).astype("M8[s]"), "data": bytes(1000)}
    there.client.put("plain", tensord.pack(request))
    there.client.put("pickled", tensord.pack(collections.OrderedDict(request), allow_pickle=True))
    echo = there.remote(lambda value: tensord.pack(tensord.unpack(value)))
    arrived = [
        tensord.unpack(fetch("plain")),
        tensord.unpack(fetch("pickled"), allow_pickle=True),
        tensord.unpack(ray.get(echo.remote(here.client.get("plain")))),
    ]
    assert list(map(type, arrived)) == [dict, collections.OrderedDict, dict]
    assert [pack_support.described(dict(one)) for one in arrived] == [pack_support.described(request)] * 3


def test_a_large_value_crosses_once_in_chunks_however_many_actors_ask(nodes):
    source, target, _ = nodes
    size = 2 * ray_cluster.OBJECT_STORE_BYTES
    source.client.put("large", counting(size // MIB))

    class Asker:
        def ready(self):
            pass

        def ask(self):
            steps = [0]
            in_store = [0]

            def progress(done, total):
                steps.append(done)
                reply = internal_api.get_memory_info_reply(
                    internal_api.get_state_from_address(ray.get_runtime_context().gcs_address)
                )
                in_store.append(reply.store_stats.object_store_bytes_used)

            self.held = fetch("large", progress=progress).numpy()
            return steps, max(in_store), np.array_equal(self.held, np.arange(size // 4, dtype="uint32"))

    actors = [target.remote(Asker).remote() for _ in range(3)]
    ray.get([actor.ready.remote() for actor in actors])
    steps, in_store, right = zip(*ray.get([actor.ask.remote() for actor in actors]), strict=True)
    assert all(right)
    assert sorted(steps) == [[0], [0], list(range(0, size + 1, 8 * MIB))]
    # Over both nodes' object stores.
    assert 8 * MIB <= max(in_store) <= size / 2
    assert len(target.client.clients(holding="large")) == 3
    assert used_bytes(target.client) == size


def test_broadcast_replaces_what_differs_and_leaves_what_is_equal(nodes):
    here, *others = nodes
    for step in (1, 2):
        here.client.put("weights", {"w": np.full(5, step)})
        assert sorted(broadcast("weights")) == sorted(node.id for node in others)
        assert [node.client.get("weights")["w"].numpy().tolist() for node in others] == [[step] * 5] * 2
    others[0].client.put("weights", {"w": np.full(5, 2)}, {"other": "meta"})
    assert broadcast("weights") == [others[0].id]
    assert others[0].client.get("weights").meta == {}


def test_a_full_node_fails_a_broadcast_for_itself_alone(nodes):
    here, full, free = nodes
    here.client.put("weights", counting(32))
    filler = full.client.empty(ray_cluster.POOL_BYTES - 16 * MIB, "uint8", timeout=PATIENCE)
    with filler, pytest.raises(tensord.OutOfMemory, match=f"1 of 2 nodes: on node {full.id}"):
        broadcast("weights")
    assert_empty(full)
    assert np.array_equal(free.client.get("weights").numpy(), counting(32))
    here.client.remove("weights")
    assert_empty(here)


def test_a_name_that_is_replaced_half_way_arrives_as_one_revision(nodes):
    there = nodes[1]
    there.client.put("moving", counting(64))
    got = fetch("moving", progress=lambda done, total: there.client.put("moving", b"newer"))
    assert np.array_equal(got.numpy(), counting(64))


def test_mistakes_are_named(nodes):
    here, there, _ = nodes
    there.client.put("name", b"x")
    with pytest.raises(tensord.NotFound, match="no node of the Ray cluster has the name 'other'"):
        fetch("other")
    with pytest.raises(tensord.NotFound, match=f"on node {there.id}"):
        fetch("other", node=there.id)
    with pytest.raises(tensord.InvalidArgument, match="no living Ray node has the id 'x'"):
        fetch("name", node="x")
    with pytest.raises(tensord.NotFound, match="nowhere"):
        fetch("name", pool="nowhere")
    with pytest.raises(tensord.NotFound):
        broadcast("name")
    there.client.put("locked", there.client.zeros(4), writable=True)
    with there.client.get("locked", writable=True).write(), pytest.raises(tensord.Timeout, match="'locked'"):
        fetch("locked", timeout=0.2)
    assert_empty(here)


def test_a_receiver_that_dies_half_way_leaves_nothing(nodes):
    here, there, _ = nodes
    here.client.put("large", counting(64))

    def die():
        fetch("large", progress=lambda done, total: os._exit(1))

    with pytest.raises(ray.exceptions.WorkerCrashedError):
        ray.get(there.remote(die).options(max_retries=0).remote())
    assert_empty(there)
    here.client.remove("large")
    assert_empty(here)


def test_the_manuals_program(nodes, capsys):
    (program,) = code_in("docs/guides/ray.md", "python")
    exec(program, {"__name__": "__main__"})
    assert "[499500, 499500]\n" in capsys.readouterr().out
    assert all("table" in node.client for node in nodes)


def test_the_serve_examples_replicas_share_one_table(nodes, monkeypatch):
    from ray import serve

    here, serving, _ = nodes
    here.client.put("embeddings", np.array([[1, 0], [0, 1], [2, 0.5]], "float32"))
    port = ray_cluster.free_port()
    monkeypatch.setenv("REPLICAS", "2")
    serve.start(http_options={"host": "127.0.0.1", "port": port}, proxy_location="HeadOnly")
    try:
        serve.run(runpy.run_path(str(ROOT / "examples/python/ray_serve.py"))["app"])
        for row, status, nearest in [(0, 200, 2), (2, 200, 0), (3, 422, None)]:
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as connection:
                connection.request("GET", f"/?row={row}")
                response = connection.getresponse()
                assert (response.status, json.load(response).get("nearest")) == (status, nearest)
        assert len(serving.client.clients(holding="embeddings")) == 2
    finally:
        serve.shutdown()


def test_a_source_node_that_is_lost_half_way_leaves_no_name_and_the_next_is_tried(nodes, monkeypatch):
    here, spare, lost = nodes
    for node in (spare, lost):
        node.client.put("large", counting(128))
    tried = []

    def lost_and_then_spare(name, deadline):
        for node in (lost, spare):
            assert_empty(here)
            tried.append(node)
            yield node.id

    def lose(done, total):
        assert "large" not in here.client
        if done == 16 * MIB and tried == [lost]:
            lost.kill()

    monkeypatch.setattr("tensord.ray._holders", lost_and_then_spare)
    assert np.array_equal(fetch("large", progress=lose).numpy(), counting(128))
    assert tried == [lost, spare]

"""Allocation, views, copies and ownership."""

import copy
import inspect
import json
import pickle
import random
import subprocess
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import PROGRAMS, Daemon, eventually, in_child, run_python, used_bytes

import tensord


def test_empty_is_the_same_method_with_a_warm_cache(client):
    for shape, extents in ((6, (6,)), ((2, 3), (2, 3)), ([3, 2], (3, 2)), ((), ()), ((1,) * 9, (1,) * 9)):
        for _ in range(2):
            with client.empty(shape, "int16") as t:
                assert (t.shape, t.dtype, t.writable, t.memory) == (extents, "int16", True, "shm")
    for shape, dtype, complaint in (
        (-1, "int16", "negative"),
        (1 << 70, "int16", "overflow"),
        ((2, "3"), "int16", "integers"),
        (6, "int17", "unknown dtype"),
        (6, "\ud800", "UTF-8"),
    ):
        with pytest.raises(tensord.InvalidArgument, match=complaint):
            client.empty(shape, dtype)
    assert client.empty(6, "int16", memory="mem").memory == "mem"
    assert list(inspect.signature(client.empty).parameters)[:3] == ["shape", "dtype", "pool"]
    client.close()
    with pytest.raises(tensord.Closed):
        client.empty(6, "int16")


def test_a_mock_of_a_client_takes_empty_for_a_method():
    fake = mock.create_autospec(tensord.Client, instance=True)
    fake.empty(6)
    fake.empty.assert_called_once_with(shape=6)


def test_a_tensor_describes_itself(client):
    t = client.zeros((2, 3), np.int16)
    assert (t.shape, t.strides, t.ndim, t.size, t.nbytes, t.offset, len(t)) == ((2, 3), (6, 2), 2, 6, 12, 0, 2)
    assert (t.dtype, t.memory, t.device, t.pool) == ("int16", "shm", "cpu", "default")
    assert (t.writable, t.is_external, t.is_contiguous) == (True, False, True)
    assert (t.shm_name, t.shm_offset, t.meta, t.revision) == (None, None, {}, 0)
    assert t.tobytes() == bytes(12)
    assert "int16" in repr(t)
    assert client.empty(5).shape == (5,)
    assert client.empty([np.int64(5)]).dtype == "float32"


def test_mem_tensors_need_no_daemon():
    source = np.arange(6).reshape(2, 3)
    copied, wrapped = tensord.tensor(source), tensord.wrap(source)
    source[0, 0] = 9
    assert (copied.memory, copied.pool, copied.is_external, copied.numpy()[0, 0]) == ("mem", None, False, 0)
    assert (wrapped.is_external, wrapped.data_ptr()) == (True, source.ctypes.data)
    assert_array_equal(tensord.zeros(3, "uint8"), [0, 0, 0])
    assert tensord.empty((2, 0)).nbytes == 0


def test_a_posix_pool_names_the_segment():
    with Daemon("64MiB", 'backing = "posix"') as daemon, tensord.connect(daemon.socket) as client:
        t = client.tensor(b"hello")[1:]
        with Path("/dev/shm", t.shm_name.lstrip("/")).open("rb") as segment:
            segment.seek(t.shm_offset)
            assert segment.read(4) == b"ello"


def test_placement_is_honoured_and_never_falls_back(client):
    t = client.tensor([1.0, 2.0], pool="default", device="cpu")
    assert t.to(memory="shm").data_ptr() == t.data_ptr()
    assert t.to(memory="mem").memory == "mem"
    assert_array_equal(t.to(memory="mem"), [1, 2])
    assert client.empty(1, memory="auto").memory == "shm"
    for where in ({"device": "cuda:0"}, {"memory": "dma"}):
        with pytest.raises(tensord.Unsupported):
            t.to(**where)
    with pytest.raises(tensord.NotFound, match="other"):
        client.empty(1, pool="other")


def random_index(rng, shape):
    def bound(extent):
        return rng.choice([None, rng.randint(-extent - 2, extent + 2)])

    items = [
        rng.randint(-extent - 1, extent)
        if rng.random() < 0.3
        else slice(bound(extent), bound(extent), rng.choice([None, 1, 2, 7, -1, -2, -7]))
        for extent in shape
    ]
    start = rng.randint(0, len(items))
    if rng.random() < 0.4:
        items[start : rng.randint(start, len(items))] = [...]
    else:
        del items[start + 1 :]
    for _ in range(rng.randrange(3)):
        items.insert(rng.randint(0, len(items)), None)
    return tuple(items)


def test_indexing_agrees_with_numpy():
    rng = random.Random(1)
    for _ in range(2000):
        shape = [rng.randint(0, 5) for _ in range(rng.randint(0, 4))]
        expected = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
        t = tensord.tensor(expected)
        for _ in range(2):
            index = random_index(rng, t.shape)
            try:
                expected = np.asarray(expected[index])
            except IndexError:
                with pytest.raises(IndexError):
                    t[index]
                break
            t = t[index]
            assert_array_equal(t.numpy(), expected, strict=True, err_msg=f"{shape} {index}")
            assert t.tobytes() == expected.tobytes()


@pytest.mark.parametrize("index", [[0], True, 1.0, "a", (0, 0, 0), (..., ...), 2**70])
def test_an_index_that_is_no_view_is_refused(index):
    with pytest.raises(IndexError):
        tensord.zeros((2, 2))[index]


def test_views_share_bytes_and_clones_do_not(client):
    t = client.tensor(np.arange(6))
    views = [t.view(2, 3), t.view((-1, 3)).permute(1, 0), t.as_strided((3,), (16,), 8), copy.copy(t)]
    clone = views[1].clone()
    t.numpy()[:] *= 10
    assert [view.numpy().tolist() for view in views] == [
        [[0, 10, 20], [30, 40, 50]],
        [[0, 30], [10, 40], [20, 50]],
        [10, 30, 50],
        [0, 10, 20, 30, 40, 50],
    ]
    assert (clone.is_contiguous, clone.numpy().tolist()) == (True, [[0, 3], [1, 4], [2, 5]])
    assert [row.shape for row in views[0]] == [(3,), (3,)]
    for refused in (lambda: views[1].view(6), lambda: t.as_strided((7,), (8,)), lambda: t.view(4)):
        with pytest.raises(tensord.InvalidArgument):
            refused()


def test_writes_raise_the_version_for_every_holder(client):
    t = client.zeros(4, "int64")
    other = client.claim(t.share())
    t.copy_from(np.arange(8)[::2])
    with t.write() as array:
        array[0] = 5
    assert other.increment_version() == 3
    assert (t.version, other.numpy().tolist()) == (3, [5, 2, 4, 6])
    with pytest.raises(tensord.InvalidArgument, match="float64"):
        t.copy_from(np.zeros(4))


def test_every_holder_sees_the_gradient(client):
    t = client.zeros(2)
    assert t.grad is None
    t.grad = np.float32([1, 2])
    ticket = t.share()

    def read_and_clear():
        claimed = tensord.connect().claim(ticket)
        assert_array_equal(claimed.grad, [1, 2])
        claimed.grad = None

    in_child(read_and_clear)
    assert t.grad is None


def test_ref_count_counts_handles_arrays_and_other_holders(client):
    t = client.zeros(4)
    assert (t.ref_count, t.can_mut()) == (1, True)
    view, array = t[1:], t.numpy()
    assert (t.ref_count, t.can_mut()) == (3, False)
    del view, array
    client.put("name", t)
    assert t.ref_count == 2
    t.make_mut().numpy()[:] = 1
    assert (t.ref_count, t.can_mut()) == (1, True)
    assert_array_equal(client.get("name"), np.zeros(4))


def test_closed_handles_say_so(client):
    client.put("bundle", {"a": b"a"})
    with client.zeros(4) as t, client.get("bundle") as bundle, tensord.connect() as other:
        pass
    calls = [t.numpy, t.clone, lambda: t.shape, lambda: t[0], lambda: client.put("t", t), lambda: pickle.dumps(t)]
    calls += [lambda: bundle["a"], lambda: client.put("b", bundle), other.names, lambda: pickle.dumps(other)]
    for call in calls:
        with pytest.raises(tensord.Closed):
            call()
    with pytest.raises(BufferError, match="closed"):
        memoryview(t)
    for handle in (t, bundle, other):
        handle.close()
        assert "closed" in repr(handle)


def test_reports_are_those_of_tensorctl(daemon, client):
    def tensorctl(verb):
        return json.loads(subprocess.check_output([PROGRAMS / "tensorctl", "--json", verb]))

    def ageless(records):
        return [{**record, "age": None} for record in records]

    client.put("name", np.zeros((2, 3), np.int8))
    assert client.pools() == tensorctl("pools")
    assert ageless(client.list("na")) == ageless([client.info("name")]) == ageless(tensorctl("ls"))
    assert client.status().keys() == tensorctl("status").keys()
    assert client.status()["pid"] == daemon.pid
    assert "\ntensord_names 1\n" in client.metrics()
    with tensord.connect() as other, other.get("name"):
        assert [record["buffers"] for record in client.clients("name")] == [1]
        assert client.clients()[0].keys() | {"user"} == tensorctl("clients")[0].keys()


def test_trim_returns_pooled_memory(client):
    client.empty(8 << 20, "uint8").close()
    assert client.trim() >= 8 << 20
    assert client.pools()[0]["reserved_bytes"] == 0


def test_pickled_tensors_hold_nothing_and_load_with_no_daemon(client, tmp_path):
    revision = client.put("model", {"w": np.arange(6).reshape(2, 3), "b": b"xy"}, {"step": "7"})
    with client.get("model") as bundle:
        (tmp_path / "saved").write_bytes(pickle.dumps([bundle, bundle["w"].permute(1, 0)]))
    client.remove("model")
    eventually(lambda: used_bytes(client) == 0)
    program = """
        import os, pickle, sys
        os.environ["TENSORD_SOCKET"] = sys.argv[1] + "/nothing"
        bundle, view = pickle.load(open(sys.argv[1] + "/saved", "rb"))
        print(list(bundle), bundle["b"].tobytes(), bundle.meta, bundle.revision, view.numpy().tolist(), view.memory)
    """
    assert (
        run_python(program, tmp_path) == f"['w', 'b'] b'xy' {{'step': '7'}} {revision} [[0, 3], [1, 4], [2, 5]] mem\n"
    )


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_tied_weights_stay_tied_in_a_copy(duplicate):
    weight = np.zeros((2, 2))
    copied = duplicate(tensord.Bundle({"a": weight, "b": weight[:], "row": weight[0]}))
    copied["a"].numpy()[1] = 1
    assert (copied["b"].numpy().sum(), copied["row"].shape, weight.sum()) == (2, (2,), 0)


def test_deepcopy_copies_bytes(client):
    client.put("model", {"w": np.arange(3)}, {"step": "7"})
    bundle = client.get("model")
    copied_bundle, copied_tensor = copy.deepcopy([bundle, bundle["w"]])
    copied_bundle["w"].numpy()[0] = 8
    copied_tensor.numpy()[1] = 9
    assert [t.numpy().tolist() for t in (bundle["w"], copied_bundle["w"], copied_tensor)] == [
        [0, 1, 2],
        [8, 1, 2],
        [0, 9, 2],
    ]
    assert copied_bundle.meta == {"step": "7"}

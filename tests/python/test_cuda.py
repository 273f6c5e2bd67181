"""GPU tensors in Python, with the driver itself in the place of an array library."""

import copy
import multiprocessing
import pickle

import numpy as np
import pytest
from cuda_support import Driver, with_cuda
from support import PATIENCE, check_config, code_in

import tensord
from tensord import _serialized

ARRAY = np.arange(6, dtype="float32").reshape(2, 3)


def host(tensor):
    return tensor.to("cpu").numpy().tolist()


@with_cuda
def test_values_go_to_the_gpu_and_back(client, folder):
    tensor = client.tensor(ARRAY.T, device="cuda:0")
    assert (tensor.device, tensor.memory, tensor.pool) == ("cuda:0", "cuda", "gpu")
    assert host(tensor) == ARRAY.T.tolist()
    assert tensor[::-1, 1].tobytes() == ARRAY.T[::-1, 1].tobytes()
    assert repr(tensor[0]) == "Tensor([0, 3], shape=[2], dtype=float32, memory=cuda)"
    assert copy.deepcopy(tensor).device == "cuda:0"
    assert host(pickle.loads(pickle.dumps(tensor))) == ARRAY.T.tolist()
    assert host(client.zeros(2, "int8", device="cuda")) == [0, 0]

    tensord.save({"w": tensor}, folder / "w.safetensors")
    loaded = client.load("w", folder / "w.safetensors", device="cuda:0")["w"]
    assert (loaded.device, host(loaded)) == ("cuda:0", ARRAY.T.tolist())


@with_cuda
def test_host_views_of_a_gpu_tensor_are_refused(client, folder):
    tensor = client.tensor(ARRAY, device="cuda:0")
    for view in (tensor.numpy, lambda: np.asarray(tensor), tensord.Bundle({"t": tensor}).numpy):
        with pytest.raises(tensord.Unsupported, match=r"on cuda:0; use to\('cpu'\)"):
            view()
    with pytest.raises(BufferError, match="on a GPU"):
        memoryview(tensor)
    with pytest.raises(tensord.InvalidArgument, match="not a CUDA stream"):
        tensor.use_on(7)


@with_cuda
def test_guard_gives_the_tensor_and_covers_its_queued_work(client, folder):
    driver = Driver()
    stream = driver.stream()
    tensor = client.zeros(4, "uint8", device="cuda:0", stream=stream)
    other = tensord.connect().claim(tensor.share())
    with tensor.write() as guarded:
        driver.queue_fill(guarded, 9, stream)
    assert (other.version, host(other)) == (1, [9] * 4)


@with_cuda
def test_dlpack_orders_the_consumers_stream_both_ways(client, folder):
    driver = Driver()
    own, consumer = driver.stream(), driver.stream()
    tensor = client.empty(4, "uint8", device="cuda:0", stream=own)
    assert tensor.__dlpack_device__() == (2, 0)
    driver.queue_fill(tensor, 1, own)
    tensor.__dlpack__(stream=consumer)
    assert driver.read(tensor.data_ptr(), 4, consumer) == b"\1" * 4
    driver.queue_fill(tensor, 2, consumer)
    client.put("name", tensor)
    assert host(tensord.connect().get("name")) == [2] * 4


@with_cuda
def test_dlpack_copies_only_when_asked(client, folder):
    client.put("name", ARRAY, device="cuda:0")
    tensor = client.get("name")
    for stream in (None, -1, 1, 2):
        same = tensord.wrap(tensor.__dlpack__(stream=stream, max_version=(1, 0)))
        assert (same.data_ptr(), same.device, same.writable) == (tensor.data_ptr(), "cuda:0", False)
    copied = tensord.wrap(tensor.__dlpack__(copy=True))
    assert copied.data_ptr() != tensor.data_ptr()
    assert (copied.device, host(copied)) == ("cuda:0", ARRAY.tolist())
    assert tensord.wrap(tensor.__dlpack__(dl_device=(1, 0))).numpy().tolist() == ARRAY.tolist()
    for refused in ({"dl_device": (1, 0), "copy": False}, {"dl_device": (2, 1)}, {"stream": 0}):
        with pytest.raises(BufferError):
            tensor.__dlpack__(**refused)


@with_cuda
def test_foreign_gpu_array_is_copied_after_its_work_and_stays_on_its_gpu(client, folder):
    driver = Driver()
    stream = driver.stream()
    memory = client.empty(4, "uint8", device="cuda:0", stream=stream)

    class Foreign:
        __dlpack__ = memory.__dlpack__
        __dlpack_device__ = memory.__dlpack_device__

    driver.queue_fill(memory, 5, stream)
    client.put("name", {"gpu": Foreign(), "host": ARRAY})
    assert memory.writable
    value = client.get("name")
    assert (value["gpu"].device, value["host"].device, host(value["gpu"])) == ("cuda:0", "cpu", [5] * 4)


@with_cuda
def test_cuda_array_interface_names_one_stream_for_all(client, folder):
    driver = Driver()
    own, other = driver.stream(), driver.stream()
    tensor = client.empty((2, 3), "uint16", device="cuda:0", stream=own)
    tensor.use_on(other)
    driver.queue_fill(tensor, 3, other)
    assert tensor.permute(1, 0).__cuda_array_interface__ == {
        "version": 3,
        "shape": (3, 2),
        "strides": (2, 6),
        "typestr": "<u2",
        "data": (tensor.data_ptr(), False),
        "stream": own,
    }
    assert driver.read(tensor.data_ptr(), 12, own) == b"\3" * 12

    client.put("name", tensor)
    received = client.get("name")
    interface = received.__cuda_array_interface__
    assert (interface["data"][1], interface["strides"], interface["stream"]) == (True, None, 1)
    assert received[:0].__cuda_array_interface__["data"][0] == 0
    for without in (client.empty(1), client.empty(1, "bfloat16", device="cuda:0")):
        assert not hasattr(without, "__cuda_array_interface__")


@with_cuda
def test_pinned_tensor_is_still_an_array_and_still_shared(client, folder):
    tensor = client.tensor(ARRAY)
    assert (tensor.is_pinned, tensor.pin(), tensor.is_pinned) == (False, True, True)
    assert tensor.__dlpack_device__() == (1, 0)
    tensord.connect().claim(tensor.share()).numpy()[0, 0] = 7
    assert host(tensor.to("cuda:0"))[0] == [7, 1, 2]


def described(tensor):
    return tensor.device, host(tensor)


@with_cuda
def test_multiprocessing_hands_over_a_gpu_tensor(client, folder):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        result = pool.apply_async(described, [client.tensor(ARRAY, device="cuda:0")])
        assert result.get(PATIENCE) == ("cuda:0", ARRAY.tolist())


@with_cuda
def test_the_manuals_config(client, folder):
    (config,) = code_in("docs/guides/cuda.md", "toml")
    assert "of cuda" in check_config(config, folder)


@with_cuda
def test_a_gpu_value_is_not_packed_for_another_node(client, folder):
    tensor = client.zeros(2, device="cuda")
    with pytest.raises(tensord.Unsupported, match="put a copy on the CPU"), _serialized.packed(tensor):
        pass

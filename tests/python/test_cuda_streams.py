"""Other libraries' streams: those that end early, those that nobody names, and those that capture a graph."""

import gc
import os
import weakref

import pytest
from cuda_support import Driver, with_cuda
from support import eventually

import tensord

SIZE = 4 << 20


def on_gpu(client, **where):
    return client.empty(SIZE, "uint8", device="cuda:0", **where)


def first_byte(tensor):
    return tensor[:1].to("cpu").tobytes()[0]


def reuse_after_export(client, export):
    """The buffer must not be given out again under work that a consumer has queued on a stream of its own."""
    driver = Driver()
    tensor = on_gpu(client)
    address, unnamed = tensor.data_ptr(), driver.stream()
    export(driver, tensor)
    driver.queue_fill(tensor, 1, unnamed)
    del tensor
    eventually(lambda: all(pool["used_bytes"] == 0 for pool in client.pools()))
    again = on_gpu(client)
    assert again.data_ptr() == address
    driver.queue_fill(again, 2, 0)
    assert first_byte(again) == 2
    assert driver.read(address, 1, unnamed) == b"\2"


def through_dlpack_on_a_stream_that_ends(driver, tensor):
    stream = driver.stream()
    tensor.__dlpack__(stream=stream)
    driver.destroy(stream)


@with_cuda
def test_release_waits_for_all_streams_after_dlpack(client, folder):
    reuse_after_export(client, lambda driver, tensor: tensor.__dlpack__())


@with_cuda
def test_release_waits_for_all_streams_after_the_array_interface(client, folder):
    reuse_after_export(client, lambda driver, tensor: tensor.__cuda_array_interface__)


@with_cuda
def test_release_waits_for_all_streams_after_an_export_to_torch(client, folder):
    reuse_after_export(client, lambda driver, tensor: tensord._core.torch_capsules([tensor], lambda device: 0))


@with_cuda
def test_release_waits_for_all_streams_with_a_driver_before_555(client, folder):
    os.environ["CUDA_DOUBLE_OLD"] = "1"
    reuse_after_export(client, through_dlpack_on_a_stream_that_ends)


@with_cuda
def test_a_dlpack_consumer_may_destroy_its_stream_with_work_on_it(client, folder):
    driver = Driver()
    tensor, stream = on_gpu(client), driver.stream()
    tensor.__dlpack__(stream=stream)
    driver.queue_fill(tensor, 7, stream)
    driver.destroy(stream)
    assert first_byte(tensor.clone()) == 7
    client.put("name", tensor)
    del tensor
    assert first_byte(client.get("name")) == 7


@with_cuda
def test_a_stream_object_lives_as_long_as_a_tensor_remembers_it_and_not_for_ever(client, folder):
    driver = Driver()

    class Stream:
        def __init__(self):
            self.ptr = driver.stream()
            weakref.finalize(self, driver.destroy, self.ptr).atexit = False

    stream = Stream()
    alive, tensor = weakref.ref(stream), on_gpu(client, stream=stream)
    driver.queue_fill(tensor, 7, stream.ptr)
    del stream
    for _ in range(50):
        on_gpu(client, stream=Stream())
    gc.collect()
    assert first_byte(tensor) == 7
    assert alive() is not None
    del tensor
    eventually(lambda: on_gpu(client, stream=Stream()) is not None and alive() is None)


@with_cuda
def test_a_tensor_can_be_exported_during_a_capture(client, folder):
    driver = Driver()
    own, named, warmed_up, new = (driver.stream() for _ in range(4))
    tensor, idle = on_gpu(client, stream=own), on_gpu(client)
    tensor.use_on(named)
    for stream in (own, named):
        with driver.capturing(stream):
            assert hasattr(tensor, "__cuda_array_interface__")
            tensor.__dlpack__(stream=stream)
    tensor.__dlpack__(stream=warmed_up)
    with driver.capturing(warmed_up):
        tensor.__dlpack__(stream=warmed_up)
    with driver.capturing(new):
        idle.__dlpack__(stream=new)
        with pytest.raises(tensord.InvalidArgument, match="being captured"):
            tensor.__dlpack__(stream=new)


@with_cuda
def test_a_capture_leaves_the_other_streams_in_order(client, folder):
    driver = Driver()
    own, writer, reader = (driver.stream() for _ in range(3))
    tensor = on_gpu(client, stream=own)
    for stream in (writer, reader):
        tensor.use_on(stream)
    with driver.capturing(own):
        driver.queue_fill(tensor, 1, writer)
        tensor.use_on(reader)
    assert driver.read(tensor.data_ptr(), 1, reader) == bytes([1])


@with_cuda
def test_managed_memory_is_taken_as_a_gpus(client, folder):
    source = client.tensor(bytes([5, 6]), device="cuda:0")

    class Managed:
        def __dlpack_device__(self):
            return 13, 0

        def __dlpack__(self, **options):
            return Driver.with_device_type(source.__dlpack__(stream=options["stream"]), 13)

    client.put("name", Managed())
    assert (client.get("name").device, first_byte(client.get("name"))) == ("cuda:0", 5)

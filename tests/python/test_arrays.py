"""NumPy, the buffer protocol and DLPack, in both directions."""

import array
import ctypes
import gc
import hashlib
import weakref

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import child, eventually, run_python, used_bytes

import tensord

DTYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128"


class Versioned:
    """An array that speaks nothing but DLPack."""

    def __init__(self, source):
        self.__dlpack__ = source.__dlpack__
        self.__dlpack_device__ = source.__dlpack_device__


class Legacy(Versioned):
    def __init__(self, source):
        super().__init__(source)
        self.__dlpack__ = lambda stream=None: source.__dlpack__()


NUMPY = np.lib.NumpyVersion(np.__version__)
EXPORTS = {
    "numpy": lambda t: t.numpy(),
    "asarray": np.asarray,
    "memoryview": lambda t: np.asarray(memoryview(t)),
    "dlpack": np.from_dlpack,
    "legacy dlpack": lambda t: tensord.wrap(Legacy(t)).numpy(),
}


def address(a):
    return a.__array_interface__["data"][0]


@pytest.mark.parametrize("export", EXPORTS)
def test_exports_copy_nothing(client, export):
    if export == "dlpack" and NUMPY < "2.2.0":
        pytest.skip("this NumPy makes every array from DLPack read-only")
    for dtype in DTYPES.split():
        expected = np.arange(24).astype(dtype).reshape(2, 3, 4)
        view = client.tensor(expected)[:, ::-1, 1::2]
        exported = EXPORTS[export](view)
        assert (address(exported), exported.flags.writeable) == (view.data_ptr(), True)
        assert_array_equal(exported, expected[:, ::-1, 1::2], strict=True)


@pytest.mark.parametrize("protocol", [np.asarray, memoryview, Versioned, Legacy])
def test_wrap_copies_nothing_and_holds_its_source(protocol):
    source = np.arange(12.0).reshape(3, 4).T[::-1]
    alive = weakref.ref(source)
    t = tensord.wrap(protocol(source))
    assert (t.data_ptr(), t.strides, t.dtype, t.writable) == (address(source), source.strides, "float64", True)
    del source
    assert t.numpy()[0].tolist() == [3, 7, 11]
    assert alive() is not None
    t.close()
    assert alive() is None


def test_capsules_have_the_form_that_was_asked_for_and_free_their_hold(client):
    t = client.zeros(4)
    legacy, versioned = t.__dlpack__(), t.__dlpack__(max_version=(1, 0))
    assert ('"dltensor"' in repr(legacy), '"dltensor_versioned"' in repr(versioned), t.ref_count) == (True, True, 3)
    tensord.wrap(versioned)
    with pytest.raises(tensord.InvalidArgument, match="used"):
        tensord.wrap(versioned)
    del legacy, versioned
    assert t.ref_count == 1
    if NUMPY >= "2.1.0":
        assert address(np.from_dlpack(t, copy=True)) != t.data_ptr()
    with pytest.raises(BufferError):
        t.__dlpack__(dl_device=(2, 0))


@pytest.mark.parametrize(
    "source",
    [
        np.arange(6, dtype=">i4").reshape(2, 3),
        np.asfortranarray(np.arange(6.0).reshape(2, 3)),
        np.arange(10)[::-3],
        np.broadcast_to(np.arange(2), (3, 2)),
        np.array([(1, 2.5), (3, 4.5)], "i1,f8")["f1"],
        np.float32(1.5),
        np.zeros((2, 0, 3), np.int16),
        np.arange(4).astype(ml_dtypes.bfloat16)[::2],
        np.arange(4).astype(ml_dtypes.float8_e4m3fn),
        ml_dtypes.bfloat16(2),
        array.array("q", [1, 2]),
        (ctypes.c_double * 2)(1, 2),
        bytearray(b"ab"),
        [[1, 2], [3, 4]],
        True,
    ],
)
def test_any_array_comes_back_with_its_dtype_shape_and_elements(client, source):
    expected = np.asarray(source)
    expected = expected.astype(expected.dtype.name)
    client.put("alone", source)
    client.put("bundled", {"key": source})
    for t in (client.get("alone"), client.get("bundled")["key"], client.tensor(source)):
        assert t.dtype == expected.dtype.name
        assert_array_equal(t.numpy(), expected, strict=True)


def test_numpy_converts_a_dtype_only_if_it_may_copy():
    t = tensord.tensor(np.arange(2).astype(ml_dtypes.bfloat16))
    assert address(np.asarray(t)) == t.data_ptr()
    assert_array_equal(np.asarray(t, np.float32), np.float32([0, 1]), strict=True)
    with pytest.raises(ValueError, match="copy"):
        t.__array__(np.float32, copy=False)


def test_numpy_is_the_only_required_package():
    program = """
        import sys
        sys.modules.update(torch=None, ml_dtypes=None)
        import tensord
        t = tensord.zeros(1, "bfloat16")
        for export in (t.numpy, t.torch):
            try:
                export()
            except tensord.Unsupported as error:
                print(error)
    """
    first, second = run_python(program).splitlines()
    assert "pip install ml_dtypes" in first
    assert "pip install torch" in second


def test_a_consumer_of_plain_bytes_gets_only_contiguous_ones():
    t = tensord.tensor(np.arange(6).reshape(2, 3))
    assert hashlib.sha256(t).digest() == hashlib.sha256(t.tobytes()).digest()
    with pytest.raises(BufferError, match="contiguous"):
        hashlib.sha256(t.permute(1, 0))
    with pytest.raises(BufferError, match="dtype"):
        memoryview(tensord.zeros(2, "bfloat16"))


@pytest.mark.parametrize(
    "export", [*EXPORTS.values(), lambda t: np.frombuffer(t, "int64")], ids=[*EXPORTS, "frombuffer"]
)
def test_an_array_outlives_its_tensor_and_its_client(client, export):
    with tensord.connect() as owner, owner.tensor(np.full(1 << 18, 7)) as t:
        exported = export(t)
    del owner, t
    gc.collect()
    assert used_bytes(client) >= 8 << 18
    client.trim()
    client.zeros(1 << 18, "int64")
    assert (exported == 7).all()
    del exported
    eventually(lambda: used_bytes(client) == 0)


def test_put_freezes_a_pool_tensor_and_its_arrays_until_reclaim(client):
    t = client.zeros(4)
    arrays = [t.numpy(), t[1:].numpy()]
    kept_read_only = t.numpy()
    kept_read_only.flags.writeable = False
    client.put("name", t)
    assert client.pools()[0]["buffers"] == 1
    assert (t.writable, memoryview(t).readonly, np.from_dlpack(t).flags.writeable) == (False, True, False)
    for frozen in [*arrays, t.numpy()]:
        with pytest.raises(ValueError, match="read-only"):
            frozen[0] = 1
        with pytest.raises(ValueError, match="WRITEABLE"):
            frozen.flags.writeable = True
    with pytest.raises(tensord.Timeout):
        t.reclaim(timeout=0.01)

    client.remove("name")
    t.reclaim()
    arrays[1][0] = 5
    assert (t.writable, arrays[0].tolist(), kept_read_only.flags.writeable) == (True, [0, 5, 0, 0], False)


def test_a_tensor_made_for_get_or_put_is_frozen_with_its_arrays(client):
    t = client.zeros(4)
    exported = t.numpy()
    client.get_or_put("name", lambda: {"key": t})
    assert (t.writable, exported.flags.writeable) == (False, False)


def test_a_tensor_that_another_process_can_write_is_copied(client):
    t = client.zeros(2)
    with child(eventually, lambda: False):
        client.put("name", t)
    t.numpy()[:] = 1
    assert_array_equal(client.get("name"), [0, 0])


def test_a_writable_array_is_copied_and_left_alone(client):
    for source in (np.zeros(2), client.zeros(2).numpy()):
        client.put("name", source)
        source[:] = 1
        assert_array_equal(client.get("name"), [0, 0])


def test_a_read_only_array_in_a_pool_is_not_copied(client):
    client.put("base", np.arange(1 << 18).reshape(-1, 4))
    before = used_bytes(client)
    part = client.get("base").numpy()[5:, ::-1].T
    client.put("part", {"key": part, "bytes": np.frombuffer(client.get("base"), np.uint8)[3:]})
    assert_array_equal(client.get("part")["key"], part)
    assert (client.get("part")["key"].data_ptr(), used_bytes(client)) == (address(part), before)


def test_putting_a_read_guards_array_takes_a_snapshot(client):
    t = client.tensor([1, 2])
    with t.read() as array:
        client.put("snapshot", array)
    with t.write() as array:
        array[:] = 0
    assert client.get("snapshot").numpy().tolist() == [1, 2]


def test_putting_a_read_only_array_of_a_writable_tensor_freezes_that(client):
    t = client.zeros(2)
    view = t.numpy()
    view.flags.writeable = False
    client.put("name", view)
    assert (t.writable, client.pools()[0]["buffers"]) == (False, 1)


@pytest.mark.parametrize("size", [8, 1 << 20])
def test_a_legacy_consumer_cannot_write_to_read_only_data(client, size):
    client.put("name", np.zeros(size, np.uint8))
    t = client.get("name")
    tensord.wrap(Legacy(t)).numpy()[:] = 1
    assert not t.numpy().any()
    assert not tensord.wrap(Legacy(t)).numpy().any()

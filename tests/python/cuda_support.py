"""Tests that use CUDA: on the driver's double, or with TENSORD_TEST_GPU set on the machine's own driver."""

import contextlib
import ctypes
import importlib
import os
from pathlib import Path

import pytest
from support import ROOT, Daemon, child, finish

import tensord

ON_REAL_GPU = "TENSORD_TEST_GPU" in os.environ
_BUILT = ROOT / "build/release/tests/cuda_double"
DOUBLE = Path(os.environ.get("TENSORD_TEST_CUDA_DOUBLE", _BUILT))

_bodies = {}


def _run(module, name, folder):
    importlib.import_module(module)
    with tensord.connect() as client:
        _bodies[name](client, folder)


def with_cuda(body):
    """Runs `body(client, folder)` in a process of its own, so that this one can still fork."""
    _bodies[body.__name__] = body

    def test(monkeypatch, tmp_path):
        if not ON_REAL_GPU:
            if not (DOUBLE / "libcuda.so.1").exists():
                pytest.skip("the driver's double is not built; scripts/build cuda_double needs the CUDA Toolkit")
            monkeypatch.setenv("LD_LIBRARY_PATH", str(DOUBLE), prepend=":")
        with Daemon(settings='[pool.gpu]\nmemory = "cuda"\ncapacity = "512MiB"') as daemon:
            monkeypatch.setenv("TENSORD_SOCKET", daemon.socket)
            with child(_run, body.__module__, body.__name__, tmp_path, method="spawn") as process:
                finish(process)

    return test


class Driver:
    """What another library would do with the driver, in GPU 0's primary context."""

    def __init__(self):
        self._library = ctypes.CDLL("libcuda.so.1")
        context = ctypes.c_void_p()
        self._call("cuInit", 0)
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self._call("cuCtxPushCurrent_v2", context)

    def _call(self, name, *arguments):
        words = [ctypes.c_uint64(one) if isinstance(one, int) else one for one in arguments]
        assert getattr(self._library, name)(*words) == 0, name

    def stream(self):
        """One that is not ordered with the default stream."""
        stream = ctypes.c_void_p()
        self._call("cuStreamCreate", ctypes.byref(stream), 1)
        return stream.value

    def destroy(self, stream):
        self._call("cuStreamDestroy_v2", stream)

    @contextlib.contextmanager
    def capturing(self, stream):
        """Fails if something has broken the capture."""
        self._call("cuStreamBeginCapture_v2", stream, 0)
        yield
        self._call("cuStreamEndCapture", stream, ctypes.byref(ctypes.c_void_p()))

    @staticmethod
    def with_device_type(capsule, device_type):
        pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
            ("PyCapsule_GetPointer", ctypes.pythonapi)
        )
        # It follows the address of the data.
        ctypes.c_int32.from_address(pointer(capsule, b"dltensor") + 8).value = device_type
        return capsule

    def queue_fill(self, tensor, byte, stream):
        self._call("cuMemsetD8Async", tensor.data_ptr(), byte, tensor.nbytes, stream)

    def read(self, address, size, stream):
        buffer = ctypes.create_string_buffer(size)
        self._call("cuMemcpyDtoHAsync_v2", buffer, address, size, stream)
        self._call("cuStreamSynchronize", stream)
        return buffer.raw

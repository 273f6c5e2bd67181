"""Packs any object as a pickle whose large arrays and buffers are tensors beside it."""

from __future__ import annotations

import functools
import io
import itertools
import pickle
import sys
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from tensord import _core
from tensord._bundle import Bundle
from tensord._errors import Error, InvalidArgument
from tensord._pack_format import BUFFER_PREFIX, PICKLE_KEY
from tensord._pack_reader import Reader
from tensord._pack_writer import NotPlain, Writer

if TYPE_CHECKING:
    from numpy.typing import NDArray

# Smaller buffers and NumPy arrays stay in the pickle, where they cost less than a tensor each.
_LEAST_BYTES_SHARED = 1024


# Pickles on disk name these two functions, so they keep their module, their names and their arguments.
def plain(document: bytes) -> NoReturn:
    """Stands for the object that this JSON describes. _Unpickler puts a reader of the value's tensors in its place."""
    raise InvalidArgument("this pickle is only a part of a packed value; pass the whole to tensord.unpack()")


def storage_of(tensor: Any, dtype: Any) -> Any:
    """Tensors of the newer dtypes pickle an untyped storage, and yet expect a typed one back."""
    return sys.modules["torch"].TypedStorage(wrap_storage=tensor.untyped_storage(), dtype=dtype, _internal=True)


class _Pickler(pickle.Pickler):
    """On their own, torch would copy every tensor into the pickle, and NumPy its dates and its strided arrays."""

    def __init__(self, file: io.BytesIO, writer: Writer, buffers: list[memoryview]) -> None:
        # Not a method, which would make a cycle that keeps the arrays until the next collection.
        super().__init__(file, protocol=5, buffer_callback=functools.partial(_stays_in_band, buffers))
        self._writer = writer

    def reducer_override(self, item: Any) -> Any:
        kind = type(item)
        if kind is np.ndarray:
            return self._array(item)
        if kind is _core.Tensor or kind is Bundle:
            return self._plain(item)
        if (torch := sys.modules.get("torch")) is None:
            return NotImplemented
        if kind is torch.Tensor:
            return self._plain(item)
        # What subclasses, quantized tensors and those with attributes reduce to.
        if kind is torch.TypedStorage or kind is torch.UntypedStorage:
            storage = getattr(item, "_untyped_storage", item)
            if storage.nbytes() and storage.device.type in ("cpu", "cuda"):
                whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
                return storage_of, (whole, getattr(item, "dtype", torch.uint8))
        return NotImplemented

    def _array(self, array: NDArray[Any]) -> Any:
        if array.nbytes < _LEAST_BYTES_SHARED or array.dtype.hasobject:
            return NotImplemented
        # As pandas' blocks often are. A pool would turn it into rows, slowly.
        if array.flags.f_contiguous and not array.flags.c_contiguous:
            return np.transpose, (array.T,)
        if array.dtype.names is not None:
            return np.ndarray.view, (array.view(f"V{array.itemsize}"), array.dtype)
        return self._plain(array)

    def _plain(self, item: object) -> Any:
        try:
            return plain, (self._writer.write(item).encode(),)
        except NotPlain:
            return NotImplemented


def _stays_in_band(buffers: list[memoryview], buffer: pickle.PickleBuffer) -> bool:
    raw = buffer.raw()
    if raw.nbytes < _LEAST_BYTES_SHARED:
        return True
    buffers.append(raw)
    return False


class _Unpickler(pickle.Unpickler):
    def __init__(self, parts: _core.Bundle) -> None:
        self._reader = reader = Reader(parts)
        buffers = (reader.run_of_bytes(f"{BUFFER_PREFIX}{number}").numpy().data for number in itertools.count())
        super().__init__(io.BytesIO(reader.run_of_bytes(PICKLE_KEY).tobytes()), buffers=buffers)

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._reader.read if found is plain else found


def dump(item: object) -> dict[str, Any]:
    """The parts of the bundle."""
    file, writer = io.BytesIO(), Writer(exact=True)
    buffers: list[memoryview] = []
    try:
        _Pickler(file, writer, buffers).dump(item)
    except (Error, MemoryError):
        raise
    except Exception as error:
        raise InvalidArgument(f"pickle cannot take the object ({type(error).__name__}: {error})") from error
    numbered = {f"{BUFFER_PREFIX}{number}": buffer for number, buffer in enumerate(buffers)}
    return {PICKLE_KEY: file.getvalue(), **writer.parts, **numbered}


def load(parts: _core.Bundle) -> Any:
    try:
        return _Unpickler(parts).load()
    except (Error, MemoryError):
        raise
    except Exception as error:
        raise InvalidArgument(
            f"the object cannot be unpickled ({type(error).__name__}: {error}); "
            "this process needs the same classes and libraries as the one that packed it"
        ) from error

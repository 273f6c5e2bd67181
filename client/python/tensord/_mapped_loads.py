"""Makes one thread's `torch.load` map its file, so that tensors which are never touched are never read."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import zipfile
from typing import TYPE_CHECKING, Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from tensord._scoped import Scoped

if TYPE_CHECKING:
    from collections.abc import Iterator

_storages: Scoped[list[StorageWeakRef]] = Scoped("mapped_loads")
_MREMAP_MAYMOVE, _MREMAP_FIXED = 1, 2


def _can_be_mapped(file: object) -> bool:
    options = getattr(torch.serialization, "get_default_mmap_options", lambda: mmap.MAP_PRIVATE)()
    if not isinstance(file, (str, os.PathLike)) or options != mmap.MAP_PRIVATE or not os.path.isfile(file):
        return False
    try:
        with zipfile.ZipFile(file) as archive:
            # torch would take the bytes of a compressed record for its elements.
            return all(record.compress_type == zipfile.ZIP_STORED for record in archive.infolist())
    except (OSError, zipfile.BadZipFile):
        return False


def _mapping(real: Any) -> Any:
    @functools.wraps(real)
    def load(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        storages = _storages.get()
        to_host = str(map_location) == "cpu"
        understood = map_location is None or to_host or callable(map_location)
        if storages is None or kwargs.get("mmap") is not None or not understood or not _can_be_mapped(f):
            return real(f, map_location, *args, **kwargs)

        def note(storage: Any, location: str) -> Any:
            storages.append(StorageWeakRef(storage))
            # None leaves the choice to torch.
            return map_location(storage, location) if callable(map_location) else storage if to_host else None

        try:
            return real(os.fspath(f), note, *args, **kwargs | {"mmap": True})
        except Exception:
            # Not every file system can map. If the cause is another, reading raises it again.
            pass
        return real(f, map_location, *args, **kwargs)

    return load


@contextlib.contextmanager
def mapped_loads(storages: list[StorageWeakRef] | None) -> Iterator[None]:
    """Adds the mapped storages to `storages`, or with None maps nothing.

    None of them may be kept without `part_from_file`: its values would change when the file is next written.
    """
    # torch's own switch makes it refuse streams and old files, and in some versions holds for all threads.
    real = torch.load
    torch.load = wrapper = real if storages is None else _mapping(real)
    try:
        with _storages.holding(storages):
            yield
    finally:
        # Another thread may have wrapped it since. A wrapper that stays only passes its calls on.
        if torch.load is wrapper:
            torch.load = real


def part_from_file(mapped: StorageWeakRef) -> None:
    """Puts a copy of a mapped storage's pages in their place. The address must stay, since arrays may point there."""
    storage = torch.UntypedStorage._new_with_weak_ptr(mapped.cdata)
    # A resizable one has left the file already, as for torch's shared memory.
    if storage is None or not storage.nbytes() or storage.resizable() or storage.is_shared():
        return
    begin = storage.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
    length = ctypes.c_size_t(storage.data_ptr() + storage.nbytes() - begin)
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = libc.mremap.restype = ctypes.c_void_p
    failed = ctypes.c_void_p(-1).value
    access, anonymous = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    copy = ctypes.c_void_p(libc.mmap(None, length, access, anonymous, -1, ctypes.c_long(0)))
    if copy.value != failed:
        ctypes.memmove(copy, begin, length.value + -length.value % mmap.PAGESIZE)
        if libc.mremap(copy, length, length, _MREMAP_MAYMOVE | _MREMAP_FIXED, ctypes.c_void_p(begin)) != failed:
            return
        libc.munmap(copy, length)
    raise MemoryError(f"cannot copy what build() has kept of a checkpoint: {os.strerror(ctypes.get_errno())}")

"""Makes one thread's `torch.load` map its file, so that tensors which are never touched are never read."""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import threading
import zipfile
from typing import TYPE_CHECKING, Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

if TYPE_CHECKING:
    from collections.abc import Iterator

_thread = threading.local()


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
        storages: list[StorageWeakRef] | None = getattr(_thread, "storages", None)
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

    None of them may be kept: its values would change when the file is next written.
    """
    # torch's own switch makes it refuse streams and old files, and in some versions holds for all threads.
    real, outer = torch.load, getattr(_thread, "storages", None)
    torch.load = wrapper = real if storages is None else _mapping(real)
    _thread.storages = storages
    try:
        yield
    finally:
        _thread.storages = outer
        # Another thread may have wrapped it since. A wrapper that stays only passes its calls on.
        if torch.load is wrapper:
            torch.load = real

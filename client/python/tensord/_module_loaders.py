"""The two sources of load_module's weights: its build(), and a file."""

from __future__ import annotations

import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from tensord._errors import AlreadyExists, NotFound, PermissionDenied
from tensord._loader import Keeping, Loader, Revision
from tensord._torch_memory import is_plain, tensors_within
from tensord._weights import converted, state_of

if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import nn

    from tensord._client import Client

_NOTABLE_BYTES = 1 << 20


class BuildLoader(Loader):
    def __init__(
        self, name: str, client: Client, keeping: Keeping, build: Callable[[], nn.Module], dtype: str | None
    ) -> None:
        super().__init__(name, client, keeping)
        self._build: Callable[[], nn.Module] | None = build
        self._dtype = dtype

    def obtain(self, timeout: float | None, made: list[nn.Module] | None = None) -> Revision:
        """`made` gets the module, if this process has had to build one."""

        def make() -> object:
            if self._build is None:
                raise NotFound(
                    f"{self.name!r} has gone, and its build() was not kept, because that refers to large tensors; "
                    "call load_module again, or let build() read its weights itself"
                )
            module = self._build()
            if made is not None:
                made.append(module)
            entries = state_of(module)
            if self._dtype is None:
                return entries
            keys = module.state_dict().keys()
            return converted(self.client, entries, self._dtype, keys, self._keeping.device, timeout or 0)

        return self._get_or_make(make, {}, timeout)

    def has_published(self, revision: Revision) -> bool:
        return revision.is_made

    def forget_a_heavy_build(self) -> None:
        """One that closes over a checkpoint would keep a private copy of the weights as long as the module lives."""
        storages = (tensor.untyped_storage() for tensor in tensors_within(self._build, {}) if is_plain(tensor))
        is_heavy = sum(storage.nbytes() for storage in storages if storage.resizable()) >= _NOTABLE_BYTES
        if is_heavy and not self._keeping.evictable and self._keeping.ttl is None:
            self._build = None


class FileLoader(Loader):
    def __init__(
        self, name: str, client: Client, keeping: Keeping, path: str | os.PathLike[str], dtype: str | None
    ) -> None:
        super().__init__(name, client, keeping)
        self._shown = os.fsdecode(path)
        # The process may change its folder before the next time.
        self._path = self._shown and str(Path(os.path.expanduser(self._shown)).absolute())
        self._dtype = dtype
        self._loaded_paths: set[str] = set()

    def obtain(self, timeout: float | None) -> Revision:
        """A worker that restarts must come up, also if the file has gone or a newer revision was put by hand."""
        while True:
            try:
                return self._load(timeout)
            except AlreadyExists:
                why = f"its weights did not come from {self._shown!r}" + (f" as {self._dtype}" if self._dtype else "")
                if (revision := self._present_if_any(timeout)) is None:
                    # What was in the way has gone.
                    continue
            except (NotFound, PermissionDenied) as error:
                why = str(error)
                if (revision := self._present_if_any(timeout)) is None:
                    raise
            text = f"using what {self.name!r} already holds, although {why}; remove the name to load afresh"
            warnings.warn(text, stacklevel=3)
            return revision

    def _present_if_any(self, timeout: float | None) -> Revision | None:
        try:
            return self.present(timeout)
        except NotFound:
            return None

    def _load(self, timeout: float | None) -> Revision:
        kept, where = self._keeping.retention, self._keeping.placement(timeout)
        found = self.client._load(self.name, self._path, "error", self._dtype, False, kept, None, where, timeout)
        revision = Revision.of(found)
        self._loaded_paths.add(revision.path)
        return revision

    def has_published(self, revision: Revision) -> bool:
        return bool(revision.path) and revision.path in self._loaded_paths

"""What a module keeps of the call that loaded it."""

from __future__ import annotations

import os
import weakref
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, NamedTuple

from tensord._pickling import process_client
from tensord._torch_memory import Opaque
from tensord._weights import MADE_META, Weights

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    import torch
    from torch import nn

    from tensord._client import Client
    from tensord._core import _Sourced, _Where

# Unlike the meta, it does not outlast a patch.
_FINGERPRINT = "module"


class Keeping(NamedTuple):
    """Where and for how long the name is kept, if the loader publishes it."""

    device: torch.device | None
    ttl: float | None
    evictable: bool
    persist: bool

    @property
    def retention(self) -> tuple[float | None, bool, bool]:
        return self.ttl, bool(self.evictable), bool(self.persist)

    def placement(self, timeout: float | None) -> _Where:
        return None, None, self.device, None, timeout or 0


class Revision(NamedTuple):
    """A name's value, and where it came from."""

    value: Any
    # The file that it was loaded from, if any.
    path: str
    # Some loader made it of a module, and nobody has patched it.
    is_made: bool

    @staticmethod
    def of(found: _Sourced) -> Revision:
        """All of it comes from one reply of the daemon, since the name may have changed by the next."""
        value, path, fingerprint = found
        return Revision(value, os.fsdecode(path), fingerprint == _FINGERPRINT.encode())


class Loader(Opaque, ABC):
    """The way to a name, and from its revisions to a module's weights."""

    def __init__(self, name: str, client: Client, keeping: Keeping) -> None:
        self.name = name
        self._keeping = keeping
        self._client = weakref.ref(client)
        self._socket = client._native.socket()

    @property
    def client(self) -> Client:
        """The caller's own while that is open, so that the process needs no second connection."""
        client = self._client()
        return client if client is not None and client._native.socket() else process_client(self._socket)

    @abstractmethod
    def obtain(self, timeout: float | None) -> Revision:
        """Gets the name, and publishes it first if it is missing."""

    @abstractmethod
    def has_published(self, revision: Revision) -> bool:
        """Whether `obtain` gives such a revision, in this process or another."""

    def weights_of(self, revision: Revision, module: nn.Module, timeout: float | None) -> Weights:
        """`timeout` bounds the wait for another process that converts the revision."""
        return Weights(self.name, revision.value)

    def present(self, timeout: float | None) -> Revision:
        """What the name holds now. A `timeout` that is a number is for the room that a revision on a disk needs."""
        return Revision.of(self.client._native.get_present(self.name, timeout or 0))

    def newer_than(self, revision: int, timeout: float | None) -> Revision:
        return Revision.of(self.client._native.get_newer(self.name, timeout, revision))

    def _get_or_make(
        self, make: Callable[[], Any], meta: Mapping[str, str], timeout: float | None, newer_than: int = 0
    ) -> Revision:
        options = (*self._keeping.retention, False, self._keeping.placement(timeout), _FINGERPRINT)
        native = self.client._native
        return Revision.of(native.get_or_put(self.name, make, timeout, newer_than, MADE_META | dict(meta), *options))

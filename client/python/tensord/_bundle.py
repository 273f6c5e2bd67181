"""tensord.Bundle"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from tensord import _core
from tensord._errors import Closed, NotFound
from tensord._torch_bridge import to_torch

if TYPE_CHECKING:
    import torch
    from numpy.typing import NDArray

_KEYS_SHOWN = 4


class Bundle(Mapping[str, _core.Tensor]):
    """An ordered, read-only mapping of tensors: a checkpoint, or the parts of one message."""

    __slots__ = ("__weakref__", "_open")

    def __init__(self, tensors: Mapping[str, Any], meta: Mapping[str, str] | None = None) -> None:
        """Takes tensors and arrays without copying them. `meta` goes with it into files, tickets and pickles."""
        self._open: _core.Bundle | None = _core.Bundle(tensors, meta, 0)

    @property
    def _native(self) -> _core.Bundle:
        if self._open is None:
            raise Closed("the bundle is closed")
        return self._open

    @property
    def meta(self) -> dict[str, str]:
        """The strings that were put with it."""
        return self._native.meta

    @property
    def revision(self) -> int:
        """The revision of the name that it came from, or 0."""
        return self._native.revision

    @property
    def nbytes(self) -> int:
        """The sum of its tensors' sizes, in bytes."""
        return self._native.nbytes

    def numpy(self) -> dict[str, NDArray[Any]]:
        """NumPy arrays of the same bytes."""
        return self._native.numpy()

    def torch(self) -> dict[str, torch.Tensor]:
        """torch tensors of the same bytes. Read-only ones share a copy-on-write mapping, so tied weights stay tied."""
        return dict(zip(self, to_torch(self._native), strict=True))

    def close(self) -> None:
        """Drops this handle. Tensors and arrays taken from it stay valid."""
        self._open = None

    def __getitem__(self, key: str) -> _core.Tensor:
        if key not in self:
            raise NotFound(f"the bundle has no key {key!r}")
        return self._native.tensor(key)

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and self._native.contains(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._native.keys())

    def __len__(self) -> int:
        return len(self._native)

    # Each look-up gives a new handle, so Mapping's comparison would find a bundle unequal to itself.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __enter__(self) -> Bundle:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        if self._open is None:
            return "Bundle(closed)"
        shown = [f"{key!r}: {self[key].dtype}{list(self[key].shape)}" for key in self._open.keys()[:_KEYS_SHOWN]]
        more = [f"... {len(self) - _KEYS_SHOWN} more"] if len(self) > _KEYS_SHOWN else []
        return f"Bundle({{{', '.join(shown + more)}}}, nbytes={self.nbytes}, revision={self.revision})"


def from_native(native: _core.Bundle) -> Bundle:
    bundle = Bundle.__new__(Bundle)
    bundle._open = native
    return bundle

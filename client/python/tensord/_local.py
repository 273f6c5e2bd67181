"""What needs no daemon."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from tensord import _core

if TYPE_CHECKING:
    from collections.abc import Sequence


def wrap(array: Any) -> _core.Tensor:
    """An array's own memory as a tensor, without a copy. It never enters a pool: putting or sharing it copies it."""
    return _core.wrap(array)


def empty(shape: int | Sequence[int], dtype: Any = "float32") -> _core.Tensor:
    """An uninitialised tensor on this process's own heap, which is the kind of memory `mem`."""
    return _core.allocate(shape, dtype, False)


def zeros(shape: int | Sequence[int], dtype: Any = "float32") -> _core.Tensor:
    """A tensor of zeros on this process's own heap."""
    return _core.allocate(shape, dtype, True)


def tensor(array: Any) -> _core.Tensor:
    """A copy of an array on this process's own heap."""
    return _core.wrap(array).clone(memory="mem")


def save(value: Any, path: str | os.PathLike[str]) -> None:
    """Writes a value as `.safetensors` (with its meta) or a tensor as `.npy`. The file appears whole or not at all."""
    _core.save(value, os.fsencode(path))

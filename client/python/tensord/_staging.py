"""Copies torch tensors into one pool buffer, and converts their floats on the way."""

from __future__ import annotations

import math
import sys
from typing import TYPE_CHECKING, Any, NamedTuple

from tensord import _core
from tensord._errors import Error, InvalidArgument
from tensord._foreign import dtype_name

if TYPE_CHECKING:
    from collections.abc import Callable, Container, Hashable, Mapping

# With their sizes. Narrower floats are quantised formats, and are left alone.
FLOATS = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
_ALIGNMENT = 256


def float_name(dtype: Any) -> str | None:
    """Checks a `dtype` argument."""
    name = dtype if dtype is None or isinstance(dtype, str) else dtype_name(dtype)
    if name is not None and name not in FLOATS:
        raise InvalidArgument(f"floats cannot be converted to {name}; use float16, bfloat16, float32 or float64")
    return name


def wrapped(key: str, array: Any) -> _core.Tensor:
    try:
        return _core.wrap(array)
    except Error as error:
        raise type(error)(f"under the key {key!r}: {error}") from None


class Slot(NamedTuple):
    """What a tensor will be. Keys whose slots are equal share their bytes, as tied weights do."""

    shape: tuple[int, ...]
    dtype: str
    item_size: int
    identity: Hashable

    @staticmethod
    def of(tensor: Any, dtype: str | None, identity: Hashable) -> Slot:
        """For a torch tensor, which needs no data."""
        own = dtype_name(tensor.dtype)
        if dtype is not None and own in FLOATS:
            return Slot(tuple(tensor.shape), dtype, FLOATS[dtype], identity)
        return Slot(tuple(tensor.shape), own, tensor.element_size(), identity)


def identity_of(tensor: Any) -> Hashable:
    """Equal for torch tensors of the very same elements."""
    place = tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.stride()
    return place, tensor.dtype, tensor.is_conj(), tensor.is_neg()


class Staging:
    """The buffer is laid out first and then filled, so that not all sources need exist at once.

    In host memory it starts none of torch's parallel kernels, whose threads a forked child would lack.
    """

    def __init__(self, slots: Mapping[str, Slot], allocate: Callable[[int], _core.Tensor]) -> None:
        offsets: dict[Slot, int] = {}
        end = 0
        for slot in slots.values():
            if slot not in offsets:
                offsets[slot] = -(-end // _ALIGNMENT) * _ALIGNMENT
                end = offsets[slot] + math.prod(slot.shape) * slot.item_size
        buffer = allocate(end)
        self._slots = slots
        self._unfilled = set(offsets)
        self._tensors = {
            key: _core.in_buffer_of(buffer, slot.dtype, slot.shape, (), buffer.offset + offsets[slot], number)
            for number, (key, slot) in enumerate(slots.items())
        }

    def fill(self, arrays: Mapping[str, Any], already_wrapped: Mapping[str, _core.Tensor]) -> None:
        targets, sources = [], []
        for key, array in arrays.items():
            if self._slots[key] not in self._unfilled:
                continue
            self._unfilled.remove(self._slots[key])
            target, source = self._tensors[key], already_wrapped.get(key) or wrapped(key, array)
            if (target.memory, source.device) == ("shm", "cpu"):
                targets.append(target)
                sources.append(source if source.is_contiguous else source.clone(memory="mem"))
            else:
                target.copy_from(array.to(getattr(sys.modules["torch"], target.dtype)))
        _core.convert_into(targets, sources)

    def tensors(self) -> dict[str, _core.Tensor]:
        assert not self._unfilled
        return self._tensors


def staged(
    tensors: Mapping[str, Any], dtype: str | None, keys: Container[str], allocate: Callable[[int], _core.Tensor]
) -> dict[str, _core.Tensor]:
    """Copies of tensors that are all at hand, in one new buffer. Only the floats among `keys` are converted."""
    sources = {key: wrapped(key, tensor) for key, tensor in tensors.items()}
    slots = {key: Slot.of(one, dtype if key in keys else None, identity_of(one)) for key, one in tensors.items()}
    staging = Staging(slots, allocate)
    staging.fill(tensors, sources)
    return staging.tensors()

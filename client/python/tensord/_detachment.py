"""Takes a revision's memory out of a module's tensors, and puts it back.

The tensors stay the same objects, with no elements meanwhile. Nothing goes through `load_state_dict`, so a module that
gets the same revision again is exactly as it was.
"""

from __future__ import annotations

import gc
import math
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from tensord._errors import InvalidArgument
from tensord._places import quoted
from tensord._subclasses import leaves_of
from tensord._torch_memory import Opaque, address_of, is_plain, private_copy

if TYPE_CHECKING:
    from collections.abc import Collection, Iterable, Iterator, Mapping

    from tensord._residence import Residence

_ORDINARY = (nn.Parameter, torch.Tensor)
# Among the keys of a layer's hooks, which torch counts up from 0.
_HOOK = -1
# `to` and its like go through `_apply`. They would convert tensors with no elements, and make buffers other objects.
_REFUSED = ("forward", "_apply")


class _Slot(NamedTuple):
    """Where a tensor lay in one of the revision's."""

    tensor: torch.Tensor
    key: str
    offset: int
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype


class _Refusal(Opaque):
    """Stands in for a layer's methods, and comes before its `state_dict`."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, *arguments: object, **keywords: object) -> NoReturn:
        raise InvalidArgument(
            f"the module is detached from {self._name!r}, and has no weights; call tensord.torch.attach() on it first"
        )

    def __reduce__(self) -> NoReturn:
        """A copy could never be attached."""
        self()


def _dense_tensors(tensors: Iterable[torch.Tensor | None]) -> Iterator[torch.Tensor]:
    for tensor in tensors:
        if type(tensor) in _ORDINARY and tensor is not None and tensor.layout is torch.strided:
            yield tensor
        elif tensor is not None:
            yield from filter(is_plain, leaves_of(tensor))


def _registered(layers: list[nn.Module]) -> list[torch.Tensor | None]:
    return [tensor for layer in layers for tensor in (*layer._parameters.values(), *layer._buffers.values())]


class Detachment:
    """Making one detaches the module."""

    def __init__(
        self, name: str, layers: list[nn.Module], residence: Residence, others: Iterable[torch.Tensor | None]
    ) -> None:
        """`others` are tensors that the module had when it was loaded, and may have dropped."""
        self.bundle_revision = residence.bundle.revision
        # By key in the revision, those that this process has written to. They keep their values, and stay private.
        self._written: dict[str, torch.Tensor] = {}
        self._slots: list[_Slot] = []
        # Another revision may lack these buffers, so they too keep their values.
        self._optional: list[_Slot] = []
        self._storages: dict[str, StorageWeakRef] = {}
        self._placeholders: dict[tuple[torch.dtype, torch.device], torch.Tensor] = {}
        self._originals: set[int] = set()
        self._refusal = _Refusal(name)
        # Each layer's attributes, with those that the refusal has taken the place of.
        self._covered: list[tuple[dict[str, Any], dict[str, Any]]] = []

        optional = {
            id(buffer)
            for layer in layers
            for attribute, buffer in layer._buffers.items()
            if attribute in layer._non_persistent_buffers_set or attribute == "num_batches_tracked"
        }
        may_be_written = residence.may_be_written()
        copies = []
        for tensor in _dense_tensors({id(one): one for one in (*_registered(layers), *others)}.values()):
            storage = tensor.untyped_storage()
            if (found := residence.storages.get(storage.data_ptr())) is None:
                continue
            slot = _Slot(tensor, found[0], int(tensor.storage_offset()), tensor.shape, tensor.stride(), tensor.dtype)
            self._storages[slot.key] = StorageWeakRef(storage)
            if may_be_written and residence.is_written(tensor):
                self._written[slot.key] = tensor
                copies.append((tensor, private_copy(tensor)))
            elif id(tensor) in optional:
                self._optional.append(slot)
                copies.append((tensor, private_copy(tensor)))
            else:
                self._slots.append(slot)
        # Up to here the module is unchanged, in case there is no memory for the copies.
        for tensor, copy in copies:
            tensor.data = copy
        self.empty(layers)

    def empty(self, layers: list[nn.Module]) -> None:
        nothing: dict[tuple[torch.dtype, torch.device], torch.Tensor] = {}
        for tensor, *_ in self._slots:
            if (kind := (tensor.dtype, tensor.device)) not in nothing:
                nothing[kind] = tensor.new_empty(0)
            tensor.data = nothing[kind]
        self._allow_running()
        refusals = dict.fromkeys(_REFUSED, self._refusal)
        for attributes in map(vars, layers):
            self._covered.append((attributes, {name: attributes[name] for name in _REFUSED if name in attributes}))
            attributes.update(refusals)
            attributes["_state_dict_pre_hooks"][_HOOK] = self._refusal

    def still_held(self) -> list[str]:
        """The keys of the revision's tensors that something else has a view of. It tells them once."""
        if not all(storage.expired() for storage in self._storages.values()):
            gc.collect()
        storages, self._storages = self._storages, {}
        return [key for key, storage in storages.items() if not storage.expired()]

    def restore(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Ends it, with a new mapping of the same revision."""
        unchanged = (slot for slot in self._optional if slot.tensor.shape == slot.shape and slot.tensor.is_cpu)
        for tensor, key, offset, shape, strides, dtype in (*self._slots, *unchanged):
            data = tensors[key]
            if (data.storage_offset(), data.shape, data.stride(), data.dtype) != (offset, shape, strides, dtype):
                data = data.new_empty(0, dtype=dtype).set_(data.untyped_storage(), offset, shape, strides)
            tensor.data = data
        self._allow_running()

    def fill_with_placeholders(self, originals: Iterable[torch.Tensor | None]) -> set[int]:
        """So that another revision can be loaded. Each shows one element in its old shape. Returns their addresses."""
        self._originals = set(map(id, _dense_tensors(originals)))
        for tensor, _, _, shape, *_ in self._slots:
            if (kind := (tensor.dtype, tensor.device)) not in self._placeholders:
                value = math.nan if tensor.is_floating_point() and tensor.element_size() > 1 else 0
                self._placeholders[kind] = torch.full((), value, dtype=tensor.dtype, device=tensor.device)
            tensor.data = self._placeholders[kind].expand(shape)
        self._allow_running()
        return set(map(address_of, self._placeholders.values()))

    def edited(self, adapted: Collection[int]) -> list[str]:
        """The frozen parameters that had been written to, but for those whose ids are among the `adapted`."""
        parameters = ((key, one) for key, one in self._written.items() if isinstance(one, nn.Parameter))
        return [key for key, one in parameters if not (one.requires_grad or id(one) in adapted)]

    def require_filled(self, revision: str, layers: list[nn.Module]) -> None:
        """That loading has replaced all placeholders, but for those of the originals that the layers have dropped."""
        addresses = set(map(address_of, self._placeholders.values()))
        dropped = self._originals - set(map(id, _dense_tensors(_registered(layers))))
        left = (slot for slot in self._slots if address_of(slot.tensor) in addresses)
        if keys := [slot.key for slot in left if id(slot.tensor) not in dropped]:
            raise InvalidArgument(
                f"{revision} gives no values to tensors that were made of {quoted(keys)}, and the module has let go "
                "of the old ones; load the module again"
            )

    def _allow_running(self) -> None:
        for attributes, covered in self._covered:
            del attributes["_state_dict_pre_hooks"][_HOOK]
            for name in _REFUSED:
                del attributes[name]
            attributes.update(covered)
        self._covered = []

"""Takes a revision's memory out of a module's tensors, and puts it back.

The tensors stay the same objects, with no elements meanwhile. Nothing goes through `load_state_dict`, so a module that
gets the same revision again is exactly as it was.
"""

from __future__ import annotations

import gc
import math
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import nn

from tensord._errors import InvalidArgument
from tensord._places import quoted
from tensord._subclasses import inner_tensors, is_wrapper
from tensord._torch_memory import Opaque, address_of, is_plain, private_copy

if TYPE_CHECKING:
    from collections.abc import Collection, Iterable, Mapping

    from tensord._residence import Residence

_ORDINARY = (nn.Parameter, torch.Tensor)
# Among the keys of a layer's hooks, which torch counts up from 0.
_HOOK = -1
# `to` and its like go through `_apply`. They would convert tensors with no elements, and make buffers other objects.
_REFUSED = ("forward", "_apply")


# A tensor's offset in its storage, its shape, its strides and its dtype.
_Form = tuple[int, torch.Size, tuple[int, ...], torch.dtype]
# A tensor, the key of the revision's in whose storage it lay, and how. A class would take too long for each weight.
_Slot = tuple[torch.Tensor, str, _Form]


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


def _dense_tensors(tensors: Iterable[torch.Tensor | None]) -> list[torch.Tensor]:
    dense = []
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) in _ORDINARY and tensor.layout is torch.strided:
            dense.append(tensor)
        elif is_wrapper(tensor):
            dense += _dense_tensors(inner_tensors(tensor))
        elif is_plain(tensor):
            dense.append(tensor)
    return dense


def _registered(layers: list[nn.Module]) -> list[torch.Tensor | None]:
    tensors: list[torch.Tensor | None] = []
    for layer in layers:
        if parameters := layer._parameters:
            tensors += parameters.values()
        if buffers := layer._buffers:
            tensors += buffers.values()
    return tensors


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
        self._exports = residence.exports
        self._storages = storages = residence.storages
        self._placeholders: dict[tuple[torch.dtype, torch.device], torch.Tensor] = {}
        self._originals: set[int] = set()
        self._refusal = _Refusal(name)
        # Each layer's attributes.
        self._covered: list[dict[str, Any]] = []
        # The same for the few that had some of their own in the refusal's place, with those.
        self._displaced: list[tuple[dict[str, Any], dict[str, Any]]] = []

        optional = {
            id(buffer)
            for layer in layers
            if layer._buffers
            for attribute, buffer in layer._buffers.items()
            if attribute in layer._non_persistent_buffers_set or attribute == "num_batches_tracked"
        }
        may_be_written = residence.may_be_written()
        copies = []
        tensors = [*_registered(layers), *others]
        for tensor in _dense_tensors(dict(zip(map(id, tensors), tensors, strict=True)).values()):
            offset: Any = tensor.storage_offset()
            # Asking for the storage takes ten times as long. A tensor with no elements does not tell its address.
            address = (not offset and tensor.data_ptr()) or tensor.untyped_storage().data_ptr()
            if (found := storages.get(address)) is None:
                continue
            slot = tensor, found[0], (offset, tensor.shape, tensor.stride(), tensor.dtype)
            if may_be_written and residence.is_written(tensor):
                self._written[found[0]] = tensor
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
        for tensor, _, (_, _, _, dtype) in self._slots:
            if (kind := (dtype, tensor.device)) not in nothing:
                nothing[kind] = tensor.new_empty(0)
            tensor.data = nothing[kind]
        self._allow_running()
        refusal = self._refusal
        refusals = dict.fromkeys(_REFUSED, refusal)
        for attributes in map(vars, layers):
            if not attributes.keys().isdisjoint(_REFUSED):
                own = {name: attributes[name] for name in _REFUSED if name in attributes}
                self._displaced.append((attributes, own))
            self._covered.append(attributes)
            attributes |= refusals
            attributes["_state_dict_pre_hooks"][_HOOK] = refusal

    def still_held(self) -> list[str]:
        """The keys of the revision's tensors that the module had, and that something else has a view of."""
        if self._held():
            gc.collect()
        return self._held()

    def _held(self) -> list[str]:
        if not (living := {self._storages[address][0] for address in self._exports.living_addresses()}):
            return []
        keys = (*(key for _, key, _ in (*self._slots, *self._optional)), *self._written)
        return [key for key in dict.fromkeys(keys) if key in living]

    def restore(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Ends it, with a new mapping of the same revision."""
        unchanged = [slot for slot in self._optional if slot[0].shape == slot[2][1] and slot[0].is_cpu]
        for tensor, key, form in self._slots + unchanged:
            data = tensors[key]
            if (data.storage_offset(), data.shape, data.stride(), data.dtype) != form:
                offset, shape, strides, dtype = form
                data = data.new_empty(0, dtype=dtype).set_(data.untyped_storage(), offset, shape, strides)
            tensor.data = data
        self._allow_running()

    def fill_with_placeholders(self, originals: Iterable[torch.Tensor | None]) -> set[int]:
        """So that another revision can be loaded. Each shows one element in its old shape. Returns their addresses."""
        self._originals = set(map(id, _dense_tensors(originals)))
        for tensor, _, (_, shape, _, _) in self._slots:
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
        left = ((tensor, key) for tensor, key, _ in self._slots if address_of(tensor) in addresses)
        if keys := [key for tensor, key in left if id(tensor) not in dropped]:
            raise InvalidArgument(
                f"{revision} gives no values to tensors that were made of {quoted(keys)}, and the module has let go "
                "of the old ones; load the module again"
            )

    def _allow_running(self) -> None:
        for attributes in self._covered:
            del attributes["_state_dict_pre_hooks"][_HOOK]
            for name in _REFUSED:
                del attributes[name]
        for attributes, own in self._displaced:
            attributes |= own
        self._covered, self._displaced = [], []

"""A torch module's state as a bundle, and back."""

from __future__ import annotations

import contextlib
import io
import re
from typing import TYPE_CHECKING, Any

import torch

from tensord import _core
from tensord._bundle import Bundle
from tensord._errors import InvalidArgument, Unsupported
from tensord._places import filled, places_of, quoted
from tensord._staging import FLOATS, staged
from tensord._subclasses import Descriptions, is_wrapper
from tensord._torch_bridge import to_torch
from tensord._torch_memory import address_of, extent_of, is_plain

if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

    from torch import nn

    from tensord._client import Client

    # From a module's key to the keys that a checkpoint may have for it, best first.
    Spellings = Callable[[str], Sequence[str]]

# The meta of a revision that `state_of` made, with the number of its format.
_MADE = "torch.module"
MADE_META = {_MADE: "2"}
CONVERTED_FROM = "transformers.converted_from"
_LOADERS_META = (_MADE, CONVERTED_FROM, "transformers.origin", "transformers.versions", "transformers.config")
# Ends the key of an entry that is no dense tensor, and is stored as the bytes of torch.save. No bytes mean that it
# could not be.
_SERIALIZED = "@torch.save"


def has_no_format(meta: Mapping[str, str]) -> bool:
    """As with all that release 0.1.0 published."""
    return _MADE not in meta


def state_of(module: nn.Module, *, whole: bool = False) -> dict[str, torch.Tensor]:
    """Its state dict and its other buffers, as tensors that can be put."""
    places = filled(places_of(module))
    state = dict(module.state_dict())
    saved = {address_of(value) for value in state.values() if is_plain(value)}
    for place, tensor in places:
        # What a hook has only renamed, its counterpart will name back.
        if is_plain(tensor) and not (place.is_persistent and place.is_intercepted and address_of(tensor) in saved):
            state.setdefault(place.key, tensor)

    device = next((tensor.device for _, tensor in places if not tensor.is_meta), None)
    registered = {place.key for place, _ in places}
    return {
        key: tensor if key in registered or tensor.is_meta else tensor.to(device)
        for key, tensor in entries_of(state, whole=whole).items()
    }


def entries_of(state: Mapping[str, Any], *, whole: bool) -> dict[str, torch.Tensor]:
    """A state dict as dense tensors. What cannot travel raises Unsupported if `whole`, and is otherwise left out."""
    descriptions = Descriptions()
    entries = {}
    for key, value in state.items():
        if is_plain(value):
            entries[key] = value
            continue
        with contextlib.suppress(*() if whole else (Unsupported,)):
            if is_wrapper(value) and all(map(is_plain, (parts := descriptions.flattened(key, value)).values())):
                entries |= parts
                continue
        entries[key + _SERIALIZED] = data = _serialized(value)
        if whole and not data.numel():
            raise Unsupported(
                f"{key!r} is a {type(value).__name__}, which torch.load does not read with weights_only=True; "
                "make it a tensor, or allow its class with torch.serialization.add_safe_globals"
            )
    return entries


def converted(
    client: Client, entries: dict[str, torch.Tensor], dtype: str, keys: Collection[str], device: object, timeout: float
) -> Mapping[str, Any]:
    """The entries with the floats among `keys` converted. They lie in a pool, by default one of their own device."""
    place = device or next((tensor.device for tensor in entries.values()), None)
    return staged(entries, dtype, keys, lambda size: client.empty(size, "uint8", device=place, timeout=timeout))


def _serialized(value: object) -> torch.Tensor:
    stream = io.BytesIO()
    try:
        torch.save(value, stream)
        stream.seek(0)
        torch.load(stream, weights_only=True)
    except Exception:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return torch.frombuffer(stream.getbuffer(), dtype=torch.uint8)


def as_they_are(key: str) -> Sequence[str]:
    """But for torch.compile's part of a key, which `publish` leaves out."""
    return key, key.replace("_orig_mod.", "")


class Weights:
    """One revision of a name, as torch tensors: on a GPU, or in one copy-on-write mapping."""

    def __init__(self, name: str, value: object, revision: int | None = None) -> None:
        """`revision` is the name's, if `value` was converted from that."""
        if not isinstance(value, Bundle):
            raise InvalidArgument(
                f"the name {name!r} holds one tensor, and a module needs a dict of them; "
                "put a state dict there, or choose another name"
            )
        self.name = name
        self.bundle = value
        self.revision = revision or value.revision
        keys, meta = value._native.keys(), value.meta
        self.device = torch.device(value[keys[0]].device if keys else "cpu")
        self.is_from_a_module = _MADE in meta
        self.meta = {key: text for key, text in meta.items() if key not in _LOADERS_META}
        self.exports = _core.Exports()
        self.tensors = dict(zip(keys, to_torch(value._native, self.exports), strict=True))
        self.address_by_key = dict(zip(keys, self.exports.addresses(), strict=True))
        # By address, a storage's key and size. Of those that begin at one address, the longest counts.
        self.storages = self.exports.storages(keys)
        self.addresses = set(self.storages)

    def __str__(self) -> str:
        return f"revision {self.revision} of {self.name!r}"

    def require_on(self, device: torch.device | None) -> None:
        if device not in (None, self.device):
            raise InvalidArgument(f"{self} is on {self.device}, not on {device}; give each device a name of its own")

    def require_floats(self, dtype: str | None, module: nn.Module) -> None:
        """That the module's parameters come in the dtype, if one was asked for."""
        keys = [key for key, _ in module.named_parameters() if key in self.bundle] if dtype else []
        if others := [key for key in keys if self.bundle[key].dtype in FLOATS.keys() - {dtype}]:
            raise InvalidArgument(
                f"{self} has {quoted(others)} as {self.bundle[others[0]].dtype}, not as {dtype}; "
                "give each dtype a name of its own, or remove the name so that it is made afresh"
            )

    def state(self, keys: Iterable[str], spellings: Spellings) -> dict[str, Any]:
        """All that it has, and under `keys` where it spells those otherwise."""
        state: dict[str, Any] = {}
        for key, tensor in self.tensors.items():
            if not key.endswith(_SERIALIZED):
                state[key] = tensor.detach()
            elif tensor.numel():
                stream = io.BytesIO(tensor.cpu().numpy().data)
                state[key.removesuffix(_SERIALIZED)] = torch.load(stream, weights_only=True)
        try:
            Descriptions().rebuild_in(state)
        except InvalidArgument as error:
            raise InvalidArgument(f"{self} cannot be used: {error}") from error
        found = {key: next((one for one in spellings(key) if one in state), None) for key in keys}
        renamed = {key: state[spelled] for key, spelled in found.items() if spelled is not None}
        taken = set(found.values())
        return {key: value for key, value in state.items() if key not in taken} | renamed

    def left_out(self) -> list[str]:
        """The keys whose values the module that it was made of could not publish."""
        empty = (key for key, tensor in self.tensors.items() if not tensor.numel())
        return [key.removesuffix(_SERIALIZED) for key in empty if key.endswith(_SERIALIZED)]

    def keys_by_extent(self) -> dict[object, str]:
        return {extent_of(tensor): key for key, tensor in self.tensors.items() if tensor.numel()}

    def unwritten_addresses(self) -> set[int]:
        return self.addresses - {address_of(tensor) for tensor in self.tensors.values() if tensor._version}


def device_of(device: object) -> torch.device | None:
    """With the GPU's number filled in."""
    if device is None:
        return None
    name = f"cuda:{device}" if isinstance(device, int) else str(device)
    if not re.fullmatch(r"cpu|cuda(:\d{1,2})?", name):
        raise InvalidArgument(f"unknown device {device!r}; use 'cpu', 'cuda' or 'cuda:N'")
    if name != "cpu" and not torch.cuda.is_available():
        raise Unsupported(f"the device {name!r} needs a GPU that torch can use, and torch.cuda.is_available() is false")
    return torch.device("cuda", torch.cuda.current_device()) if name == "cuda" else torch.device(name)

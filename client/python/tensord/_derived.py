"""State that a running torch module may have derived from its weights, and that loading others would leave stale."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from tensord._errors import InvalidArgument
from tensord._places import joined, layers_of, quoted
from tensord._torch_memory import address_of, tensors_within

if TYPE_CHECKING:
    from collections.abc import Collection, Iterator

# Enough for a helper object with a dict of tuples. Further off lie trainers and their optimizers.
_CACHE_DEPTH = 4
_PLAIN_DATA = (str, int, float, type(None))
_TORCHS_OWN = frozenset(vars(nn.Module()))


def _merged(layer: nn.Module) -> object:
    # torch's __getattr__ takes long to say no.
    is_own = type(layer).__getattr__ is not nn.Module.__getattr__ or hasattr(type(layer), "merged")
    return getattr(layer, "merged", None) if is_own else vars(layer).get("merged")


def _is_merged(layer: nn.Module) -> bool:
    """As PEFT and loralib say that an adapter has been added to its base weight."""
    return _merged(layer) is True


def adapted_parameters(outermost: nn.Module) -> set[int]:
    """The ids of those that an adapter can be merged into."""
    layers = (layer for layer in layers_of(outermost) if isinstance(_merged(layer), bool))
    return {id(parameter) for layer in layers for parameter in layer.parameters()}


def _loose_values(layer: nn.Module) -> dict[str, Any]:
    """The layer's attributes and buffers that are not in its state dict, and could lead to a tensor."""
    values = vars(layer)
    if layer._non_persistent_buffers_set:
        values = {
            name: one for name, one in layer._buffers.items() if name in layer._non_persistent_buffers_set
        } | values
    loose = {name: one for name, one in values.items() if name not in _TORCHS_OWN and not isinstance(one, _PLAIN_DATA)}
    # Pruning and the older weight and spectral norms compute a weight again before each call.
    for hook in layer._forward_pre_hooks.values() if loose else ():
        for field in ("name", "_tensor_name"):
            loose.pop(str(getattr(hook, field, "")), None)
    return loose


class _Loose(NamedTuple):
    key: str
    layer: nn.Module
    attribute: str
    tensor: torch.Tensor


def _loose_tensors(outermost: nn.Module) -> Iterator[_Loose]:
    """Masks and indices do not come from weights, nor does anything in a layer that has none."""
    layers = dict(outermost.named_modules())
    seen: dict[int, Any] = {id(one): one for one in layers.values()}
    for layer in layers.values():
        for table in (layer._parameters, layer._buffers):
            for name, tensor in table.items():
                if name not in layer._non_persistent_buffers_set:
                    seen[id(tensor)] = tensor
    for path, layer in layers.items():
        if not (values := _loose_values(layer)) or next(layer.parameters(), None) is None:
            continue
        for attribute, value in values.items():
            for tensor in tensors_within(value, seen, _CACHE_DEPTH):
                if not isinstance(tensor, nn.Parameter) and (tensor.is_floating_point() or tensor.is_complex()):
                    yield _Loose(joined(path, attribute), layer, attribute, tensor)


def _version(tensor: torch.Tensor) -> tuple[int, int]:
    return 0 if tensor.is_inference() else tensor._version, address_of(tensor)


class _Cache(NamedTuple):
    loose: _Loose
    # None for memory of the old revision, whose version and address change although nobody renews it.
    version: tuple[int, int] | None
    # Other tensors may as well be outputs that the layer has kept, or settings.
    is_surely_derived: bool

    def is_unchanged(self, layers: dict[int, Any]) -> bool:
        _, layer, attribute, tensor = self.loose
        present = tensors_within(getattr(layer, attribute, None), dict(layers), _CACHE_DEPTH)
        return any(one is tensor for one in present) and self.version in (None, _version(tensor))


class Caches:
    """Tensors that layers have gained or changed since they were loaded. A worker that starts now has none of them."""

    def __init__(self, caches: list[_Cache], layers: list[nn.Module]) -> None:
        self._caches = caches
        self._layers = {id(layer): layer for layer in layers}
        self.stale: list[_Loose] = []

    def __len__(self) -> int:
        return len(self._caches)

    def review(self, name: str) -> list[str]:
        """After loading, refuses or gives a warning of those that no hook has renewed."""
        stale = [cache for cache in self._caches if cache.is_unchanged(self._layers)]
        self.stale = [cache.loose for cache in stale]
        cure = "set it to None before the update, or clear or renew it in a load_state_dict hook"
        if derived := dict.fromkeys(cache.loose.key for cache in stale if cache.is_surely_derived):
            raise InvalidArgument(
                f"{quoted(derived)} cannot follow {name!r}: it was filled after loading, perhaps from the weights, "
                f"and loading leaves it as it is; {cure}"
            )
        if not stale:
            return []
        keys = quoted(dict.fromkeys(loose.key for loose in self.stale))
        return [f"{keys} was set after {name!r} was loaded, and is stale if it came from the weights; {cure}"]


class Derived:
    """Remembers what each layer had when it was loaded."""

    def __init__(self, module: nn.Module) -> None:
        self._merged = WeakIdKeyDictionary({layer: True for layer in module.modules() if _is_merged(layer)})
        # By layer, the buffers that began as None.
        self._unfilled = WeakIdKeyDictionary()
        for layer in module.modules():
            self._unfilled[layer] = {name for name, value in layer._buffers.items() if value is None}
        self.note(module)

    def note(self, outermost: nn.Module, stale: Collection[_Loose] = ()) -> None:
        """Takes all but the `stale` to be what loading has left."""
        self._versions = WeakIdKeyDictionary()
        for loose in _loose_tensors(outermost):
            self._versions[loose.tensor] = _version(loose.tensor)
        for loose in stale:
            self._versions.pop(loose.tensor, None)

    @contextlib.contextmanager
    def moving(self) -> Iterator[None]:
        """For a block that gives tensors other memory, with the same values."""
        unchanged = [tensor for tensor, version in self._versions.items() if version == _version(tensor)]
        try:
            yield
        finally:
            for tensor in unchanged:
                self._versions[tensor] = _version(tensor)

    def require_same_merges(self, outermost: nn.Module, name: str) -> None:
        merged = {id(layer) for layer in self._merged}
        changed = {id(layer) for layer in layers_of(outermost) if _is_merged(layer) != (id(layer) in merged)}
        if changed:
            paths = [path for path, layer in outermost.named_modules() if id(layer) in changed]
            raise InvalidArgument(
                f"{quoted(paths)} cannot follow {name!r}: an adapter has been merged into the weights, or out of "
                "them, since they were loaded; undo that, as with unmerge_adapter(), then update and do it again"
            )

    def caches(self, outermost: nn.Module, shared: Collection[int]) -> Caches:
        """`shared` has the addresses of the revision that the module has now."""
        changed = [
            loose
            for loose in _loose_tensors(outermost)
            if loose.layer in self._unfilled and self._versions.get(loose.tensor) != _version(loose.tensor)
        ]
        if not changed:
            return Caches([], [])
        weights = {address for one in outermost.parameters() if (address := address_of(one)) in shared}
        caches = []
        for loose in changed:
            _, layer, attribute, tensor = loose
            is_surely_derived = attribute in self._unfilled[layer] or address_of(tensor) in weights
            caches.append(_Cache(loose, None if address_of(tensor) in shared else _version(tensor), is_surely_derived))
        return Caches(caches, layers_of(outermost))

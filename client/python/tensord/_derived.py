"""State that a running torch module may have derived from its weights, and that loading others would leave stale."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from tensord._errors import InvalidArgument
from tensord._places import joined, quoted
from tensord._torch_memory import address_of

if TYPE_CHECKING:
    from collections.abc import Collection, Iterator


def _is_merged(layer: nn.Module) -> bool:
    """As PEFT and loralib say that an adapter has been added to its base weight."""
    return getattr(layer, "merged", False) is True


def _loose_tensors(layer: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """The layer's own that are not in its state dict."""
    buffers = [(name, value) for name, value in layer._buffers.items() if name in layer._non_persistent_buffers_set]
    for name, value in (*buffers, *vars(layer).items()):
        if isinstance(value, torch.Tensor) and not isinstance(value, nn.Parameter):
            yield name, value


def _version(tensor: torch.Tensor) -> tuple[int, int]:
    return 0 if tensor.is_inference() else tensor._version, address_of(tensor)


class _Cache(NamedTuple):
    key: str
    layer: nn.Module
    attribute: str
    tensor: torch.Tensor
    # None for a view of a weight, whose version rises with that weight's.
    version: tuple[int, int] | None

    def is_unchanged(self) -> bool:
        return getattr(self.layer, self.attribute, None) is self.tensor and self.version in (
            None,
            _version(self.tensor),
        )


class Caches(list[_Cache]):
    """Tensors that layers have gained since they were first loaded. A worker that starts now has none of them."""

    def review(self, name: str) -> list[str]:
        """After loading, refuses the buffers that no hook has renewed, and gives a warning of such attributes."""
        stale = [cache for cache in self if cache.is_unchanged()]
        cure = "set it to None before the update, or clear or renew it in a load_state_dict hook"
        if buffers := [cache.key for cache in stale if cache.attribute in cache.layer._buffers]:
            raise InvalidArgument(
                f"{quoted(buffers)} cannot follow {name!r}: it was filled after loading, perhaps from the weights, "
                f"and loading leaves it as it is; {cure}"
            )
        if not stale:
            return []
        keys = quoted(cache.key for cache in stale)
        return [f"{keys} was set after {name!r} was loaded, and is stale if it came from the weights; {cure}"]


class Derived:
    """Remembers what each layer had when it was first loaded."""

    def __init__(self, module: nn.Module) -> None:
        self._merged = WeakIdKeyDictionary({layer: True for layer in module.modules() if _is_merged(layer)})
        self._loose = WeakIdKeyDictionary()
        for layer in module.modules():
            self._loose[layer] = {name for name, _ in _loose_tensors(layer)}

    def require_same_merges(self, outermost: nn.Module, name: str) -> None:
        if paths := [path for path, layer in outermost.named_modules() if _is_merged(layer) != (layer in self._merged)]:
            raise InvalidArgument(
                f"{quoted(paths)} cannot follow {name!r}: an adapter has been merged into the weights, or out of "
                "them, since they were loaded; undo that, as with unmerge_adapter(), then update and do it again"
            )

    def caches(self, module: nn.Module, ignored: Collection[str], shared: Collection[int]) -> Caches:
        """Masks and indices do not come from weights, nor does anything in a layer that has none."""
        return Caches(
            _Cache(
                joined(path, attribute),
                layer,
                attribute,
                tensor,
                None if address_of(tensor) in shared else _version(tensor),
            )
            for path, layer in module.named_modules()
            if layer in self._loose
            for attribute, tensor in _loose_tensors(layer)
            if attribute not in self._loose[layer]
            and joined(path, attribute) not in ignored
            and (tensor.is_floating_point() or tensor.is_complex())
            and next(layer.parameters(), None) is not None
        )

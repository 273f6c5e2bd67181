"""Where a torch module keeps its parameters and buffers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import nn

from tensord._errors import InvalidArgument

if TYPE_CHECKING:
    from collections.abc import Iterable

    import torch

_KEYS_SHOWN = 8


@dataclass(eq=False, slots=True)
class Place:
    """One key of a module."""

    key: str
    layer: nn.Module
    attribute: str
    # The module's own code gets the state first, and may rename, reshape or convert what it has for this key.
    is_intercepted: bool

    @property
    def tensor(self) -> torch.Tensor | None:
        layer, name = self.layer, self.attribute
        if name in layer._parameters:
            return layer._parameters[name]
        return layer._buffers[name] if name in layer._buffers else None  # noqa: SIM401 (TorchScript's has no get)

    @property
    def is_persistent(self) -> bool:
        return self.attribute not in self.layer._non_persistent_buffers_set

    @property
    def is_required(self) -> bool:
        # load_state_dict also lets a checkpoint lack the batch counter.
        return self.is_persistent and self.attribute != "num_batches_tracked"


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def listed(items: Iterable[str]) -> str:
    items = list(items)
    more = f" and {len(items) - _KEYS_SHOWN} more" if len(items) > _KEYS_SHOWN else ""
    return ", ".join(items[:_KEYS_SHOWN]) + more


def quoted(keys: Iterable[str]) -> str:
    return listed(map(repr, keys))


def _overrides(layer: nn.Module, method: str) -> bool:
    """torch.nn's own overrides, as in BatchNorm, change no tensor that is there."""
    function = getattr(layer, method)
    if getattr(function, "__func__", None) is getattr(nn.Module, method):
        return False
    return not str(getattr(function, "__module__", "")).startswith("torch.nn.modules.")


def _intercepts(layer: nn.Module) -> bool:
    return bool(layer._load_state_dict_pre_hooks) or _overrides(layer, "_load_from_state_dict")


def layers_of(module: nn.Module) -> list[nn.Module]:
    """Those of `modules()`, which takes several times as long, in another order."""
    layers, seen = [module], {id(module)}
    for layer in layers:
        for child in layer._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                layers.append(child)
    return layers


def runs_code_on_load(module: nn.Module) -> bool:
    return _overrides(module, "load_state_dict") or any(
        _intercepts(layer) or layer._load_state_dict_post_hooks or _overrides(layer, "set_extra_state")
        for layer in layers_of(module)
    )


def places_of(module: nn.Module, *, lazy: bool = False) -> list[Place]:
    """With those that hold None. Lazy tensors are refused unless `lazy`."""
    places: list[Place] = []
    _add_places(places, module, "", _overrides(module, "load_state_dict"))
    for place, tensor in () if lazy else filled(places):
        if type(tensor) is not nn.Parameter and nn.parameter.is_lazy(tensor):
            raise InvalidArgument(f"{place.key!r} is lazy and has no shape yet; run the module once inside build()")
    return places


def _add_places(places: list[Place], layer: nn.Module, prefix: str, is_intercepted: bool) -> None:
    is_intercepted = is_intercepted or _intercepts(layer)
    for attribute, _ in (*layer._parameters.items(), *layer._buffers.items()):
        places.append(Place(prefix + attribute, layer, attribute, is_intercepted))
    for name, child in layer._modules.items():
        if child is not None:
            _add_places(places, child, f"{prefix}{name}.", is_intercepted)


def filled(places: Iterable[Place]) -> list[tuple[Place, torch.Tensor]]:
    return [(place, tensor) for place in places if (tensor := place.tensor) is not None]

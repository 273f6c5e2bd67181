"""A torch module's layers and tensors as they were when it was loaded. Adapters change their keys afterwards."""

from __future__ import annotations

import contextlib
import functools
import weakref
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from tensord._places import joined, layers_of
from tensord._torch_memory import REGISTRIES

if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator


@dataclass
class Changes:
    """What has been done to a module since, by the keys that it had."""

    # Something that was made of these, such as a quantized layer, has taken their place.
    converted: list[str] = field(default_factory=list)
    # A new layer that is being trained has.
    superseded: list[str] = field(default_factory=list)
    # Buffers that are other objects now, or new.
    reassigned: list[str] = field(default_factory=list)


class Layout:
    """One layer with those below it. It keeps no layer alive."""

    def __init__(self, layer: nn.Module, path: str, state_keys: Iterable[str]) -> None:
        self._layer = weakref.ref(layer)
        self._path = path
        self._tensors = {name: dict(getattr(layer, name).items()) for name in ("_parameters", "_buffers")}
        self._not_persistent = set(layer._non_persistent_buffers_set)
        prefix = joined(path, "")
        self._keys = [key for key in state_keys if key.startswith(prefix)]
        self._children = {
            name: None if child is None else Layout(child, joined(path, name), self._keys)
            for name, child in layer._modules.items()
        }

    @contextlib.contextmanager
    def restored(self, outermost: nn.Module) -> Iterator[Changes]:
        """Gives the layers their old children and tensors for a while. `outermost` has all that is still in use."""
        with contextlib.ExitStack() as stack:
            view = _View(outermost, {id(layer) for layer in self._living()}, stack)
            self._restore(view, None)
            view.apply()
            yield view.changes

    @functools.cached_property
    def tensors(self) -> list[torch.Tensor | None]:
        """All that it has noted."""
        return [one for one in self._living() if not isinstance(one, nn.Module)]

    def _living(self) -> Iterator[Any]:
        if (layer := self._layer()) is not None:
            yield layer
        for tensors in self._tensors.values():
            yield from tensors.values()
        for child in self._children.values():
            if child is not None:
                yield from child._living()

    def _restore(self, view: _View, successor: nn.Module | None) -> nn.Module:
        """`successor` is what stands where this layer stood."""
        layer = self._layer()
        is_gone = layer is None or id(layer) not in view.in_use
        if layer is None or is_gone:
            layer = nn.Module()
            layer._non_persistent_buffers_set = self._not_persistent

        moved = set()
        for registry, tensors in self._tensors.items():
            present, wanted = getattr(layer, registry), {}
            for name, tensor in tensors.items():
                key = joined(self._path, name)
                if name in present:
                    wanted[name] = present[name]
                    if present[name] is not tensor:
                        view.changes.reassigned.append(key)
                elif tensor is not None:
                    if view.can_follow(tensor):
                        wanted[name] = tensor
                    # A tied tensor is still in use when this key has become something else.
                    if name in wanted and _holds(successor if is_gone else layer, tensor):
                        moved.add(key)
                    elif not is_gone and getattr(layer, name, None) is not None:
                        view.changes.converted.append(key)
            for name, tensor in present.items():
                # Loading passes these by anyway, and a hook may renew them.
                if name not in tensors and name in layer._non_persistent_buffers_set:
                    wanted[name] = tensor
                    view.changes.reassigned.append(joined(self._path, name))
            view.plan(layer, registry, wanted)

        if is_gone and successor is not None:
            below = tuple(joined(joined(self._path, name), "") for name in self._children)
            lost = [key for key in self._keys if key not in moved and not key.startswith(below)]
            view.note_replaced(lost, successor)
        children = {}
        for name, child in self._children.items():
            if is_gone:
                standing = None if successor is None else dict(successor._modules.items()).get(name, successor)
            else:
                standing = dict(layer._modules.items()).get(name)
            children[name] = None if child is None else child._restore(view, standing)
        view.plan(layer, "_modules", children)
        return layer


class _View:
    """The edits that show a module as it was."""

    def __init__(self, outermost: nn.Module, originals: set[int], stack: contextlib.ExitStack) -> None:
        self.changes = Changes()
        layers = layers_of(outermost)
        tensors = (one for layer in layers for _, one in (*layer._parameters.items(), *layer._buffers.items()))
        self.in_use = {id(one) for one in (*layers, *tensors) if one is not None}
        self._originals = originals
        self._stack = stack
        self._edits: dict[int, tuple[nn.Module, dict[str, dict[str, Any]]]] = {}
        # A parametrization with an inverse has made something else of the tensor, or keeps state about it.
        self._inverted = {
            id(tensor)
            for layer in layers
            if isinstance(layer, ParametrizationList) and any(hasattr(step, "right_inverse") for step in layer)
            for tensor in (*layer.parameters(recurse=False), *layer.buffers(recurse=False))
        }

    def can_follow(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor that has moved to another key can be given the value of its old one."""
        return id(tensor) in self.in_use and id(tensor) not in self._inverted

    def note_replaced(self, keys: list[str], successor: nn.Module) -> None:
        if not keys:
            return
        parameters = [one for one in successor.parameters() if id(one) not in self._originals]
        if parameters and all(one.requires_grad for one in parameters):
            self.changes.superseded += keys
        elif any(id(value) not in self._originals for value in successor.state_dict(keep_vars=True).values()):
            self.changes.converted += keys

    def plan(self, layer: nn.Module, registry: str, wanted: dict[str, Any]) -> None:
        present = getattr(layer, registry)
        # TorchScript's registries are no dicts, and have the same names for ever.
        if isinstance(present, dict) and (present or wanted) and _by_id(present) != _by_id(wanted):
            self._edits.setdefault(id(layer), (layer, {}))[1][registry] = wanted

    def apply(self) -> None:
        for layer, registries in self._edits.values():
            self._stack.enter_context(_showing(layer, registries))


def _holds(layer: nn.Module | None, tensor: torch.Tensor) -> bool:
    return layer is not None and any(one is tensor for one in (*layer.parameters(), *layer.buffers()))


def _by_id(table: dict[str, Any]) -> dict[str, int]:
    return {name: id(value) for name, value in table.items()}


@contextlib.contextmanager
def _showing(layer: nn.Module, registries: dict[str, dict[str, Any]]) -> Iterator[None]:
    attributes = vars(layer)
    real = {name: attributes[name] for name in REGISTRIES if name in registries}
    shown = {name for wanted in registries.values() for name in wanted}
    # What was added stays a plain attribute meanwhile, which hooks can reach and loading passes by.
    parked = {name: value for table in real.values() for name, value in table.items() if name not in shown}
    covered = {name: attributes.pop(name) for name in shown if name in attributes}
    attributes.update(parked | {name: type(real[name])(wanted) for name, wanted in registries.items()})
    try:
        yield
    finally:
        # What hooks have set or deleted meanwhile holds for the real layer too.
        for registry, wanted in registries.items():
            table = real[registry]
            for name in list(table):
                if name in parked and name in attributes:
                    table[name] = attributes.pop(name)
                elif (name in parked or name in wanted) and name not in attributes[registry]:
                    del table[name]
            for name, value in attributes[registry].items():
                if name not in wanted or (value is not wanted[name] and name in table):
                    table[name] = value
        attributes.update(covered | real)

"""Puts a torch module back as it was, if loading into it fails half-way."""

from __future__ import annotations

import contextlib
import copy
from typing import TYPE_CHECKING, Any

import torch

from tensord._loading import load_into
from tensord._places import filled, layers_of, places_of, runs_code_on_load
from tensord._subclasses import is_wrapper
from tensord._torch_memory import REGISTRIES, address_of, is_plain, private_copy, same_bits
from tensord._weights import Weights

if TYPE_CHECKING:
    from collections.abc import Collection, Iterator

    from torch import nn

    from tensord._weights import Spellings


class Spare:
    """A revision in a second mapping, which hooks may write to while an update is undone."""

    def __init__(self, weights: Weights | None, spellings: Spellings) -> None:
        """A detached module has no revision."""
        self._revision = None if weights is None else (weights.name, weights.bundle)
        self._spellings = spellings
        self._mapped: Weights | None = None
        self._is_fresh = False

    def prepare(self) -> None:
        """For a module that runs code on loading.

        This asks the daemon, so it comes early: once a daemon has been stopped, the mapping would be a copy.
        """
        if self._revision is not None and not self._is_fresh:
            self._mapped, self._is_fresh = Weights(*self._revision), True

    def take(self, keys: Collection[str]) -> dict[str, Any]:
        self._is_fresh = False
        return {} if self._mapped is None else self._mapped.state(keys, self._spellings)


@contextlib.contextmanager
def undone_on_failure(
    module: nn.Module, state: dict[str, Any], shared: Collection[int], spare: Spare
) -> Iterator[None]:
    """`state` is the module's state dict, and `shared` has the addresses of its tensors in the daemon."""
    layers = layers_of(module)
    tables = [vars(layer) for layer in layers] + [getattr(layer, name) for layer in layers for name in REGISTRIES]
    registered = [tensor for _, tensor in filled(places_of(module))]
    tables += [vars(tensor) for tensor in registered if is_wrapper(tensor)]
    entries = [(table, dict(table.items())) for table in tables]
    tensors = [(tensor, tensor.detach()) for tensor in registered if is_plain(tensor)]
    # Only the module's own code writes in place, or to other objects.
    has_code = runs_code_on_load(module)
    contents = [(data, private_copy(data)) for _, data in tensors if has_code and address_of(data) not in shared]
    mapped = {key for key, value in state.items() if address_of(value) in shared}
    private = {key: _copied(value) for key, value in state.items() if has_code and key not in mapped}

    def restore() -> None:
        for table, saved in entries:
            if isinstance(table, dict):
                table.clear()
            for key, value in saved.items():
                table[key] = value
        for tensor, data in tensors:
            tensor.data = data
        for data, saved_data in contents:
            if not same_bits(data, saved_data):
                data.data.copy_(saved_data)

    try:
        yield
    except BaseException:
        restore()
        if has_code:
            # Only the module knows where else its hooks and its extra state have reached.
            with contextlib.suppress(Exception):
                load_into(module, state | spare.take(state) | private, getattr(state, "_metadata", {}))
            restore()
        raise


def _copied(value: Any) -> Any:
    """Loading may change the very object that the module gave as its state."""
    if isinstance(value, torch.Tensor):
        return private_copy(value)
    try:
        return copy.deepcopy(value)
    except Exception:
        return value

"""Puts a torch module back as it was, if loading into it fails half-way."""

from __future__ import annotations

import contextlib
import copy
from typing import TYPE_CHECKING, Any

import torch

from tensord._loading import load_into
from tensord._places import filled, places_of, runs_code_on_load
from tensord._torch_memory import REGISTRIES, address_of, is_plain, private_copy, same_bits

if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Iterator

    from torch import nn


@contextlib.contextmanager
def undone_on_failure(
    module: nn.Module, state: dict[str, Any], shared: Collection[int], map_again: Callable[[], dict[str, Any]]
) -> Iterator[None]:
    """`state` is the module's state dict, and `shared` has the addresses of its tensors in the daemon.

    `map_again` gives its present revision in another mapping, which hooks may write to.
    """
    layers = list(module.modules())
    tables = [vars(layer) for layer in layers] + [getattr(layer, name) for layer in layers for name in REGISTRIES]
    entries = [(table, dict(table.items())) for table in tables]
    tensors = [(tensor, tensor.detach()) for _, tensor in filled(places_of(module)) if is_plain(tensor)]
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
                load_into(module, state | map_again() | private, getattr(state, "_metadata", {}))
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

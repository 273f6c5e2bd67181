"""Gives a module a revision that is laid out like its present one, as a trainer's next is, by swapping only the data.

That is all that `load_state_dict` and the checks around it would come to, if the module runs no code of its own on
loading and nothing has been done to it since.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from tensord._places import filled, layers_of, places_of, runs_code_on_load
from tensord._torch_memory import address_of, extent_of

if TYPE_CHECKING:
    from tensord._loading import Load
    from tensord._weights import Weights


def _structure_of(module: nn.Module) -> list[Any]:
    tables = ((layer, (layer._modules, layer._parameters, layer._buffers)) for layer in layers_of(module))
    return [
        (type(layer), [(name, id(one)) for table in three for name, one in table.items()], *layer._state_dict_hooks)
        for layer, three in tables
    ]


def _layout_of(weights: Weights) -> dict[str, Any]:
    """With the keys that share their bytes."""
    first: dict[int, str] = {}
    return {
        key: (tensor.dtype, tensor.shape, tensor.stride(), first.setdefault(tensor.data_ptr(), key))
        for key, tensor in weights.tensors.items()
    }


class Swap:
    def __init__(self, module: nn.Module, weights: Weights, keys: list[tuple[torch.Tensor, str]]) -> None:
        self._structure = _structure_of(module)
        self._layout = _layout_of(weights)
        self._keys = keys
        self._extents = [extent_of(tensor) for tensor, _ in keys]

    @staticmethod
    def after(load: Load, module: nn.Module, weights: Weights) -> Swap | None:
        """None unless that loading has made each tensor of the revision one of the module's state, and no more."""
        if weights.is_from_a_module or load.warnings or load.private or runs_code_on_load(module):
            return None
        places = filled(places_of(module))
        state = {place.key: tensor for place, tensor in places if place.is_persistent}
        by_extent = weights.keys_by_extent()
        if (
            state.keys() != load.own_state.keys()
            or {extent_of(tensor) for tensor in state.values()} != by_extent.keys()
            or any(address_of(tensor) in weights.addresses for place, tensor in places if not place.is_persistent)
            or any(isinstance(layer, torch.jit.ScriptModule) for layer in layers_of(module))
        ):
            return None
        distinct = {id(tensor): tensor for tensor in state.values()}.values()
        return Swap(module, weights, [(tensor, by_extent[extent_of(tensor)]) for tensor in distinct])

    def is_possible(self, module: nn.Module, weights: Weights) -> bool:
        return (
            not weights.is_from_a_module
            and _layout_of(weights) == self._layout
            and _structure_of(module) == self._structure
            and [extent_of(tensor) for tensor, _ in self._keys] == self._extents
            and not runs_code_on_load(module)
        )

    def run(self, weights: Weights) -> None:
        tensors = [tensor for tensor, _ in self._keys]
        before = [tensor.data for tensor in tensors]
        try:
            for tensor, key in self._keys:
                tensor.data = weights.tensors[key]
        except BaseException:
            for tensor, data in zip(tensors, before, strict=True):
                tensor.data = data
            raise
        # For autograd, and for caches that watch their weight's version.
        torch.autograd.graph.increment_version([tensor for tensor in tensors if not tensor.is_inference()])
        self._extents = [extent_of(tensor) for tensor in tensors]

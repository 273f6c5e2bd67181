"""Finds frozen parameters that were changed after loading, as by folding an adapter or a normalisation into them."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import nn

from tensord._places import filled, places_of, runs_code_on_load
from tensord._torch_memory import address_of, extent_of, has_copied_pages, is_plain, same_bits

if TYPE_CHECKING:
    from collections.abc import Collection

    from tensord._weights import Weights

_SAMPLES_PER_AXIS = 4
# What merging an adapter and taking it out again may leave, in units of the last place of the largest sample.
_ROUNDING = 16


class Edits:
    """A write through `.data` leaves no mark on a tensor, so this compares samples with what the daemon has."""

    def __init__(self, module: nn.Module, weights: Weights) -> None:
        self._bundle = weights.bundle
        # By key, the bytes of the parameters that the module's own code wrote to while it was loaded.
        self.written: dict[str, int] = {}
        # By the module's key, a parameter's address and its key in the bundle.
        self._sources: dict[str, tuple[int, str]] = {}
        keys, has_code = weights.keys_by_extent(), runs_code_on_load(module)
        for place, tensor in filled(places_of(module)):
            if not isinstance(tensor, nn.Parameter) or (key := keys.pop(extent_of(tensor), None)) is None:
                continue
            is_changed = has_code and self._differs(tensor, address_of(tensor), key, may_be_rounded=False)
            if is_changed or (has_code and has_copied_pages(tensor)):
                self.written[place.key] = tensor.nbytes
            if not is_changed:
                self._sources[place.key] = address_of(tensor), key

    def find(self, module: nn.Module, adapted: Collection[int]) -> list[str]:
        """`adapted` has the ids of the parameters that still have an adapter. Training is meant to be overwritten."""
        return [
            place.key
            for place, tensor in filled(places_of(module))
            if place.key in self._sources
            and not tensor.requires_grad
            and self._differs(tensor, *self._sources[place.key], may_be_rounded=id(tensor) in adapted)
        ]

    def _differs(self, tensor: torch.Tensor, address: int, key: str, *, may_be_rounded: bool) -> bool:
        if not (is_plain(tensor) and tensor.is_cpu):
            return address_of(tensor) != address
        source = self._bundle[key]
        if (tuple(tensor.shape), tensor.nbytes) != (source.shape, source.nbytes):
            return False
        grid = tuple(slice(None, None, max(1, length // _SAMPLES_PER_AXIS)) for length in tensor.shape)
        present = tensor.detach()[grid]
        loaded = torch.frombuffer(bytearray(source[grid].tobytes()), dtype=tensor.dtype).view(present.shape)
        if same_bits(present, loaded):
            return False
        if not (may_be_rounded and tensor.is_floating_point()):
            return True
        bound = _ROUNDING * torch.finfo(tensor.dtype).eps * loaded.double().abs().max()
        return bool((present.double() - loaded.double()).abs().max() > bound)

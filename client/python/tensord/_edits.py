"""Finds frozen parameters that were changed after loading, as by folding an adapter or a normalisation into them."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import nn

from tensord._places import filled, places_of, runs_code_on_load
from tensord._subclasses import leaves_of
from tensord._torch_memory import address_of, extent_of, is_plain, same_bits

if TYPE_CHECKING:
    from collections.abc import Collection, Iterator

    from tensord._bundle import Bundle
    from tensord._residence import Residence
    from tensord._weights import Weights

_SAMPLES_PER_AXIS = 4
# What merging an adapter and taking it out again may leave, in units of the last place of the largest sample.
_ROUNDING = 16


def _leaves_of_parameters(module: nn.Module) -> Iterator[tuple[tuple[str, int], torch.Tensor, torch.Tensor]]:
    for place, tensor in filled(places_of(module)):
        for number, leaf in enumerate(leaves_of(tensor) if isinstance(tensor, nn.Parameter) else ()):
            yield (place.key, number), tensor, leaf


class Edits:
    """A write through `.data` leaves no mark on a tensor, so this compares samples with what the daemon has."""

    def __init__(self, module: nn.Module, weights: Weights, residence: Residence) -> None:
        self._bundle: Bundle | None = weights.bundle
        # By key, the bytes of the parameters that the module's own code wrote to while it was loaded.
        self.written: dict[str, int] = {}
        # By the module's key and the leaf's number, a parameter's key in the bundle.
        self._sources: dict[tuple[str, int], str] = {}
        self._addresses = weights.address_by_key
        keys, has_code = weights.keys_by_extent(), runs_code_on_load(module)
        for at, _, tensor in _leaves_of_parameters(module):
            if (key := keys.pop(extent_of(tensor), None)) is None:
                continue
            is_changed = has_code and self._differs(tensor, key, may_be_rounded=False)
            if is_changed or (has_code and address_of(tensor) in residence.storages and residence.is_written(tensor)):
                self.written[at[0]] = self.written.get(at[0], 0) + tensor.nbytes
            if not is_changed:
                self._sources[at] = key

    def follow(self, weights: Weights | None) -> None:
        """Takes a new mapping of the same revision, or lets go of that."""
        self._bundle = None if weights is None else weights.bundle
        if weights is not None:
            self._addresses = weights.address_by_key

    def find(self, module: nn.Module, adapted: Collection[int], may_be_written: bool) -> list[str]:
        """`adapted` has the ids of the parameters that still have an adapter. Training is meant to be overwritten.

        Unless the mapping `may_be_written`, only parameters that have left it are compared.
        """
        edited = (
            at[0]
            for at, parameter, leaf in _leaves_of_parameters(module)
            if at in self._sources
            and not parameter.requires_grad
            and (may_be_written or address_of(leaf) != self._addresses[self._sources[at]])
            and self._differs(leaf, self._sources[at], may_be_rounded=id(parameter) in adapted)
        )
        return list(dict.fromkeys(edited))

    def _differs(self, tensor: torch.Tensor, key: str, *, may_be_rounded: bool) -> bool:
        assert self._bundle is not None
        if not (is_plain(tensor) and tensor.is_cpu):
            return address_of(tensor) != self._addresses[key]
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

"""Tells which of a module's tensors lie in one mapping of a revision, as the daemon has them."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from tensord._places import filled, places_of
from tensord._subclasses import leaves_of
from tensord._torch_memory import address_of, has_copied_pages, is_plain

if TYPE_CHECKING:
    from torch import nn

    from tensord._bundle import Bundle
    from tensord._weights import Weights

# The library copies a buffer of up to this size instead of mapping it, so pages say nothing of so small a tensor.
_LARGEST_COPIED = 64 << 10


class Residence:
    """It holds the revision, and none of the mapping."""

    def __init__(self, weights: Weights) -> None:
        self.bundle: Bundle = weights.bundle
        # By the address of a storage, its key in the bundle.
        self.keys = weights.keys_by_address()

    def is_written(self, tensor: torch.Tensor) -> bool:
        """Whether this process has its own copy of some of a tensor that lies in the mapping."""
        storage = tensor.untyped_storage()
        if not tensor.is_cpu:
            return False
        whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
        if storage.nbytes() > _LARGEST_COPIED:
            return has_copied_pages(whole, inner=True)
        source = self.bundle[self.keys[storage.data_ptr()]]
        return source.is_contiguous and whole.numpy().tobytes() != source.tobytes()


def sizes_in(module: nn.Module, residence: Residence | None) -> tuple[int, dict[str, int]]:
    """The bytes of its parameters and buffers that are shared, and by key those that are not."""
    shared = 0
    private: dict[str, int] = {}
    counted = set()
    for place, tensor in filled(places_of(module, lazy=True)):
        for leaf in filter(is_plain, leaves_of(tensor)):
            if not leaf.numel() or (extent := (leaf.data_ptr(), leaf.nbytes)) in counted:
                continue
            counted.add(extent)
            if residence is not None and address_of(leaf) in residence.keys and not residence.is_written(leaf):
                shared += leaf.nbytes
            else:
                private[place.key] = private.get(place.key, 0) + leaf.nbytes
    return shared, private

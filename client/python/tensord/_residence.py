"""Tells which of a module's tensors lie in one mapping of a revision, as the daemon has them."""

from __future__ import annotations

import mmap
from typing import TYPE_CHECKING

import numpy as np
import torch

from tensord import _core
from tensord._pages import copies_pages_of
from tensord._places import filled, places_of
from tensord._subclasses import leaves_of
from tensord._torch_memory import address_of, is_plain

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
        self.storages = weights.storages
        self.exports = weights.exports
        self._is_mapped = weights.device.type == "cpu"

    def may_be_written(self) -> bool:
        """Quickly, for all tensors at once."""
        ranges = self.exports.ranges(mmap.PAGESIZE) if self._is_mapped else []
        return any(copies_pages_of(*one) is not False for one in ranges)

    def is_written(self, tensor: torch.Tensor) -> bool:
        """Whether this process has written to the storage of a tensor that lies in the mapping."""
        if not self._is_mapped:
            return False
        storage = tensor.untyped_storage()
        begin, size = storage.data_ptr(), storage.nbytes()
        source = self.bundle[self.storages[begin][0]]
        theirs = _core.in_buffer_of(source, "uint8", (size,), (), source.offset, 0).numpy()
        ours = np.from_dlpack(torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage))
        # The pages at its ends may have been copied for a neighbour's sake.
        edge = max(mmap.PAGESIZE, _LARGEST_COPIED // 2)
        copied = copies_pages_of(begin + edge, begin + size - edge) if size > 2 * edge else None
        compared = [slice(None)] if copied is None else [slice(edge), slice(-edge, None)]
        return bool(copied) or not all(np.array_equal(ours[part], theirs[part]) for part in compared)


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
            if residence is not None and address_of(leaf) in residence.storages and not residence.is_written(leaf):
                shared += leaf.nbytes
            else:
                private[place.key] = private.get(place.key, 0) + leaf.nbytes
    return shared, private

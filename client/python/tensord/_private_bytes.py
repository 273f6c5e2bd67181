"""Counts the tensors of a module that each process pays for, and words the warning of them."""

from __future__ import annotations

from torch import nn

from tensord._places import filled, places_of, quoted
from tensord._torch_memory import address_of, unregistered_tensors

# Tensors that are no part of a module's state are worth a warning from this size on, or if one is a Parameter.
_NOTABLE_BYTES = 1 << 20


def bytes_outside_state(module: nn.Module) -> dict[str, int]:
    """By key, or nothing if they are not worth a warning."""
    buffers = [(place.key, tensor) for place, tensor in filled(places_of(module)) if not place.is_persistent]
    sizes: dict[str, int] = {}
    has_weights = False
    counted = {0, *(address_of(tensor) for tensor in module.parameters())}
    for key, tensor in (*buffers, *unregistered_tensors(module)):
        # A storage that cannot be resized is not torch's own, and may well be the daemon's.
        if address_of(tensor) not in counted and tensor.untyped_storage().resizable():
            counted.add(address_of(tensor))
            has_weights |= isinstance(tensor, nn.Parameter)
            sizes[key] = sizes.get(key, 0) + tensor.untyped_storage().nbytes()
    return sizes if has_weights or sum(sizes.values()) >= _NOTABLE_BYTES else {}


def largest_first(sizes: dict[str, int]) -> list[str]:
    return sorted(sizes, key=sizes.__getitem__, reverse=True)


def warnings_of_private(name: str, sizes: dict[str, int]) -> list[str]:
    if not (total := sum(sizes.values())):
        return []
    return [
        f"{total} bytes ({total / 2**20:.1f} MiB) of {name!r} stay private to each process: "
        f"{quoted(largest_first(sizes))}; only parameters and buffers that loading leaves as they are can be shared"
    ]

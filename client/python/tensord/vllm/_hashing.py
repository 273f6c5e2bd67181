"""SHA-256 of nested values, such that values which differ never feed it the same bytes."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping

import torch

# A tensor is hashed in pieces, so that one on a GPU needs little memory on the host.
_PIECE_BYTES = 32 << 20


def digest(*values: object) -> bytes:
    """Takes None, numbers, strings, bytes, tensors, and lists and dicts of them. Raises TypeError for all else."""
    hasher = hashlib.sha256()
    _add(hasher, values)
    return hasher.digest()


def _add(hasher: hashlib._Hash, value: object) -> None:
    if value is None or type(value) in (bool, int, float, str, bytes):
        text = ascii(value).encode()
        hasher.update(b"%d:%b" % (len(text), text))
    elif isinstance(value, torch.Tensor):
        hasher.update(b"tensor")
        _add(hasher, (str(value.dtype), list(value.shape)))
        flat, step = value.detach().reshape(-1), _PIECE_BYTES // value.element_size()
        for first in range(0, len(flat), step):
            piece = flat[first : first + step]
            # A copy's strides are always plain, whereas contiguous() leaves any on a piece of one element.
            plain = piece if piece.stride() == (1,) else piece.clone(memory_format=torch.contiguous_format)
            hasher.update(plain.view(torch.uint8).cpu().numpy().data)
    elif isinstance(value, Mapping):
        hasher.update(b"dict")
        _add(hasher, sorted(value.items(), key=lambda item: ascii(item[0])))
    elif isinstance(value, (list, tuple)):
        hasher.update(b"list%d:" % len(value))
        for item in value:
            _add(hasher, item)
    else:
        raise TypeError(f"a {type(value).__name__} cannot be hashed")

"""The keys and names of a request's blocks."""

from __future__ import annotations

import hashlib
import struct
import sys
from collections.abc import Sequence
from typing import Any

from tensord.vllm._hashing import digest

# The number goes up with any change to what a name stands for, or to how a block lies in its value.
PREFIX = "vllm/1/"


class Keys:
    """A hash for each full block of a request, of all in the request that decides the block's bytes.

    vLLM's own hashes will not do: they may be seeded anew in each process or be of a weak kind, and they know an image
    only by an identifier that its sender may choose.
    """

    def __init__(self, request: Any, block_size: int) -> None:
        self._tokens: Sequence[int] = request.all_token_ids
        self._block_size = block_size
        self._keys: list[bytes] = []
        self._start = digest(request.cache_salt, request.prompt_embeds, request.prompt_is_token_ids)
        # The images, sounds and videos that begin in each block. All of one may bear on its first token.
        self._media: dict[int, list[bytes]] = {}
        # A stream of inputs takes tokens back.
        self._most = 0 if request.resumable else sys.maxsize
        for feature in request.mm_features:
            self._add_medium(feature)

    def _add_medium(self, feature: Any) -> None:
        place = feature.mm_position
        block = place.offset // self._block_size
        try:
            contents = None if feature.data is None else digest(feature.data.get_data())
        except TypeError:
            contents = None
        if contents is None:
            self._most = min(self._most, block)
        else:
            described = digest(feature.modality, feature.identifier, place.offset, place.length, place.is_embed)
            self._media.setdefault(block, []).append(described + contents)

    def within(self, tokens: int) -> int:
        """How many blocks of the first tokens have a key."""
        return max(0, min(min(tokens, len(self._tokens)) // self._block_size, self._most))

    def names(self, model: bytes, first: int, end: int) -> list[str]:
        """The names of those blocks, under the hash of a model. Each worker adds its rank."""
        size = self._block_size
        for block in range(len(self._keys), end):
            tokens = struct.pack(f"<{size}q", *self._tokens[block * size : (block + 1) * size])
            before = self._keys[-1] if block else self._start
            self._keys.append(hashlib.sha256(before + tokens + b"".join(self._media.get(block, ()))).digest())
        folder = f"{PREFIX}{model.hex()[:12]}/"
        return [folder + hashlib.sha256(model + key).hexdigest() for key in self._keys[first:end]]

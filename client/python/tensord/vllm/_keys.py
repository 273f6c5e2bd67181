"""The keys and names of a request's blocks."""

from __future__ import annotations

import hashlib
import struct
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensord.vllm._hashing import digest

# The number goes up with any change to what a name stands for, or to how a block lies in its value.
PREFIX = "vllm/1/"


class Medium(NamedTuple):
    """An image, a sound or a video in a prompt."""

    identifier: str
    # Where it begins. All of it may bear on its first token.
    block: int
    place: bytes
    # None if they cannot be hashed.
    contents: bytes | None
    depends_on_adapter: bool


def _medium(feature: Any, block_size: int) -> Medium:
    try:
        contents = None if feature.data is None else digest(feature.data.get_data())
    except TypeError:
        contents = None
    at = feature.mm_position
    place = digest(feature.modality, at.offset, at.length, at.is_embed)
    # vLLM puts the adapter's name into the identifier if adapters may change the encoder.
    return Medium(feature.identifier, at.offset // block_size, place, contents, feature.identifier != feature.mm_hash)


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
        self.media = [_medium(feature, block_size) for feature in request.mm_features]
        # A stream of inputs takes tokens back.
        most = 0 if request.resumable else sys.maxsize
        self._most = min([most, *(medium.block for medium in self.media if medium.contents is None)])

    def media_until(self, block: int) -> list[Medium]:
        """Those that begin in that block or before it."""
        return [medium for medium in self.media if medium.block <= block]

    def within(self, tokens: int) -> int:
        """How many blocks of the first tokens have a key."""
        return max(0, min(min(tokens, len(self._tokens)) // self._block_size, self._most))

    def names(self, model: bytes, first: int, end: int) -> list[str]:
        """The names of those blocks, under the hash of a model. Each worker adds its rank."""
        size = self._block_size
        for block in range(len(self._keys), end):
            tokens = struct.pack(f"<{size}q", *self._tokens[block * size : (block + 1) * size])
            before = self._keys[-1] if block else self._start
            media = [digest(one.identifier, one.place, one.contents) for one in self.media if one.block == block]
            self._keys.append(hashlib.sha256(before + tokens + b"".join(media)).digest())
        folder = f"{PREFIX}{model.hex()[:12]}/"
        return [folder + hashlib.sha256(model + key).hexdigest() for key in self._keys[first:end]]

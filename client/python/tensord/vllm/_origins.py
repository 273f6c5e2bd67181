"""What the contents of vLLM's own caches were made from."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tensord.vllm._keys import Keys, Medium
from tensord.vllm._models import Model


class Origins:
    """vLLM keeps blocks and encoded media when weights change, and takes two media with one identifier for the same.

    What a request builds on those must not be saved under its names, or one engine's mistake would reach all others.
    """

    def __init__(self) -> None:
        self._blocks: dict[int, tuple[Model | None, list[Medium]]] = {}
        self._encoded: dict[str, tuple[Model, bytes | None]] = {}

    def set_blocks(self, blocks: Sequence[int], first: int, model: Model | None, keys: Keys) -> None:
        """The blocks are a request's, from its block `first` on."""
        for index, block in enumerate(blocks, first):
            self._blocks[block] = model, keys.media_until(index)

    def blocks_match(self, blocks: Sequence[int], model: Model, keys: Keys) -> bool:
        """The blocks are a request's first."""
        return all(self._blocks.get(block) == (model, keys.media_until(index)) for index, block in enumerate(blocks))

    def set_encoded(self, medium: Medium, model: Model) -> None:
        self._encoded[medium.identifier] = model, medium.contents

    def drop_encoded(self, identifiers: Iterable[str]) -> None:
        for identifier in identifiers:
            self._encoded.pop(identifier, None)

    def encoded_matches(self, medium: Medium, model: Model) -> bool:
        """Also true if it is yet to be encoded."""
        return self._encoded.get(medium.identifier) in (None, (model, medium.contents))

"""What the scheduler's half of the connector and the workers' halves tell each other in each step of the engine."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

# Hashes of all that decides the bytes of a block, but for the request: one for each worker, by rank.
Fingerprints = tuple[bytes, ...]


class Adapter(NamedTuple):
    """A LoRA. Workers know it by its number, and vLLM's prefix cache by its name and path."""

    number: int
    name: str
    path: str


class LookUp(NamedTuple):
    """Asks how many of the names exist, up to the first that does not. With other fingerprints, none does."""

    number: int
    adapter: Adapter | None
    fingerprints: Fingerprints
    names: list[str]


class Load(NamedTuple):
    """Fills the engine's blocks from the names. It fails if the fingerprints are no longer these."""

    request: str
    adapter: Adapter | None
    fingerprints: Fingerprints
    names: list[str]
    blocks: list[int]


class Save(NamedTuple):
    """Offers blocks that an earlier step has computed."""

    names: list[str]
    blocks: list[int]


@dataclass
class Step:
    """From the scheduler to every worker."""

    # Those that the step computes with. None is the model without an adapter.
    adapters: set[Adapter | None] = field(default_factory=set)
    # The blocks that have just been given to a request, and so are about to change.
    reused: set[int] = field(default_factory=set)
    look_ups: list[LookUp] = field(default_factory=list)
    loads: list[Load] = field(default_factory=list)
    saves: list[Save] = field(default_factory=list)
    # The names of each request that has finished.
    used: list[list[str]] = field(default_factory=list)
    weights_may_have_changed: bool = False


@dataclass
class Report:
    """From a worker to the scheduler. An adapter that is not loaded has no fingerprint."""

    rank: int
    fingerprints: dict[Adapter | None, bytes]
    # How many names each look-up has found.
    found: dict[int, int]
    # Whether there are saves that a later step will count.
    saving: bool


COUNTERS = {
    "hit_blocks": "Blocks that were found in the pool, and were not in the engine's own prefix cache.",
    "missed_blocks": "Full blocks that were in neither, and so were computed.",
    "lost_blocks": "Blocks that were found, but could not be loaded and so were computed.",
    "unsaved_blocks": "Blocks that could not be saved.",
    "loaded_bytes": "Bytes that were copied from the pool.",
    "saved_bytes": "Bytes that were copied into the pool.",
}
Counts = Counter[str]

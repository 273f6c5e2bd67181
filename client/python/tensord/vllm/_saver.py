"""Copies the engine's blocks into the pool, in the background."""

from __future__ import annotations

import threading
from collections.abc import Sequence, Set
from dataclasses import dataclass

from tensord.vllm._kv_cache import KvCache
from tensord.vllm._lane import Job, Lane
from tensord.vllm._messages import Counts, Save
from tensord.vllm._store import Store

# How long the engine waits for blocks to be copied that it wants to reuse. That is rare with prefix caching, which
# reuses the oldest first. Without it, a request's blocks are reused at once, and its last ones would never be saved.
_GRACE_SECONDS = 0.02
_STEPS_OF_USE = 16


@dataclass(eq=False)
class _Progress:
    save: Save
    # The blocks that are yet to be copied, and still have the bytes that their names stand for.
    intact: set[int]


class Saver:
    """It keeps no block from the engine. A copy that the engine may have written into meanwhile is thrown away."""

    def __init__(self, store: Store, cache: KvCache, timeout: float) -> None:
        self._store = store
        self._cache = cache
        self._lane = Lane("save", timeout)
        self._changed = threading.Condition()
        self._saves: set[_Progress] = set()
        self._counts = Counts()
        self._reading = threading.Lock()

    def save(self, save: Save) -> None:
        if self._lane.stalled:
            self._count(unsaved_blocks=len(save.blocks))
            return
        progress = _Progress(save, set(save.blocks))
        with self._changed:
            self._saves.add(progress)
        self._cache.order_reads()
        self._lane.submit(self._copy(progress))

    def mark_used(self, names: Sequence[str]) -> None:
        """Has the pool evict a request's blocks from the last to the first, since each needs all those before it."""
        if not self._lane.stalled:
            self._lane.submit(self._get_backwards(names))

    def give_up(self, blocks: Set[int]) -> None:
        """Must come before the engine writes to these blocks."""
        with self._changed:
            if not self._lane.stalled:
                self._changed.wait_for(
                    lambda: all(one.intact.isdisjoint(blocks) for one in self._saves), _GRACE_SECONDS
                )
            for progress in self._saves:
                progress.intact -= blocks

    def give_up_all(self) -> None:
        """Must come before the engine frees the blocks' memory."""
        with self._reading, self._changed:
            for progress in self._saves:
                progress.intact.clear()

    def take_counts(self) -> tuple[Counts, bool]:
        """Also returns whether more are due soon."""
        with self._changed:
            taken, self._counts = self._counts, Counts()
            return taken, bool(self._saves) and not self._lane.stalled

    def close(self) -> None:
        self._lane.close()
        self.give_up_all()

    def _count(self, **counts: int) -> None:
        with self._changed:
            self._counts.update(counts)

    def _copy(self, progress: _Progress) -> Job:
        missing = dict(zip(progress.save.blocks, progress.save.names, strict=True))
        saved = 0
        try:
            present = self._store.contains(progress.save.names)
            if present is None:
                return
            missing = {block: name for (block, name), there in zip(missing.items(), present, strict=True) if not there}
            with self._changed:
                progress.intact &= missing.keys()
                self._changed.notify()
            pairs = list(missing.items())
            for first in range(0, len(pairs), self._store.batch):
                yield
                saved += self._copy_batch(progress, dict(pairs[first : first + self._store.batch]))
        finally:
            with self._changed:
                self._saves.remove(progress)
                self._counts.update(saved_bytes=saved * self._store.block_bytes, unsaved_blocks=len(missing) - saved)
                self._changed.notify()

    def _copy_batch(self, progress: _Progress, names: dict[int, str]) -> int:
        """Returns how many it has saved."""
        blocks = [block for block in names if block in progress.intact]
        values = dict(zip(blocks, self._store.allocate(len(blocks)), strict=False))
        with self._reading:
            values = {block: value for block, value in values.items() if block in progress.intact}
            self._cache.read(list(values), list(values.values()))
        with self._changed:
            whole = {names[block]: value for block, value in values.items() if block in progress.intact}
            progress.intact -= names.keys()
            self._changed.notify()
        return len(whole) if whole and self._store.put(whole) else 0

    def _get_backwards(self, names: Sequence[str]) -> Job:
        backwards = names[::-1]
        # The names of one call count as used at the same time.
        batch = min(self._store.batch, 1 + len(names) // _STEPS_OF_USE)
        for first in range(0, len(names), batch):
            self._store.get(backwards[first : first + batch])
            yield

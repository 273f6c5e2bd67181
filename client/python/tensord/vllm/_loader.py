"""Looks blocks up in the pool and loads them, in the background."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field

from tensord._core import Tensor
from tensord.vllm._kv_cache import KvCache
from tensord.vllm._lane import Job, Lane
from tensord.vllm._messages import Counts, Load, LookUp
from tensord.vllm._store import Store


@dataclass
class Results:
    # By the look-up's number.
    found: dict[int, int] = field(default_factory=dict)
    # The requests whose loads have ended, well or not.
    ended: set[str] = field(default_factory=set)
    unfilled_blocks: set[int] = field(default_factory=set)
    counts: Counts = field(default_factory=Counts)


@dataclass
class _Progress:
    load: Load
    filled: int = 0
    has_ended: bool = False
    # Held while writing, so that a load which has been given up never writes to blocks that the engine has back.
    writing: threading.Lock = field(default_factory=threading.Lock)


class Loader:
    """Every look-up and load gets exactly one result, within `timeout` of the daemon's last answer."""

    def __init__(self, store: Store, cache: KvCache, timeout: float) -> None:
        self._store = store
        self._cache = cache
        # A request that will miss need not wait behind a load from the disk.
        self._look_up_lane = Lane("look-up", timeout)
        self._load_lane = Lane("load", timeout)
        self._changed = threading.Condition()
        self._look_ups: set[int] = set()
        self._loads: dict[str, _Progress] = {}
        self._results = Results()

    def look_up(self, look_up: LookUp, is_valid: bool) -> None:
        with self._changed:
            self._look_ups.add(look_up.number)
        if is_valid and not self._look_up_lane.stalled and not self._load_lane.stalled:
            self._look_up_lane.submit(self._count(look_up))
        else:
            self._answer(look_up.number, 0)

    def load(self, load: Load, is_valid: bool) -> None:
        progress = _Progress(load)
        with self._changed:
            self._loads[load.request] = progress
        if is_valid and not self._load_lane.stalled:
            self._cache.order_writes()
            self._load_lane.submit(self._fill(progress))
        else:
            self._end(progress)

    def take_results(self, wait: float) -> Results:
        """If there are none but some are due, it waits that long for the first."""
        with self._changed:
            look_ups, loads = list(self._look_ups), list(self._loads.values())
        if self._look_up_lane.stalled:
            for number in look_ups:
                self._answer(number, 0)
        if self._load_lane.stalled:
            for progress in loads:
                self._end(progress)
        with self._changed:
            if wait:
                self._changed.wait_for(self._is_worth_reporting, wait)
            taken, self._results = self._results, Results()
        return taken

    def close(self) -> None:
        for progress in list(self._loads.values()):
            self._end(progress)
        self._look_up_lane.close()
        self._load_lane.close()

    def _is_worth_reporting(self) -> bool:
        # Look-ups are quick, and requests that came together should stay in one batch.
        return not self._look_ups and bool(self._results.found or self._results.ended or not self._loads)

    def _count(self, look_up: LookUp) -> Job:
        present: list[bool] = []
        try:
            present = self._store.contains(look_up.names) or []
        finally:
            self._answer(look_up.number, [*present, False].index(False))
        yield

    def _answer(self, number: int, count: int) -> None:
        with self._changed:
            if number in self._look_ups:
                self._look_ups.remove(number)
                self._results.found[number] = count
                self._changed.notify()

    def _fill(self, progress: _Progress) -> Job:
        try:
            while progress.filled < len(progress.load.names) and self._fill_batch(progress):
                yield
        finally:
            self._end(progress)

    def _fill_batch(self, progress: _Progress) -> bool:
        """Returns whether to go on."""
        if progress.has_ended:
            return False
        batch = slice(progress.filled, progress.filled + self._store.batch)
        names = progress.load.names[batch]
        values: list[Tensor] = []
        for value in self._store.get(names):
            if value is None:
                break
            values.append(value)
        with progress.writing:
            if progress.has_ended:
                return False
            self._cache.write(progress.load.blocks[batch][: len(values)], values)
            progress.filled += len(values)
        return len(values) == len(names)

    def _end(self, progress: _Progress) -> None:
        with progress.writing, self._changed:
            if progress.has_ended:
                return
            progress.has_ended = True
            del self._loads[progress.load.request]
            unfilled = progress.load.blocks[progress.filled :]
            self._results.ended.add(progress.load.request)
            self._results.unfilled_blocks.update(unfilled)
            loaded_bytes = progress.filled * self._store.block_bytes
            self._results.counts.update(loaded_bytes=loaded_bytes, lost_blocks=len(unfilled))
            self._changed.notify()

"""Values of 1 KiB, put back to back by one process, and got back to back by another."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter
from typing import Any

import numpy
import stores
from harness import Row, absent, check, medians, speed_row
from stores import Store

COUNT = 200
VALUES = {f"value-{index}": numpy.full(256, index, numpy.float32) for index in range(COUNT)}
PUT, GET = "`put` of 1 KiB", "`get` + `numpy()` of 1 KiB"
TARGETS: dict[type[Store], float] = {
    stores.Ray: 20,
    stores.Vineyard: 1,
    stores.TorchMultiprocessing: 1,
    stores.StandardSharedMemory: 1,
    stores.SafetensorsFiles: 1,
    stores.PlainFiles: 1,
}
PUT_BESIDE_FILES = 1.5


@contextlib.contextmanager
def _all_put(store: Store) -> Iterator[tuple[list[Any], float]]:
    start = perf_counter()
    stored = [store.put(key, array) for key, array in VALUES.items()]
    seconds = perf_counter() - start
    try:
        yield stored, seconds / COUNT
    finally:
        for one in stored:
            store.remove(one)


def _time_puts(store: Store) -> float:
    with _all_put(store) as (_, seconds):
        return seconds


def _get_all(store: Store, handles: Sequence[Any]) -> float:
    start = perf_counter()
    total = sum(map(store.first_element, handles))
    seconds = perf_counter() - start
    check(store.label, total, sum(range(COUNT)))
    return seconds / COUNT


def _time_gets(store: Store, in_reader: Callable[..., float]) -> float:
    # The values are new each time, so that no reader finds them in a cache of its own.
    with _all_put(store) as (stored, _):
        return in_reader(_get_all, [store.handle(one) for one in stored])


def measure(repetitions: int) -> Iterator[Row]:
    with stores.started([stores.Tensord, *TARGETS]) as writers, contextlib.ExitStack() as readers:
        trials = {}
        for store in writers:
            reader = readers.enter_context(store.new_reader())
            trials[PUT, type(store)] = functools.partial(_time_puts, store)
            trials[GET, type(store)] = functools.partial(_time_gets, store, reader.call)
            trials[GET, type(store)]()  # Warms both sides.
        seconds = medians(trials, repetitions)
    for work in (PUT, GET):
        for peer, target in TARGETS.items():
            theirs = absent(*peer.packages) or seconds[work, peer]
            at_least = PUT_BESIDE_FILES if (work, peer) == (PUT, stores.PlainFiles) else target
            yield speed_row(work, seconds[work, stores.Tensord], peer.label, theirs, at_least)

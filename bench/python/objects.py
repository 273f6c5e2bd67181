"""Packed objects: a 256 MiB DataFrame beside Ray, and a model server's request beside a bare array."""

from __future__ import annotations

import contextlib
import functools
import importlib
import re
import time
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy
from harness import Row, absent, check, floor_row, medians, speed_row, verdict
from stores import Ray, Store, Tensord, daemon, started

import tensord

ROWS = 4 << 20
COLUMNS = 8
MOST_PRIVATE_BYTES = 1 << 20
FRAME = "`pack`, `put`, `get` and `unpack` of a 256 MiB DataFrame"


class TensordObjects(Tensord):
    def put(self, key: str, array: Any) -> Any:
        return super().put(key, tensord.pack(array, allow_pickle=True))

    def get(self, handle: Any) -> Any:
        return tensord.unpack(self._client.get(handle), allow_pickle=True)


class RayObjects(Ray):
    def get(self, handle: Any) -> Any:
        return self._ray.get(handle[0])


def _private_bytes() -> int:
    found = re.search(r"RssAnon:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) << 10


def _read(store: TensordObjects | RayObjects, handle: Any) -> tuple[float, int]:
    """The seconds that getting takes, and the private memory that the frame has cost once all of it has been read."""
    before = _private_bytes()
    start = time.perf_counter()
    frame = store.get(handle)
    seconds = time.perf_counter() - start
    check(FRAME, sum(frame[name].to_numpy().sum() for name in frame), COLUMNS * ROWS * (ROWS - 1) / 2)
    return seconds, _private_bytes() - before


def _trip(store: Store, reader: Any, frame: Any, private: list[int]) -> float:
    start = time.perf_counter()
    stored = store.put("frame", frame)
    putting = time.perf_counter() - start
    getting, grown = reader.call(_read, store.handle(stored))
    private.append(grown)
    store.remove(stored)
    return float(putting + getting)


def _bare_put(store: Any, array: Any) -> float:
    start = time.perf_counter()
    stored = Tensord.put(store, "array", array)
    seconds = time.perf_counter() - start
    store.remove(stored)
    return seconds


def _frame_rows(repetitions: int) -> Iterator[Row]:
    if reason := absent("pandas"):
        yield Row(FRAME, reason, "", "", "at least 1x", "not run")
        return
    # Numbers only, all of which Ray shares too.
    columns = {f"c{n}": numpy.arange(ROWS, dtype="float64" if n % 2 else "int64") for n in range(COLUMNS)}
    frame = importlib.import_module("pandas").DataFrame(columns)
    with started([TensordObjects, RayObjects]) as stores, contextlib.ExitStack() as stack:
        private: dict[str, list[int]] = {store.label: [] for store in stores}
        trials = {
            store.label: functools.partial(
                _trip, store, stack.enter_context(store.new_reader()), frame, private[store.label]
            )
            for store in stores
        }
        # So that each has imported pandas and has memory to recycle.
        medians(trials, 3)
        for sizes in private.values():
            sizes.clear()
        trials["bare"] = functools.partial(_bare_put, stores[0], numpy.arange(ROWS * COLUMNS))
        # Both copy the same bytes, so they differ by little, and it takes more samples to tell.
        seconds = medians(trials, 5 * repetitions)
    yield speed_row(FRAME, seconds["tensord"], "`ray.put` and `ray.get`", absent("ray") or seconds["Ray"], 1)
    yield floor_row(FRAME, seconds["tensord"], "`put` of an array of that size", seconds["bare"])
    ours, *theirs = (max(sizes) for sizes in private.values())
    peer = f"{theirs[0] >> 10} KiB Ray" if theirs else ""
    met = verdict(ours < MOST_PRIVATE_BYTES)
    yield Row("private memory of a reader of that DataFrame", f"{ours >> 10} KiB", peer, "", "under 1 MiB", met)


def _time_each(call: Callable[[], object]) -> float:
    timeit.timeit(call, number=100)
    return timeit.timeit(call, number=2000) / 2000


def _request_rows(repetitions: int) -> Iterator[Row]:
    image = numpy.ones((3, 224, 224), "float32")
    request = {"id": "r1", "model": "resnet-50", "texts": ["a cat", "a dog"], "image": image, "mask": None}
    with daemon() as socket, tensord.connect(socket, timeout=10) as client:
        receiver, sender = client.receiver("requests"), client.sender("requests")

        def packed() -> Any:
            sender.send(tensord.pack(request))
            return tensord.unpack(receiver.recv().value)

        def bare() -> Any:
            sender.send(image)
            return receiver.recv().value.numpy()

        check("a packed request", packed()["image"].sum(), image.size)
        trials = {call.__name__: functools.partial(_time_each, call) for call in (packed, bare)}
        seconds = medians(trials, repetitions)
    work = "`pack`, `send`, `recv` and `unpack` of four strings and a 588 KiB image, in one process"
    yield floor_row(work, seconds["packed"], "the image alone", seconds["bare"])


def measure(repetitions: int) -> Iterator[Row]:
    yield from _request_rows(repetitions)
    yield from _frame_rows(repetitions)

"""Allocating and touching sizes that do not recur, beside NumPy."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy
from harness import Row, Worker, medians, speed_row, verdict
from stores import daemon

import tensord

MIB = 1 << 20


def _time_each(sizes: Sequence[int], allocate: Callable[[int], Any]) -> float:
    start = time.perf_counter()
    for size in sizes:
        allocate(size)[::4096] = 1
    return (time.perf_counter() - start) / len(sizes)


def _time_in_new_pool(sizes: Sequence[int], reserved: list[int]) -> float:
    with daemon() as socket, tensord.connect(socket, timeout=10) as client:
        client.status()
        seconds = _time_each(sizes, lambda size: client.empty(size, "uint8").numpy())
        # Nothing has aged yet, so this is the most that it has reserved.
        reserved.append(client.pools()[0]["reserved_bytes"])
    return seconds


def _time_numpy(sizes: Sequence[int]) -> float:
    return _time_each(sizes, lambda size: numpy.empty(size, "uint8"))


def _time_in_new_process(sizes: Sequence[int]) -> float:
    """In this one, malloc may have kept enough from other subjects to need no new memory."""
    with contextlib.closing(Worker(list, sizes)) as worker:
        return float(worker.call(_time_numpy))


def measure(repetitions: int) -> Iterator[Row]:
    at_random = numpy.random.default_rng(0).integers(MIB, 64 * MIB, 200).tolist()
    for label, sizes in (("random", at_random), ("growing", sorted(at_random))):
        reserved: list[int] = []
        trials = {
            "tensord": functools.partial(_time_in_new_pool, sizes, reserved),
            "numpy": functools.partial(_time_in_new_process, sizes),
        }
        seconds = medians(trials, repetitions)
        work = f"allocate and touch {label} sizes of 1 to 64 MiB"
        yield speed_row(work, seconds["tensord"], "`numpy.empty`", seconds["numpy"], 2)
        ratio = max(reserved) / max(sizes)
        live = f"{max(sizes) / MIB:.0f} MiB the most that was live"
        yield Row(
            work, f"{max(reserved) / MIB:.0f} MiB reserved", live, f"{ratio:.2f}x", "at most 2x", verdict(ratio <= 2)
        )

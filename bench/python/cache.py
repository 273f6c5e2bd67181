"""A pool as a cache: batches beside single calls, and the hit rate beside an ideal LRU."""

from __future__ import annotations

import contextlib
import functools
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy
from harness import Row, check, medians, server, speed_row, temporary_folder, verdict

import tensord

BLOCKS = 64
CAPACITY = 256 << 20
# scripts/bench-compare runs this on 0.1.0 too, where single calls stand in for a batch.
HAS_BATCHES = hasattr(tensord.Client, "get_many")


@contextlib.contextmanager
def _daemon() -> Iterator[str]:
    with temporary_folder() as folder:
        config = Path(folder, "config")
        config.write_text(f"[pool.default]\ncapacity = {CAPACITY}\n")
        with server(Path(tensord.__file__).parent / "bin/tensord", "--config", str(config)) as socket:
            yield socket


def _time_new_client(socket: str, get: Callable[[tensord.Client], Sequence[tensord.Tensor]]) -> float:
    with tensord.connect(socket) as client:
        client.status()
        start = time.perf_counter()
        blocks = get(client)
        seconds = time.perf_counter() - start
        check("a batch", sum(int(block.numpy()[-1]) for block in blocks), sum(range(BLOCKS)))
    return seconds


def _batch_row(label: str, size: int, at_least: float, repetitions: int) -> Row:
    names = [f"kv/{number}" for number in range(BLOCKS)]
    with _daemon() as socket, tensord.connect(socket, timeout=10) as client:
        for number, name in enumerate(names):
            client.put(name, numpy.full(size, number, "uint8"))
        single = functools.partial(_time_new_client, socket, lambda reader: [reader.get(name) for name in names])
        batch = functools.partial(_time_new_client, socket, lambda reader: reader.get_many(names))
        trials = {"batch": batch if HAS_BATCHES else single, "single": single}
        seconds = medians(trials, repetitions)
    work = f"`get_many` of {BLOCKS} blocks of {label} that are new to the client"
    return speed_row(work, seconds["batch"], f"{BLOCKS} `get`s", seconds["single"], at_least)


def _ideal_hits(requests: Sequence[int], sizes: Sequence[int]) -> list[bool]:
    kept: OrderedDict[int, int] = OrderedDict()
    used = 0
    hits = []
    for key in requests:
        hits.append(key in kept)
        used += sizes[key] - kept.pop(key, 0)
        kept[key] = sizes[key]
        while used > CAPACITY:
            used -= kept.popitem(last=False)[1]
    return hits


def _hit_rate_row() -> Row:
    keys = 5000
    random = numpy.random.default_rng(0)
    sizes = (2 ** random.uniform(14, 22, keys)).astype(int).tolist()
    weights = 1 / numpy.arange(1, keys + 1)
    requests = random.choice(keys, 30_000, p=weights / weights.sum()).tolist()
    hits = []
    with _daemon() as socket, tensord.connect(socket, timeout=10) as client:
        for key in requests:
            hits.append(client.get_many([str(key)])[0] is not None)
            if not hits[-1]:
                client.put(str(key), client.empty(sizes[key], "uint8"), evictable=True)
    # The first third only fills the caches.
    ours, ideal = (100 * numpy.mean(one[len(one) // 3 :]) for one in (hits, _ideal_hits(requests, sizes)))
    return Row(
        "hit rate under Zipf traffic, with values of 16 KiB to 4 MiB",
        f"{ours:.1f}%",
        f"{ideal:.1f}% an ideal LRU of the same bytes",
        f"{ideal - ours:.1f} points below",
        "at most 2",
        verdict(ideal - ours <= 2),
    )


def measure(repetitions: int) -> Iterator[Row]:
    yield _batch_row("2 MiB", 2 << 20, 5, repetitions)
    yield _batch_row("16 KiB", 16 << 10, 1, repetitions)
    if HAS_BATCHES:
        yield _hit_rate_row()

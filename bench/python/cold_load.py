"""Loads a checkpoint of 4 GiB that is not in the page cache, beside the disk's own rate and three other loaders."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import mmap
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Any

import numpy
from free_memory import freshen, huge_pages
from harness import Row, Worker, absent, check, floor_row, medians, speed_row, temporary_folder, verdict
from stores import daemon

import tensord

TENSORS = 256
TENSOR_BYTES = 16 << 20
SIZE = TENSORS * TENSOR_BYTES
OF_THE_DISK = 0.9
MOST_CACHED = 0.01
MOST_REPETITIONS = 3
TRANSFER_BYTES = 4 << 20
READS_AT_ONCE = 4


def _touch(tensors: Mapping[str, Any]) -> int:
    """Reads every page, since a loader may only have mapped the file."""
    return sum(int(numpy.asarray(tensors[f"w{at}"])[:: mmap.PAGESIZE // 4].sum()) * at for at in range(TENSORS))


def _with_safetensors(path: str) -> Mapping[str, Any]:
    from safetensors.torch import load_file

    return load_file(path)


def _with_fastsafetensors(path: str) -> Mapping[str, Any]:
    from fastsafetensors import fastsafe_open

    # Each block gets a thread, and by default this whole file would be one block.
    with fastsafe_open([path], device="cpu", nogds=True, max_copy_block_size=256 << 20) as file:
        return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118


def _with_runai(path: str) -> Mapping[str, Any]:
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as streamer:
        streamer.stream_file(path, owned=True)
        return dict(streamer.get_tensors())


PEERS: dict[str, tuple[str, Callable[[str], Mapping[str, Any]]]] = {
    "safetensors": ("safetensors", _with_safetensors),
    "fastsafetensors": ("fastsafetensors", _with_fastsafetensors),
    "the Run:ai streamer": ("runai_model_streamer", _with_runai),
}


class Checkpoint:
    def __init__(self, socket: str, folder: str, packages: list[str]) -> None:
        for package in packages:
            __import__(package)
        self.client = tensord.connect(socket)
        self.path = f"{folder}/model.safetensors"
        values = numpy.random.default_rng(0).integers(1 << 31, size=TENSOR_BYTES // 4 + TENSORS, dtype=numpy.int32)
        tensors = {f"w{at}": values[at : at + TENSOR_BYTES // 4] for at in range(TENSORS)}
        tensord.save(tensors, self.path)
        self.expected = _touch(tensors)
        self.most_left_cached = 0

    def _cached_bytes(self) -> int:
        with open(self.path, "rb") as file, mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE) as mapping:
            pages = numpy.zeros(-(-len(mapping) // mmap.PAGESIZE), numpy.uint8)
            start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(mapping)))
            if ctypes.CDLL(None).mincore(start, ctypes.c_size_t(len(mapping)), pages.ctypes) != 0:
                raise RuntimeError("mincore failed")
        return int((pages & 1).sum()) * mmap.PAGESIZE

    def evict(self) -> int:
        """Returns how many bytes stay in the page cache, as all do on tmpfs."""
        gc.collect()
        with open(self.path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return self._cached_bytes()

    def _time(self, work: str, load: Callable[[str], Mapping[str, Any]]) -> float:
        if self._cached_bytes():
            raise RuntimeError("the file could not be evicted from the page cache")
        start = perf_counter()
        tensors = load(self.path)
        found = _touch(tensors)
        seconds = perf_counter() - start
        check(work, found, self.expected)
        return seconds

    def load(self, is_pool_warm: bool) -> float:
        if is_pool_warm:
            self.client.empty(SIZE, "uint8").close()
        else:
            freshen(SIZE)
        seconds = self._time("load", lambda path: self.client.load("model", path).numpy())
        self.most_left_cached = max(self.most_left_cached, self._cached_bytes())
        self.client.remove("model")
        self.client.trim()
        self.evict()
        return seconds

    def load_with(self, peer: str) -> float:
        freshen(SIZE)
        seconds = self._time(peer, PEERS[peer][1])
        self.evict()
        return seconds

    def read_directly(self, keeps_all: bool) -> float:
        """Into new memory for all of the file, or else into the same few megabytes again and again."""
        room = SIZE if keeps_all else READS_AT_ONCE * TRANSFER_BYTES
        freshen(room)
        with (
            open(os.open(self.path, os.O_RDONLY | os.O_DIRECT), "rb", buffering=0) as file,
            huge_pages(room) as memory,
            memoryview(memory) as view,
            ThreadPoolExecutor(READS_AT_ONCE) as threads,
        ):

            def read(thread: int) -> int:
                offsets = range(thread * TRANSFER_BYTES, SIZE, READS_AT_ONCE * TRANSFER_BYTES)
                return sum(os.preadv(file.fileno(), [view[at % room :][:TRANSFER_BYTES]], at) for at in offsets)

            start = perf_counter()
            check("direct reads", sum(threads.map(read, range(READS_AT_ONCE))), SIZE)
            return perf_counter() - start


def measure(repetitions: int) -> Iterator[Row]:
    work = "`load` 4 GiB that is not in the page cache"
    missing = {peer: absent("torch", package) for peer, (package, _) in PEERS.items()}
    present = [peer for peer in PEERS if not missing[peer]]
    with (
        daemon() as socket,
        # /tmp is often in memory.
        temporary_folder("/var/tmp") as folder,
        contextlib.closing(Worker(Checkpoint, socket, folder, [PEERS[peer][0] for peer in present])) as worker,
    ):
        if worker.call(Checkpoint.evict):
            yield Row(work, "files in /var/tmp stay in memory", "", "", "", "not run")
            return
        trials = {
            "ours": functools.partial(worker.call, Checkpoint.load, False),
            "warm pool": functools.partial(worker.call, Checkpoint.load, True),
            "disk": functools.partial(worker.call, Checkpoint.read_directly, False),
            "new memory": functools.partial(worker.call, Checkpoint.read_directly, True),
        } | {peer: functools.partial(worker.call, Checkpoint.load_with, peer) for peer in present}
        seconds = medians(trials, min(repetitions, MOST_REPETITIONS))
        cached = worker.call(getattr, "most_left_cached")
    yield speed_row(work, seconds["ours"], "direct reads", seconds["disk"], OF_THE_DISK)
    yield floor_row(work, seconds["ours"], "direct reads into new memory", seconds["new memory"])
    for peer in PEERS:
        yield speed_row(work, seconds["ours"], peer, missing[peer] or seconds[peer], 1)
    warm = f"{work}, into memory that the pool already has"
    yield speed_row(warm, seconds["warm pool"], "direct reads", seconds["disk"], OF_THE_DISK)
    share = cached / SIZE
    yield Row(
        "what such a `load` leaves in the page cache",
        f"{cached / 2**20:.1f} MiB",
        "4 GiB the file",
        f"{share:.2%}",
        f"at most {MOST_CACHED:.0%}",
        verdict(share <= MOST_CACHED),
        {"unit": "bytes", "median": cached},
    )

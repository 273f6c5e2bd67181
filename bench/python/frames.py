"""Frames of 6 MiB through a bounded multiprocessing.Queue. The producer fills each; the consumer reads every page."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from multiprocessing.queues import Queue
from time import perf_counter
from typing import Any

from harness import PATIENCE_SECONDS, Row, Worker, absent, check, floor_row, medians, processes, speed_row
from stores import daemon

import tensord

FRAME_BYTES = 6 << 20
PAGE_BYTES = 4096
DEPTH = 4
FRAMES = 100
NEW, REUSED = "`torch.multiprocessing`", "`torch.multiprocessing`, reusing a ring of tensors"
FILLING = "filling such a ring alone"


def _keep(queue: Queue[Any]) -> Queue[Any]:
    return queue


def _consume(queue: Queue[Any]) -> int:
    return sum(int(queue.get(timeout=PATIENCE_SECONDS).numpy()[::PAGE_BYTES].sum()) for _ in range(FRAMES))


def _time_frames(queue: Queue[Any], consumer: Worker, allocate: Callable[[], Any]) -> float:
    total = consumer.start(_consume)
    start = perf_counter()
    for index in range(FRAMES):
        frame = allocate()
        frame.numpy().fill(index)
        queue.put(frame, timeout=PATIENCE_SECONDS)
    check("the consumer", total.result(), FRAME_BYTES // PAGE_BYTES * sum(range(FRAMES)))
    return (perf_counter() - start) / FRAMES


def _time_filling(frames: list[Any]) -> float:
    start = perf_counter()
    for index in range(FRAMES):
        frames[index % len(frames)].numpy().fill(index)
    return (perf_counter() - start) / FRAMES


def _shared_torch_frame() -> Any:
    import torch

    # As a DataLoader's workers do. share_memory_() would add a copy.
    storage = torch.UntypedStorage._new_shared(FRAME_BYTES)  # type: ignore[no-untyped-call]
    return torch.empty(0, dtype=torch.uint8).set_(storage)


def measure(repetitions: int) -> Iterator[Row]:
    queue = processes.Queue(DEPTH)
    with (
        daemon() as socket,
        tensord.connect(socket, timeout=10) as client,
        contextlib.closing(Worker(_keep, queue)) as consumer,
    ):
        allocators: dict[str, Callable[[], Any]] = {"tensord": lambda: client.empty(FRAME_BYTES, "uint8")}
        if not absent("torch"):
            allocators[NEW] = _shared_torch_frame
            # torch's docs advise reuse. Besides those in the queue, one frame is being filled and one being read.
            allocators[REUSED] = itertools.cycle([_shared_torch_frame() for _ in range(DEPTH + 2)]).__next__
        trials = {name: functools.partial(_time_frames, queue, consumer, make) for name, make in allocators.items()}
        trials[FILLING] = functools.partial(_time_filling, [allocators["tensord"]() for _ in range(DEPTH + 2)])
        for warm in trials.values():
            warm()
        seconds = medians(trials, repetitions)
    work = "a filled 6 MiB tensor through `multiprocessing.Queue`"
    for peer in (NEW, REUSED):
        yield speed_row(work, seconds["tensord"], peer, absent("torch") or seconds[peer], 20)
    yield floor_row(work, seconds["tensord"], FILLING, seconds[FILLING])

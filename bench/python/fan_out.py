"""A camera's frames go to four processes, and each scales every frame down, as a model's first step does."""

from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
from collections.abc import Callable, Iterator
from multiprocessing.shared_memory import SharedMemory
from time import perf_counter
from typing import Any, NamedTuple

import numpy
from harness import Row, Worker, absent, check, gain_row, medians, processes, temporary_folder
from stores import daemon

import tensord

SHAPE = (1080, 1920, 3)
MODELS = 4
DEPTH = 4
FRAMES = 40
OURS, QUEUES, ZEROMQ = "tensord", "`multiprocessing.Queue`", "ZeroMQ"
RING = "a ring of one's own in `multiprocessing.shared_memory`"


class Way(NamedTuple):
    # Makes a frame of that shade, and sends it to all.
    send: Callable[[int], None]
    # For each model, a generator function of its frames, and the arguments.
    sources: list[tuple[Any, ...]]


def _sample(frame: Any) -> int:
    return int(frame[::5, ::9, 1].copy()[-1, -1])


def _watch(frames: Iterator[Any]) -> int:
    return sum(map(_sample, itertools.islice(frames, FRAMES)))


def _from_channel(socket: str) -> Iterator[Any]:
    receiver = tensord.connect(socket, timeout=10).receiver("camera", depth=DEPTH)
    return (message.value.numpy() for message in receiver)


@contextlib.contextmanager
def _channel() -> Iterator[Way]:
    with daemon() as socket, tensord.connect(socket, timeout=10) as client:
        sender = client.sender("camera", min_receivers=MODELS)

        def send(shade: int) -> None:
            frame = client.empty(SHAPE, "uint8")
            frame.numpy().fill(shade)
            sender.send(frame)

        yield Way(send, [(_from_channel, socket)] * MODELS)


def _from_queue(queue: Any) -> Iterator[Any]:
    while True:
        yield queue.get()


@contextlib.contextmanager
def _queues() -> Iterator[Way]:
    queues = [processes.Queue(DEPTH) for _ in range(MODELS)]

    def send(shade: int) -> None:
        frame = numpy.full(SHAPE, shade, "uint8")
        for queue in queues:
            queue.put(frame)

    yield Way(send, [(_from_queue, queue) for queue in queues])


def _from_zeromq(address: str) -> Iterator[Any]:
    zmq = importlib.import_module("zmq")
    socket = zmq.Context().socket(zmq.PULL)
    socket.set_hwm(DEPTH)
    socket.connect(address)
    while True:
        yield numpy.frombuffer(socket.recv(copy=False), "uint8").reshape(SHAPE)


@contextlib.contextmanager
def _zeromq() -> Iterator[Way]:
    zmq = importlib.import_module("zmq")
    with temporary_folder() as folder, zmq.Context() as context, contextlib.ExitStack() as stack:
        addresses = [f"ipc://{folder}/{index}" for index in range(MODELS)]
        # PUB would drop frames.
        sockets = [stack.enter_context(context.socket(zmq.PUSH)) for _ in addresses]
        for socket, address in zip(sockets, addresses, strict=True):
            socket.set_hwm(DEPTH)
            socket.bind(address)

        def send(shade: int) -> None:
            frame = numpy.full(SHAPE, shade, "uint8")
            for socket in sockets:
                socket.send(frame, copy=False)

        yield Way(send, [(_from_zeromq, address) for address in addresses])


def _slots(memory: SharedMemory) -> Iterator[Any]:
    return itertools.cycle(numpy.ndarray((DEPTH + 1, *SHAPE), "uint8", memory.buf))


def _from_ring(memory: SharedMemory, filled: Any, free: Any) -> Iterator[Any]:
    for frame in _slots(memory):
        filled.acquire()
        yield frame
        free.release()


@contextlib.contextmanager
def _ring() -> Iterator[Way]:
    memory = SharedMemory(create=True, size=(DEPTH + 1) * int(numpy.prod(SHAPE)))
    counts = [(processes.Semaphore(0), processes.Semaphore(DEPTH + 1)) for _ in range(MODELS)]
    slots = _slots(memory)

    def send(shade: int) -> None:
        for _, free in counts:
            free.acquire()
        next(slots).fill(shade)
        for filled, _ in counts:
            filled.release()

    try:
        yield Way(send, [(_from_ring, memory, *pair) for pair in counts])
    finally:
        memory.unlink()


def _time_frames(way: Way, models: list[Worker]) -> float:
    totals = [model.start(_watch) for model in models]
    start = perf_counter()
    for shade in range(FRAMES):
        way.send(shade)
    for total in totals:
        check("a model", total.result(), sum(range(FRAMES)))
    return (perf_counter() - start) / FRAMES


def measure(repetitions: int) -> Iterator[Row]:
    ways = {OURS: _channel, QUEUES: _queues, RING: _ring} | ({} if absent("zmq") else {ZEROMQ: _zeromq})
    with contextlib.ExitStack() as stack:
        trials = {}
        for name, start in ways.items():
            way = stack.enter_context(start())
            models = [stack.enter_context(contextlib.closing(Worker(*source))) for source in way.sources]
            trials[name] = functools.partial(_time_frames, way, models)
            trials[name]()
        seconds = medians(trials, repetitions)
    work = f"a 1080p frame, filled and then sampled by {MODELS} processes"
    for peer in (QUEUES, ZEROMQ, RING):
        yield gain_row(work, seconds[OURS], peer, seconds.get(peer, "zmq is not installed"))

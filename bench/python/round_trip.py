"""A message to another process and one back. Each side allocates, sends, receives and releases."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import json
import os
import statistics
from collections.abc import Callable, Iterator
from time import perf_counter, sleep
from typing import Any

from harness import PATIENCE_SECONDS, Row, Timing, Worker, absent, medians, processes, speed_row, temporary_folder
from stores import daemon

import tensord

BYTES = 4096
SAMPLE_SECONDS = 0.1
ICEORYX2, ZENOH, TORCH = "iceoryx2, polling", "zenoh's shared memory", "`torch.multiprocessing.Queue`"
# For the default `spin`, which can go wrong for a whole run.
RUNS, TRIPS_IN_RUN, PAUSE_SECONDS = 8, 20_000, 0.1
# What a side does to send, and to receive.
Side = tuple[Callable[[], object], Callable[[], object]]


def _tensord(socket: str, outward: str, inward: str, **options: Any) -> Side:
    client = tensord.connect(socket, timeout=10)
    tx, rx = client.sender(outward, min_receivers=1), client.receiver(inward, **options)
    return lambda: tx.send(client.empty(BYTES, "uint8")), lambda: rx.recv().value


def _iceoryx2(folder: str, outward: str, inward: str) -> Side:
    import iceoryx2 as iox2

    config = iox2.config.default()
    config.global_cfg.root_path = iox2.Path.new(folder)
    node = iox2.NodeBuilder.new().config(config).create(iox2.ServiceType.Ipc)
    sent, received = (
        node.service_builder(iox2.ServiceName.new(f"{os.path.basename(folder)}/{name}"))
        .publish_subscribe(iox2.Slice[ctypes.c_uint8])
        .open_or_create()
        for name in (outward, inward)
    )
    publisher = sent.publisher_builder().initial_max_slice_len(BYTES).create()
    subscriber = received.subscriber_builder().create()

    def receive() -> object:
        while (sample := subscriber.receive()) is None:
            pass
        return sample.payload()

    return lambda: publisher.loan_slice_uninit(BYTES).assume_init().send(), receive


class _Zenoh:
    """One of two peers on a Unix socket, which look for no others."""

    def __init__(self, folder: str, outward: str, inward: str) -> None:
        import zenoh
        from zenoh import shm

        address = [f"unixsock-stream/{folder}/zenoh"]
        listens = outward < inward
        config = {
            "mode": "peer",
            "listen": {"endpoints": address if listens else []},
            "connect": {"endpoints": [] if listens else address},
            "scouting": {"multicast": {"enabled": False}, "gossip": {"enabled": False}},
            "transport": {"unicast": {"lowlatency": True, "qos": {"enabled": False}}},
        }
        self._session = zenoh.open(zenoh.Config.from_json5(json.dumps(config)))
        self._provider = shm.ShmProvider.default_backend(256 * BYTES)
        self._policy = shm.BlockOn(shm.Defragment(shm.GarbageCollect()))
        self._publisher = self._session.declare_publisher(outward, congestion_control=zenoh.CongestionControl.BLOCK)
        self._subscriber = self._session.declare_subscriber(inward)
        self._matched = False

    def send(self) -> None:
        if not self._matched:
            self._await_subscriber()
        self._publisher.put(self._provider.alloc(BYTES, self._policy))

    def receive(self) -> object:
        if (payload := self._subscriber.recv().payload.as_shm()) is None:
            raise RuntimeError("zenoh has not used shared memory")
        return payload

    def _await_subscriber(self) -> None:
        deadline = perf_counter() + PATIENCE_SECONDS
        while not self._publisher.matching_status.matching:
            if perf_counter() > deadline:
                raise RuntimeError("zenoh's two peers have not met")
            sleep(0.01)
        self._matched = True


def _zenoh(folder: str, outward: str, inward: str) -> Side:
    peer = _Zenoh(folder, outward, inward)
    return peer.send, peer.receive


def _torch(outward: Any, inward: Any) -> Side:
    import torch

    # Its docs advise reusing a shared tensor over allocating one for each message.
    tensor = torch.empty(BYTES, dtype=torch.uint8).share_memory_()
    return lambda: outward.put(tensor), lambda: inward.get(timeout=PATIENCE_SECONDS)


def _echo(side: Side, count: int) -> None:
    send, receive = side
    for _ in range(count + 1):
        receive()
        send()


def _ask(side: Side, count: int) -> float:
    send, receive = side
    send()
    receive()  # Both sides are now running.
    start = perf_counter()
    for _ in range(count):
        send()
        receive()
    return (perf_counter() - start) / count


def _median_trip(side: Side, count: int) -> float:
    send, receive = side
    seconds = []
    for _ in range(count + 1):
        start = perf_counter()
        send()
        receive()
        seconds.append(perf_counter() - start)
    return statistics.median(seconds)


def _time(asker: Worker, echoer: Worker, count: int, ask: Callable[[Side, int], float] = _ask) -> float:
    echoed = echoer.start(_echo, count)
    seconds: float = asker.call(ask, count)
    echoed.result()
    return seconds


def _joined(side: Side) -> None:
    """Returns once the worker has made its side, before which iceoryx2 would lose a message."""


@contextlib.contextmanager
def _pair(make: Callable[..., Side], there: object, back: object) -> Iterator[tuple[Worker, Worker]]:
    with (
        contextlib.closing(Worker(make, there, back)) as asker,
        contextlib.closing(Worker(make, back, there)) as echoer,
    ):
        for worker in (echoer, asker):
            worker.call(_joined)
        yield asker, echoer


def _default_spin_row(socket: str, polling: Timing) -> Row:
    def run(number: int) -> float:
        with _pair(functools.partial(_tensord, socket), f"there {number}", f"back {number}") as pair:
            sleep(PAUSE_SECONDS)
            return _time(*pair, TRIPS_IN_RUN, _median_trip)

    worst = Timing([max(map(run, range(RUNS)))])
    work = f"the round trip with the default `spin`: the worst median of {RUNS} runs"
    return speed_row(work, worst, "with `spin=None`", polling, 0.67)


def measure(repetitions: int) -> Iterator[Row]:
    with daemon() as socket, temporary_folder() as folder, contextlib.ExitStack() as workers:

        def trial(make: Callable[..., Side], there: object, back: object) -> Callable[[], float]:
            pair = workers.enter_context(_pair(make, there, back))
            # Polling on a busy machine takes a time slice for each trip, so no fixed count suits.
            count = 10
            while count * _time(*pair, count) < SAMPLE_SECONDS:
                count *= 4
            return functools.partial(_time, *pair, count)

        trials = {"tensord": trial(functools.partial(_tensord, socket, spin=None), "there", "back")}
        if not absent("iceoryx2"):
            trials[ICEORYX2] = trial(functools.partial(_iceoryx2, folder), "there", "back")
        if not absent("zenoh"):
            trials[ZENOH] = trial(functools.partial(_zenoh, folder), "there", "back")
        if not absent("torch"):
            trials[TORCH] = trial(_torch, processes.Queue(), processes.Queue())
        seconds = medians(trials, repetitions)
        default_spin = _default_spin_row(socket, seconds["tensord"])
    for peer, package, target in ((ICEORYX2, "iceoryx2", 4), (ZENOH, "zenoh", 1), (TORCH, "torch", 50)):
        theirs = absent(package) or seconds[peer]
        yield speed_row("a channel's round trip of 4 KiB, polling", seconds["tensord"], peer, theirs, target)
    yield default_spin

"""A request with an image goes to one of three replicas, and an answer with its scores comes back."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import importlib
import itertools
import pickle
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, NamedTuple

import local_ray
import numpy
from harness import Row, absent, check, medians, processes, speed_row, temporary_folder
from stores import daemon

import tensord

REPLICAS = 3
AT_ONCE = 6
SAMPLE_SECONDS = 0.5
REQUEST = {"id": "r1", "texts": ["a cat"], "image": numpy.ones((320, 640, 3), "uint8"), "mask": None}
SCORES = numpy.ones(1000, "float32")
RAY, ZEROMQ = "Ray actors", "ZeroMQ with pickle"


class Caller(NamedTuple):
    ask: Callable[[], Any]
    # Given the number of the task that asks.
    ask_async: Callable[[int], Awaitable[Any]]


def _answer(request: dict[str, Any]) -> dict[str, Any]:
    return {"id": request["id"], "corner": int(request["image"][-1, -1, -1]), "scores": SCORES}


@contextlib.contextmanager
def _replicas(serve: Callable[[str], None], addresses: list[str]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for address in addresses:
            (process := processes.Process(target=serve, args=(address,))).start()
            stack.callback(process.join)
            stack.callback(process.kill)
        yield


def _serve_tensord(socket: str) -> None:
    for message in tensord.connect(socket, timeout=10).receiver("model", group="replicas"):
        message.reply(tensord.pack(_answer(tensord.unpack(message.value))))


@contextlib.contextmanager
def _tensord() -> Iterator[Caller]:
    with daemon() as socket, _replicas(_serve_tensord, [socket] * REPLICAS):
        sender = tensord.connect(socket, timeout=10).sender("model", min_receivers=REPLICAS)

        async def ask_async(_: int) -> Any:
            return tensord.unpack((await sender.request_async(tensord.pack(REQUEST))).value)

        yield Caller(lambda: tensord.unpack(sender.request(tensord.pack(REQUEST)).value), ask_async)


def _serve_zeromq(address: str) -> None:
    zmq = importlib.import_module("zmq")
    socket = zmq.Context().socket(zmq.REP)
    socket.bind(address)
    while True:
        socket.send(pickle.dumps(_answer(pickle.loads(socket.recv(copy=False))), 5))


@contextlib.contextmanager
def _zeromq() -> Iterator[Caller]:
    zmq, zmq_asyncio = importlib.import_module("zmq"), importlib.import_module("zmq.asyncio")
    with temporary_folder() as folder, zmq.Context() as context, contextlib.ExitStack() as stack:
        addresses = [f"ipc://{folder}/{index}" for index in range(REPLICAS)]
        stack.enter_context(_replicas(_serve_zeromq, addresses))
        plain = stack.enter_context(context.socket(zmq.REQ))
        of_tasks = [stack.enter_context(zmq_asyncio.Socket(context, zmq.REQ)) for _ in range(AT_ONCE)]
        for socket, address in itertools.product([plain, *of_tasks], addresses):
            socket.connect(address)

        def ask() -> Any:
            plain.send(pickle.dumps(REQUEST, 5), copy=False)
            return pickle.loads(plain.recv())

        async def ask_async(task: int) -> Any:
            await of_tasks[task].send(pickle.dumps(REQUEST, 5), copy=False)
            return pickle.loads(await of_tasks[task].recv())

        yield Caller(ask, ask_async)


class _Actor:
    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        return _answer(request)


@contextlib.contextmanager
def _ray() -> Iterator[Caller]:
    with local_ray.running():
        ray = importlib.import_module("ray")
        actors = itertools.cycle([ray.remote(num_cpus=0)(_Actor).remote() for _ in range(REPLICAS)])
        yield Caller(
            lambda: ray.get(next(actors).answer.remote(REQUEST)), lambda _: next(actors).answer.remote(REQUEST)
        )


def _one_at_a_time(caller: Caller) -> float:
    start, count, corners = time.perf_counter(), 0, 0
    while time.perf_counter() - start < SAMPLE_SECONDS:
        corners += caller.ask()["corner"]
        count += 1
    check("a request", corners, count)
    return (time.perf_counter() - start) / count


def _several_at_once(caller: Caller, loop: asyncio.AbstractEventLoop) -> float:
    start, corners = time.perf_counter(), []

    async def keep_asking(task: int) -> None:
        while time.perf_counter() - start < SAMPLE_SECONDS:
            corners.append((await caller.ask_async(task))["corner"])

    loop.run_until_complete(asyncio.gather(*(loop.create_task(keep_asking(task)) for task in range(AT_ONCE))))
    check("a request", sum(corners), len(corners))
    return (time.perf_counter() - start) / len(corners)


def measure(repetitions: int) -> Iterator[Row]:
    with contextlib.ExitStack() as stack:
        loop = stack.enter_context(contextlib.closing(asyncio.new_event_loop()))
        callers = {"tensord": stack.enter_context(_tensord())}
        for peer, package, start in ((ZEROMQ, "zmq", _zeromq), (RAY, "ray", _ray)):
            if not absent(package):
                callers[peer] = stack.enter_context(start())
        ways: dict[str, Callable[[Caller], float]] = {
            "one at a time": _one_at_a_time,
            f"{AT_ONCE} at once in asyncio": functools.partial(_several_at_once, loop=loop),
        }
        for way, run in ways.items():
            trials = {peer: functools.partial(run, caller) for peer, caller in callers.items()}
            medians(trials, 2)
            seconds = medians(trials, repetitions)
            work = f"a packed request with a 600 KiB image, to {REPLICAS} replicas and back, {way}"
            for peer, package, target in ((RAY, "ray", 20), (ZEROMQ, "zmq", 3)):
                yield speed_row(work, seconds["tensord"], peer, absent(package) or seconds[peer], target)

"""Putting and getting blocks of 2 MiB in a store that is full, beside Redis, Mooncake's store and Vineyard.

Each store is measured by this file as a program, in a network of its own, because Mooncake listens on TCP ports.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy
from harness import PATIENCE_SECONDS, Row, Timing, absent, check, server, speed_row, temporary_folder

import tensord

BLOCK = 2 << 20
CAPACITY = 512 << 20
BATCH = 64

# A put, and a get that returns a buffer of the block.
Calls = tuple[Callable[[str, Any], object], Callable[[str], Any]]


@contextlib.contextmanager
def _running(command: list[str], is_up: Callable[[], bool]) -> Iterator[None]:
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            deadline = time.monotonic() + PATIENCE_SECONDS
            while not is_up():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{command[0]} did not start")
                time.sleep(0.02)
            yield
        finally:
            process.kill()


@contextlib.contextmanager
def _tensord(folder: str) -> Iterator[Calls]:
    config = Path(folder, "config")
    config.write_text(f"[pool.default]\ncapacity = {CAPACITY}\n")
    with server(Path(tensord.__file__).parent / "bin/tensord", "--config", str(config)) as path:
        client = tensord.connect(path, timeout=10)
        yield (lambda name, block: client.put(name, block, evictable=True)), lambda name: client.get(name).numpy()


@contextlib.contextmanager
def _redis(folder: str) -> Iterator[Calls]:
    path = Path(folder, "socket")
    options = f"--port 0 --unixsocket {path} --maxmemory {CAPACITY} --maxmemory-policy allkeys-lru"
    with _running(["redis-server", *options.split(), "--save", ""], path.exists):
        client = importlib.import_module("redis").Redis(unix_socket_path=str(path))
        yield (lambda name, block: client.set(name, block.data)), client.get


@contextlib.contextmanager
def _mooncake(_folder: str) -> Iterator[Calls]:
    def listens() -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", 50051)) == 0

    # With this it copies within a process, and does not go through TCP.
    os.environ |= {"MC_STORE_MEMCPY": "1", "GLOG_minloglevel": "3"}
    module = importlib.import_module("mooncake.store")
    master = [str(Path(sys.executable).with_name("mooncake_master")), "--default_kv_lease_ttl=50"]
    with _running(master, listens):
        store = module.MooncakeDistributedStore()
        if store.setup("127.0.0.1", "P2PHANDSHAKE", CAPACITY, 64 << 20, "tcp", "", "127.0.0.1:50051") != 0:
            raise RuntimeError("Mooncake's store did not start")

        def put(name: str, block: Any) -> None:
            # It evicts in the background, and refuses until then.
            while store.put(name, block.data) != 0:
                time.sleep(0.0005)

        yield put, store.get_buffer
        store.close()


@contextlib.contextmanager
def _vineyard(folder: str) -> Iterator[Calls]:
    program = importlib.import_module("vineyard.deploy.utils").find_vineyardd_path()
    with server(program, "--meta=local", "--norpc", f"--size={2 * CAPACITY}") as path:
        client = importlib.import_module("vineyard").connect(path, config=folder)
        ids: dict[str, Any] = {}
        order: deque[str] = deque()

        def put(name: str, block: Any) -> None:
            # It has no eviction, so its user deletes the oldest.
            if len(order) == CAPACITY // BLOCK:
                client.delete(ids.pop(order.popleft()))
            ids[name] = client.put(block)
            order.append(name)

        yield put, lambda name: client.get(ids[name])


STORES = {"tensord": _tensord, "Redis": _redis, "Mooncake's store": _mooncake, "Vineyard": _vineyard}


def _seconds_for_each_block(store: str, rounds: int) -> list[float]:
    blocks = [numpy.full(BLOCK, number, "uint8") for number in range(BATCH)]
    filling = 2 * CAPACITY // (BATCH * BLOCK)
    seconds = []
    with temporary_folder() as folder, STORES[store](folder) as (put, get):
        for turn in range(filling + rounds):
            start = time.perf_counter()
            for number, block in enumerate(blocks):
                put(f"{turn}/{number}", block)
            found = ((number, get(f"{turn}/{number}")) for number in range(BATCH))
            hits = {number: memoryview(block)[-1] for number, block in found if block is not None}
            seconds.append((time.perf_counter() - start) / BATCH)
            # Redis's LRU is approximate, so it loses some new blocks. A miss is quick, which favours it.
            check(store, sum(hits.values()), sum(range(BATCH) if store == "tensord" else hits))
    return seconds[filling:]


def _measure_apart(store: str, rounds: int) -> Timing:
    with temporary_folder() as folder:
        result = Path(folder, "result")
        alone = ["unshare", "--net", "--map-root-user", "sh", "-c", 'busybox ip link set lo up && exec "$@"', "sh"]
        subprocess.run([*alone, sys.executable, __file__, store, str(rounds), result], check=True, stdout=sys.stderr)
        return Timing(json.loads(result.read_text()))


def measure(repetitions: int) -> Iterator[Row]:
    # scripts/bench-compare runs this on earlier packages too.
    if not hasattr(tensord.Client, "get_many"):
        return
    ours = _measure_apart("tensord", 4 * repetitions)
    no_redis = None if shutil.which("redis-server") else "redis-server is not installed"
    for peer, missing, at_least in (
        ("Redis", no_redis or absent("redis"), 5),
        ("Mooncake's store", absent("mooncake"), 3),
        ("Vineyard", absent("vineyard"), 3),
    ):
        theirs = missing or _measure_apart(peer, 4 * repetitions)
        yield speed_row("`put` and `get` of 2 MiB in a full store", ours, peer, theirs, at_least)


if __name__ == "__main__":
    Path(sys.argv[3]).write_text(json.dumps(_seconds_for_each_block(sys.argv[1], int(sys.argv[2]))))

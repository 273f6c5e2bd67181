"""The code of the guides to Triton, ONNX Runtime, NIXL and the model libraries, beside what a user would run instead.

scripts/test-recipes bench [triton] [onnx] [nixl] [models]
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from harness import Row, Timing, floor_row, medians, processes, run_subjects, temporary_folder
from own_memory import WORKERS, added_mib
from support import Daemon, code_in, eventually

import tensord

REPETITIONS = 7
SIZES = {"4 KiB": 1 << 10, "6 MiB": 6 << 18, "96 MiB": 96 << 18}


def _run(code: str) -> dict[str, Any]:
    names: dict[str, Any] = {}
    with contextlib.redirect_stdout(sys.stderr):
        exec(code, names)
    return names


def _seconds(call: Callable[[], object], count: int = 20) -> float:
    call()
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count


def _compare(work: str, ours: Callable[[], object], peers: dict[str, Callable[[], object]]) -> Iterator[Row]:
    calls = {"": ours, **peers}
    times = medians({key: functools.partial(_seconds, call) for key, call in calls.items()}, REPETITIONS)
    return (floor_row(work, times[""], peer, times[peer]) for peer in peers)


@contextlib.contextmanager
def _daemon(settings: str = "") -> Iterator[tensord.Client]:
    with Daemon(settings=settings) as daemon, tensord.connect(daemon.socket) as client:
        os.environ["TENSORD_SOCKET"] = daemon.socket
        yield client


def _triton_rows(recipe: dict[str, Any], size: str) -> Iterator[Row]:
    from tritonclient.utils import shared_memory

    http, server = recipe["http"], recipe["triton"]
    x = recipe["client"].tensor(np.ones(SIZES[size], np.float32), pool="triton")

    def over_http() -> object:
        given = http.InferInput("x", x.shape, "FP32").set_data_from_numpy(x.numpy())
        return server.infer("double", [given]).as_numpy("y")

    def in_own_region() -> object:
        given, wanted = http.InferInput("x", x.shape, "FP32"), http.InferRequestedOutput("y")
        given.set_shared_memory("own", x.nbytes)
        wanted.set_shared_memory("own", x.nbytes, x.nbytes)
        return server.infer("double", [given], outputs=[wanted])

    def copied_through_own_region() -> object:
        shared_memory.set_shared_memory_region(region, [x.numpy()])
        in_own_region()
        return recipe["client"].tensor(shared_memory.get_contents_as_numpy(region, np.float32, x.shape, x.nbytes))

    key = f"/bench-{os.getpid()}"
    region = shared_memory.create_shared_memory_region("own", key, 2 * x.nbytes)
    try:
        server.register_system_shared_memory("own", key, 2 * x.nbytes)
        peers = {
            "HTTP": over_http,
            "a region of one's own": in_own_region,
            "that with a copy in and out": copied_through_own_region,
        }
        work = f"Triton, {size} in and out"
        yield from _compare(work, lambda: recipe["infer"]("double", x, x.shape, "float32"), peers)
        server.unregister_system_shared_memory("own")
    finally:
        shared_memory.destroy_shared_memory_region(region)


def triton() -> Iterator[Row]:
    from triton_server import Triton

    page = "docs/guides/triton.md"
    settings = code_in(page, "toml")[0].removeprefix("[pool.default]")
    with temporary_folder() as folder, Triton(Path(folder)) as server, _daemon(settings):
        os.environ["TRITON_URL"] = server.url
        recipe = _run(code_in(page, "python")[0])
        for size in ("4 KiB", "6 MiB"):
            yield from _triton_rows(recipe, size)


def _onnx_rows(client: tensord.Client, recipe: dict[str, Any], size: str) -> Iterator[Row]:
    batch = client.tensor(np.ones((SIZES[size] // 10, 10), np.float32))

    def run() -> object:
        return recipe["session"].run(None, {"batch": batch.numpy()})[0]

    work = f"ONNX Runtime, a Relu of {size} and its `put`"
    peers: dict[str, Callable[[], object]] = {"`run` and `put`": lambda: client.put("scores", run())}
    return _compare(work, lambda: client.put("scores", recipe["classify"](batch)), peers)


def onnx() -> Iterator[Row]:
    setup = Path("tests/python/doc_setups/guides/onnx.py").read_text()
    with temporary_folder() as folder, _daemon() as client:
        code = setup + code_in("docs/guides/onnx.md", "python")[0]
        recipe = _run(code.replace("classifier.onnx", f"{folder}/classifier.onnx"))
        for size in SIZES:
            yield from _onnx_rows(client, recipe, size)


# Both ends take the two ways in turns, and leave out the first round.
NIXL_RECEIVER = """
import socket
with Listener(("192.0.2.2", 7000)) as listener, listener.accept() as peer:
    plain = socket.socket(fileno=os.dup(peer.fileno()))
    for _ in range({rounds}):
        receive(peer)
        tensor = client.empty(*peer.recv())
        assert plain.recv_into(tensor.numpy(), 0, socket.MSG_WAITALL) == tensor.nbytes
        peer.send(client.put("tensor", tensor))
"""
NIXL_SENDER = """
import socket, time
def over_the_socket(peer, name):
    tensor = client.get(name)
    peer.send((tensor.shape, tensor.dtype))
    plain.sendall(memoryview(tensor))
    peer.recv()
with Client(("192.0.2.2", 7000)) as peer:
    plain = socket.socket(fileno=os.dup(peer.fileno()))
    for way in {rounds} * [send, over_the_socket]:
        start = time.perf_counter()
        way(peer, "tensor")
        print(time.perf_counter() - start)
"""


def nixl() -> Iterator[Row]:
    from machines import two_machines

    functions = code_in("docs/guides/nixl.md", "python")[0]
    with two_machines() as (here, there), tensord.connect(here.daemon.socket) as client:
        client.put("tensor", np.ones(256 << 20, np.uint8))
        there.start(functions + NIXL_RECEIVER.format(rounds=REPETITIONS + 2))
        eventually(lambda: there.listens(7000))
        output, errors = here.start(functions + NIXL_SENDER.format(rounds=REPETITIONS + 2)).communicate()
    times = [json.loads(line) for line in output.splitlines()]
    if len(times) != 2 * (REPETITIONS + 2):
        raise RuntimeError(errors)
    yield floor_row("NIXL over TCP, 256 MiB", Timing(times[4::2]), "a plain socket", Timing(times[5::2]))


def _load(kept: list[object], code: str, socket: str | None) -> None:
    import tensord.torch
    from tensord._torch_memory import release_heap

    if socket is None:
        tensord.torch.load_module = lambda name, build: build().requires_grad_(False)
    else:
        os.environ["TENSORD_SOCKET"] = socket
    kept.append(_run(code))
    release_heap()


def _added(code: str, shared: bool) -> float:
    with _daemon() as client:
        return added_mib(client, list, _load, code, os.environ["TENSORD_SOCKET"] if shared else None)[0]


def models() -> Iterator[Row]:
    processes.set_forkserver_preload(["sentence_transformers", "timm", "diffusers.pipelines.ddpm.pipeline_ddpm"])
    embed, diffuse, classify = code_in("docs/guides/model-libraries.md", "python")
    for work, code in {
        "all-MiniLM-L6-v2": embed,
        "the same as bfloat16": embed.replace('device="cpu"', 'device="cpu", model_kwargs={"dtype": "bfloat16"}'),
        "ddpm-cifar10-32": diffuse,
        "resnet18": classify,
    }.items():
        ours, theirs = (_added(code, shared) for shared in (True, False))
        sizes = f"{ours:.0f} MiB", f"{theirs:.0f} MiB without tensord", f"{ours / theirs:.2f}x the memory"
        yield Row(f"memory added by {WORKERS} workers, {work}", *sizes, "", "")


if __name__ == "__main__":
    subjects = {subject.__name__: subject for subject in (triton, onnx, nixl, models)}
    if unknown := set(sys.argv[1:]) - set(subjects):
        sys.exit(f"cannot measure {', '.join(sorted(unknown))}; choose from {', '.join(subjects)}")
    run_subjects({name: subjects[name] for name in sys.argv[1:] or subjects})

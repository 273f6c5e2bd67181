"""From a trainer's step in float32 until 4 workers have its weights in bfloat16, and have read every page of them."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

import real_model
from harness import Row, Worker, absent, check, floor_row, medians, speed_row, temporary_folder
from stores import daemon

import tensord

WORKERS = 4
PAGE_ELEMENTS = 2048


def _join(place: str, rank: int) -> None:
    import torch.distributed

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{place}/ranks", rank=rank, world_size=WORKERS + 1)
    # As timeit does: one collection over torch's objects takes longer than the work.
    gc.disable()


def _touch(tensors: Any) -> float:
    import torch

    return float(torch.cat([tensor.view(-1)[::PAGE_ELEMENTS] for tensor in tensors]).double().sum())


def _broadcast(tensors: Any) -> None:
    import torch.distributed

    for sending in [torch.distributed.broadcast(tensor, 0, async_op=True) for tensor in tensors]:
        sending.wait()


class Trainer:
    def __init__(self, socket: str, folder: str, place: str) -> None:
        self.model = real_model.private(folder, "float32")
        self.client = tensord.connect(socket)
        self.file = f"{place}/weights.safetensors"
        # The peers convert into memory that they keep, which is faster than `.to()`.
        self.halves = {key: tensor.bfloat16() for key, tensor in self.model.named_parameters()}
        _join(place, 0)

    def step(self) -> float:
        for parameter in self.model.parameters():
            parameter.view(-1)[0] += 1
        return _touch(self._converted().values())

    def publish(self) -> None:
        tensord.torch.publish("policy", self.model, dtype="bfloat16", client=self.client)

    def save(self) -> None:
        from safetensors.torch import save_file

        # Workers may have the last file mapped.
        save_file(self._converted(), f"{self.file}.new")
        os.replace(f"{self.file}.new", self.file)

    def broadcast(self) -> None:
        _broadcast(self._converted().values())

    def _converted(self) -> dict[str, Any]:
        return {key: self.halves[key].copy_(tensor) for key, tensor in self.model.named_parameters()}


class Follower:
    def __init__(self, socket: str, folder: str, place: str, rank: int) -> None:
        import torch

        torch.set_num_threads(1)
        self.shared = real_model.shared(socket, folder, "bfloat16", name="policy")
        self.private = real_model.private(folder, "bfloat16")
        self.mapping = real_model.private(folder, "bfloat16")
        self.file = f"{place}/weights.safetensors"
        _join(place, rank)

    def update(self) -> float:
        tensord.torch.update(self.shared)
        return _touch(self.shared.parameters())

    def load(self) -> float:
        from safetensors.torch import load_file

        self.private.load_state_dict(load_file(self.file), strict=False)
        return _touch(self.private.parameters())

    def map(self) -> float:
        from safetensors.torch import load_file

        self.mapping.load_state_dict(load_file(self.file), strict=False, assign=True)
        self.mapping.tie_weights()
        return _touch(self.mapping.parameters())

    def receive(self) -> float:
        _broadcast(self.private.parameters())
        return _touch(self.private.parameters())


def _time(trainer: Worker, followers: list[Worker], send: Callable[..., None], take: Callable[..., float]) -> float:
    expected = trainer.call(Trainer.step)
    start = perf_counter()
    sending = trainer.start(send)
    if send is not Trainer.broadcast:
        sending.result()
    sums = [taking.result() for taking in [follower.start(take) for follower in followers]]
    seconds = perf_counter() - start
    sending.result()
    for found in sums:
        check(take.__name__, found, expected)
    return seconds


def measure(repetitions: int) -> Iterator[Row]:
    work = f"from a step of {real_model.LABEL} to {WORKERS} workers"
    if reason := absent("torch", "transformers", "safetensors"):
        yield Row(work, reason, "", "", "", "not run")
        return
    folder = os.path.dirname(real_model.checkpoint())
    with daemon() as socket, temporary_folder("/dev/shm") as place, contextlib.ExitStack() as stack:
        trainer = stack.enter_context(contextlib.closing(Worker(Trainer, socket, folder, place)))
        followers = [
            stack.enter_context(contextlib.closing(Worker(Follower, socket, folder, place, rank + 1)))
            for rank in range(WORKERS)
        ]
        for starting in [process.start(id) for process in (trainer, *followers)]:
            starting.result()
        ways = {
            "ours": (Trainer.publish, Follower.update),
            "file": (Trainer.save, Follower.load),
            "mapped": (Trainer.save, Follower.map),
            "gloo": (Trainer.broadcast, Follower.receive),
        }
        trials = {key: functools.partial(_time, trainer, followers, *way) for key, way in ways.items()}
        # The first steps take memory from the system, on each way.
        medians(trials, 2)
        seconds = medians(trials, repetitions)
    yield speed_row(work, seconds["ours"], "safetensors on tmpfs", seconds["file"], 5)
    yield speed_row(work, seconds["ours"], "`torch.distributed.broadcast` over gloo", seconds["gloo"], 3)
    yield floor_row(work, seconds["ours"], "safetensors on tmpfs, mapped with `assign=True`", seconds["mapped"])

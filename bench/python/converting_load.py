"""Loads 1 GiB of bfloat16 from the page cache as float32, into memory that is new."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from time import perf_counter
from typing import Any

import real_model
from free_memory import freshen
from harness import Row, Worker, absent, check, medians, speed_row, temporary_folder, time_row
from stores import daemon

import tensord

# Of the model's weights.
COPIES = 4
RESULT_BYTES = 2 << 30
AT_LEAST = 3
AT_MOST = 1.3


def _sample(tensors: dict[str, Any]) -> float:
    return sum(float(tensors[key].flatten()[::4099].double().sum()) for key in sorted(tensors))


class Files:
    def __init__(self, socket: str, folder: str) -> None:
        from safetensors.torch import load_file

        self.client = tensord.connect(socket)
        self.half, self.full = f"{folder}/bfloat16.safetensors", f"{folder}/float32.safetensors"
        model = load_file(real_model.checkpoint())
        for path, weights in [(self.half, model), (self.full, {key: one.float() for key, one in model.items()})]:
            copies = {f"{copy}.{key}": tensor for copy in range(COPIES) for key, tensor in weights.items()}
            tensord.save(copies, path)
        self.expected = _sample(copies)

    def load(self, is_converted: bool) -> float:
        freshen(RESULT_BYTES)
        start = perf_counter()
        bundle = self.client.load("model", self.half if is_converted else self.full, dtype="float32")
        seconds = perf_counter() - start
        check("load", _sample(bundle.torch()), self.expected)
        bundle.close()
        self.client.remove("model")
        self.client.trim()
        return seconds

    def load_with_safetensors(self) -> float:
        import torch
        from safetensors.torch import load_file

        freshen(RESULT_BYTES)
        start = perf_counter()
        tensors = {key: tensor.to(torch.float32) for key, tensor in load_file(self.half).items()}
        seconds = perf_counter() - start
        check("safetensors", _sample(tensors), self.expected)
        return seconds


def measure(repetitions: int) -> Iterator[Row]:
    work = "`load` 1 GiB of bfloat16 as float32"
    if reason := absent("torch", "safetensors", "huggingface_hub"):
        yield Row(work, reason, "", "", "", "not run")
        return
    with (
        daemon() as socket,
        temporary_folder("/var/tmp") as folder,
        contextlib.closing(Worker(Files, socket, folder)) as worker,
    ):
        trials = {
            "ours": functools.partial(worker.call, Files.load, True),
            "plain": functools.partial(worker.call, Files.load, False),
            "theirs": functools.partial(worker.call, Files.load_with_safetensors),
        }
        seconds = medians(trials, repetitions)
    yield speed_row(work, seconds["ours"], "safetensors and `.to()`", seconds["theirs"], AT_LEAST)
    yield time_row(work, seconds["ours"], "`load` of 2 GiB of float32", seconds["plain"], AT_MOST)

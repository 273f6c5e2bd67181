"""The memory that a model's weights take in several workers, each of which has run the model."""

from __future__ import annotations

import contextlib
import importlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import real_model
from harness import Row, Worker, absent, verdict
from stores import daemon

AT_MOST = 1.05
SEGMENT = re.compile(r"^(\w+)-(\w+) .* /memfd:tensord \(deleted\)\n(?:.*\n)*?Pss: +(\d+) kB", re.MULTILINE)


def _load(socket: str) -> Any:
    os.environ["TENSORD_SOCKET"] = socket
    return importlib.import_module("tensord.transformers").from_pretrained("distilbert/distilgpt2")


def _load_int8(socket: str) -> Any:
    return real_model.shared(socket, real_model.MODEL, "int8")


def _forward(model: Any) -> None:
    import torch

    with torch.inference_mode():
        output = model(torch.arange(64)[None])[0]
    if not output.isfinite().all():
        raise RuntimeError("the model's output is not finite")


def _weights(model: Any) -> dict[int, int]:
    """Sizes by address, so that tied weights count once."""
    tensors = []
    for one in (*model.parameters(), *model.buffers()):
        inner = one.__tensor_flatten__()[0] if hasattr(one, "__tensor_flatten__") else ()
        tensors += [getattr(one, name) for name in inner] or [one]
    return {tensor.data_ptr(): tensor.nbytes for tensor in tensors}


def _bytes_taken(model: Any) -> int:
    """The PSS of tensord's mappings, which counts privately copied pages in full, and any weights outside them."""
    segments = SEGMENT.findall(Path("/proc/self/smaps").read_text())
    ranges = [range(int(start, 16), int(end, 16)) for start, end, _ in segments]
    outside = sum(size for address, size in _weights(model).items() if not any(address in one for one in ranges))
    return sum(int(kibibytes) * 1024 for _, _, kibibytes in segments) + outside


def measure(repetitions: int) -> Iterator[Row]:
    """Runs once, since memory does not vary as times do."""
    yield from _measure("distilgpt2", _load, 8, absent("torch", "transformers"))


def measure_int8(repetitions: int) -> Iterator[Row]:
    yield from _measure(f"{real_model.LABEL} as int8", _load_int8, 4, absent(*real_model.PACKAGES))


def _measure(label: str, load: Callable[[str], Any], count: int, obstacle: str | None) -> Iterator[Row]:
    work, target = f"weights' total PSS in {count} workers with {label}", f"at most {AT_MOST}x"
    if obstacle:
        yield Row(work, obstacle, "", "", target, "not run")
        return
    with daemon() as socket, contextlib.ExitStack() as stack:
        workers = [stack.enter_context(contextlib.closing(Worker(load, socket))) for _ in range(count)]
        for running in [worker.start(_forward) for worker in workers]:
            running.result()
        taken = sum(worker.call(_bytes_taken) for worker in workers)
        one_copy = sum(workers[0].call(_weights).values())
    sizes = f"{taken / 2**20:.1f} MiB", f"{one_copy / 2**20:.1f} MiB one copy"
    yield Row(work, *sizes, f"{taken / one_copy:.3f}x the memory", target, verdict(taken <= AT_MOST * one_copy))

"""Copies of strided tensors into recycled memory, beside torch's `copy_` into a tensor that it keeps."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import timeit
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from harness import Row, Worker, absent, medians, speed_row
from stores import daemon

import tensord

if TYPE_CHECKING:
    from torch import Tensor


class View(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    of: Callable[[Tensor], Tensor]


VIEWS = {
    "a transpose of 4096 x 4096 float32": View((4096, 4096), "float32", lambda base: base.t()),
    "HWC to CHW of a 1080p frame of uint8": View((1080, 1920, 3), "uint8", lambda base: base.permute(2, 0, 1)),
    "HWC to CHW of 64 images of 224 x 224 float32": View(
        (64, 224, 224, 3), "float32", lambda base: base.permute(0, 3, 1, 2)
    ),
    "CHW to HWC of a 1080p frame of uint8": View((3, 1080, 1920), "uint8", lambda base: base.permute(1, 2, 0)),
    "a crop of 3000 x 3000 from 4096 x 4096 float32": View(
        (4096, 4096), "float32", lambda base: base[500:3500, 500:3500]
    ),
    "a crop of 720p from a 1080p frame of uint8": View((1080, 1920, 3), "uint8", lambda base: base[180:900, 320:1600]),
}
# The processor's caches settle only after a dozen small copies.
BYTES_OF_A_TRIAL = 128 << 20
FEWEST_COPIES = 5


class Copies:
    def __init__(self, socket: str) -> None:
        import torch

        self.client = tensord.connect(socket, timeout=10)
        self.cores = sorted(os.sched_getaffinity(0))
        self.threads = torch.get_num_threads()
        # Two of OpenMP's threads on one core poll for each other during whole time slices, so each gets its own.
        before = set(os.listdir("/proc/self/task"))
        torch.ones(1 << 24)
        for thread, core in zip(set(os.listdir("/proc/self/task")) - before, itertools.cycle(reversed(self.cores))):
            os.sched_setaffinity(int(thread), {core})

    def prepare(self, label: str) -> None:
        import torch

        shape, dtype, view_of = VIEWS[label]
        values = torch.randint(256, shape, generator=torch.Generator().manual_seed(0))
        # torch reads the same memory as `clone` or `put` does, and like them writes huge pages.
        base = self.client.empty(shape, dtype)
        self.view = view_of(base.torch().copy_(values))
        self.kept = self.client.empty(tuple(self.view.shape), dtype).torch()
        self.outside = view_of(values.to(self.view.dtype))
        self.pooled = base.as_strided(
            tuple(self.view.shape),
            [stride * self.view.itemsize for stride in self.view.stride()],
            self.view.data_ptr() - base.data_ptr(),
        )

    def _time_warm(self, copy: Callable[[], object]) -> float:
        copies = max(FEWEST_COPIES, BYTES_OF_A_TRIAL // self.kept.nbytes)
        timeit.timeit(copy, number=copies)
        return timeit.timeit(copy, number=copies) / copies

    def time_ours(self, way: str) -> float:
        return self._time_warm(
            self.pooled.clone if way == "clone" else lambda: self.client.put("strided", self.outside)
        )

    def time_torch(self, way: str) -> float:
        """On all cores or on one, whichever is faster."""
        import torch

        copy = functools.partial(self.kept.copy_, self.view if way == "clone" else self.outside)
        os.sched_setaffinity(0, self.cores[:1])
        on_all = self._time_warm(copy)
        os.sched_setaffinity(0, self.cores)
        torch.set_num_threads(1)
        on_one = self._time_warm(copy)
        torch.set_num_threads(self.threads)
        return min(on_all, on_one)

    def check(self) -> None:
        for copy in (self.client.get("strided").torch(), self.pooled.clone().torch()):
            if not (copy.is_contiguous() and copy.equal(self.view)):
                raise RuntimeError("a strided copy has wrong values")


def measure(repetitions: int) -> Iterator[Row]:
    if reason := absent("torch"):
        yield Row("copies of strided tensors", reason, "", "", "", "not run")
        return
    with daemon() as socket, contextlib.closing(Worker(Copies, socket)) as worker:
        for label in VIEWS:
            worker.call(Copies.prepare, label)
            for way in ("put", "clone"):
                trials = {"ours": Copies.time_ours, "torch": Copies.time_torch}
                seconds = medians(
                    {key: functools.partial(worker.call, one, way) for key, one in trials.items()}, repetitions
                )
                yield speed_row(f"`{way}` of {label}", seconds["ours"], "torch's `copy_`", seconds["torch"], 1)
            worker.call(Copies.check)

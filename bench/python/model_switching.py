"""A process detaches one model and attaches another, beside loading that with transformers."""

from __future__ import annotations

import contextlib
import functools
import gc
import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter

import real_model
from harness import Row, Worker, absent, check, floor_row, medians, server, speed_row, temporary_folder

import tensord

CONVERSIONS = ("float32", "int8")
AT_LEAST = 100
OF_THE_DISK = 0.9
TRANSFER_BYTES = 8 << 20


class Pair:
    """Two models, of which the first is attached."""

    def __init__(self, socket: str, folder: str, conversion: str, persist: bool) -> None:
        self.folder, self.conversion = folder, conversion
        self.expected = real_model.output_of(real_model.private(folder, conversion))
        self.models = []
        for number in range(2):
            name = f"{conversion}:{number}"
            self.models.append(real_model.shared(socket, folder, conversion, name=name, persist=persist))
            self.nbytes = tensord.torch.info(self.models[-1]).shared_bytes
            tensord.torch.detach(self.models[-1])
        tensord.torch.attach(self.models[0])
        real_model.output_of(self.models[0])
        # As timeit does: one collection over torch's objects takes longer than the work.
        gc.disable()

    def switch(self, is_on_disk: bool) -> float:
        with tensord.connect() as client:
            check("the switch", client.info(tensord.torch.info(self.models[1]).name)["resident"], not is_on_disk)
        start = perf_counter()
        tensord.torch.detach(self.models[0])
        tensord.torch.attach(self.models[1])
        seconds = perf_counter() - start
        self.models.reverse()
        check("attach", real_model.output_of(self.models[0]), self.expected)
        return seconds

    def load(self, is_cold: bool) -> float:
        gc.collect()
        if is_cold:
            with open(f"{self.folder}/model.safetensors", "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        start = perf_counter()
        model = real_model.private(self.folder, self.conversion)
        seconds = perf_counter() - start
        check("from_pretrained", real_model.output_of(model), self.expected)
        return seconds


def _read_directly(path: Path, memory: mmap.mmap) -> float:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
    with memoryview(memory) as view:
        start = perf_counter()
        for offset in range(0, len(view), TRANSFER_BYTES):
            os.preadv(descriptor, [view[offset : offset + TRANSFER_BYTES]], offset)
        seconds = perf_counter() - start
    os.close(descriptor)
    return seconds


@contextlib.contextmanager
def _pair(volume: str, capacity: str, folder: str, conversion: str, persist: bool) -> Iterator[Worker]:
    config = Path(volume, "tensord.toml")
    config.write_text(f'[pool.default]\ncapacity = "{capacity}"\n' + f'disk = "{volume}/disk"\n' * persist)
    program = Path(tensord.__file__).parent / "bin" / "tensord"
    with (
        server(program, "--config", str(config)) as socket,
        contextlib.closing(Worker(Pair, socket, folder, conversion, persist)) as worker,
    ):
        yield worker


def _in_the_pool(volume: str, folder: str, conversion: str, repetitions: int) -> Row:
    with _pair(volume, "2GiB", folder, conversion, persist=False) as worker:
        trials = {"ours": Pair.switch, "theirs": Pair.load}
        seconds = medians({key: functools.partial(worker.call, one, False) for key, one in trials.items()}, repetitions)
    work = f"switch to {real_model.LABEL} as {conversion}, in the pool"
    return speed_row(work, seconds["ours"], "`from_pretrained`", seconds["theirs"], AT_LEAST)


def _on_the_disk(volume: str, folder: str, repetitions: int) -> Iterator[Row]:
    with _pair(volume, "768MiB", folder, "float32", persist=True) as worker:
        size = worker.call(getattr, "nbytes") // mmap.PAGESIZE * mmap.PAGESIZE
        with mmap.mmap(-1, size, mmap.MAP_PRIVATE) as memory, open(plain := Path(volume, "plain"), "wb") as file:
            memory.madvise(mmap.MADV_HUGEPAGE)
            memory.write(b"\1" * size)
            file.write(memory)
            file.flush()
            os.fsync(file.fileno())
            trials = {
                "ours": functools.partial(worker.call, Pair.switch, True),
                "cold": functools.partial(worker.call, Pair.load, True),
                "disk": functools.partial(_read_directly, plain, memory),
            }
            seconds = medians(trials, repetitions)
    work = f"switch to {real_model.LABEL} as float32, on the disk"
    yield speed_row(work, seconds["ours"], "direct reads", seconds["disk"], OF_THE_DISK)
    yield floor_row(work, seconds["ours"], "`from_pretrained`, with a cold page cache", seconds["cold"])


def measure(repetitions: int) -> Iterator[Row]:
    if reason := absent(*real_model.PACKAGES):
        yield Row("switch to a detached model", reason, "", "", "", "not run")
        return
    folder = os.path.dirname(real_model.checkpoint())
    # /tmp is often in memory.
    with temporary_folder("/var/tmp") as volume:
        for conversion in CONVERSIONS:
            yield _in_the_pool(volume, folder, conversion, repetitions)
        yield from _on_the_disk(volume, folder, repetitions)

"""An epoch of a DataLoader with `tensord.torch.collate`, beside torch's default. The consumer reads every page."""

from __future__ import annotations

import contextlib
import functools
import io
import os
from collections.abc import Iterator
from time import perf_counter
from typing import Any

import numpy
from harness import PATIENCE_SECONDS, Row, Worker, absent, check, gain_row, medians, speed_row
from stores import daemon

import tensord

SIDE = 224
# The usual size in ImageNet.
JPEG_SIZE = (500, 375)
BATCH = 64
WORKERS = 2
DISTINCT = 256
AT_LEAST = 2
# How many batches make an epoch.
BATCHES = {"float32": 48, "uint8": 128, "JPEG": 8}


def _picture(seed: int) -> Any:
    """Smooth, as photographs are."""
    from PIL import Image

    coarse = numpy.random.default_rng(seed).integers(256, size=(SIDE // 8, SIDE // 8, 3), dtype=numpy.uint8)
    return Image.fromarray(coarse).resize((SIDE, SIDE))


def _as_tensor(picture: Any) -> Any:
    import torch

    return torch.from_numpy(numpy.array(picture)).permute(2, 0, 1).contiguous()


def _as_jpeg(picture: Any) -> bytes:
    picture.resize(JPEG_SIZE).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


class Images:
    """Labelled images, which are ready in memory or else are decoded, resized and normalised for each use."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        store = {"float32": lambda one: _as_tensor(one).float(), "uint8": _as_tensor, "JPEG": _as_jpeg}[kind]
        self.stored = [store(_picture(seed)) for seed in range(DISTINCT)]

    def __len__(self) -> int:
        return BATCHES[self.kind] * BATCH

    def __getitem__(self, index: int) -> tuple[Any, int]:
        from PIL import Image

        image = self.stored[index % DISTINCT]
        if self.kind == "JPEG":
            image = _as_tensor(Image.open(io.BytesIO(image)).resize((SIDE, SIDE))).float().sub_(128).div_(64)
        return image, index


def _sum_of_pages(images: Any) -> float:
    return float(images.numpy().reshape(len(images), -1)[:, :: 4096 // images.itemsize].sum(dtype=numpy.float64))


class Trainer:
    def __init__(self, socket: str, kind: str) -> None:
        import torch
        from torch.utils.data import DataLoader

        os.environ["TENSORD_SOCKET"] = socket
        # Threads that poll would take the workers' cores, with either way of collating.
        torch.set_num_threads(1)
        images: Any = Images(kind)
        sums = [_sum_of_pages(images[index][0][None]) for index in range(DISTINCT)]
        self.expected = sum(sums[index % DISTINCT] + index for index in range(len(images)))
        self.loaders = {
            way: DataLoader(
                images,
                BATCH,
                shuffle=True,
                num_workers=WORKERS,
                collate_fn=collate,
                timeout=PATIENCE_SECONDS,
                multiprocessing_context="fork",
            )
            for way, collate in {"ours": tensord.torch.collate, "default": None}.items()
        }

    def epoch(self, way: str) -> float:
        start = perf_counter()
        found = sum(_sum_of_pages(images) + int(labels.sum()) for images, labels in self.loaders[way])
        seconds = perf_counter() - start
        check("the epoch", found, self.expected)
        return seconds


def measure(repetitions: int) -> Iterator[Row]:
    if reason := absent("torch", "PIL"):
        yield Row("an epoch of a `DataLoader`", reason, "", "", "", "not run")
        return
    for kind, batches in BATCHES.items():
        with daemon() as socket, contextlib.closing(Worker(Trainer, socket, kind)) as worker:
            trials = {way: functools.partial(worker.call, Trainer.epoch, way) for way in ("ours", "default")}
            seconds = medians(trials, repetitions)
        work = f"an epoch of a `DataLoader`, {batches} batches of {BATCH} images"
        if kind == "JPEG":
            yield gain_row(f"{work} that are decoded from JPEG", seconds["ours"], "the default", seconds["default"])
        else:
            yield speed_row(f"{work} of {kind}", seconds["ours"], "the default", seconds["default"], AT_LEAST)

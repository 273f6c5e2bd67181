"""Patching 1% of a bundle of 1 GiB, beside putting it whole."""

from __future__ import annotations

import itertools
import timeit
from collections.abc import Iterator

import numpy
from harness import Row, medians, speed_row
from stores import daemon

import tensord

LAYERS = 100
LAYER_BYTES = (1 << 30) // LAYERS


def measure(repetitions: int) -> Iterator[Row]:
    layers = {f"layer.{number}": numpy.full(LAYER_BYTES, number, "uint8") for number in range(LAYERS)}
    # Each patch is of another layer, so it needs new memory, while a whole put finds recycled memory.
    keys = itertools.cycle(layers)

    def patch() -> None:
        key = next(keys)
        layers[key][0] += 1
        client.patch("model", {key: layers[key]})

    def time_put() -> float:
        timeit.timeit(lambda: client.put("model", layers), number=2)
        return timeit.timeit(lambda: client.put("model", layers), number=2) / 2

    def time_patch() -> float:
        client.put("model", layers)
        seconds = timeit.timeit(patch, number=LAYERS // 2) / (LAYERS // 2)
        for key, array in client.get("model").numpy().items():
            if not numpy.array_equal(array, layers[key]):
                raise RuntimeError(f"the patched bundle has wrong values under {key}")
        return seconds

    with daemon() as socket, tensord.connect(socket, timeout=10) as client:
        seconds = medians({"patch": time_patch, "put": time_put}, repetitions)
    yield speed_row("`patch` of 1% of a 1 GiB bundle", seconds["patch"], "warm `put` of all", seconds["put"], 20)

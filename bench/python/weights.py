"""A new process obtains 1 GiB in 300 tensors and reads an element of every page."""

from __future__ import annotations

import functools
import gc
import warnings
from collections.abc import Callable, Iterable, Iterator
from time import perf_counter
from typing import Any

import numpy
import stores
from harness import Row, absent, check, floor_row, medians, speed_row, time_row
from stores import Array, Store

TENSORS = 300
PAGE_ELEMENTS = 1024
PAGES_EACH = (1 << 30) // 4096 // TENSORS
LIBRARIES = {"numpy": "NumPy", "torch": "torch"}
# Times touching them, as torch.
AT_MOST = 1.5
TARGETS: dict[type[Store], float] = {
    stores.Ray: 10,
    stores.Vineyard: 10,
    stores.TorchMultiprocessing: 10,
    stores.SafetensorsCheckpoint: 1,
}


def _model(pages_each: int) -> dict[str, Array]:
    return {
        f"model.layers.{index // 10}.block.{index % 10}.weight": numpy.full(
            (pages_each, PAGE_ELEMENTS), index, numpy.float32
        )
        for index in range(TENSORS)
    }


def _touch(tensors: Iterable[Any]) -> float:
    return sum(float(tensor[:, 0].sum()) for tensor in tensors)


def _obtain_and_touch(store: Store, library: str, handle: Any, pages_each: int) -> float:
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    obtain = store.as_torch if library == "torch" else store.as_numpy
    gc.disable()  # As timeit does: one collection over torch's objects takes longer than the work.
    start = perf_counter()
    tensors = obtain(handle)
    total = _touch(tensors)
    seconds = perf_counter() - start
    check(store.label, total, pages_each * sum(range(TENSORS)))
    return seconds


def _time_touching(tensors: Iterable[Any]) -> float:
    _touch(tensors)
    start = perf_counter()
    _touch(tensors)
    return perf_counter() - start


def _time_new_reader(store: Store, library: str, rehearsal: Any, model: Any) -> float:
    with store.new_reader() as reader:
        # Another, tiny model takes the cost of imports and of first calls.
        reader.call(_obtain_and_touch, library, store.handle(rehearsal), 1)
        return float(reader.call(_obtain_and_touch, library, store.handle(model), PAGES_EACH))


def measure(repetitions: int) -> Iterator[Row]:
    libraries = [library for library in LIBRARIES if not absent(library)]
    with stores.started([stores.Tensord, *TARGETS]) as writers:
        tiny, full = _model(1), _model(PAGES_EACH)
        stored = {store: (store.put_model("rehearsal", tiny), store.put_model("model", full)) for store in writers}
        del full
        trials: dict[object, Callable[[], float]] = {
            (library, type(store)): functools.partial(_time_new_reader, store, library, *stored[store])
            for library in libraries
            for store in writers
        }
        for library in libraries:
            mapped = (writers[0].as_torch if library == "torch" else writers[0].as_numpy)("model")
            trials[library] = functools.partial(_time_touching, mapped)
        seconds = medians(trials, repetitions)
    for library, name in LIBRARIES.items():
        work = f"obtain 1 GiB in 300 tensors and touch every page, as {name}"
        if reason := absent(library):
            yield Row(work, reason, "", "", "", "not run")
            continue
        for peer, target in TARGETS.items():
            theirs = absent(*peer.packages) or seconds[library, peer]
            yield speed_row(work, seconds[library, stores.Tensord], peer.label, theirs, target)
        ours, floor = seconds[library, stores.Tensord], seconds[library]
        row = work, ours, "touching them when they are mapped", floor
        yield time_row(*row, AT_MOST) if library == "torch" else floor_row(*row)

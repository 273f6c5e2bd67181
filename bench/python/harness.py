"""Interleaved measurements, the processes that take part in them, and the table of results."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import json
import math
import multiprocessing
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import host
import progress

Key = TypeVar("Key")

# Its children inherit the slow imports, but none of this process's mappings.
processes = multiprocessing.get_context("forkserver")
PATIENCE_SECONDS = 60
# Ray and Vineyard go on freeing after a trial, which must not be charged to whoever is next.
SETTLING_SECONDS = 0.2
# Beyond either, a run cannot decide a target. bench/report.cpp has the same limits.
WIDEST_SPREAD = 1.5
MOST_STOLEN = 0.1


class Row(NamedTuple):
    work: str
    tensord: str
    peer: str
    ratio: str
    target: str
    verdict: str
    figures: Mapping[str, object] = {}
    # Why the run cannot decide the target, whatever the verdict is.
    doubt: str = ""


class Timing(float):
    """The median of some runs, with their p99."""

    p99: float
    # The slowest run over the fastest, without the outer quarter at each end, which cannot move the median.
    spread: float
    stolen: float

    def __new__(cls, runs: Sequence[float], stolen: float = 0) -> Timing:
        timing = super().__new__(cls, statistics.median(runs))
        ordered, outer = sorted(runs), len(runs) // 4
        timing.p99 = ordered[math.ceil(0.99 * len(runs)) - 1]
        timing.spread = ordered[-1 - outer] / ordered[outer]
        timing.stolen = stolen
        return timing


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _duration(seconds: float) -> str:
    return f"{_number(seconds * 1e6)} us" if seconds < 1e-3 else f"{_number(seconds * 1e3)} ms"


def verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def absent(*packages: str) -> str | None:
    """Says which of the packages is not installed, if any."""
    return next((f"{name} is not installed" for name in packages if importlib.util.find_spec(name) is None), None)


def _with_tail(timing: Timing) -> str:
    return f"{_duration(timing)} ({_duration(timing.p99)})"


def _doubt(ours: Timing, floor: Timing) -> str:
    if floor.spread > WIDEST_SPREAD:
        return f"the floor varied by {_number(floor.spread)}x"
    stolen = max(ours.stolen, floor.stolen)
    return f"the host took {stolen:.0%}" if stolen > MOST_STOLEN else ""


def speed_row(work: str, ours: Timing, peer: str, theirs: Timing | str, at_least: float) -> Row:
    """`theirs` is the peer's seconds, or the reason why there are none."""
    target = f"at least {at_least:g}x"
    figures: dict[str, object] = {"unit": "seconds", "median": ours, "p99": ours.p99, "peer": peer}
    if isinstance(theirs, str):
        return Row(work, _with_tail(ours), f"{peer}: {theirs}", "", target, "not run", figures)
    figures |= {"peer_median": theirs, "peer_p99": theirs.p99}
    ratio = f"{_number(theirs / ours)}x the speed"
    met = verdict(theirs >= at_least * ours)
    return Row(
        work, _with_tail(ours), f"{_with_tail(theirs)} {peer}", ratio, target, met, figures, _doubt(ours, theirs)
    )


def gain_row(work: str, ours: Timing, peer: str, theirs: Timing | str) -> Row:
    """It has no target, and shows what a user gains."""
    return speed_row(work, ours, peer, theirs, 0)._replace(target="", verdict="")


def time_row(work: str, ours: Timing, floor: str, theirs: Timing, at_most: float) -> Row:
    row = floor_row(work, ours, floor, theirs)
    return row._replace(target=f"at most {at_most:g}x", verdict=verdict(ours <= at_most * theirs))


def floor_row(work: str, ours: Timing, floor: str, theirs: Timing) -> Row:
    """It has no target, and explains another row."""
    ratio = f"{_number(ours / theirs)}x the time"
    return speed_row(work, ours, floor, theirs, 0)._replace(ratio=ratio, target="", verdict="")


def _print_table(rows: Sequence[Row]) -> None:
    print("| work | tensord (p99) | peer (p99) | ratio | target | |\n|---|---|---|---|---|---|")
    for index, row in enumerate(rows):
        work = "the same" if index > 0 and rows[index - 1].work == row.work else row.work
        outcome = f"unstable: {row.doubt}" if row.target and row.doubt else row.verdict
        print("|", " | ".join((work, row.tensord, row.peer, row.ratio, row.target, outcome)), "|")
    stolen = host.CoreTime.now().since(host.AT_START).stolen_share()
    print(f"\nThe host took {stolen:.1%} of the time in which the cores had work.")


def _outcome(row: Row) -> dict[str, object]:
    if not row.target:
        return {}
    return {"unstable": row.doubt} if row.doubt else {"met": row.verdict == "met"}


def _write_json(rows: Sequence[Row], path: str) -> None:
    records = [{"work": row.work, **row.figures, **_outcome(row)} for row in rows]
    Path(path).write_text(json.dumps(records, indent=1) + "\n")


def run_subjects(subjects: Mapping[str, Callable[[], Iterable[Row]]]) -> None:
    """Prints their table, and writes it to TENSORD_BENCH_JSON. If one fails, the program exits after the rest."""
    rows: list[Row] = []
    for number, (subject, measure) in enumerate(subjects.items(), 1):
        progress.begin(f"{subject}, subject {number} of {len(subjects)}")
        try:
            rows += measure()
        except Exception:
            traceback.print_exc()
            rows.append(Row(subject, "", "", "", "", "**failed**"))
    _print_table(rows)
    if path := os.environ.get("TENSORD_BENCH_JSON"):
        _write_json(rows, path)
    if any(row.verdict == "**failed**" for row in rows):
        sys.exit(1)


def medians(trials: Mapping[Key, Callable[[], float]], repetitions: int) -> dict[Key, Timing]:
    """Each round runs every trial once, in a new order, so that a busy spell harms all alike."""
    samples: dict[Key, list[float]] = {key: [] for key in trials}
    shuffler = random.Random(0)
    cores = dict.fromkeys(trials, host.CoreTime(0, 0))
    for repetition in range(repetitions):
        progress.show(f"round {repetition + 1} of {repetitions}")
        for key in shuffler.sample(list(trials), len(trials)):
            time.sleep(SETTLING_SECONDS)
            start = host.CoreTime.now()
            samples[key].append(trials[key]())
            cores[key] = cores[key].plus(host.CoreTime.now().since(start))
    return {key: Timing(seconds, cores[key].stolen_share()) for key, seconds in samples.items()}


def check(work: str, found: float, expected: float) -> None:
    if found != expected:
        raise RuntimeError(f"{work} read wrong values: their sum is {found}, not {expected}")


@contextlib.contextmanager
def temporary_folder(parent: str | None = None) -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="bench-", dir=parent) as folder:
        yield folder


@contextlib.contextmanager
def server(program: str | Path, *arguments: str) -> Iterator[str]:
    """Runs a program that takes --socket, and gives that private socket's path once it exists."""
    with temporary_folder() as folder, open(f"{folder}/log", "wb") as log:
        socket = Path(folder, "socket")
        command = [str(program), "--socket", str(socket), *arguments]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=folder) as process:
            try:
                deadline = time.monotonic() + PATIENCE_SECONDS
                while not socket.exists():
                    if process.poll() is not None or time.monotonic() > deadline:
                        raise RuntimeError(f"{program} did not start: {Path(log.name).read_text()}")
                    time.sleep(0.02)
                yield str(socket)
            finally:
                process.terminate()


_resident: Any = None


def _settle(make: Callable[..., object], *arguments: object) -> None:
    global _resident
    _resident = make(*arguments)


def _apply(function: Callable[..., object], *arguments: object) -> object:
    return function(_resident, *arguments)


class Worker:
    """A new process that keeps `make(*arguments)`, and passes it first to each function that it is asked to call."""

    def __init__(self, make: Callable[..., object], *arguments: object) -> None:
        self._executor = ProcessPoolExecutor(1, processes, functools.partial(_settle, make, *arguments))

    def start(self, function: Callable[..., object], *arguments: object) -> Future[Any]:
        return self._executor.submit(_apply, function, *arguments)

    def call(self, function: Callable[..., object], *arguments: object) -> Any:
        return self.start(function, *arguments).result()

    def close(self) -> None:
        self._executor.shutdown()

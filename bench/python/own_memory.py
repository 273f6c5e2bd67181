"""What the models of several workers add to the machine's memory."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness import Worker

import tensord

WORKERS = 4


def _own_bytes(_: object) -> int:
    """The PSS of the heap and of mapped checkpoints. That of libraries depends on what else the machine runs."""
    heap = re.findall(r"^Pss_Anon: +(\d+)", Path("/proc/self/smaps_rollup").read_text(), re.MULTILINE)
    files = re.findall(r"/blobs/.*\n(?:.*\n)*?Pss: +(\d+)", Path("/proc/self/smaps").read_text())
    return 1024 * sum(map(int, heap + files))


def added_mib(
    client: tensord.Client, start: Callable[[], list[Any]], load: Callable[..., object], *arguments: object
) -> tuple[float, list[Any]]:
    """In new workers and in the client's pools, which are empty before. Also gives what `load` returns in each."""
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(contextlib.closing(Worker(start))) for _ in range(WORKERS)]
        # A worker starts at its first call, and each one changes the others' shares.
        for worker in workers:
            worker.call(len)
        before = sum(worker.call(_own_bytes) for worker in workers)
        results = [worker.call(load, *arguments) for worker in workers]
        after = sum(worker.call(_own_bytes) for worker in workers)
        return (after - before + sum(pool["reserved_bytes"] for pool in client.pools())) / 2**20, results

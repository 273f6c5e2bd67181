"""What a worker's models add to the machine's memory, outside of any pool."""

from __future__ import annotations

import re
from pathlib import Path


def own_bytes(_: object) -> int:
    """The PSS of the heap and of mapped checkpoints. That of libraries depends on what else the machine runs."""
    heap = re.findall(r"^Pss_Anon: +(\d+)", Path("/proc/self/smaps_rollup").read_text(), re.MULTILINE)
    files = re.findall(r"/blobs/.*\n(?:.*\n)*?Pss: +(\d+)", Path("/proc/self/smaps").read_text())
    return 1024 * sum(map(int, heap + files))

"""Shows on a terminal how far a long load has come."""

from __future__ import annotations

import contextlib
import sys
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

_QUIET_SECONDS = 1.0
_REDRAW_SECONDS = 0.1
_ERASE = "\r\x1b[K"


def _is_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):
        return False


@contextlib.contextmanager
def terminal_progress() -> Iterator[Callable[[int, int], object] | None]:
    """Gives a function for the bytes done and their total, or None off a terminal. The line is erased at the end."""
    first = due = time.monotonic() + _QUIET_SECONDS

    def write(line: str) -> None:
        # A terminal that has gone must not cancel the load.
        with contextlib.suppress(OSError, ValueError):
            print(_ERASE + line, end="", file=sys.stderr, flush=True)

    def report(done: int, total: int) -> None:
        nonlocal due
        if (now := time.monotonic()) >= due:
            due = now + _REDRAW_SECONDS
            write(f"Loading: {100 * done // max(total, 1)}%, {done >> 20} of {total >> 20} MiB")

    try:
        yield report if _is_terminal() else None
    finally:
        if due != first:
            write("")

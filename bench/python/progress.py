"""Says on standard error what is being measured. Nothing runs beside that, which could disturb it."""

from __future__ import annotations

import sys
import time

_start = time.monotonic()
_subject = ""


def begin(subject: str) -> None:
    global _subject
    _subject = f"{subject}: "
    show("setting up")


def show(step: str) -> None:
    print(f"{time.monotonic() - _start:.0f} s, {_subject}{step}", file=sys.stderr, flush=True)

"""A value that holds within a block, and only for the thread or greenlet that runs it."""

from __future__ import annotations

import contextlib
from contextvars import ContextVar
from threading import get_ident
from typing import TYPE_CHECKING, Generic, TypeVar

if TYPE_CHECKING:
    from collections.abc import Iterator

Value = TypeVar("Value")


class Scoped(Generic[Value]):
    """Greenlets would share a threading.local, and a thread or task that starts in the block may copy its context."""

    def __init__(self, name: str) -> None:
        self._by_thread: ContextVar[dict[int, Value | None]] = ContextVar(f"tensord.{name}")

    def get(self) -> Value | None:
        return self._by_thread.get({}).get(get_ident())

    @contextlib.contextmanager
    def holding(self, value: Value | None) -> Iterator[None]:
        entry = {get_ident(): value}
        token = self._by_thread.set(entry)
        try:
            yield
        finally:
            entry.clear()
            self._by_thread.reset(token)

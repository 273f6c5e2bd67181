"""tensord.Watch"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from tensord._errors import Closed
from tensord._sleepers import let_others_run, run_attempt

if TYPE_CHECKING:
    from tensord import _core


class NameEvent(NamedTuple):
    """A name has a new revision, or is gone."""

    name: str
    revision: int
    """For a name that is gone, the last that the watch has reported."""
    removed: bool
    """Also by expiry or eviction, or because the user may no longer read it."""


class Watch:
    """Follows the names under a prefix, from `Client.watch()`: first those that exist, and then their changes.

    If it is read slowly it skips revisions, but it always ends up at the true state, also across a restart of the
    daemon. `for` and `async for` give its events, and end once it is closed. It does not pass to a forked child.
    """

    __slots__ = ("__weakref__", "_native")

    def __init__(self, native: _core.Watch) -> None:
        self._native = native

    @property
    def synced(self) -> bool:
        """Whether all of the first listing has been received. Until then `recv` does not wait for a change."""
        return self._native.synced()

    def recv(self, timeout: float | None = None) -> NameEvent:
        """The next event. Raises Timeout if the watch is up to date by then, and Unavailable after a full stop."""
        return NameEvent(*self._native.recv(timeout))

    async def recv_async(self, timeout: float | None = None) -> NameEvent:
        """`recv` for asyncio. A call that is cancelled has taken nothing."""
        await let_others_run()
        return NameEvent(*await run_attempt(self._native.begin_recv(timeout)))

    def close(self) -> None:
        """Ends the watch, and the calls that wait."""
        self._native.close()

    def __iter__(self) -> Watch:
        return self

    def __next__(self) -> NameEvent:
        try:
            return self.recv()
        except Closed:
            raise StopIteration from None

    def __aiter__(self) -> Watch:
        return self

    async def __anext__(self) -> NameEvent:
        try:
            return await self.recv_async()
        except Closed:
            raise StopAsyncIteration from None

    def __enter__(self) -> Watch:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

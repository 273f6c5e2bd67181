"""How a call that waits inside the library sleeps in an event loop, asyncio's or gevent's, and is woken again.

The library says what a call waits for: its own id in a queue of wake-ups, a readable descriptor, or a time.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import weakref
from typing import TYPE_CHECKING, Any, TypeVar

from tensord import _core

# asyncio is imported where it is used: it brings ssl, which a program that uses gevent must patch first.
if TYPE_CHECKING:
    import asyncio
    from collections.abc import Callable, Iterator

    Callback = Callable[[], object]

Result = TypeVar("Result")

_CALLS_BETWEEN_PAUSES = 32
_calls = itertools.count(1)


async def let_others_run() -> None:
    """A channel or a watch that is always ready would otherwise keep the loop from all other tasks."""
    if next(_calls) % _CALLS_BETWEEN_PAUSES == 0:
        import asyncio

        await asyncio.sleep(0)


class _Sleepers:
    """The calls that sleep in one loop. The loop watches nothing for them while there are none."""

    def __init__(self) -> None:
        self.queue = _core._WakeQueue()
        self.pid = os.getpid()
        self._by_id: dict[int, Callback] = {}
        self._by_descriptor: dict[int, dict[Callback, None]] = {}
        self._unwatch: dict[int | None, Callback] = {}

    @contextlib.contextmanager
    def sleeping(
        self, sleeper: int, descriptor: int, wake: Callback, watch: Callable[[int, Callback], Callback]
    ) -> Iterator[None]:
        """`watch` has the loop call back while a descriptor is readable, and returns what stops that."""
        with contextlib.ExitStack() as undo:
            if sleeper:
                undo.callback(self._remove_sleeper, sleeper)
                self._by_id[sleeper] = wake
                if None not in self._unwatch:
                    self._unwatch[None] = watch(self.queue.open(), self._on_queue)
            if descriptor >= 0:
                undo.callback(self._remove_watcher, descriptor, wake)
                watchers = self._by_descriptor.setdefault(descriptor, {})
                watchers[wake] = None
                if descriptor not in self._unwatch:
                    self._unwatch[descriptor] = watch(descriptor, lambda: watchers and next(iter(watchers))())
            yield

    def _remove_sleeper(self, sleeper: int) -> None:
        del self._by_id[sleeper]
        if not self._by_id and None in self._unwatch:
            self._unwatch.pop(None)()
            if self.pid == os.getpid():
                self.queue.close()

    def _remove_watcher(self, descriptor: int, wake: Callback) -> None:
        del self._by_descriptor[descriptor][wake]
        if not self._by_descriptor[descriptor]:
            del self._by_descriptor[descriptor]
            if descriptor in self._unwatch:
                self._unwatch.pop(descriptor)()

    def _on_queue(self) -> None:
        # The child of a fork shares the queue's descriptor, and must leave the wake-ups to its parent.
        for sleeper in self.queue.take() if self.pid == os.getpid() else list(self._by_id):
            if wake := self._by_id.get(sleeper):
                wake()


_of_loops: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Sleepers] = weakref.WeakKeyDictionary()


async def run_attempt(
    attempt: _core._Attempt[Result], timeout: float = 0, before_sleep: Callback | None = None
) -> Result:
    """Nothing is awaited between the call's last step and its return, so one that is cancelled has not ended."""
    import asyncio

    try:
        loop = asyncio.get_running_loop()
        sleepers = _of_loops.get(loop) or _of_loops.setdefault(loop, _Sleepers())
        while (awaited := attempt.step(sleepers.queue, timeout)) is not None:
            if before_sleep:
                before_sleep()
            await _sleep_in_loop(loop, sleepers, *awaited)
        return attempt.result()
    finally:
        attempt.cancel()


async def _sleep_in_loop(
    loop: asyncio.AbstractEventLoop, sleepers: _Sleepers, sleeper: int, descriptor: int, seconds: float
) -> None:
    def wake() -> None:
        if not woken.done():
            woken.set_result(None)

    def watch(readable: int, callback: Callback) -> Callback:
        loop.add_reader(readable, callback)
        return lambda: loop.is_closed() or loop.remove_reader(readable)

    woken: asyncio.Future[None] = loop.create_future()
    with sleepers.sleeping(sleeper, descriptor, wake, watch):
        timer = loop.call_later(seconds, wake)
        try:
            await woken
        finally:
            timer.cancel()


class _GreenSleepers(_Sleepers):
    def abandon(self) -> None:
        """In the child of a fork, where the library has closed what the hub would go on watching."""
        while self._unwatch:
            self._unwatch.popitem()[1]()
        for wakes in (self._by_id.values(), *self._by_descriptor.values()):
            for wake in list(wakes):
                wake()

    def sleep(self, sleeper: int, descriptor: int, seconds: float) -> None:
        woken = sys.modules["gevent.event"].Event()
        with self.sleeping(sleeper, descriptor, woken.set, self._watch):
            woken.wait(seconds)

    @staticmethod
    def _watch(readable: int, callback: Callback) -> Callback:
        for_reading = 1
        watcher = sys.modules["gevent"].get_hub().loop.io(readable, for_reading)
        watcher.start(callback)
        return lambda: (watcher.stop(), watcher.close())


_of_hubs: weakref.WeakKeyDictionary[Any, _GreenSleepers] = weakref.WeakKeyDictionary()


def _hub() -> Any:
    # get_hub() would make one, in a thread that has no use for it.
    return sys.modules["gevent._hub_local"].get_hub_if_exists()


def _after_fork() -> None:
    if _of_hubs and (hub := _hub()) is not None and hub in _of_hubs:
        _of_hubs.pop(hub).abandon()


os.register_at_fork(after_in_child=_after_fork)


def of_greenlet() -> tuple[_GreenSleepers, object] | None:
    """Where the calling greenlet sleeps, and that greenlet unless it is the thread's first. None if it cannot yield."""
    hub = _hub()
    current = sys.modules["greenlet"].getcurrent()
    if hub is None or current is hub:
        return None
    sleepers = _of_hubs.get(hub)
    if sleepers is None:
        sleepers = _of_hubs[hub] = _GreenSleepers()
    return sleepers, None if current.parent is None else current

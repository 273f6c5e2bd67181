"""The calls of Sender and Receiver for asyncio. They wait on the end's descriptor, and need no thread.

A message is sent or taken by the coroutine itself, with no `await` between that and its return. So a call that is
cancelled has done nothing.
"""

from __future__ import annotations

import contextlib
import math
from collections import OrderedDict
from typing import TYPE_CHECKING, Any, TypeVar

from tensord import _core
from tensord._errors import Closed, Error, InvalidArgument, Timeout
from tensord._sleepers import let_others_run, run_attempt

# asyncio is imported where it is used: it brings ssl, which a program that uses gevent must patch first.
if TYPE_CHECKING:
    import asyncio
    from collections.abc import AsyncGenerator, Awaitable, Callable

    from tensord._core import Message, Receiver, Sender

    Pending = _core._PendingAnswer | _core._PendingParts

Result = TypeVar("Result")


def _wake(future: asyncio.Future[None] | None) -> None:
    if future is not None and not future.done():
        future.set_result(None)


class _Line:
    """The coroutines that are in calls of one end. It exists only while there are any."""

    def __init__(self, end: Sender | Receiver, loop: asyncio.AbstractEventLoop) -> None:
        self._end = end
        self.loop = loop
        self._callers = 0
        self._descriptor: int | None = None
        # Those that have yet to send or receive, oldest first, each with what it sleeps on.
        self._turns: OrderedDict[object, asyncio.Future[None] | None] = OrderedDict()
        # Those that wait for an answer, likewise.
        self.answers: dict[Pending, asyncio.Future[None] | None] = {}

    def __enter__(self) -> _Line:
        self._callers += 1
        return self

    def __exit__(self, *exception: object) -> None:
        self._callers -= 1
        if self._callers > 0:
            return
        if _lines.get(self._end) is self:
            del _lines[self._end]
        self.unwatch()

    def deadline(self, timeout: float) -> float:
        if math.isnan(timeout):
            raise InvalidArgument("a time must be a number of seconds, not NaN")
        return self.loop.time() + timeout if timeout > 0 else -math.inf

    def time_left(self, deadline: float) -> float:
        """0 only for a timeout of 0, which bears with a silent daemon for longer than one that has run out."""
        return 0 if deadline == -math.inf else max(deadline - self.loop.time(), 1e-9)

    async def in_turn(self, attempt: Callable[[], Awaitable[Result | None]], deadline: float, awaited: str) -> Result:
        """After all earlier calls, tries until the attempt gives neither None nor Timeout."""
        turn = object()
        self._turns[turn] = None
        reason = f"timed out on channel {self._end.channel!r}, waiting for {awaited}"
        try:
            await let_others_run()
            while True:
                if next(iter(self._turns)) is turn:
                    # A descriptor tells only of what follows an attempt that was made while it existed.
                    descriptor = self._end.fileno() if self._descriptor is None else self._descriptor
                    try:
                        if (result := await attempt()) is not None:
                            return result
                    except Timeout as error:
                        reason = str(error)
                    self._watch(descriptor)
                if self.loop.time() >= deadline:
                    raise Timeout(reason)
                woken = self._turns[turn] = self.loop.create_future()
                await self._until(woken, deadline)
        finally:
            was_first = next(iter(self._turns)) is turn
            del self._turns[turn]
            if was_first:
                self.wake_first()

    async def next_reply(self, pending: Pending, deadline: float) -> Message | None:
        """None at the end of a stream."""
        self.answers[pending] = None
        try:
            self._watch(self._end.fileno())
            while True:
                if (message := await run_attempt(pending.begin_wait(), self.time_left(deadline))) is not None:
                    return message
                if isinstance(pending, _core._PendingParts) and pending.ended():
                    return None
                if self.loop.time() >= deadline:
                    raise Timeout(f"timed out: no answer has come on channel {self._end.channel!r}")
                woken = self.answers[pending] = self.loop.create_future()
                await self._until(woken, deadline)
        finally:
            del self.answers[pending]

    async def _until(self, woken: asyncio.Future[None], deadline: float) -> None:
        if deadline == math.inf:
            return await woken
        timer = self.loop.call_at(deadline, _wake, woken)
        try:
            await woken
        finally:
            timer.cancel()

    def _watch(self, descriptor: int) -> None:
        if self._descriptor is None:
            self.loop.add_reader(descriptor, self._on_readable)
            self._descriptor = descriptor

    def unwatch(self) -> None:
        if self._descriptor is not None and not self.loop.is_closed():
            self.loop.remove_reader(self._descriptor)
        self._descriptor = None

    def _on_readable(self) -> None:
        if isinstance(self._end, _core.Sender):
            try:
                self._end.clear_fd()
            except Error:
                # Each call then meets the error itself. Until it does, the descriptor would keep the loop spinning.
                self.unwatch()
        for pending, woken in self.answers.items():
            if woken is not None and not woken.done() and pending.may_be_settled():
                _wake(woken)
        self.wake_first()

    def wake_first(self) -> None:
        if not self.loop.is_closed():
            _wake(next(iter(self._turns.values()), None))


_lines: dict[Sender | Receiver, _Line] = {}


def _line_of(end: Sender | Receiver) -> _Line:
    import asyncio

    loop = asyncio.get_running_loop()
    line = _lines.get(end)
    if line is None or line.loop.is_closed():
        line = _lines[end] = _Line(end, loop)
    elif line.loop is not loop:
        raise InvalidArgument(f"another event loop is waiting on {end!r}; give each loop an end of its own")
    return line


def _sending(
    line: _Line,
    sender: Sender,
    given: tuple[Any, ...],
    deadline: float,
    begin: Callable[[_core._Staged], _core._Attempt[Result]],
) -> Callable[[], Awaitable[Result]]:
    """A value is copied when its turn comes, so that the calls behind it take no room in the pool."""
    staged: _core._Staged | None = None

    async def attempt() -> Result:
        nonlocal staged
        staged = staged or await run_attempt(sender._begin_staging(given), line.time_left(deadline))
        try:
            return await run_attempt(begin(staged), line.time_left(deadline))
        finally:
            # Even a call that fails may have frozen it.
            staged.update_arrays()

    return attempt


async def recv(receiver: Receiver, timeout: float) -> Message:
    def attempt() -> Awaitable[Message | None]:
        # The descriptor stays readable while the daemon is asked about a message.
        return run_attempt(receiver._begin_recv(), line.time_left(deadline), before_sleep=line.unwatch)

    with _line_of(receiver) as line:
        deadline = line.deadline(timeout)
        return await line.in_turn(attempt, deadline, "a message")


async def recv_batch(receiver: Receiver, max_size: int, max_wait: float, timeout: float) -> list[Message]:
    batch = _core._Batch()
    size = 0

    async def attempt() -> bool | None:
        nonlocal size
        adding = receiver._begin_adding(batch)
        if not await run_attempt(adding, line.time_left(deadline), before_sleep=line.unwatch):
            return None
        size += 1
        return True

    with _line_of(receiver) as line:
        deadline = line.deadline(timeout)
        line.deadline(max_wait)
        try:
            await line.in_turn(attempt, deadline, "a message")
            more_until, deadline = line.deadline(max_wait), -math.inf
            # The batch so far must not be lost. The next call meets the error too, or it has counted as a drop.
            with contextlib.suppress(Error):
                while size < max_size:
                    await line.in_turn(attempt, more_until, "a message")
            return batch.hand_over()
        finally:
            receiver._put_back(batch)
            line.wake_first()


async def recv_or_stop(receiver: Receiver) -> Message:
    try:
        return await recv(receiver, math.inf)
    except Closed:
        raise StopAsyncIteration from None


async def send(sender: Sender, given: tuple[Any, ...], timeout: float) -> int:
    with _line_of(sender) as line:
        deadline = line.deadline(timeout)
        attempt = _sending(line, sender, given, deadline, sender._begin_send)
        return await line.in_turn(attempt, deadline, "earlier calls")


async def _ask(
    line: _Line,
    sender: Sender,
    given: tuple[Any, ...],
    deadline: float,
    begin: Callable[[_core._Staged], _core._Attempt[Result]],
) -> Result:
    ask = _sending(line, sender, given, deadline, begin)

    async def attempt() -> Result | None:
        return None if sender._has_most_requests() else await ask()

    return await line.in_turn(attempt, deadline, "earlier calls")


async def request(sender: Sender, given: tuple[Any, ...], timeout: float) -> Message | None:
    with _line_of(sender) as line:
        deadline = line.deadline(timeout)
        # A traceback may keep the object, which would count against the sender's limit.
        with contextlib.closing(await _ask(line, sender, given, deadline, sender._begin_request)) as pending:
            return await line.next_reply(pending, deadline)


async def stream(sender: Sender, given: tuple[Any, ...], timeout: float) -> AsyncGenerator[Message, None]:
    with (
        _line_of(sender) as line,
        contextlib.closing(await _ask(line, sender, given, line.deadline(timeout), sender._begin_stream)) as pending,
    ):
        del given
        while (part := await line.next_reply(pending, line.deadline(timeout))) is not None:
            yield part
            await let_others_run()


async def reply(message: Message, staged: _core._Staged, more: bool) -> bool:
    await let_others_run()
    try:
        return await run_attempt(message._begin_reply(staged, more))
    finally:
        staged.update_arrays()

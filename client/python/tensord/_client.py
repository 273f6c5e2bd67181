"""tensord.Client"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal

from tensord import _core, _torch_files
from tensord._errors import Closed, InvalidArgument
from tensord._progress import terminal_progress
from tensord._sleepers import run_attempt
from tensord._staging import float_name
from tensord._watch import Watch

if TYPE_CHECKING:
    import builtins
    from collections.abc import Callable, Sequence

    from _typeshed import FileDescriptorLike

    from tensord._core import Receiver, Sender, Tensor
    from tensord._image import Image

_IF_DIFFERENT = ("error", "keep", "replace")


def connect(
    socket: str | os.PathLike[str] | None = None, timeout: float | None = 0, *, spin: float | None = 100e-6
) -> Client:
    """Connects to `socket`, else to TENSORD_SOCKET, else to the system's daemon, else to this user's own.

    Only the user's own daemon is started if need be. `timeout` is how long to wait for any other to appear. Each call
    polls for its reply for up to `spin` seconds before it sleeps, as long as polling turns out to be faster.
    """
    return Client(_core.connect(b"" if socket is None else os.fsencode(socket), timeout, spin))


def _revision(revision: int | None, keyword: str = "newer_than") -> int:
    # A flag would read as a wish for the condition itself. Release 0.1.0 took one as newer_than.
    is_flag = isinstance(revision, bool) and keyword != "newer_than"
    if revision is not None and (is_flag or not (isinstance(revision, Integral) and 0 <= revision < 2**64)):
        raise InvalidArgument(f"{keyword} must be a revision, 0 or None, not {revision!r}")
    return int(revision or 0)


def _names(names: Iterable[str]) -> list[str]:
    if isinstance(names, (str, bytes)) or not isinstance(names, Iterable):
        raise InvalidArgument(f"names must be a list of names, not a {type(names).__name__}")
    return list(names)


class Client:
    """A connection to the daemon, from `connect()`. Any thread may use it, and so may both sides of a fork.

    Times are in seconds, and None waits for ever. Every method that allocates takes `pool`, `memory` ("shm", "dma",
    "cuda", "mem" or "auto"), `device` and `stream` to say where, and `timeout` to wait for room in a full pool.

    A value is a tensor, an array, bytes, or a dict of them, and it comes back as a Tensor or a Bundle.
    `name in client` tells whether a name exists.
    """

    __slots__ = ("__weakref__", "_native")

    def __init__(self, native: _core.Client) -> None:
        self._native = native

    @_core.quick_empty
    def empty(
        self,
        shape: int | Sequence[int],
        dtype: Any = "float32",
        *,
        pool: str | None = None,
        memory: str | None = None,
        device: Any = None,
        stream: Any = None,
        timeout: float | None = 0,
    ) -> Tensor:
        """A writable tensor whose bytes are whatever the pool held before."""
        if pool is None and memory is None and device is None and stream is None and timeout == 0:
            return self._native.empty(shape, dtype)
        return self._native.allocate(shape, dtype, False, (pool, memory, device, stream, timeout))

    def zeros(
        self,
        shape: int | Sequence[int],
        dtype: Any = "float32",
        *,
        pool: str | None = None,
        memory: str | None = None,
        device: Any = None,
        stream: Any = None,
        timeout: float | None = 0,
    ) -> Tensor:
        """A writable tensor of zeros."""
        return self._native.allocate(shape, dtype, True, (pool, memory, device, stream, timeout))

    def tensor(
        self,
        array: Any,
        *,
        pool: str | None = None,
        memory: str | None = None,
        device: Any = None,
        stream: Any = None,
        timeout: float | None = 0,
    ) -> Tensor:
        """A writable copy of any DLPack or buffer object, or of a list of numbers."""
        return self._native.tensor(array, (pool, memory, device, stream, timeout))

    def empty_image(
        self,
        image: Image,
        *,
        pool: str | None = None,
        memory: str | None = None,
        device: Any = None,
        stream: Any = None,
        timeout: float | None = 0,
    ) -> Tensor:
        """A writable picture in a known format, whose rows are padded to 64 bytes unless it gives a pitch."""
        return _core.empty_image(self._native, image, (pool, memory, device, stream, timeout))

    def import_dma_buf(
        self,
        fd: FileDescriptorLike,
        shape: int | Sequence[int] | None = None,
        dtype: Any = "uint8",
        *,
        pool: str | None = None,
        on_release: Callable[[], object] | None = None,
    ) -> Tensor:
        """A device's DMA-BUF as a tensor of a dma pool, without a copy. The descriptor stays yours.

        `on_release` is called once, on another thread, when the last holder in any process has let go.
        """
        number = fd.fileno() if hasattr(fd, "fileno") else fd
        if not isinstance(number, Integral) or not 0 <= int(number) < 2**31:
            raise InvalidArgument(f"fd must be a descriptor or have fileno(), not {fd!r}")
        return _core.import_dma_buf(self._native, int(number), shape, dtype, pool, on_release)

    def put(
        self,
        name: str,
        value: Any,
        meta: Mapping[str, str] | None = None,
        replace: bool = True,
        ttl: float | None = None,
        evictable: bool = False,
        *,
        if_revision: int | None = None,
        persist: bool = False,
        writable: bool = False,
        pool: str | None = None,
        memory: str | None = None,
        device: Any = None,
        stream: Any = None,
        timeout: float | None = 0,
    ) -> int:
        """Publishes a value under a name, and returns its revision.

        Arrays are copied once and left alone. A pool tensor is not copied but frozen, which makes it read-only, unless
        `writable` shares it for writing. If the name exists and `replace` is false, it raises AlreadyExists.
        With `if_revision` it raises Changed unless the name has that revision, where 0 means that it does not exist.

        The name is removed after `ttl` seconds or, if `evictable`, when its pool needs the room and nobody holds it. If
        the pool has a disk, it then moves there instead. With `persist`, the call returns once the value is durable on
        that disk, and the name survives a full stop and a power cut until it is removed or replaced.
        """
        return self._native.put(
            name,
            value,
            meta,
            bool(replace),
            ttl,
            bool(evictable),
            bool(persist),
            bool(writable),
            (pool, memory, device, stream, timeout),
            None if if_revision is None else _revision(if_revision, "if_revision"),
        )

    def patch(
        self,
        name: str,
        tensors: Mapping[str, Any],
        meta: Mapping[str, str] | None = None,
        *,
        if_revision: int | None = None,
        stream: Any = None,
        timeout: float | None = 0,
    ) -> int:
        """Replaces or adds some tensors of a name's bundle and some entries of its meta, and returns the new revision.

        That shares the other tensors with the revision before, and keeps its time to live and whether it is persistent
        or evictable. Patches that are made at the same time all take effect. With `if_revision` it raises Changed
        unless the name has that revision.
        """
        if not isinstance(tensors, Mapping):
            raise InvalidArgument(f"tensors must be a dict from keys to tensors, not a {type(tensors).__name__}")
        revision = None if if_revision is None else _revision(if_revision, "if_revision")
        return self._native.patch(name, tensors, meta, revision, stream, timeout)

    def get(
        self, name: str, timeout: float | None = 0, newer_than: int | None = None, *, writable: bool = False
    ) -> Any:
        """Returns the name's Tensor or Bundle, without a copy.

        It waits for up to `timeout` for the name, or for a revision above `newer_than`. It then raises NotFound, or
        Timeout if it waited. `writable` asks for write access to a name that was put as writable.

        A name that is only on a disk is read first, whatever the timeout, and raises OutOfMemory if there is no room.
        """
        return self._native.get(name, timeout, 0 if newer_than is None else _revision(newer_than), bool(writable))

    async def get_async(
        self, name: str, timeout: float | None = 0, newer_than: int | None = None, *, writable: bool = False
    ) -> Any:
        """`get` for asyncio. Cancelling it ends the wait."""
        return await run_attempt(self._native.begin_get(name, timeout, _revision(newer_than), bool(writable)))

    def get_or_put(
        self,
        name: str,
        make: Callable[[], Any],
        meta: Mapping[str, str] | None = None,
        *,
        newer_than: int | None = None,
        ttl: float | None = None,
        evictable: bool = False,
        persist: bool = False,
        writable: bool = False,
        pool: str | None = None,
        memory: str | None = None,
        device: Any = None,
        stream: Any = None,
        timeout: float | None = None,
    ) -> Any:
        """Gets the name. If it is missing, or its revision is not above `newer_than`, `make()` first gives its value.

        `make` runs in one process while the others wait for up to `timeout`. If it dies or raises, another takes over.
        With `persist`, a value that is there already is made persistent too.
        """
        if not callable(make):
            raise InvalidArgument(f"make must be a function that returns the value, not a {type(make).__name__}")
        where = (pool, memory, device, stream, timeout or 0)
        return self._native.get_or_put(
            name,
            make,
            timeout,
            _revision(newer_than),
            meta,
            ttl,
            bool(evictable),
            bool(persist),
            bool(writable),
            where,
            "",
        )[0]

    def load(
        self,
        name: str,
        path: str | os.PathLike[str],
        if_different: Literal["error", "keep", "replace"] = "error",
        *,
        dtype: Any = None,
        reload: bool = False,
        ttl: float | None = None,
        evictable: bool = False,
        persist: bool = False,
        progress: Callable[[int, int], object] | None = None,
        pool: str | None = None,
        memory: str | None = None,
        device: Any = None,
        stream: Any = None,
        timeout: float | None = None,
    ) -> Any:
        """Publishes a .safetensors, .npy, .pt or .bin file, a sharded index or a model's folder, and returns the value.

        It attaches without reading if the name came from these same files, and publishes a new revision if they have
        changed or `reload` is set. `if_different` says what to do with a name that came from elsewhere. `progress` gets
        the bytes read and their total. `timeout` bounds the wait for another process that is loading the name.

        With `dtype`, floats of 16 bits or more are converted to it, and the files count as another source than without.
        torch's files are read by `torch.load(weights_only=True)`. Without `progress`, a terminal shows a long load's.
        """
        where = (pool, memory, device, stream, timeout or 0)
        kept = (ttl, bool(evictable), bool(persist))
        return self._load(name, path, if_different, dtype, reload, kept, progress, where, timeout)[0]

    def _load(
        self,
        name: str,
        path: str | os.PathLike[str],
        if_different: str,
        dtype: Any,
        reload: bool,
        kept: tuple[float | None, bool, bool],
        progress: Callable[[int, int], object] | None,
        where: _core._Where,
        timeout: float | None,
    ) -> _core._Sourced:
        if if_different not in _IF_DIFFERENT:
            raise InvalidArgument(f"if_different must be 'error', 'keep' or 'replace', not {if_different!r}")
        file, floats = os.path.expanduser(path), float_name(dtype)
        choice = (_IF_DIFFERENT.index(if_different), bool(reload), timeout)
        with terminal_progress() if progress is None else contextlib.nullcontext(progress) as report:
            if not (files := _torch_files.torch_files(os.fsdecode(file))):
                return self._native.load(name, os.fsencode(file), *choice, report, *kept, where, floats)

            def allocate(size: int) -> Tensor:
                return self._native.allocate(size, "uint8", False, where)

            read = functools.partial(_torch_files.read, files, floats, allocate, report or (lambda done, total: None))
            paths = [os.fsencode(one) for one in files]
            return self._native.load_foreign(name, paths, read, *choice, *kept, where, floats)

    def remove(self, name: str) -> None:
        """Removes a name, or raises NotFound. Those who have got its value keep it."""
        self._native.remove(name)

    def names(self, prefix: str = "") -> builtins.list[str]:
        """The names that start with the prefix, in byte order."""
        return self._native.names(prefix)

    def watch(self, prefix: str = "") -> Watch:
        """Follows the names that start with the prefix: first those that exist, and then their changes."""
        return Watch(_core.watch(self._native, prefix))

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self._native.contains(name)

    def put_many(
        self,
        values: Mapping[str, Any],
        meta: Mapping[str, str] | None = None,
        replace: bool = True,
        ttl: float | None = None,
        evictable: bool = False,
        *,
        persist: bool = False,
        writable: bool = False,
        pool: str | None = None,
        memory: str | None = None,
        device: Any = None,
        stream: Any = None,
        timeout: float | None = 0,
    ) -> builtins.list[int]:
        """Puts each value under its name, in order and with the options of `put`, and returns their revisions.

        Each name changes whole. If one fails, those before it may have been put, and the error says how many.
        """
        if not isinstance(values, Mapping):
            raise InvalidArgument(f"values must be a dict from names to values, not a {type(values).__name__}")
        where = (pool, memory, device, stream, timeout)
        return self._native.put_many(
            list(values.items()), meta, bool(replace), ttl, bool(evictable), bool(persist), bool(writable), where
        )

    def get_many(self, names: Iterable[str]) -> builtins.list[Any]:
        """Each name's Tensor or Bundle, or None if it is missing."""
        return self._native.get_many(_names(names))

    def contains_many(self, names: Iterable[str]) -> builtins.list[bool]:
        """Whether each name exists. This does not count as a use of an evictable name."""
        return self._native.contains_many(_names(names))

    def remove_many(self, names: Iterable[str]) -> int:
        """Removes those of the names that exist, and returns how many they were."""
        return self._native.remove_many(_names(names))

    def share(
        self,
        value: Any,
        ttl: float | None = 60,
        claims: int = 1,
        *,
        pool: str | None = None,
        memory: str | None = None,
        device: Any = None,
        stream: Any = None,
        timeout: float | None = 0,
    ) -> str:
        """Returns a ticket: a string that any process can pass to `claim` to get the value.

        The ticket holds the value until it has been claimed `claims` times, or for `ttl` seconds.
        """
        return self._native.share(value, ttl, claims, (pool, memory, device, stream, timeout))

    def claim(self, ticket: str) -> Any:
        """The ticket's Tensor or Bundle. Raises NotFound if it is used up or has expired."""
        return self._native.claim(ticket)

    def sender(
        self,
        channel: str,
        min_receivers: int = 0,
        max_held: int | None = None,
        *,
        spin: float | None = 100e-6,
        retries: int = 0,
    ) -> Sender:
        """Joins a channel to send. Sending waits until there are `min_receivers`.

        A receiver that has `max_held` of its messages queued or kept counts as full. `spin` is as for `receiver`.
        If a member of a group drops a request that it has not begun to answer, or ends with it, the request goes to the
        group again, at most `retries` times.
        """
        return _core.sender(self._native, channel, min_receivers, max_held, spin, retries)

    def receiver(
        self,
        channel: str,
        policy: Literal["block", "latest"] = "block",
        depth: int | None = None,
        until_closed: bool = False,
        *,
        spin: float | None = 100e-6,
        group: str | None = None,
    ) -> Receiver:
        """Joins a channel to receive.

        With `depth` of a sender's messages queued, "block" holds that sender back (by default at 8), and "latest" drops
        the oldest (at 1). With `until_closed` it raises Closed once its senders have gone and nothing is queued. A wait
        polls for up to `spin` seconds before it sleeps, as long as that turns out faster; with None it never sleeps.
        The receivers of one `group` share the work: each message goes to the one of them that has the least.
        """
        return _core.receiver(self._native, channel, policy, depth, bool(until_closed), spin, group)

    def channels(self) -> builtins.list[dict[str, Any]]:
        """Each channel's `name`, `senders` and `receivers`, with their counts of messages."""
        return self._native.channels()

    def pools(self) -> builtins.list[dict[str, Any]]:
        """Describes each pool and its use of memory, as `tensorctl --json pools` does."""
        return self._native.pools()

    def trim(self, pool: str | None = None) -> int:
        """Gives the memory that is kept for reuse back to the system, and returns how many bytes that was."""
        return self._native.trim(pool or "")

    def metrics(self) -> str:
        """The daemon's figures in Prometheus's text format."""
        return self._native.metrics()

    def status(self) -> dict[str, Any]:
        """Describes the daemon, as `tensorctl --json status` does."""
        return self._native.status()

    def list(self, prefix: str = "") -> builtins.list[dict[str, Any]]:
        """Describes each name that starts with the prefix, as `tensorctl --json ls` does."""
        return self._native.list(prefix)

    def info(self, name: str) -> dict[str, Any]:
        """One name's record, as in `list()`. Raises NotFound."""
        return self._native.info(name)

    def clients(self, holding: str | None = None) -> builtins.list[dict[str, Any]]:
        """Describes the other clients, or those that hold a name's value, as `tensorctl --json clients` does."""
        return self._native.clients(holding or "")

    def holdings(self, pid: int) -> builtins.list[dict[str, Any]]:
        """Describes what a process has in use, by name and revision, as `tensorctl --json clients PID` does."""
        if not (isinstance(pid, Integral) and 0 < pid < 2**31):
            raise InvalidArgument(f"pid must be a process's number, not {pid!r}")
        return self._native.holdings(int(pid))

    def close(self) -> None:
        """Gives cached memory back, and ends calls that wait. Tensors and arrays stay valid."""
        self._native.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """In another process it is a new client of the same daemon."""
        socket = self._socket()
        if socket is None:
            raise Closed("the client is closed")
        return connect, (socket,)

    def __repr__(self) -> str:
        socket = self._socket()
        return "Client(closed)" if socket is None else f"Client(socket={socket!r})"

    def _socket(self) -> str | None:
        return os.fsdecode(self._native.socket()) or None

# The public docstrings repeat those of the bindings, for editors and for the manual. A test keeps them equal.

from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar, final

import torch as _torch
from numpy.typing import NDArray

from tensord._image import Image

_Result = TypeVar("_Result")
_Function = TypeVar("_Function", bound=Callable[..., Any])
_Where = tuple[str | None, str | None, Any, Any, float | None]
# A value, with the path that it was loaded from and its fingerprint.
_Sourced = tuple[Any, bytes, bytes]
_Record = dict[str, Any]
_Records = list[_Record]
_Names = list[str]

version: str

@final
class Tensor:
    """A handle on a buffer, seen through a dtype, a shape and strides. Indexing gives views."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The extent of each axis."""
    @property
    def strides(self) -> tuple[int, ...]:
        """The step along each axis, in bytes. It is empty for the packed dtypes of 4 and 6 bits."""
    @property
    def ndim(self) -> int:
        """The number of axes."""
    @property
    def dtype(self) -> str:
        """The element type's name as torch spells it, such as 'bfloat16'."""
    @property
    def size(self) -> int:
        """The number of elements."""
    @property
    def nbytes(self) -> int:
        """The size of the elements, in bytes."""
    @property
    def offset(self) -> int:
        """Where the first element lies, in bytes from the buffer's start."""
    @property
    def memory(self) -> str:
        """The kind of memory that it lies in: 'shm', 'dma', 'cuda' or 'mem'."""
    @property
    def device(self) -> str:
        """The device that it is on: 'cpu' or 'cuda:N'."""
    @property
    def pool(self) -> str | None:
        """The name of its pool, or None for the process's own heap and for external memory."""
    @property
    def writable(self) -> bool:
        """Whether this handle may write the elements."""
    @property
    def is_external(self) -> bool:
        """Whether it wraps memory that tensord did not allocate."""
    @property
    def is_contiguous(self) -> bool:
        """Whether it is in row-major order, with no gaps."""
    @property
    def shm_name(self) -> str | None:
        """The name under which shm_open finds its segment, or None unless the pool has POSIX backing."""
    @property
    def shm_offset(self) -> int | None:
        """Where the first element lies in the segment named shm_name."""
    @property
    def meta(self) -> dict[str, str]:
        """The strings that were put with it, if it came from a name."""
    @property
    def revision(self) -> int:
        """The revision of the name that it came from, or 0."""
    @property
    def version(self) -> int:
        """A count of the writes to the buffer. It starts at 0, and is the same for every holder."""
    @property
    def ref_count(self) -> int:
        """The number of this process's handles and exported arrays, plus one for each other holder."""
    @property
    def grad(self) -> Tensor | None:
        """The gradient that every holder sees, or None. Assign one of the same shape."""
    @grad.setter
    def grad(self, gradient: Any) -> None: ...
    @property
    def image(self) -> Image | None:
        """Its Image, with offsets from the start of the buffer; None if it is not one."""
    def as_image(self, image: Image) -> Tensor:
        """Views a contiguous tensor's bytes as a picture. Rows have no padding unless the planes give a pitch."""
    def plane(self, index: int) -> Tensor:
        """One plane of an image, as rows by columns and, if it has several, by channels."""
    def export_dma_buf(self) -> int:
        """A new descriptor of a dma tensor's buffer, which you close. Keep the tensor while a device uses it."""
    def data_ptr(self) -> int:
        """The address of the first element."""
    def numpy(self) -> NDArray[Any]:
        """A NumPy array of the same bytes, read-only if the tensor is. It keeps them alive."""
    def torch(self) -> _torch.Tensor:
        """A torch tensor of the same bytes. In read-only host memory it is copy-on-write: what torch writes stays in
        it.
        """
    def tobytes(self) -> bytes:
        """A copy of the elements, in row-major order."""
    def view(self, *shape: int | Sequence[int]) -> Tensor:
        """The same elements in another shape; one extent may be -1. It never copies."""
    def permute(self, *axes: int | Sequence[int]) -> Tensor:
        """A view with the axes in this order."""
    def as_strided(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Tensor:
        """Any view inside the buffer. Strides and offset are in bytes, from this tensor's first element."""
    def clone(
        self,
        *,
        pool: str | None = None,
        memory: str | None = None,
        device: Any = None,
        stream: Any = None,
        timeout: float | None = 0,
    ) -> Tensor:
        """A contiguous, writable copy, by default where this tensor is."""
    def to(
        self,
        device: Any = None,
        *,
        pool: str | None = None,
        memory: str | None = None,
        stream: Any = None,
        timeout: float | None = 0,
    ) -> Tensor:
        """A copy on the given device, pool or kind of memory, or just another handle if the tensor is already there."""
    def copy_from(self, array: Any) -> None:
        """Overwrites the elements with those of an array of the same dtype and shape, and increments the version."""
    def read(self, timeout: float | None = None, *, allow_torn: bool = False) -> Guard:
        """A Guard for reading, to use in `with`. Readers share the lock, across threads and processes. If a writer has
        died half-way, entering raises Torn until the tensor is rewritten, unless `allow_torn` is set.
        """
    def write(self, timeout: float | None = None) -> Guard:
        """A Guard for writing, to use in `with`. It has the lock alone, and leaving it increments the version."""
    def increment_version(self) -> int:
        """Tells other holders of a write that took no guard, and returns the new version."""
    def can_mut(self) -> bool:
        """Whether it is writable and ref_count is 1."""
    def make_mut(self) -> Tensor:
        """Points this handle at a private copy, unless can_mut() is true already. Returns the handle."""
    def reclaim(self, timeout: float | None = None) -> None:
        """Waits until no other holder is left, and makes the same bytes writable again."""
    def share(self, ttl: float | None = 60, claims: int = 1) -> str:
        """Returns a ticket: a string that Client.claim exchanges for the tensor, `claims` times within `ttl` seconds. A
        writable tensor is shared for writing.
        """
    def close(self) -> None:
        """Drops this handle. Views and exported arrays stay valid."""
    def __getitem__(self, key: Any, /) -> Tensor: ...
    def __len__(self) -> int: ...
    def __bool__(self) -> bool: ...
    def __enter__(self) -> Tensor: ...
    def __exit__(self, *exception: object) -> None: ...
    def __copy__(self) -> Tensor: ...
    def __deepcopy__(self, memo: object, /) -> Tensor: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]: ...
    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...
    def use_on(self, stream: Any) -> None:
        """Says that a CUDA stream is about to use the tensor. It waits for the tensor's other streams, and publishing
        or reusing the buffer waits for it. It must outlive the tensor and its exports.
        """
    def pin(self) -> bool:
        """Page-locks the shm segment that the tensor lies in. Returns False if the CUDA driver refuses."""
    @property
    def is_pinned(self) -> bool:
        """Whether its memory is page-locked, as by pin()."""
    def __dlpack_device__(self) -> tuple[int, int]: ...

class Guard:
    """A tensor's lock, from read() or write(). Entering it in `with` takes the lock and gives a NumPy array, or for a
    GPU tensor the tensor itself.
    """

    @property
    def torn(self) -> bool:
        """Whether a process had died while writing these bytes when the guard was entered."""
    def __enter__(self) -> Any: ...
    def __exit__(self, *exception: object) -> None: ...

@final
class Message:
    """A value that came over a channel."""

    @property
    def value(self) -> Any:
        """A read-only Tensor or Bundle. It stays valid as long as it is kept."""
    @property
    def meta(self) -> dict[str, str]:
        """The strings that were sent with it."""
    @property
    def sequence(self) -> int:
        """How many messages its sender had sent before it. An answer has its request's."""
    @property
    def is_request(self) -> bool:
        """Whether it came from request() or stream(), and so can be answered with reply()."""
    def reply(
        self,
        value: Any,
        meta: Mapping[str, str] | None = None,
        timeout: float | None = 0,
        *,
        pool: str | None = None,
        memory: str | None = None,
        device: Any = None,
        stream: Any = None,
        more: bool = False,
    ) -> bool:
        """Gives a request its only or last reply, which never waits for the caller. With `more` it is a part of a
        stream, and raises Timeout if that stays full. Returns False if the caller has gone.
        """
    def reply_async(
        self,
        value: Any,
        meta: Mapping[str, str] | None = None,
        timeout: float | None = 0,
        *,
        pool: str | None = None,
        memory: str | None = None,
        device: Any = None,
        stream: Any = None,
        more: bool = False,
    ) -> Coroutine[Any, Any, bool]:
        """`reply` for asyncio."""
    def _begin_reply(self, staged: _Staged, more: bool, /) -> _Attempt[bool]: ...
    def end(self) -> bool:
        """Ends a stream without a further part. Returns False if the request is cancelled."""
    def fail(self, text: object) -> bool:
        """Has the caller raise Failed with this text, after the parts so far. Returns False if the request is
        cancelled.
        """
    @property
    def cancelled(self) -> bool:
        """Whether the caller of a request wants no more of its answer: it has left its loop, timed out or ended."""
    def close(self) -> None:
        """Drops the message. If it is a request that has had no last reply, its caller gets Unavailable."""
    def __enter__(self) -> Message: ...
    def __exit__(self, *exception: object) -> None: ...

@final
class Sender:
    """The sending end of a channel, from Client.sender()."""

    @property
    def channel(self) -> str:
        """The name of its channel."""
    def send(
        self,
        value: Any,
        meta: Mapping[str, str] | None = None,
        timeout: float | None = None,
        *,
        pool: str | None = None,
        memory: str | None = None,
        device: Any = None,
        stream: Any = None,
    ) -> int:
        """Gives the value to every receiver, or to one of each group, and returns how many it reached. After Timeout it
        has reached nobody. A pool tensor is not copied but frozen; anything else is copied once.
        """
    def request(
        self,
        value: Any,
        meta: Mapping[str, str] | None = None,
        timeout: float | None = None,
        *,
        pool: str | None = None,
        memory: str | None = None,
        device: Any = None,
        stream: Any = None,
    ) -> Message:
        """Sends the value and returns the first answer. Raises Failed, or Unavailable as soon as none can come."""
    def stream(
        self,
        value: Any,
        meta: Mapping[str, str] | None = None,
        timeout: float | None = None,
        *,
        pool: str | None = None,
        memory: str | None = None,
        device: Any = None,
        stream: Any = None,
    ) -> AnswerStream:
        """Sends the value as a request whose answer comes in parts. `timeout` is for sending, and then for each
        part.
        """
    def stream_async(
        self,
        value: Any,
        meta: Mapping[str, str] | None = None,
        timeout: float | None = None,
        *,
        pool: str | None = None,
        memory: str | None = None,
        device: Any = None,
        stream: Any = None,
    ) -> AsyncGenerator[Message]:
        """`stream` for `async for`. It sends the request when the loop begins."""
    def send_async(
        self,
        value: Any,
        meta: Mapping[str, str] | None = None,
        timeout: float | None = None,
        *,
        pool: str | None = None,
        memory: str | None = None,
        device: Any = None,
        stream: Any = None,
    ) -> Coroutine[Any, Any, int]:
        """`send` for asyncio. A call that is cancelled has sent nothing."""
    def request_async(
        self,
        value: Any,
        meta: Mapping[str, str] | None = None,
        timeout: float | None = None,
        *,
        pool: str | None = None,
        memory: str | None = None,
        device: Any = None,
        stream: Any = None,
    ) -> Coroutine[Any, Any, Message]:
        """`request` for asyncio. Beyond 256 at once, calls wait their turn."""
    def fileno(self) -> int:
        """A descriptor for an event loop. After a Timeout, it becomes readable when the call may succeed. Then call
        clear_fd(), and try again with timeout=0.
        """
    def clear_fd(self) -> None:
        """Makes fileno() unreadable again."""
    def close(self) -> None:
        """Leaves the channel, and ends calls that wait. What was sent or received stays valid."""
    def __enter__(self) -> Sender: ...
    def __exit__(self, *exception: object) -> None: ...
    def _begin_staging(self, given: tuple[Any, ...], /) -> _Attempt[_Staged]: ...
    def _begin_send(self, staged: _Staged, /) -> _Attempt[int]: ...
    def _begin_request(self, staged: _Staged, /) -> _Attempt[_PendingAnswer]: ...
    def _begin_stream(self, staged: _Staged, /) -> _Attempt[_PendingParts]: ...
    def _has_most_requests(self) -> bool: ...

@final
class AnswerStream:
    """The parts of one answer, from Sender.stream(). Iterate over it to get each as a Message."""

    def close(self) -> None:
        """Cancels the request, as dropping the stream does."""
    def __iter__(self) -> AnswerStream: ...
    def __next__(self) -> Message: ...
    def __enter__(self) -> AnswerStream: ...
    def __exit__(self, *exception: object) -> None: ...

@final
class Receiver:
    """The receiving end of a channel, from Client.receiver(). `for` and `async for` end at Closed."""

    @property
    def channel(self) -> str:
        """The name of its channel."""
    @property
    def dropped(self) -> int:
        """How many messages it has missed."""
    def recv(self, timeout: float | None = None) -> Message:
        """The next message, in order for each sender. Raises Timeout or Closed."""
    def try_recv(self, timeout: float | None = 0) -> Message | None:
        """Like `recv`, but returns None instead of raising Timeout."""
    def recv_batch(
        self, max_size: int = 32, max_wait: float | None = 0.005, timeout: float | None = None
    ) -> list[Message]:
        """A list of messages. It waits for one as `recv` does, and then for up to `max_wait` until it has
        `max_size`.
        """
    def recv_batch_async(
        self, max_size: int = 32, max_wait: float | None = 0.005, timeout: float | None = None
    ) -> Coroutine[Any, Any, list[Message]]:
        """`recv_batch` for asyncio. What a cancelled call had gathered comes with the next."""
    def _begin_adding(self, batch: _Batch, /) -> _Attempt[bool]: ...
    def _put_back(self, batch: _Batch, /) -> None: ...
    def _begin_recv(self) -> _Attempt[Message | None]: ...
    def recv_async(self, timeout: float | None = None) -> Coroutine[Any, Any, Message]:
        """`recv` for asyncio. A call that is cancelled has taken nothing."""
    def fileno(self) -> int:
        """A descriptor for an event loop. It is readable while a message is queued, and now and then without one, so
        follow it with try_recv().
        """
    def close(self) -> None:
        """Leaves the channel, and ends calls that wait. What was sent or received stays valid."""
    def __iter__(self) -> Receiver: ...
    def __next__(self) -> Message: ...
    def __aiter__(self) -> Receiver: ...
    def __anext__(self) -> Coroutine[Any, Any, Message]: ...
    def __enter__(self) -> Receiver: ...
    def __exit__(self, *exception: object) -> None: ...

# The rest is private to the package.

class Exports:
    def addresses(self) -> list[int]: ...
    def storages(self, keys: list[str], /) -> dict[int, tuple[str, int]]: ...
    def ranges(self, gap: int, /) -> list[tuple[int, int]]: ...
    def living_addresses(self) -> set[int]: ...

class Bundle:
    def __init__(self, tensors: Mapping[str, Any], meta: Mapping[str, str] | None, revision: int) -> None: ...
    @property
    def meta(self) -> dict[str, str]: ...
    @property
    def revision(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    def __len__(self) -> int: ...
    def contains(self, key: str, /) -> bool: ...
    def tensor(self, key: str, /) -> Tensor: ...
    def keys(self) -> list[str]: ...
    def numpy(self) -> dict[str, NDArray[Any]]: ...

class Client:
    def empty(self, shape: int | Sequence[int], dtype: Any) -> Tensor: ...
    def allocate(self, shape: int | Sequence[int], dtype: Any, zeroed: bool, where: _Where) -> Tensor: ...
    def tensor(self, array: Any, where: _Where) -> Tensor: ...
    def share(self, value: Any, ttl: float | None, claims: int, where: _Where) -> str: ...
    def share_while_connected(self, value: Any, ttl: float, /) -> str: ...
    def claim(self, ticket: str) -> Any: ...
    def put(
        self,
        name: str,
        value: Any,
        meta: Mapping[str, str] | None,
        replace: bool,
        ttl: float | None,
        evictable: bool,
        persist: bool,
        writable: bool,
        where: _Where,
        if_revision: int | None,
    ) -> int: ...
    def patch(
        self,
        name: str,
        tensors: Mapping[str, Any],
        meta: Mapping[str, str] | None,
        if_revision: int | None,
        stream: Any,
        timeout: float | None,
    ) -> int: ...
    def get(self, name: str, timeout: float | None, newer_than: int, writable: bool) -> Any: ...
    def begin_get(self, name: str, timeout: float | None, newer_than: int, writable: bool) -> _Attempt[Any]: ...
    def put_many(
        self,
        items: list[tuple[str, Any]],
        meta: Mapping[str, str] | None,
        replace: bool,
        ttl: float | None,
        evictable: bool,
        persist: bool,
        writable: bool,
        where: _Where,
    ) -> list[int]: ...
    def get_many(self, names: list[str]) -> list[Any]: ...
    def contains_many(self, names: list[str]) -> list[bool]: ...
    def remove_many(self, names: list[str]) -> int: ...
    def get_or_put(
        self,
        name: str,
        make: Callable[[], Any],
        timeout: float | None,
        newer_than: int,
        meta: Mapping[str, str] | None,
        ttl: float | None,
        evictable: bool,
        persist: bool,
        writable: bool,
        where: _Where,
        fingerprint: str,
    ) -> _Sourced: ...
    def load(
        self,
        name: str,
        path: bytes,
        if_different: int,
        reload: bool,
        timeout: float | None,
        progress: Callable[[int, int], object] | None,
        ttl: float | None,
        evictable: bool,
        persist: bool,
        where: _Where,
        dtype: str | None,
    ) -> _Sourced: ...
    def load_foreign(
        self,
        name: str,
        paths: list[bytes],
        read: Callable[[], Any],
        if_different: int,
        reload: bool,
        timeout: float | None,
        ttl: float | None,
        evictable: bool,
        persist: bool,
        where: _Where,
        dtype: str | None,
    ) -> _Sourced: ...
    def get_newer(self, name: str, timeout: float | None, newer_than: int) -> _Sourced: ...
    def get_present(self, name: str, timeout: float | None) -> _Sourced: ...
    def remove(self, name: str) -> None: ...
    def contains(self, name: str, /) -> bool: ...
    def names(self, prefix: str) -> _Names: ...
    def pools(self) -> _Records: ...
    def channels(self) -> _Records: ...
    def list(self, prefix: str) -> _Records: ...
    def clients(self, holding: str, /) -> _Records: ...
    def holdings(self, pid: int, /) -> _Records: ...
    def info(self, name: str) -> _Record: ...
    def metrics(self) -> str: ...
    def status(self) -> _Record: ...
    def trim(self, pool: str, /) -> int: ...
    def socket(self) -> bytes: ...
    def close(self) -> None: ...

class Watch:
    def recv(self, timeout: float | None) -> tuple[str, int, bool]: ...
    def begin_recv(self, timeout: float | None) -> _Attempt[tuple[str, int, bool]]: ...
    def synced(self) -> bool: ...
    def close(self) -> None: ...

class _Staged:
    def update_arrays(self) -> None: ...

class _PendingAnswer:
    def may_be_settled(self) -> bool: ...
    def begin_wait(self) -> _Attempt[Message | None]: ...
    def close(self) -> None: ...

class _PendingParts:
    def may_be_settled(self) -> bool: ...
    def begin_wait(self) -> _Attempt[Message | None]: ...
    def ended(self) -> bool: ...
    def close(self) -> None: ...

class _Batch:
    def hand_over(self) -> list[Message]: ...

class _WakeQueue:
    def open(self) -> int: ...
    def close(self) -> None: ...
    def take(self) -> list[int]: ...

class _Attempt(Generic[_Result]):
    def step(self, queue: _WakeQueue, timeout: float, /) -> tuple[int, int, float] | None: ...
    def result(self) -> _Result: ...
    def cancel(self) -> None: ...

def connect(socket: bytes, timeout: float | None, spin: float | None) -> Client: ...
def quick_empty(function: _Function, /) -> _Function: ...
def watch(client: Client, prefix: str) -> Watch: ...
def sender(
    client: Client, channel: str, min_receivers: int, max_held: int | None, spin: float | None, retries: int
) -> Sender: ...
def receiver(
    client: Client,
    channel: str,
    policy: str,
    depth: int | None,
    until_closed: bool,
    spin: float | None,
    group: str | None,
) -> Receiver: ...
def parse_fourcc(name: str, /) -> int: ...
def fourcc_name(fourcc: int, /) -> str: ...
def empty_image(client: Client, image: Image, where: _Where) -> Tensor: ...
def import_dma_buf(
    client: Client,
    fd: int,
    shape: int | Sequence[int] | None,
    dtype: Any,
    pool: str | None,
    on_release: Callable[[], object] | None,
) -> Tensor: ...
def with_image(pixels: Tensor, image: Image, /) -> Tensor: ...
def socket_of(value: Any, /) -> bytes | None: ...
def writable_through_several_clients(bundle: Bundle, /) -> bool: ...
def wrap(array: Any) -> Tensor: ...
def allocate(shape: int | Sequence[int], dtype: Any, zeroed: bool) -> Tensor: ...
def save(value: Any, path: bytes) -> None: ...
def dtypes_of(tensors: Bundle | Iterable[Tensor], /) -> list[str]: ...
def torch_capsules(
    tensors: Bundle | Iterable[Tensor], stream_on: Callable[[str], Any], exports: Exports | None = None
) -> list[Any]: ...
def exported_at(address: int, length: int, /) -> Tensor | None: ...
def convert_into(targets: list[Tensor], sources: list[Tensor], /) -> None: ...
def from_bytes(data: bytes, shape: Sequence[int], dtype: str, meta: Mapping[str, str], revision: int, /) -> Tensor: ...
def in_buffer_of(
    other: Tensor, dtype: str, shape: Sequence[int], strides: Sequence[int], offset: int, number: int, /
) -> Tensor: ...

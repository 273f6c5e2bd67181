"""Copies names between the daemons of a Ray cluster's nodes, through Ray's own transport."""

from __future__ import annotations

import contextlib
import time
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tensord._errors import AlreadyExists, Error, InvalidArgument, NotFound, Timeout, Unavailable
from tensord._parcel import Manifest  # Pickle imports it by this name, when the installation may be out of sight.
from tensord._pickling import process_client
from tensord._serialized import packed

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator

    _Progress = Callable[[int, int], object] | None

__all__ = ["broadcast", "fetch"]

_CHUNK_BYTES = 8 << 20
_CHUNKS_AHEAD = 3


def fetch(
    name: str,
    *,
    node: str | None = None,
    pool: str | None = None,
    timeout: float | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> Any:
    """The name's Tensor or Bundle, in this node's daemon. If it is missing there, it is first copied from another node.

    One caller on the node copies while the others wait. The source is `node`, a Ray node id, or else any node that has
    the name; if that is lost, the next is tried. `progress` gets the bytes copied and their total.
    """
    if name in (client := process_client()):
        with contextlib.suppress(NotFound):
            return client.get(name)
    deadline = _Deadline(timeout, name)

    def copy() -> object:
        failure: Error | None = None
        for source in _holders(name, deadline) if node is None else _living([node]):
            try:
                return _copy(name, source, pool, deadline, progress, replace=False)
            except (NotFound, Unavailable) as error:
                failure = error
        raise failure or NotFound(f"no node of the Ray cluster has the name {name!r}")

    return client.get_or_put(name, copy, timeout=timeout)


def broadcast(
    name: str, *, nodes: Iterable[str] | None = None, pool: str | None = None, timeout: float | None = None
) -> list[str]:
    """Gives this node's value of the name to every other living node, or to `nodes`, in place of what they have.

    Returns the ids of the nodes that it was copied to: one that has an equal value is left alone. If a node fails, the
    others still get the value, and the error names those that did not.
    """
    if isinstance(nodes, str):
        raise InvalidArgument(f"nodes must be a list of Ray node ids; write [{nodes!r}]")
    deadline = _Deadline(timeout, name)
    digest = _digest_of(process_client().get(name))
    here = _here()
    targets = [node for node in _living(nodes) if node != here]
    calls = {node: _on(node, _update).remote(name, here, digest, pool, deadline.left()) for node in targets}
    copied: list[str] = []
    failures: list[Error] = []
    for node, call in calls.items():
        try:
            with _errors_of(node):
                if deadline.get(call):
                    copied.append(node)
        except Error as error:
            ray.cancel(call)
            failures.append(error)
    if failures:
        reasons = "; ".join(map(str, failures))
        raise type(failures[0])(f"{name!r} did not reach {len(failures)} of {len(targets)} nodes: {reasons}")
    return copied


class _Deadline:
    def __init__(self, timeout: float | None, name: str) -> None:
        if timeout is not None and not timeout >= 0:
            raise InvalidArgument(f"timeout must be 0 or more seconds, or None, not {timeout!r}")
        self._end = None if timeout in (None, float("inf")) else time.monotonic() + (timeout or 0)
        self._name = name

    def left(self) -> float | None:
        return None if self._end is None else max(0.0, self._end - time.monotonic())

    def first_ready(self, calls: list[Any]) -> Any:
        ready, _ = ray.wait(calls, timeout=self.left())
        if not ready:
            raise Timeout(f"timed out copying {self._name!r} between nodes")
        return ready[0]

    def get(self, call: Any) -> Any:
        return ray.get(self.first_ready([call]))


def _here() -> str:
    # Ray would otherwise start a cluster of its own, in which no other node can be.
    if not ray.is_initialized():
        raise Unavailable("this process is not part of a Ray cluster; call ray.init() first")
    return str(ray.get_runtime_context().get_node_id())


def _living(wanted: Iterable[str] | None = None) -> list[str]:
    _here()
    living = [node["NodeID"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    chosen = living if wanted is None else list(dict.fromkeys(wanted))
    if unknown := [node for node in chosen if node not in living]:
        raise InvalidArgument(f"no living Ray node has the id {unknown[0]!r}; see NodeID in ray.nodes()")
    return chosen


def _on(node: str, task: Any) -> Any:
    return task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False))


@contextlib.contextmanager
def _errors_of(node: str) -> Iterator[None]:
    try:
        yield
    except RayError as error:
        if isinstance(error, RayTaskError) and isinstance(error.cause, Error):
            raise type(error.cause)(f"on node {node}: {error.cause}") from None
        raise Unavailable(f"node {node} was lost or cannot run tensord ({type(error).__name__})") from error


def _holders(name: str, deadline: _Deadline) -> Iterator[str]:
    """The other nodes that have the name, quickest first."""
    here = _here()
    calls = {_on(node, _has).remote(name): node for node in _living() if node != here}
    silent = []
    while calls:
        call = deadline.first_ready(list(calls))
        node = calls.pop(call)
        try:
            with _errors_of(node):
                has = ray.get(call)
        except Error as error:
            silent.append(str(error))
            continue
        if has:
            yield node
    if silent:
        raise Unavailable(f"no node that answered could give {name!r}, and {len(silent)} did not answer: {silent[0]}")


def _copy(name: str, source: str, pool: str | None, deadline: _Deadline, progress: _Progress, replace: bool) -> object:
    """Publishes the source's value here, once all of it has arrived. To be called as get_or_put's `make`."""
    client = process_client()
    stream = _on(source, _send).remote(name)

    def receive() -> Any:
        with _errors_of(source):
            return deadline.get(next(deadline.first_ready([stream])))

    try:
        manifest, total = receive()
        # Closed at once, or an exception's traceback would keep the memory from the next attempt.
        with client.empty(max(manifest.length, 1), "uint8", pool=pool, timeout=0) as run:
            done = 0
            while (chunk := receive()) is not None:
                for offset, piece in chunk:
                    run[offset : offset + len(piece)].copy_from(piece)
                    done += len(piece)
                if progress is not None:
                    progress(done, total)
            value = manifest.rebuild(run)
    except BaseException:
        ray.cancel(stream)
        raise
    # get_or_put wants the meta before it is known. It finds this put in the place of its own, and returns it.
    with contextlib.suppress(AlreadyExists):
        client.put(name, value, manifest.meta, replace, pool=pool)
    return value


def _task(**options: int) -> Callable[[Callable[..., object]], Any]:
    """These take no CPU, so that they run on a node that is full of actors which wait for them."""
    decorate: Any = ray.remote
    return lambda function: decorate(num_cpus=0, max_retries=0, **options)(function)


@_task()
def _has(name: str) -> bool:
    return name in process_client()


@_task(_generator_backpressure_num_objects=_CHUNKS_AHEAD)
def _send(name: str) -> Iterator[tuple[Manifest, int] | list[Any] | None]:
    """Holds one revision throughout. The final None says that its lock held, too."""
    with packed(process_client().get(name)) as serialized:
        yield serialized.manifest, sum(len(piece) for _, piece in serialized.pieces)
        yield from serialized.chunks(_CHUNK_BYTES)
    yield None


@_task()
def _update(name: str, source: str, digest: bytes, pool: str | None, timeout: float | None) -> bool:
    """Whether it had to copy."""
    deadline = _Deadline(timeout, name)
    copied = False

    def copy() -> object:
        nonlocal copied
        copied = True
        return _copy(name, source, pool, deadline, None, replace=True)

    outdated = None
    while True:
        with process_client().get_or_put(name, copy, newer_than=outdated, timeout=deadline.left()) as value:
            if copied or _digest_of(value) == digest:
                return copied
            outdated = value.revision


def _digest_of(value: Any) -> bytes:
    with packed(value) as serialized:
        return serialized.digest()

"""`pickle` copies a tensor's bytes. Only a pickle for a worker process, which is read once, has a ticket."""

from __future__ import annotations

import copyreg
import os
from multiprocessing.reduction import ForkingPickler
from typing import Any

from tensord import _bundle, _core
from tensord._bundle import Bundle
from tensord._client import Client, connect
from tensord._errors import NotFound, Unavailable
from tensord._image import Image
from tensord._picklers import pickling_for_a_worker

# How long the tickets of a process that has ended last, from its end or from the last claim of one of them.
TTL = 60.0

Reduced = tuple[Any, tuple[Any, ...]]

_clients: dict[bytes | None, Client] = {}


def process_client(socket: bytes | None = None) -> Client:
    """A client that lasts as long as this process. A forked child's copy becomes a client of its own."""
    socket = socket or os.environb.get(b"TENSORD_SOCKET") or None
    if socket not in _clients:
        # Several threads may connect at once. The first client stays, where functools.cache would drop it in use.
        client = connect(None if socket is None else os.fsdecode(socket))
        # One daemon gets one client, however it was found.
        _clients.setdefault(socket, _clients.setdefault(client._native.socket(), client))
    return _clients[socket]


def make_ticket(value: _core.Tensor | Bundle, ttl: float = TTL) -> tuple[bytes, str] | None:
    """The arguments for claim_ticket(), or None if nothing of the value is in a pool."""
    socket = _core.socket_of(value)
    return None if socket is None else (socket, process_client(socket)._native.share_while_connected(value, ttl))


def claim_ticket(socket: bytes, ticket: str) -> Any:
    try:
        try:
            return process_client(socket).claim(ticket)
        except Unavailable:
            # The daemon that this process knew may have been replaced since its last call.
            return process_client(socket).claim(ticket)
    except NotFound:
        raise NotFound(
            f"the tensor's sender ended too long ago (a queue allows {TTL:.0f} s), or it was unpickled before; "
            "keep the sender running, or put the tensor under a name"
        ) from None


# Pickles on disk name these functions, so they keep their names and their arguments.
def rebuild_tensor(
    data: bytes, shape: tuple[int, ...], dtype: str, meta: dict[str, str], revision: int
) -> _core.Tensor:
    return _core.from_bytes(data, shape, dtype, meta, revision)


def rebuild_image(image: Image, *arguments: Any) -> _core.Tensor:
    return _core.with_image(rebuild_tensor(*arguments), image)


def rebuild_bundle(tensors: dict[str, _core.Tensor], meta: dict[str, str], revision: int) -> Bundle:
    return _bundle.from_native(_core.Bundle(tensors, meta, revision))


def _by_tensors(bundle: Bundle) -> Reduced:
    # Tied weights become one object, which pickle and deepcopy copy once.
    first: dict[object, _core.Tensor] = {}
    tensors = {k: first.setdefault((t.data_ptr(), t.dtype, t.shape, t.strides, t.image), t) for k, t in bundle.items()}
    return rebuild_bundle, (tensors, bundle.meta, bundle.revision)


def _by_bytes(value: _core.Tensor | Bundle) -> Reduced:
    if isinstance(value, Bundle):
        return _by_tensors(value)
    arguments = (value.tobytes(), value.shape, value.dtype, value.meta, value.revision)
    if (image := value.image) is None:
        return rebuild_tensor, arguments
    planes = [(offset - value.offset, pitch) for offset, pitch in image.planes]
    return rebuild_image, (Image(image.fourcc, image.width, image.height, planes, image.modifier), *arguments)


def _by_ticket(value: _core.Tensor | Bundle) -> Reduced:
    # One ticket is one client's, and would have copies of the others' tensors.
    if isinstance(value, Bundle) and _core.writable_through_several_clients(value._native):
        return _by_tensors(value)
    ticket = make_ticket(value)
    return _by_bytes(value) if ticket is None else (claim_ticket, ticket)


def _for_any_pickler(value: _core.Tensor | Bundle) -> Reduced:
    return _by_ticket(value) if pickling_for_a_worker() else _by_bytes(value)


def register() -> None:
    kind: type[Any]
    for kind in (_core.Tensor, Bundle):
        copyreg.pickle(kind, _for_any_pickler)
        ForkingPickler.register(kind, _by_ticket)

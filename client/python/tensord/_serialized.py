"""A value as a description and a run of bytes, from which another machine rebuilds it with its views and ties."""

from __future__ import annotations

import contextlib
import hashlib
from typing import TYPE_CHECKING, Any, NamedTuple

from tensord import _core
from tensord._bundle import Bundle
from tensord._errors import Unsupported

if TYPE_CHECKING:
    from collections.abc import Iterator

    from numpy.typing import NDArray

    # Bytes, and where in the run they belong.
    Piece = tuple[int, NDArray[Any]]

_ALIGNMENT = 256
_WIDEST_ELEMENT = 16


class Entry(NamedTuple):
    key: str
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class Manifest(NamedTuple):
    entries: list[Entry]
    length: int
    meta: dict[str, str]
    is_bundle: bool

    def rebuild(self, run: _core.Tensor) -> _core.Tensor | Bundle:
        tensors = {
            entry.key: _core.in_buffer_of(run, entry.dtype, entry.shape, entry.strides, entry.offset, number)
            for number, entry in enumerate(self.entries)
        }
        return Bundle(tensors) if self.is_bundle else tensors[""]


# Pickles of these travel between machines, and release 0.1.0 knows them by this module's earlier name.
Entry.__module__ = Manifest.__module__ = "tensord._parcel"


class Serialized(NamedTuple):
    manifest: Manifest
    pieces: list[Piece]

    def chunks(self, limit: int) -> Iterator[list[Piece]]:
        """The pieces, cut and gathered into lists of at most `limit` bytes. It copies nothing."""
        chunk: list[Piece] = []
        room = limit
        for offset, rest in self.pieces:
            while len(rest):
                part, rest = rest[:room], rest[room:]
                chunk.append((offset, part))
                offset += len(part)
                room -= len(part)
                if room == 0:
                    yield chunk
                    chunk, room = [], limit
        if chunk:
            yield chunk

    def digest(self) -> bytes:
        """The same for a value and for what is rebuilt from it."""
        digest = hashlib.sha256(repr(self.manifest).encode())
        for _, piece in self.pieces:
            digest.update(piece.data)
        return digest.digest()


def _extent(tensor: _core.Tensor) -> tuple[int, int]:
    """The range of its buffer in which its elements lie."""
    if tensor.is_contiguous:
        return tensor.offset, tensor.offset + tensor.nbytes
    reaches = [(count - 1) * stride for count, stride in zip(tensor.shape, tensor.strides, strict=True)]
    last = tensor.offset + sum(reach for reach in reaches if reach > 0)
    return tensor.offset + sum(reach for reach in reaches if reach < 0), last + tensor.nbytes // tensor.size


def _overlapping(tensors: dict[str, _core.Tensor]) -> list[tuple[int, int, list[str]]]:
    """The disjoint ranges that the tensors of one buffer cover, each with its keys."""
    ranges: list[tuple[int, int, list[str]]] = []
    for (begin, end), key in sorted((_extent(tensor), key) for key, tensor in tensors.items()):
        first, last, keys = ranges.pop() if ranges and begin < ranges[-1][1] else (begin, end, [])
        keys.append(key)
        ranges.append((first, max(last, end), keys))
    return ranges


@contextlib.contextmanager
def packed(value: _core.Tensor | Bundle) -> Iterator[Serialized]:
    """The value serialized, in pieces that are its own memory. Writers that take the lock wait meanwhile."""
    tensors = dict(value) if isinstance(value, Bundle) else {"": value}
    buffers: dict[int, dict[str, _core.Tensor]] = {}
    for key, tensor in tensors.items():
        if tensor.device != "cpu":
            raise Unsupported(f"only host memory goes to other nodes, not {tensor.device}; put a copy on the CPU")
        if tensor.size:
            buffers.setdefault(tensor.data_ptr() - tensor.offset, {})[key] = tensor

    offsets: dict[str, int] = {}
    pieces: list[Piece] = []
    length = 0
    with contextlib.ExitStack() as locks:
        for members in buffers.values():
            ranges = _overlapping(members)
            whole = _core.in_buffer_of(next(iter(members.values())), "uint8", [ranges[-1][1]], [1], 0, 0)
            memory = locks.enter_context(whole.read())
            for begin, end, keys in ranges:
                start = length + -length % _ALIGNMENT + begin % _WIDEST_ELEMENT
                offsets.update({key: start + members[key].offset - begin for key in keys})
                pieces.append((start, memory[begin:end]))
                length = start + end - begin
        entries = [Entry(key, t.dtype, t.shape, t.strides, offsets.get(key, 0)) for key, t in tensors.items()]
        yield Serialized(Manifest(entries, length, value.meta, isinstance(value, Bundle)), pieces)

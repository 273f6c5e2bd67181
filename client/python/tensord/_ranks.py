"""The processes that hold the shards of one model, as under FSDP2."""

from __future__ import annotations

import socket
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from tensord._errors import Error
from tensord._subclasses import is_dtensor

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

_Result = TypeVar("_Result")


def gathered(value: Any) -> Any:
    """The whole of a sharded tensor, for which all its ranks must call this."""
    if not is_dtensor(value):
        return value
    whole = value.full_tensor()
    return whole.wait() if hasattr(whole, "wait") else whole


class Ranks:
    """Of those that use one daemon, the first is its writer. Without shards, this process is alone."""

    def __init__(self, values: Iterable[Any], daemon: bytes) -> None:
        meshes = (value.device_mesh for value in values if is_dtensor(value))
        self._mesh = max(meshes, key=lambda mesh: mesh.size(), default=None)
        self._rank = 0 if self._mesh is None else torch.distributed.get_rank()
        home = socket.gethostname(), daemon
        self._writer = min(rank for rank, other in self._exchange(home).items() if other == home)

    def by_writer(self, work: Callable[[], _Result]) -> _Result:
        """Gives all ranks their writer's result. If any writer fails they all raise, so that none is left waiting."""
        if self._mesh is None:
            return work()
        try:
            result = work() if self._writer == self._rank else None
        except Exception as error:
            self._exchange((None, error if isinstance(error, Error) else Error(repr(error))))
            raise
        outcomes = self._exchange((result, None))
        for rank, (_, failure) in sorted(outcomes.items()):
            if failure is not None:
                raise type(failure)(f"on rank {rank}: {failure}")
        written: _Result = outcomes[self._writer][0]
        return written

    def _exchange(self, value: Any) -> dict[int, Any]:
        known = {self._rank: value}
        for group in () if self._mesh is None else self._mesh.get_all_groups():
            parts: list[Any] = [None] * group.size()
            torch.distributed.all_gather_object(parts, known, group)
            known = {rank: one for part in parts for rank, one in part.items()}
        return known

"""Keeps torch's tensors of writable pool memory in the pool when they go to another process.

On its own, torch would move their storage into its shared memory, or copy it for other pools of workers. Writes would
then no longer reach the buffer.
"""

from __future__ import annotations

import copyreg
import sys
from multiprocessing.reduction import ForkingPickler
from typing import Any

from tensord import _core
from tensord._picklers import pickling_for_a_worker
from tensord._pickling import Reduced, claim_ticket, make_ticket


def claim_storage(socket: bytes, ticket: str) -> Any:
    return claim_ticket(socket, ticket).torch().untyped_storage()


def claim_typed_storage(socket: bytes, ticket: str, dtype: Any) -> Any:
    storage = claim_storage(socket, ticket)
    return sys.modules["torch"].TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _by_ticket(storage: Any) -> Reduced | None:
    pooled = _core.exported_at(storage.data_ptr(), storage.nbytes()) if storage.device.type == "cpu" else None
    ticket = None if pooled is None else make_ticket(pooled)
    return None if ticket is None else (claim_storage, ticket)


def register() -> bool:
    """Returns False while torch has not registered its own reducers, which would replace these."""
    torch = sys.modules.get("torch")
    reducers: dict[Any, Any] = ForkingPickler._extra_reducers  # type: ignore[attr-defined]
    by_torch = reducers.get(getattr(torch, "UntypedStorage", None))
    if torch is None or by_torch is None:
        return False

    def reduce_untyped(storage: Any) -> Any:
        return (pickling_for_a_worker() and _by_ticket(storage)) or storage.__reduce__()

    def reduce_typed(storage: Any) -> Any:
        if not pickling_for_a_worker() or (reduced := _by_ticket(storage._untyped_storage)) is None:
            return storage.__reduce__()
        return claim_typed_storage, (*reduced[1], storage.dtype)

    ForkingPickler.register(torch.UntypedStorage, lambda storage: _by_ticket(storage) or by_torch(storage))
    copyreg.pickle(torch.UntypedStorage, reduce_untyped)
    copyreg.pickle(torch.TypedStorage, reduce_typed)
    return True

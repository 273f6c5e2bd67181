"""Keeps torch's tensors of writable pool memory in the pool when they go to another process.

On its own, torch would move their storage into its shared memory, or copy it for other pools of workers. Writes would
then no longer reach the buffer.
"""

from __future__ import annotations

import copyreg
import functools
import sys
from multiprocessing.reduction import ForkingPickler
from typing import TYPE_CHECKING, Any

from tensord import _core
from tensord._errors import Error
from tensord._picklers import pickling_for_a_worker
from tensord._pickling import claim_ticket, make_ticket

if TYPE_CHECKING:
    from collections.abc import Callable


def claim_storage(socket: bytes, ticket: str) -> Any:
    return claim_ticket(socket, ticket).torch().untyped_storage()


def claim_typed_storage(socket: bytes, ticket: str, dtype: Any) -> Any:
    storage = claim_storage(socket, ticket)
    return sys.modules["torch"].TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _ticket_of(storage: Any) -> tuple[bytes, str] | None:
    pooled = _core.exported_at(storage.data_ptr(), storage.nbytes()) if storage.device.type == "cpu" else None
    return None if pooled is None else make_ticket(pooled)


def _for_multiprocessing(by_torch: Callable[[Any], Any], storage: Any) -> Any:
    try:
        ticket = _ticket_of(storage)
    except Error:
        # A DataLoader's queue would drop the batch, and leave its consumer waiting. A copy of a batch is as good.
        if sys.modules["torch"].utils.data.get_worker_info() is None:
            raise
        return by_torch(storage.clone())
    return by_torch(storage) if ticket is None else (claim_storage, ticket)


def _for_any_pickler(storage: Any) -> Any:
    """Tensors of the newer dtypes pickle an untyped storage, and yet expect a typed one back."""
    ticket = _ticket_of(getattr(storage, "_untyped_storage", storage)) if pickling_for_a_worker() else None
    if ticket is None:
        return storage.__reduce__()
    return claim_typed_storage, (*ticket, getattr(storage, "dtype", sys.modules["torch"].uint8))


def register() -> bool:
    """Returns False while torch has not registered its own reducers, which would replace these."""
    torch = sys.modules.get("torch")
    reducers: dict[Any, Any] = ForkingPickler._extra_reducers  # type: ignore[attr-defined]
    by_torch = reducers.get(getattr(torch, "UntypedStorage", None))
    if torch is None or by_torch is None:
        return False
    ForkingPickler.register(torch.UntypedStorage, functools.partial(_for_multiprocessing, by_torch))
    copyreg.pickle(torch.UntypedStorage, _for_any_pickler)
    copyreg.pickle(torch.TypedStorage, _for_any_pickler)
    return True

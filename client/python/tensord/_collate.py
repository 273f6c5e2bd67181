"""A DataLoader's batches in pool memory."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from multiprocessing.reduction import ForkingPickler
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import default_collate, get_worker_info
from torch.utils.data._utils import collate as torch_collate

from tensord import _pickling
from tensord._client import Client, connect
from tensord._errors import Error

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from tensord._core import Tensor

# A worker ends only when its consumer is done with it, so nobody will claim the tickets that it leaves.
_TTL = 2.0
# Long enough for the tickets of an epoch that was left to expire.
_WAIT_FOR_ROOM = 5.0
# Up to here the bytes cost less in the message than a ticket's two round trips.
_LARGEST_IN_MESSAGE = 4096


class _Stacked(torch.Tensor):
    """A worker's tensor that travels without torch's shared memory, and arrives as a plain one."""

    __torch_function__: Any = torch._C._disabled_torch_function_impl
    pooled: Tensor | None = None

    def __reduce_ex__(self, protocol: object) -> _pickling.Reduced:
        flat = self.detach().resolve_conj().clone(memory_format=torch.contiguous_format).view(-1)
        data = flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""
        return _from_bytes, (data, self.dtype, tuple(self.shape))

    def __deepcopy__(self, memo: object) -> torch.Tensor:
        return self.clone()


_PLAIN = (torch.Tensor, torch.nn.Parameter, _Stacked)


def _from_bytes(data: bytes, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if data:
        tensor.view(-1).view(torch.uint8).copy_(torch.frombuffer(bytearray(data), dtype=torch.uint8))
    return tensor


def _from_ticket(
    ticket: tuple[bytes, str], dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...], offset: int
) -> torch.Tensor:
    storage = _pickling.claim_ticket(*ticket).torch().untyped_storage()
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, offset, shape, strides)


def _reduce(tensor: _Stacked) -> _pickling.Reduced:
    # A wrapper may have changed the tensor's shape in place, or even its storage.
    if tensor.pooled is not None and tensor.untyped_storage().data_ptr() == tensor.pooled.data_ptr():
        # This runs in the queue's thread, where an error would lose the batch and leave the consumer waiting.
        with contextlib.suppress(Error):
            ticket = _pickling.make_ticket(tensor.pooled, _TTL)
            return _from_ticket, (ticket, tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.storage_offset())
    return tensor.__reduce_ex__(None)


ForkingPickler.register(_Stacked, _reduce)


_clients: dict[int, Client] = {}


def _client_of(pid: int) -> Client:
    """Each worker finds the daemon afresh, whichever its parent used before the fork."""
    if pid not in _clients:
        _clients.setdefault(pid, connect())
    return _clients[pid]


def _is_dense_on_host(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)


def _in_pool(nbytes: int) -> Tensor:
    return _client_of(os.getpid()).empty(nbytes, "uint8", timeout=_WAIT_FOR_ROOM)


def _stack_subclass(samples: Sequence[torch.Tensor]) -> Any:
    """The subclass decides what the batch is. Only then do its bytes move, and its storage travels as a ticket."""
    batch = torch.stack(tuple(samples))
    if type(batch).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or batch.requires_grad:
        return batch
    with torch._C.DisableTorchFunctionSubclass():
        if batch.numel():
            moved = _in_pool(batch.nbytes).torch().view(batch.dtype).view(batch.shape)
            batch.data = moved.copy_(batch)
    return batch


def _stack(samples: Sequence[torch.Tensor], *, collate_fn_map: Any) -> Any:
    first = samples[0]
    if not _is_dense_on_host(first):
        return torch_collate.collate_tensor_fn(samples, collate_fn_map=collate_fn_map)
    if any(isinstance(sample, torch.Tensor) and type(sample) not in _PLAIN for sample in samples):
        return _stack_subclass(samples)
    dtype = functools.reduce(torch.promote_types, {getattr(sample, "dtype", first.dtype) for sample in samples})
    shape = (len(samples), *first.shape)
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes <= _LARGEST_IN_MESSAGE:
        return torch.stack(tuple(samples)).as_subclass(_Stacked)
    pooled = _in_pool(nbytes)
    out = pooled.torch().view(dtype).view(shape)
    torch.stack(tuple(samples), out=out)
    stacked: Any = out.as_subclass(_Stacked)
    stacked.pooled = pooled
    return stacked


def _in_message(collate_kind: Callable[..., Any], samples: Sequence[Any], *, collate_fn_map: Any) -> Any:
    """Numbers become a small tensor, which torch would otherwise move to its shared memory."""
    result = collate_kind(samples, collate_fn_map=collate_fn_map)
    return result.as_subclass(_Stacked) if type(result) is torch.Tensor and _is_dense_on_host(result) else result


def collate(batch: Sequence[Any]) -> Any:
    """A `collate_fn` that gives what `default_collate` gives, and in a worker stacks straight into pool memory.

    Batches arrive as torch's own tensors, without a copy and without /dev/shm. Workers find the daemon as `connect()`
    does.
    """
    if get_worker_info() is None:
        return default_collate(batch)  # type: ignore[arg-type]
    by_kind: dict[Any, Callable[..., Any]] = {
        kind: functools.partial(_in_message, function)
        for kind, function in torch_collate.default_collate_fn_map.items()
    }
    by_kind[torch.Tensor] = _stack
    return torch_collate.collate(batch, collate_fn_map=by_kind)

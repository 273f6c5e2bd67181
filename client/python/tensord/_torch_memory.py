"""Looks at torch tensors' memory. Nothing here uses torch's thread pool, which would hang a child of a later fork."""

from __future__ import annotations

import ctypes
import gc
import types
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
import torch
from torch import nn

from tensord._subclasses import leaves_of, wrap_alike

if TYPE_CHECKING:
    from collections.abc import Iterator

REGISTRIES = ("_parameters", "_buffers", "_modules")

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SEARCH_DEPTH = 8


class Opaque:
    """Something of tensord's among a module's attributes. It is not searched, and a copy of the module lacks it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()


# These lead to everything in the process, or to nothing.
_NOT_SEARCHED = (type, types.ModuleType, types.FrameType, types.CodeType, str, int, float, Opaque)


def is_plain(value: object) -> TypeGuard[torch.Tensor]:
    """Whether it is a dense tensor whose storage has its elements, as a bundle's are."""
    if type(value) is nn.Parameter or type(value) is torch.Tensor:
        return value.layout is torch.strided and not (value.is_quantized or value.is_nested)
    return (
        isinstance(value, torch.Tensor)
        and type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and not nn.parameter.is_lazy(value)
        and value.layout == torch.strided
        and not (value.is_quantized or value.is_nested)
    )


def address_of(tensor: torch.Tensor) -> int:
    """That of its storage, which its views have too, or 0."""
    return tensor.untyped_storage().data_ptr() if is_plain(tensor) and not tensor.is_meta else 0


def extent_of(tensor: torch.Tensor) -> tuple[object, ...] | None:
    """What is equal for two tensors of the very same elements, or None if it has none in memory."""
    if not is_plain(tensor) or tensor.is_meta:
        return None
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def same_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    if wrap_alike(a, b):
        return all(map(same_memory, leaves_of(a), leaves_of(b)))
    extent = extent_of(a)
    return a is b or (extent is not None and extent == extent_of(b))


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    if same_memory(a, b):
        return True
    if wrap_alike(a, b):
        return all(map(same_bits, leaves_of(a), leaves_of(b)))
    if not (is_plain(a) and is_plain(b)) or a.is_meta or (a.dtype, a.shape, a.device) != (b.dtype, b.shape, b.device):
        return False
    if a.is_cpu:
        # Unlike numpy(), DLPack leaves a storage resizable.
        return np.array_equal(np.from_dlpack(_as_integers(a)), np.from_dlpack(_as_integers(b)))
    return torch.equal(_as_integers(a), _as_integers(b))


def _as_integers(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach().resolve_conj().resolve_neg()
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return real.view(_INTEGERS[real.element_size()])


def private_copy(tensor: torch.Tensor) -> torch.Tensor:
    if not (is_plain(tensor) and tensor.is_cpu and tensor.numel()) or tensor.is_conj() or tensor.is_neg():
        return tensor.detach().clone()
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
    ctypes.memmove(copy.data_ptr(), tensor.data_ptr(), copy.untyped_storage().nbytes())
    return copy


def tensors_within(value: object, seen: dict[int, Any], depth: int = _SEARCH_DEPTH) -> Iterator[torch.Tensor]:
    """Those in containers, objects and closures near `value`, apart from what has been `seen`, by id."""
    if id(value) in seen or isinstance(value, _NOT_SEARCHED):
        return
    seen[id(value)] = value
    if isinstance(value, torch.Tensor):
        yield value
    elif depth > 0:
        if isinstance(value, types.FunctionType):
            parts: list[Any] = [value.__closure__, value.__defaults__, value.__kwdefaults__]
        elif isinstance(value, torch.ScriptObject) and value._has_method("__getstate__"):  # type: ignore[attr-defined]
            parts = [value.__getstate__()]
        else:
            parts = gc.get_referents(value)
        for part in parts:
            yield from tensors_within(part, seen, depth - 1)


def unregistered_tensors(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Those that the layers keep outside their parameters and buffers, each with the attribute that leads to it."""
    seen: dict[int, Any] = {id(one): one for one in (*module.modules(), *module.parameters(), *module.buffers())}
    for path, layer in module.named_modules():
        for attribute, value in list(vars(layer).items()):
            if attribute not in REGISTRIES and not isinstance(value, torch.ScriptObject):
                for tensor in tensors_within(value, seen):
                    yield f"{path}.{attribute}".lstrip("."), tensor


def release_heap() -> None:
    """glibc keeps freed blocks of up to 32 MiB, which is most of a model that was just dropped."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if trim is not None:
        trim(0)

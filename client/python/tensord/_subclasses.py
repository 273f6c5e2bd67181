"""Tensor subclasses that wrap other tensors, as torchao's quantised weights do, as entries of a bundle and back.

The wrapper under KEY becomes `KEY@NAME` for each inner tensor, and `KEY@subclass` for its description. That is written
by torch.save and read with weights_only=True, so it can name only the classes on torch's list of safe globals.
"""

from __future__ import annotations

import contextlib
import copy
import enum
import io
import pickle
import sys
import types
from typing import TYPE_CHECKING, Any

from tensord._errors import InvalidArgument, Unsupported

if TYPE_CHECKING:
    import torch

DESCRIPTION = "@subclass"
_FORMAT = 1
_CURE = "import the library that defines it, or allow it with torch.serialization.add_safe_globals"


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        """Early releases of Python 3.11 pickle a member of an enum with getattr, which is no safe global."""
        return (type(value), (value.value,)) if isinstance(value, enum.Enum) else NotImplemented


_PICKLE: Any = types.SimpleNamespace(__name__="pickle", Pickler=_Pickler)


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def is_wrapper(value: Any) -> bool:
    """A DTensor can be flattened too, but its inner tensor is one process's shard."""
    return hasattr(type(value), "__tensor_flatten__") and not is_dtensor(value) and not value.is_nested


def inner_tensors(wrapper: Any) -> list[torch.Tensor]:
    return [getattr(wrapper, name) for name in wrapper.__tensor_flatten__()[0]]


def leaves_of(tensor: Any) -> list[torch.Tensor]:
    """The tensors that have its data: itself, unless it is a wrapper."""
    if not is_wrapper(tensor):
        return [tensor]
    return [leaf for inner in inner_tensors(tensor) for leaf in leaves_of(inner)]


def wrap_alike(a: Any, b: Any) -> bool:
    """Whether both are wrappers that would be equal if their leaves were."""
    if not is_wrapper(a) or type(a) is not type(b) or (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    # A context may hold anything, also what cannot be compared.
    with contextlib.suppress(Exception):
        names, _ = flat = a.__tensor_flatten__()
        inner = [(getattr(a, name), getattr(b, name)) for name in names]
        return flat == b.__tensor_flatten__() and all(
            wrap_alike(x, y) for x, y in inner if is_wrapper(x) or is_wrapper(y)
        )
    return False


class Descriptions:
    """Flattens and rebuilds wrappers. A model has few different descriptions, and torch takes long over each."""

    def __init__(self) -> None:
        self._written: dict[bytes, bytes] = {}
        self._read: dict[bytes, Any] = {}

    def flattened(self, key: str, tensor: Any) -> dict[str, torch.Tensor]:
        """Raises Unsupported if no other process could rebuild it."""
        import torch

        if not is_wrapper(tensor):
            return {key: tensor}
        names, context = tensor.__tensor_flatten__()
        data = self._write(key, (_FORMAT, type(tensor), list(names), context, tuple(tensor.shape), tensor.stride()))
        entries = {key + DESCRIPTION: torch.frombuffer(bytearray(data), dtype=torch.uint8).to(tensor.device)}
        for name in names:
            entries |= self.flattened(f"{key}@{name}", getattr(tensor, name))
        return entries

    def rebuild_in(self, state: dict[str, Any]) -> None:
        """Replaces the entries of each wrapper by the wrapper."""
        keys = [key.removesuffix(DESCRIPTION) for key in state if key.endswith(DESCRIPTION)]
        # The inner ones come first.
        for key in sorted(keys, key=len, reverse=True):
            if key in state:
                raise InvalidArgument(f"it has {key!r} both as a plain tensor and as a quantised one")
            description = self._description_in(key, state.pop(key + DESCRIPTION).cpu().numpy().tobytes())
            state[key] = _rebuilt(key, description, state)

    def _write(self, key: str, description: tuple[Any, ...]) -> bytes:
        import torch

        try:
            identity = pickle.dumps(description)
        except Exception as error:
            raise Unsupported(f"{key!r} is a {description[1].__name__} that cannot be described: {error}") from None
        if identity not in self._written:
            stream = io.BytesIO()
            torch.save(description, stream, pickle_module=_PICKLE)
            try:
                self._description_in(key, stream.getvalue())
            except InvalidArgument as error:
                raise Unsupported(str(error)) from None
            self._written[identity] = stream.getvalue()
        return self._written[identity]

    def _description_in(self, key: str, data: bytes) -> Any:
        import torch

        if data not in self._read:
            try:
                self._read[data] = torch.load(io.BytesIO(data), weights_only=True)
            except Exception:
                raise InvalidArgument(_why_unreadable(key, data)) from None
        return self._read[data]


def _why_unreadable(key: str, data: bytes) -> str:
    import torch

    with contextlib.suppress(Exception):
        if names := sorted(torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data))):
            return f"{key!r} needs {', '.join(names)}, which is not on torch's list of safe globals; {_CURE}"
    return f"the description of {key!r} is not one that torch.load reads with weights_only=True"


def _rebuilt(key: str, description: Any, state: dict[str, Any]) -> Any:
    try:
        version, kind, names, context, shape, strides = description
        if version != _FORMAT:
            raise ValueError(f"its format is {version}; upgrade tensord")
        inner = {name: state.pop(f"{key}@{name}") for name in names}
        return kind.__tensor_unflatten__(inner, copy.deepcopy(context), shape, strides)
    except Exception as error:
        raise InvalidArgument(f"{key!r} cannot be rebuilt from its parts ({type(error).__name__}: {error})") from error

"""Runs a module's own code without its parameters' data, and follows everything that would have depended on it."""

from __future__ import annotations

import contextlib
import functools
import warnings
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from tensord._scoped import Scoped
from tensord._subclasses import leaves_of
from tensord._torch_memory import is_plain

if TYPE_CHECKING:
    from collections.abc import Iterator

# On the meta device the first two import half a second's worth of torch, and the third raises.
_SKIPPED = (torch.Tensor.normal_, torch.Tensor.uniform_, torch.Tensor.cpu)
# Functions whose answers do not depend on a tensor's elements. The first stands for its attributes.
_DESCRIBING = {
    *("__get__", "__hash__", "__len__", "_has_compatible_shallow_copy_type", "dim", "element_size", "is_complex"),
    *("is_contiguous", "is_floating_point", "ndimension", "nelement", "numel", "size", "storage_offset", "stride"),
}

_watching: Scoped[Trace] = Scoped("watching")
_emptying: Scoped[Trace] = Scoped("emptying")


def _flattened(values: Any) -> Iterator[Any]:
    if isinstance(values, (list, tuple)):
        for value in values:
            yield from _flattened(value)
    else:
        yield values


def _storages_of(tensor: torch.Tensor) -> list[StorageWeakRef | None]:
    """None stands for data that cannot be followed."""
    with torch._C.DisableTorchFunction():
        return [StorageWeakRef(leaf.untyped_storage()) if is_plain(leaf) else None for leaf in leaves_of(tensor)]


def _random_state() -> bytes:
    return torch.default_generator.get_state().numpy().tobytes()


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """For a model that is loaded inside the build() of another."""
    with _watching.holding(None), _emptying.holding(None):
        yield


def _on_registration(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
    trace = _emptying.get()
    if trace is None or type(parameter) is not nn.Parameter or parameter.is_meta:
        return None
    return trace.stand_in_for(parameter)


@functools.cache
def _install_hook() -> None:
    # It stays, because removing it would break another thread's loop over the hooks.
    nn.modules.module.register_module_parameter_registration_hook(_on_registration)  # type: ignore[arg-type]


class _Watcher(TorchFunctionMode):
    """Greenlets share torch's stack of modes and may take each other's off it, so any one serves every trace."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (trace := _watching.get()) is None:
            return func(*args, **kwargs or {})
        with _watching.holding(None):
            return trace.run(func, args, kwargs or {})


class Trace:
    """Knows which storages are blank: they lack the values that they would have in a real build.

    Those are the stand-ins for parameters, the memory that these stand for, random numbers (since skipping an
    initialisation shifts all later ones) and whatever is computed from any of them. A module is right if no blank
    storage is left alive and the trace is not spoiled.
    """

    def __init__(self) -> None:
        # Something that cannot be followed, such as a number or an exception, came of a blank.
        self.spoiled = False
        # With the device that each would be on.
        self._blanks: dict[StorageWeakRef, torch.device] = {}
        self._without_data: list[StorageWeakRef] = []
        self._stand_ins = WeakIdKeyDictionary()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Follows what this thread computes."""
        with _watching.holding(self), _Watcher():
            yield

    @contextlib.contextmanager
    def emptying(self) -> Iterator[None]:
        """Also replaces the parameters that it registers by stand-ins on the meta device."""
        _install_hook()
        with warnings.catch_warnings(), _emptying.holding(self), self.watching():
            warnings.filterwarnings("ignore", r"for .*: copying from a non-meta parameter")
            yield

    def has_survivors(self) -> bool:
        return not all(storage.expired() for storage in self._blanks)

    def has_surviving_stand_ins(self) -> bool:
        return not all(storage.expired() for storage in self._without_data)

    def is_blank(self, tensor: torch.Tensor) -> bool:
        return self._device_of(tensor) is not None

    def stand_in_for(self, parameter: nn.Parameter) -> nn.Parameter | None:
        # A parameter that is registered twice gets one stand-in, and so stays tied.
        if parameter not in self._stand_ins:
            with torch._C.DisableTorchFunction():
                if not is_plain(parameter):
                    return None
                empty = torch.empty_strided(parameter.shape, parameter.stride(), dtype=parameter.dtype, device="meta")
                self._stand_ins[parameter] = nn.Parameter(empty, parameter.requires_grad)
                vars(self._stand_ins[parameter]).update(vars(parameter))
                self._mark([empty, parameter], parameter.device)
                self._without_data.append(StorageWeakRef(empty.untyped_storage()))
        stand_in: nn.Parameter = self._stand_ins[parameter]
        return stand_in

    def run(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Calls one of torch's functions."""
        if not self._blanks:
            return func(*args, **kwargs)
        inputs = list(_flattened([args, list(kwargs.values())]))
        tensors = [one for one in inputs if isinstance(one, torch.Tensor)]
        device = next(filter(None, map(self._device_of, tensors)), None)
        if device is not None:
            return self._run_on_blanks(func, args, kwargs, tensors[0], device)

        before = _random_state()
        result = func(*args, **kwargs)
        outputs = [one for one in _flattened(result) if isinstance(one, torch.Tensor)]
        # Other devices have generators of their own.
        elsewhere = any(not (one.is_cpu or one.is_meta) for one in outputs)
        if elsewhere or any(isinstance(one, torch.Generator) for one in inputs) or _random_state() != before:
            self._mark(outputs or tensors[:1], torch.device("cpu"))
        return result

    def _run_on_blanks(self, func: Any, args: Any, kwargs: Any, first: torch.Tensor, device: torch.device) -> Any:
        if first.is_meta and self.is_blank(first):
            if func in _SKIPPED or getattr(func, "__module__", None) == nn.init.__name__:
                return first
            # A build may keep the answer, or make other tensors there.
            if func == torch.Tensor.device.__get__:
                return device
            if func == torch.Tensor.is_cpu.__get__:  # type: ignore[attr-defined]
                return device.type == "cpu"
            if func is torch.Tensor.to and len(args) > 1 and str(args[1]) == "cpu":
                args = (first, first.device, *args[2:])
            elif func is torch.Tensor.to and str(kwargs.get("device")) == "cpu":
                kwargs = kwargs | {"device": first.device}
        try:
            result = func(*args, **kwargs)
        except Exception:
            # Its caller may catch this, and go another way than it would have.
            self.spoiled = True
            raise
        name = getattr(func, "__name__", "")
        outputs = [one for one in _flattened(result) if isinstance(one, torch.Tensor)]
        if outputs:
            self._mark(outputs, device)
        elif name not in _DESCRIBING:
            if result is None:
                self._mark([one for one in _flattened(args[:1]) if isinstance(one, torch.Tensor)], device)
            else:
                self.spoiled = True
        return result

    def _device_of(self, tensor: torch.Tensor) -> torch.device | None:
        return next((self._blanks[storage] for storage in _storages_of(tensor) if storage in self._blanks), None)

    def _mark(self, tensors: list[torch.Tensor], device: torch.device) -> None:
        for storage in (storage for tensor in tensors for storage in _storages_of(tensor)):
            if storage is None:
                self.spoiled = True
            else:
                self._blanks.setdefault(storage, device)

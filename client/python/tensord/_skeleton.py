"""Builds a torch module without paying for the weights that it is about to be given, where that can be proved right."""

from __future__ import annotations

import contextlib
import gc
import random
import sys
import warnings
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import nn

from tensord._errors import InvalidArgument
from tensord._mapped_loads import mapped_loads, part_from_file
from tensord._torch_memory import unregistered_tensors
from tensord._tracing import Trace

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from torch.multiprocessing.reductions import StorageWeakRef

    # What the module's own code must run under.
    Watch = Callable[[], contextlib.AbstractContextManager[None]]

Module = TypeVar("Module", bound=nn.Module)
Result = TypeVar("Result")


def _all_tensors(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    yield from module.named_parameters()
    yield from module.named_buffers()
    yield from unregistered_tensors(module)


class _Seeds:
    """The state of the global generators, so that a build which runs again draws what its only run would have."""

    def __init__(self) -> None:
        self._torch = torch.get_rng_state()
        self._cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        self._python = random.getstate()
        self._numpy = sys.modules["numpy.random"].get_state(legacy=False) if "numpy.random" in sys.modules else None

    def restore(self) -> None:
        torch.set_rng_state(self._torch)
        torch.cuda.set_rng_state_all(self._cuda)
        random.setstate(self._python)
        if self._numpy is not None:
            sys.modules["numpy.random"].set_state(self._numpy)


class _Attempt:
    """One run of build() with stand-ins for its parameters."""

    def __init__(self, *, mapping: bool) -> None:
        self.trace = Trace()
        self.only_kept_the_file = False
        self._mapped: list[StorageWeakRef] | None = [] if mapping else None

    def run(self, build: Callable[[], Module], load: Callable[[Module, Watch], Result]) -> tuple[Module, Result] | None:
        default_dtype = torch.get_default_dtype()
        try:
            with self.trace.emptying(), mapped_loads(self._mapped):
                module = build()
        except Exception:
            # It needs its parameters' values. If the cause is another, the real build raises it again.
            # transformers 4 changes the default dtype while it builds, and does not put it back after an exception.
            torch.set_default_dtype(default_dtype)
            return None
        if self.trace.spoiled:
            return None
        try:
            result = load(module, self.trace.watching)
        except Exception:
            if self.trace.spoiled:
                return None
            raise
        # The search finds what another thread or TorchScript made of a stand-in, unseen by the trace.
        if self.trace.spoiled or any(tensor.is_meta for _, tensor in _all_tensors(module)):
            return None
        if self.trace.has_survivors() or self._keeps_the_file():
            gc.collect()
        if self.trace.has_survivors():
            return None
        self.only_kept_the_file = self._keeps_the_file()
        return None if self.only_kept_the_file else (module, result)

    def let_go_of_the_file(self) -> None:
        """build() may have cached a checkpoint, which then outlives the module that was thrown away."""
        if self._keeps_the_file():
            gc.collect()
        for storage in self._mapped or ():
            part_from_file(storage)

    def _keeps_the_file(self) -> bool:
        return not all(storage.expired() for storage in self._mapped or ())


def build_and_load(build: Callable[[], Module], load: Callable[[Module, Watch], Result]) -> tuple[Module, Result]:
    """Runs `build` and then `load`, in the cheapest way that gives what a real build would. Both may run again."""
    seeds = _Seeds()
    attempts = []
    for mapping in (True, False):
        attempts.append(attempt := _Attempt(mapping=mapping))
        try:
            if done := attempt.run(build, load):
                return done
        finally:
            attempt.let_go_of_the_file()
        seeds.restore()
        if not attempt.only_kept_the_file:
            break
    module = build()
    result = load(module, contextlib.nullcontext)
    for key, tensor in _all_tensors(module):
        if any(attempt.trace.is_blank(tensor) for attempt in attempts):
            raise InvalidArgument(
                f"{key!r} is left from an earlier call of build(), which gave parameters no values; "
                "build() must make the whole module anew each time, and cache no part of it"
            )
    if any(attempt.trace.has_surviving_stand_ins() for attempt in attempts):
        gc.collect()
    if any(attempt.trace.has_surviving_stand_ins() for attempt in attempts):
        warnings.warn(
            "an earlier call of build() made layers whose parameters have no values, and something outside the "
            "module, such as a cache or a global, has kept them; make such layers before loading, outside build()",
            stacklevel=3,
        )
    return module, result

"""PyTorch modules whose weights live in the daemon, and DataLoader batches that arrive through it."""

from __future__ import annotations

import contextlib
import functools
from typing import TYPE_CHECKING, Any, TypeVar

from torch import nn

from tensord._attachment import Attachment
from tensord._collate import collate
from tensord._errors import InvalidArgument
from tensord._loader import Keeping, Loader
from tensord._loading import Reading
from tensord._module_info import ModuleInfo
from tensord._module_loaders import BuildLoader, FileLoader
from tensord._ordinary import with_ordinary_tensors
from tensord._pickling import process_client
from tensord._publishing import Publication
from tensord._skeleton import build_and_load
from tensord._staging import float_name
from tensord._torch_memory import release_heap
from tensord._weights import device_of

if TYPE_CHECKING:
    import os
    from collections.abc import Callable, Iterable, Mapping

    import torch

    from tensord._client import Client
    from tensord._skeleton import Watch

__all__ = ["ModuleInfo", "attach", "collate", "detach", "info", "load_module", "publish", "update"]
# So that a pickle gives the public name.
ModuleInfo.__module__ = __name__

_Module = TypeVar("_Module", bound=nn.Module)


def load_module(
    name: str,
    build: Callable[[], _Module],
    *,
    weights: str | os.PathLike[str] | None = None,
    dtype: str | torch.dtype | None = None,
    device: str | int | torch.device | None = None,
    ttl: float | None = None,
    evictable: bool = False,
    persist: bool = False,
    client: Client | None = None,
    timeout: float | None = None,
) -> _Module:
    """Returns the module that `build()` makes, with its parameters and buffers in the daemon under `name`.

    If the name is missing, one process runs `build()` and publishes the result, or with `weights` reads that
    file, index or folder as `Client.load` does, while the others wait for up to `timeout`. Otherwise `build()` supplies
    only the architecture: its parameters get no memory and no initialisation, and it may be called more than once. In
    every process the state is then loaded by `load_state_dict(assign=True)`, so the module's hooks run. With `dtype`,
    the floats of that state are converted before they are published.

    `device` is where the weights go; by default they stay where the name or `build()` has them. Parameters come with
    `requires_grad=False`. Writing to one changes only this process's view on the host, and is a fault on a GPU.
    `ttl`, `evictable` and `persist` are as in `Client.get_or_put`.
    """
    if isinstance(build, nn.Module) or not callable(build):
        raise InvalidArgument(
            f"build must be a function or class that makes the module, not a {type(build).__name__}; "
            "write lambda: Model(...)"
        )
    place, floats = device_of(device), float_name(dtype)
    client = process_client() if client is None else client
    keeping = Keeping(place, ttl, evictable, persist)
    made: list[Any] = []
    build_checked = functools.partial(_built, build)

    def attach_first(module: _Module, watch: Watch) -> Attachment:
        # Each module gets a mapping of its own, since its hooks may write to it.
        shared = loader.weights_of(revision, module, timeout)
        shared.require_on(place)
        shared.require_floats(floats, module)
        reading = Reading(expects_files=weights is not None)
        return Attachment(module, shared, reading, loader, loader.has_published(revision), watch)

    loader: Loader
    with with_ordinary_tensors():
        if weights is None:
            loader = BuildLoader(name, client, keeping, build_checked, floats)
            revision = loader.obtain(timeout, made)
            loader.forget_a_heavy_build()
        else:
            loader = FileLoader(name, client, keeping, weights, floats)
            revision = loader.obtain(timeout)
        if made:
            module: _Module = made.pop()
            attachment = attach_first(module, contextlib.nullcontext)
        else:
            module, attachment = build_and_load(build_checked, attach_first)
        attachment.keep(module)
    release_heap()
    return module


def _built(build: Callable[[], _Module]) -> _Module:
    module = build()
    if not isinstance(module, nn.Module):
        raise InvalidArgument(f"build() must return a torch.nn.Module, not a {type(module).__name__}")
    return module


def update(module: nn.Module, timeout: float | None = 0) -> int | None:
    """Switches a module to its name's newest revision, waiting up to `timeout` for one that it has not seen.

    Returns that revision, or None if there is none. Publish one with `publish`, `Client.put` or `tensorctl put`.
    `module` came from `load_module` or `from_pretrained`, or contains one that did; layers that were added since are
    left alone. A revision that does not fit raises InvalidArgument, once, and changes nothing. So does a module that
    cannot follow, as with a merged adapter, and there the next call tries the same revision again.

    No other thread may be running the module meanwhile.
    """
    return Attachment.within(module).update(module, timeout)


def detach(module: nn.Module) -> None:
    """Lets go of a module's shared weights, so that the daemon can use their room, and keeps the module itself.

    Until `attach`, running it raises InvalidArgument. What is private to it, such as an adapter, stays. No other thread
    may be running the module meanwhile.
    """
    Attachment.within(module).detach(module)


def attach(module: nn.Module, timeout: float | None = None) -> int:
    """Gives a module its name's newest revision, as `update` does, also after `detach`. Returns that revision.

    If the name has gone and the module last had what its loader publishes, that is loaded again, in one process while
    the others wait for up to `timeout`. Otherwise a missing name raises NotFound. A `timeout` that is a number is also
    how long to wait for room in a full pool. After any error, a module that was detached still is.
    """
    return Attachment.within(module).attach(module, timeout)


def publish(
    name: str,
    source: nn.Module | Mapping[str, Any],
    meta: Mapping[str, str] | None = None,
    *,
    dtype: str | torch.dtype | None = None,
    only: Iterable[str] | None = None,
    client: Client | None = None,
    replace: bool = True,
    ttl: float | None = None,
    evictable: bool = False,
    if_revision: int | None = None,
    persist: bool | None = None,
    writable: bool = False,
    pool: str | None = None,
    memory: str | None = None,
    device: Any = None,
    stream: Any = None,
    timeout: float | None = 0,
) -> int:
    """Publishes a trainer's module or state dict as the name's next revision, and returns that.

    The keys are those of the plain model, without the wrappers of DDP, `torch.compile` and PEFT. Adapters are merged,
    and the trainer's model stays as it is. If it is sharded, as by FSDP2, every rank must make this call.

    With `dtype`, floats are converted on their way into the pool. With `only`, just those keys are sent, as by
    `Client.patch`. The other options are those of `Client.put`, except that a name stays in its pool and stays
    persistent unless they say otherwise.
    """
    kept = {"ttl": ttl, "evictable": evictable, "persist": persist, "writable": writable}
    where = {"pool": pool, "memory": memory, "device": device, "stream": stream, "timeout": timeout}
    options = {"meta": meta, "replace": replace, "if_revision": if_revision} | kept | where
    with with_ordinary_tensors():
        return Publication(client or process_client(), name, float_name(dtype), options).run(source, only)


def info(module: nn.Module) -> ModuleInfo:
    """Describes the weights that a module from `load_module` or `from_pretrained` has now. It asks no daemon."""
    return Attachment.within(module).info(module)

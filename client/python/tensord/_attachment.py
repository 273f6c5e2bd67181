"""Attaches a torch module to a name, and later switches it to the name's next revision."""

from __future__ import annotations

import contextlib
import threading
import warnings
import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from tensord._derived import Derived
from tensord._errors import InvalidArgument, NotFound, Timeout
from tensord._layout import Layout
from tensord._loading import Load, Reading
from tensord._mapped_loads import mapped_loads
from tensord._pickling import process_client
from tensord._places import filled, places_of, quoted
from tensord._torch_memory import address_of, unregistered_tensors
from tensord._tracing import untraced
from tensord._undo import undone_on_failure
from tensord._weights import Weights

if TYPE_CHECKING:
    from collections.abc import Iterator

    from tensord._bundle import Bundle
    from tensord._client import Client
    from tensord._core import Tensor
    from tensord._skeleton import Watch

# Tensors that are no part of a module's state are worth a warning from this size on.
_NOTABLE_BYTES = 1 << 20

# By module. Kept apart from it, so that it can still be copied and pickled.
_attachments = WeakIdKeyDictionary()


@contextlib.contextmanager
def with_ordinary_tensors() -> Iterator[None]:
    """Leaves inference mode, whose tensors cannot be trained through or switched, and the build() of another model."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(untraced())
        stack.enter_context(mapped_loads(None))
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
        yield


def _other_private_bytes(module: nn.Module) -> dict[str, int]:
    buffers = [(place.key, tensor) for place, tensor in filled(places_of(module)) if not place.is_persistent]
    sizes: dict[str, int] = {}
    counted = {0, *(address_of(tensor) for tensor in module.parameters())}
    for key, tensor in (*buffers, *unregistered_tensors(module)):
        # A storage that cannot be resized is not torch's own, and may well be the daemon's.
        if address_of(tensor) not in counted and tensor.untyped_storage().resizable():
            counted.add(address_of(tensor))
            sizes[key] = sizes.get(key, 0) + tensor.untyped_storage().nbytes()
    return sizes if sum(sizes.values()) >= _NOTABLE_BYTES else {}


class Attachment:
    """What a module needs to follow its name."""

    def __init__(self, module: nn.Module, weights: Weights, reading: Reading, client: Client, watch: Watch) -> None:
        """Loads the weights into a module that may yet be thrown away. `keep` says that it is not."""
        self.name = weights.name
        self._module = weakref.ref(module)
        self._device = weights.device
        self._seen: int = weights.revision
        self._reading = reading
        self._socket = client._native.socket()
        self._switching = threading.Lock()
        load = Load(module, weights, reading, is_update=False, watch=watch)
        load.run()
        self._note(module, weights, load)
        self._derived = Derived(module)

    def keep(self, module: nn.Module) -> None:
        if empty := [place.key for place, tensor in filled(places_of(module)) if tensor.is_meta]:
            raise InvalidArgument(
                f"build() leaves {quoted(empty)} on the meta device, and loading {self.name!r} gives that no data; "
                "make it a real tensor in build()"
            )
        _attachments[module] = self
        self._private |= _other_private_bytes(module)
        self._warn()

    @staticmethod
    def within(module: nn.Module) -> Attachment:
        layers = module.modules() if isinstance(module, nn.Module) else ()
        found: list[Attachment] = [_attachments[layer] for layer in layers if layer in _attachments]
        if not found:
            raise InvalidArgument(
                f"this {type(module).__name__} follows no name; "
                "give a module from load_module() or from_pretrained(), and not a copy of one"
            )
        if len(found) > 1 and module not in _attachments:
            names = quoted(attachment.name for attachment in found)
            raise InvalidArgument(f"parts of this module follow {names}; update each part by itself")
        return found[0]

    def update(self, outermost: nn.Module, timeout: float | None) -> int | None:
        try:
            value: Bundle | Tensor = process_client(self._socket).get(self.name, timeout, newer_than=self._seen)
        except (NotFound, Timeout):
            return None
        with self._switching, with_ordinary_tensors():
            if value.revision <= self._seen:
                return None
            self._switch(outermost, value)
            self._warn()
            return self._seen

    def _switch(self, outermost: nn.Module, value: Bundle | Tensor) -> None:
        module = self._module()
        assert module is not None
        self._derived.require_same_merges(outermost, self.name)
        with self._layout.restored(outermost) as changes:
            if changes.converted:
                raise InvalidArgument(
                    f"{quoted(changes.converted)} cannot follow {self.name!r}: the module now has something else in "
                    "their place, such as a quantized or reparametrized copy; load it again, or convert it in build()"
                )
            with self._passing_over_a_misfit(value.revision):
                weights = Weights(self.name, value)
                weights.require_on(self._device)
                load = Load(module, weights, self._reading, is_update=True)
            if self._device.type == "cuda":
                # The old revision may have been run on any stream.
                torch.cuda.synchronize(self._device)
            caches = self._derived.caches(module, changes.added, self._addresses)

            def map_again() -> dict[str, Any]:
                return Weights(self.name, self._bundle).state(load.own_state, self._reading.spellings)

            with undone_on_failure(module, load.own_state, self._addresses, map_again):
                with self._passing_over_a_misfit(value.revision):
                    load.run(self._addresses, changes.reassigned)
                load.warnings += caches.review(self.name)
            self._note(module, weights, load)
        self._seen = value.revision
        if changes.superseded:
            self._warnings.append(
                f"{quoted(changes.superseded)} no longer follow {self.name!r}, since new layers have taken their place"
            )

    @contextlib.contextmanager
    def _passing_over_a_misfit(self, revision: int) -> Iterator[None]:
        """Trying it again would turn a caller's waiting loop into a busy one."""
        try:
            yield
        except InvalidArgument:
            self._seen = revision
            raise

    def _note(self, module: nn.Module, weights: Weights, load: Load) -> None:
        self._layout = Layout(module, "", load.own_state)
        self._bundle = weights.bundle
        self._addresses = weights.addresses
        self._warnings = load.warnings
        self._private = load.private

    def _warn(self) -> None:
        if total := sum(self._private.values()):
            largest = sorted(self._private, key=self._private.__getitem__, reverse=True)
            self._warnings.append(
                f"{total} bytes ({total / 2**20:.1f} MiB) of {self.name!r} stay private to each process: "
                f"{quoted(largest)}; only dense parameters and buffers that loading leaves as they are can be shared"
            )
        for text in self._warnings:
            warnings.warn(text, stacklevel=4)

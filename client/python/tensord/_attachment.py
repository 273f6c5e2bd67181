"""Attaches a torch module to a name, and later switches it to the name's next revision."""

from __future__ import annotations

import contextlib
import threading
import warnings
import weakref
from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from tensord._derived import Derived, adapted_parameters
from tensord._edits import Edits
from tensord._errors import InvalidArgument, NotFound, Timeout
from tensord._layout import Layout
from tensord._loading import Load, Reading
from tensord._mapped_loads import mapped_loads
from tensord._module_info import ModuleInfo
from tensord._places import filled, places_of, quoted
from tensord._residence import Residence, sizes_in
from tensord._torch_memory import address_of, unregistered_tensors
from tensord._tracing import untraced
from tensord._undo import Spare, undone_on_failure

if TYPE_CHECKING:
    from collections.abc import Iterator

    from tensord._loader import Loader
    from tensord._skeleton import Watch
    from tensord._weights import Weights

# Tensors that are no part of a module's state are worth a warning from this size on, or if one is a Parameter.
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
    has_weights = False
    counted = {0, *(address_of(tensor) for tensor in module.parameters())}
    for key, tensor in (*buffers, *unregistered_tensors(module)):
        # A storage that cannot be resized is not torch's own, and may well be the daemon's.
        if address_of(tensor) not in counted and tensor.untyped_storage().resizable():
            counted.add(address_of(tensor))
            has_weights |= isinstance(tensor, nn.Parameter)
            sizes[key] = sizes.get(key, 0) + tensor.untyped_storage().nbytes()
    return sizes if has_weights or sum(sizes.values()) >= _NOTABLE_BYTES else {}


class Attachment:
    """What a module needs to follow its name."""

    def __init__(self, module: nn.Module, weights: Weights, reading: Reading, loader: Loader, watch: Watch) -> None:
        """Loads the weights into a module that may yet be thrown away. `keep` says that it is not."""
        self.name = weights.name
        self._module = weakref.ref(module)
        self._device = weights.device
        self._seen: int = weights.revision
        self._reading = reading
        self._loader = loader
        self._switching = threading.Lock()
        load = Load(module, weights, reading, is_update=False, watch=watch)
        load.run()
        self._note(module, weights, Spare(weights, reading.spellings), load)
        self._told = load.warnings, load.private
        self._derived = Derived(module)

    def keep(self, module: nn.Module) -> None:
        if empty := [place.key for place, tensor in filled(places_of(module)) if tensor.is_meta]:
            raise InvalidArgument(
                f"build() leaves {quoted(empty)} on the meta device, and loading {self.name!r} gives that no data; "
                "make it a real tensor in build()"
            )
        self._spare.prepare(module)
        _attachments[module] = self
        texts, private = self._told
        self._warn(texts, private | _other_private_bytes(module))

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
            raise InvalidArgument(f"parts of this module follow {names}; give each part by itself")
        return found[0]

    def update(self, outermost: nn.Module, timeout: float | None) -> int | None:
        try:
            value = self._loader.client.get(self.name, timeout, newer_than=self._seen)
        except (NotFound, Timeout):
            return None
        module = self._module()
        assert module is not None
        with with_ordinary_tensors():
            # Mapping waits for the daemon, and a wait lets other greenlets run. They must find the lock free and the
            # module whole, so all of it comes first.
            with self._passing_over_a_misfit(value.revision):
                weights = self._loader.weights_of(value, module, None)
                weights.require_on(self._device)
            spare = Spare(weights, self._reading.spellings)
            for one in (self._spare, spare):
                one.prepare(module)
            with self._switching:
                if weights.revision <= self._seen:
                    return None
                load = self._switch(outermost, module, weights, spare)
        self._warn(load.warnings, load.private)
        return weights.revision

    def info(self, outermost: nn.Module) -> ModuleInfo:
        shared, private = sizes_in(outermost, self._residence)
        private = self._unplaced | _other_private_bytes(outermost) | private
        largest = sorted(private, key=private.__getitem__, reverse=True)
        return ModuleInfo(self.name, self._revision, dict(self._meta), shared, sum(private.values()), largest)

    def _switch(self, outermost: nn.Module, module: nn.Module, weights: Weights, spare: Spare) -> Load:
        self._derived.require_same_merges(outermost, self.name)
        caches = self._derived.caches(outermost, self._addresses)
        adapted = adapted_parameters(outermost)
        with self._layout.restored(outermost) as changes:
            if changes.converted:
                raise InvalidArgument(
                    f"{quoted(changes.converted)} cannot follow {self.name!r}: the module now has something else in "
                    "their place, such as a quantized or reparametrized copy; load it again, or convert it in build()"
                )
            with self._passing_over_a_misfit(weights.revision):
                load = Load(module, weights, self._reading, is_update=True)
            edited = self._edits.find(module, adapted)
            if self._device.type == "cuda":
                # The old revision may have been run on any stream.
                torch.cuda.synchronize(self._device)
            with undone_on_failure(module, load.own_state, self._addresses, self._spare):
                with self._passing_over_a_misfit(weights.revision):
                    load.run(self._addresses, changes.reassigned)
                load.warnings += caches.review(self.name)
            self._note(module, weights, spare, load)
        self._derived.note(outermost, caches.stale)
        self._seen = weights.revision
        if edited:
            load.warnings.append(
                f"{quoted(edited)} had been changed since {self.name!r} was loaded, as by merging an adapter or fusing "
                "layers, and the update has overwritten that; make the change again, or load the module again"
            )
        if changes.superseded:
            load.warnings.append(
                f"{quoted(changes.superseded)} no longer follow {self.name!r}, since new layers have taken their place"
            )
        return load

    @contextlib.contextmanager
    def _passing_over_a_misfit(self, revision: int) -> Iterator[None]:
        """Trying it again would turn a caller's waiting loop into a busy one."""
        try:
            yield
        except InvalidArgument:
            self._seen = max(self._seen, revision)
            raise

    def _note(self, module: nn.Module, weights: Weights, spare: Spare, load: Load) -> None:
        self._layout = Layout(module, "", load.own_state)
        self._edits = Edits(module, weights)
        load.private |= self._edits.written
        self._addresses = weights.addresses
        self._spare = spare
        self._residence = Residence(weights)
        self._revision, self._meta = weights.revision, weights.meta
        self._unplaced = load.unplaced

    def _warn(self, texts: list[str], private: dict[str, int]) -> None:
        if total := sum(private.values()):
            largest = sorted(private, key=private.__getitem__, reverse=True)
            texts.append(
                f"{total} bytes ({total / 2**20:.1f} MiB) of {self.name!r} stay private to each process: "
                f"{quoted(largest)}; only parameters and buffers that loading leaves as they are can be shared"
            )
        for text in texts:
            warnings.warn(text, stacklevel=4)

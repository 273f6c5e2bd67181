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

from tensord._derived import Derived, adapted_parameters
from tensord._detachment import Detachment
from tensord._edits import Edits
from tensord._errors import InvalidArgument, NotFound, Timeout
from tensord._layout import Layout
from tensord._loading import Load, Reading
from tensord._module_info import ModuleInfo
from tensord._ordinary import with_ordinary_tensors
from tensord._places import filled, layers_of, places_of, quoted, runs_code_on_load
from tensord._private_bytes import bytes_outside_state, largest_first, warnings_of_private
from tensord._residence import Residence, sizes_in
from tensord._swap import Swap
from tensord._undo import Spare, undone_on_failure
from tensord._weights import Weights

if TYPE_CHECKING:
    from collections.abc import Iterator

    from tensord._loader import Loader, Revision
    from tensord._skeleton import Watch

# By module. Kept apart from it, so that it can still be copied and pickled.
_attachments = WeakIdKeyDictionary()


class Attachment:
    """What a module needs to follow its name."""

    def __init__(
        self, module: nn.Module, weights: Weights, reading: Reading, loader: Loader, is_loaders: bool, watch: Watch
    ) -> None:
        """Loads the weights into a module that may yet be thrown away. `keep` says that it is not.

        `is_loaders` tells whether the loader could publish these weights again.
        """
        self.name = weights.name
        self._module = weakref.ref(module)
        self._device = weights.device
        self._seen: int = weights.revision
        self._reading = reading
        self._loader = weakref.ref(loader)
        self._unkept_loader: Loader | None = loader
        self._is_loaders = is_loaders
        self._detachment: Detachment | None = None
        self._residence: Residence | None = None
        self._swap: Swap | None = None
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
        if runs_code_on_load(module):
            self._spare.prepare()
        # Its build() may refer to the module, which could then never be freed if only this held it.
        vars(module)["_tensord_loader"], self._unkept_loader = self._unkept_loader, None
        _attachments[module] = self
        texts, private = self._told
        self._warn(texts, private | bytes_outside_state(module))

    @staticmethod
    def within(module: nn.Module) -> Attachment:
        if isinstance(module, nn.Module) and module in _attachments:
            own: Attachment = _attachments[module]
            return own
        layers = module.modules() if isinstance(module, nn.Module) else ()
        found: list[Attachment] = [_attachments[layer] for layer in layers if layer in _attachments]
        if not found:
            raise InvalidArgument(
                f"this {type(module).__name__} follows no name; "
                "give a module from load_module() or from_pretrained(), and not a copy of one"
            )
        if len(found) > 1:
            names = quoted(attachment.name for attachment in found)
            raise InvalidArgument(f"parts of this module follow {names}; update each part by itself")
        return found[0]

    def update(self, outermost: nn.Module, timeout: float | None) -> int | None:
        if self._detachment is not None:
            raise InvalidArgument(f"the module is detached from {self.name!r}; attach() gives it the newest revision")
        _, loader = self._parts()
        try:
            revision = loader.newer_than(self._seen, timeout)
        except (NotFound, Timeout):
            return None
        return self._take(outermost, revision, None, is_retry=False)

    def detach(self, outermost: nn.Module) -> None:
        with with_ordinary_tensors(), self._switching:
            if self._residence is None:
                return
            if self._device.type == "cuda":
                torch.cuda.synchronize(self._device)
            with self._derived.moving(), torch._C.DisableTorchFunctionSubclass():
                detachment = Detachment(self.name, layers_of(outermost), self._residence, self._layout.tensors)
            self._detachment = detachment
            self._remap(None)
        if held := detachment.still_held():
            warnings.warn(
                f"{self.name!r} stays in memory, because something besides the module's parameters and buffers has a "
                f"view of {quoted(held)}, as a state dict or a cache may; drop that too",
                stacklevel=3,
            )

    def attach(self, outermost: nn.Module, timeout: float | None) -> int:
        _, loader = self._parts()
        with with_ordinary_tensors():
            revision = self._newest(loader, timeout)
            if revision is None or revision.value.revision != self._revision or not self._resume(revision.value):
                self._take(outermost, revision or loader.obtain(timeout), timeout, is_retry=True)
        return self._revision

    def _parts(self) -> tuple[nn.Module, Loader]:
        module, loader = self._module(), self._loader()
        assert module is not None and loader is not None
        return module, loader

    def _newest(self, loader: Loader, timeout: float | None) -> Revision | None:
        """None if the loader is to publish it again."""
        try:
            return loader.present(timeout)
        except NotFound as error:
            if self._is_loaders:
                return None
            raise NotFound(
                f"{error}; its loader did not publish what it last held, and would bring back older weights, "
                "so publish the name again"
            ) from None

    def _resume(self, value: Any) -> bool:
        """Maps the revision that the module had again, unless it had a converted form of that."""
        detachment = self._detachment
        if detachment is None:
            return True
        if value.revision != detachment.bundle_revision:
            return False
        self._restore(detachment, Weights(self.name, value))
        return True

    def _restore(self, detachment: Detachment, weights: Weights) -> None:
        with self._switching:
            if self._detachment is not detachment:
                return
            with self._derived.moving():
                detachment.restore(weights.tensors)
            self._detachment = None
            self._remap(weights)

    def _remap(self, weights: Weights | None) -> None:
        self._residence = None if weights is None else Residence(weights)
        self._addresses = set() if weights is None else weights.addresses
        self._spare = Spare(weights, self._reading.spellings)
        self._edits.follow(weights)

    def _take(self, outermost: nn.Module, revision: Revision, timeout: float | None, *, is_retry: bool) -> int | None:
        """With `is_retry`, also a revision that has been refused before."""
        module, loader = self._parts()
        is_loaders = loader.has_published(revision)
        # Should this revision not fit and then go, the loader must not take its place.
        self._is_loaders &= is_loaders
        with with_ordinary_tensors():
            # Mapping waits for the daemon, and a wait lets other greenlets run. They must find the lock free and the
            # module whole, so all of it comes first.
            with self._passing_over_a_misfit(revision.value.revision):
                weights = loader.weights_of(revision, module, timeout)
                weights.require_on(self._device)
            if self._detachment is not None and weights.bundle.revision == self._detachment.bundle_revision:
                self._restore(self._detachment, weights)
                return weights.revision
            spare = Spare(weights, self._reading.spellings)
            if runs_code_on_load(module):
                self._spare.prepare()
                spare.prepare()
            with self._switching:
                if self._detachment is None and weights.revision <= (self._revision if is_retry else self._seen):
                    return None
                if self._detachment is not None and not is_retry:
                    return None
                if outermost is module and self._swapped(module, weights):
                    self._is_loaders = is_loaders
                    return weights.revision
                with self._ending_any_detachment(outermost):
                    load = self._switch(outermost, module, weights, spare)
                self._is_loaders = is_loaders
        self._warn(load.warnings, load.private, stacklevel=5)
        return weights.revision

    @contextlib.contextmanager
    def _ending_any_detachment(self, outermost: nn.Module) -> Iterator[None]:
        if (detachment := self._detachment) is None:
            yield
            return
        self._addresses = detachment.fill_with_placeholders(self._layout.tensors)
        try:
            yield
        except BaseException:
            detachment.empty(layers_of(outermost))
            self._remap(None)
            raise
        self._detachment = None

    def info(self, outermost: nn.Module) -> ModuleInfo:
        shared, private = sizes_in(outermost, self._residence)
        private = self._unplaced | bytes_outside_state(outermost) | private
        revision, meta = (self._revision, dict(self._meta)) if self._detachment is None else (None, {})
        return ModuleInfo(self.name, revision, meta, shared, sum(private.values()), largest_first(private))

    def _swapped(self, module: nn.Module, weights: Weights) -> bool:
        """Takes the quick way, if `_switch` would have nothing to say and nothing else to do."""
        if self._swap is None or self._residence is None or not self._swap.is_possible(module, weights):
            return False
        self._derived.require_same_merges(module, self.name)
        if self._residence.may_be_written() or self._derived.caches(module, self._addresses):
            return False
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self._swap.run(weights)
        self._remap(weights)
        self._revision, self._seen, self._meta = weights.revision, weights.revision, weights.meta
        return True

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
            if self._detachment is not None:
                edited = [key for key in self._detachment.edited(adapted) if key not in self._edits.written]
            else:
                edited = self._edits.find(module, adapted, self._residence is None or self._residence.may_be_written())
            if self._device.type == "cuda":
                # The old revision may have been run on any stream.
                torch.cuda.synchronize(self._device)
            with undone_on_failure(module, load.own_state, self._addresses, self._spare):
                with self._passing_over_a_misfit(weights.revision):
                    load.run(self._addresses, changes.reassigned)
                load.warnings += caches.review(self.name)
                if self._detachment is not None:
                    self._detachment.require_filled(str(weights), layers_of(outermost))
            self._reading.after_update(module)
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
        self._residence = Residence(weights)
        self._edits = Edits(module, weights, self._residence)
        load.private |= self._edits.written
        self._addresses = weights.addresses
        self._spare = spare
        self._revision, self._meta = weights.revision, weights.meta
        self._unplaced = load.unplaced
        self._swap = Swap.after(load, module, weights)

    def _warn(self, texts: list[str], private: dict[str, int], stacklevel: int = 4) -> None:
        for text in (*texts, *warnings_of_private(self.name, private)):
            warnings.warn(text, stacklevel=stacklevel)

"""Gives a torch module one revision through `load_state_dict`, with the checks that go before and after it."""

from __future__ import annotations

import contextlib
import inspect
from collections import OrderedDict
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from tensord._errors import InvalidArgument, Unsupported
from tensord._places import Place, filled, listed, places_of, quoted, runs_code_on_load
from tensord._subclasses import is_wrapper, leaves_of
from tensord._torch_memory import address_of, is_plain, private_copy, same_bits, same_memory, tensors_within
from tensord._weights import as_they_are

if TYPE_CHECKING:
    from collections.abc import Callable, Collection

    from tensord._skeleton import Watch
    from tensord._weights import Spellings, Weights


@dataclass(frozen=True)
class Reading:
    """How a module understands its name's revisions."""

    spellings: Spellings = as_they_are
    # A file has no versions of layers, and torch then takes it for an old one.
    expects_files: bool = False
    # Gives an update's warnings of a revision that fits, and yet was made for another module.
    doubts: Callable[[Weights], list[str]] = lambda weights: []
    # Runs once an update has overwritten what the module may have done to its own weights.
    after_update: Callable[[nn.Module], None] = lambda module: None


def _described(tensor: torch.Tensor) -> str:
    wrapper = f"{type(tensor).__name__} of " if is_wrapper(tensor) else ""
    return f"{wrapper}{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def _can_take_over(old: torch.Tensor, new: torch.Tensor) -> bool:
    """A wrapper has all but these in its attributes."""
    alike = (old.shape, old.stride(), old.dtype, old.device) == (new.shape, new.stride(), new.dtype, new.device)
    return alike and is_wrapper(old) and type(old) is type(new) and bool(vars(new))


def _is_extra_state(key: str) -> bool:
    return key.rpartition(".")[2] == "_extra_state"


class Load:
    """Making one checks all that can be known without changing the module, and `run` changes it."""

    def __init__(
        self,
        module: nn.Module,
        weights: Weights,
        reading: Reading,
        *,
        is_update: bool,
        watch: Watch = contextlib.nullcontext,
    ) -> None:
        self.warnings = reading.doubts(weights) if is_update else []
        # By key, the bytes of weights that are not in the daemon's memory.
        self.private: dict[str, int] = {}
        # Of those, the ones that are no parameter or buffer, such as a packed layer's.
        self.unplaced: dict[str, int] = {}
        self._module = module
        self._weights = weights
        self._reading = reading
        self._is_update = is_update
        self._watch = watch
        self._places = places_of(module)
        self._before = filled(self._places)
        self._require_on_device()
        with watch():
            self.own_state = module.state_dict()
        keys = [*self.own_state, *(place.key for place in self._places)]
        self._state = weights.state(keys, reading.spellings)
        self._unknown = self._state.keys() - keys
        self._fill_in()
        self._require_fit()

    def run(self, old_addresses: Collection[int] = (), kept: Collection[str] = ()) -> None:
        """`old_addresses` are those of the revision that the module has now. The buffers `kept` stay as they are."""
        # load_state_dict ignores buffers that are not persistent, so they are shared beside it.
        beside = [place for place, _ in self._before if not place.is_persistent and place.key in self._state]
        offered = {place: self._state.pop(place.key) for place in beside}
        offered = {place: value for place, value in offered.items() if place.key not in kept and is_plain(value)}
        dtypes = {place: (tensor.dtype, _described(tensor)) for place, tensor in self._before if place.is_required}
        self._prepare(old_addresses)
        if self._weights.is_from_a_module:
            self._take_buffers(offered)
        self._load()
        if self._is_update:
            now = filled(dtypes)
            self._refuse(unlike=[(p.key, new, dtypes[p][1]) for p, new in now if new.dtype != dtypes[p][0]])
        self._keep_objects()
        self._share_buffers(offered)
        self._review()

    def _require_on_device(self) -> None:
        device = self._weights.device
        for place, tensor in self._before:
            if tensor.device != device and (self._is_update or not (tensor.is_meta or tensor.is_cpu)):
                raise Unsupported(
                    f"{place.key!r} is on {tensor.device}, and the shared weights are on {device}; "
                    "choose their place with device=, and do not move the module"
                )

    def _ties(self) -> list[list[str]]:
        keys: dict[int, list[str]] = {}
        for place, tensor in self._before:
            if place.is_persistent:
                keys.setdefault(id(tensor), []).append(place.key)
        return [group for group in keys.values() if len(group) > 1]

    def _fill_in(self) -> None:
        state = self._state
        for keys in self._ties():
            if (first := next((state[key] for key in keys if key in state), None)) is not None:
                state.update({key: first for key in keys if key not in state or same_bits(state[key], first)})

        left_out = [key for key in self._weights.left_out() if key in self.own_state]
        if left_out and self._is_update:
            self._refuse(lacking=left_out, reason="has no way to hold them")
        state.update({key: self.own_state[key] for key in left_out})
        # A state dict with anything but tensors cannot be put, nor saved as safetensors.
        others = [key for key, value in self.own_state.items() if _is_extra_state(key) and not is_plain(value)]
        self._optional = {*others, *(place.key for place in self._places if not place.is_required)}
        if own := [*left_out, *(key for key in others if key not in state and self.own_state[key] is not None)]:
            self.warnings.append(
                f"{self._weights} has no value for {quoted(own)}, so the module keeps its own; "
                "state that is a tensor can be shared"
            )

    def _require_fit(self) -> None:
        state, lacking, unlike = self._state, [], []
        for place, own in self._before:
            if place.is_intercepted or not place.is_persistent:
                continue
            if place.key not in state:
                lacking.append(place.key)
            elif isinstance(given := state[place.key], torch.Tensor):
                any_float = not self._is_update and given.is_floating_point() and own.is_floating_point()
                # load_state_dict takes one element for a scalar.
                same_shape = given.shape == own.shape or (given.shape, own.shape) == ((1,), ())
                # Assigning would make a quantised layer a plain one, and the reverse is a choice only at the start.
                same_kind = type(given) is type(own) or not (is_wrapper(own) or (is_wrapper(given) and self._is_update))
                if not (same_shape and same_kind and (given.dtype == own.dtype or any_float)):
                    unlike.append((place.key, given, _described(own)))
        ties = self._ties() if self._is_update else []
        untied = [(keys[0], key) for keys in ties for key in keys[1:] if state.get(key) is not state.get(keys[0])]
        self._refuse(lacking=[key for key in lacking if key not in self._optional], unlike=unlike, untied=untied)

    def _refuse(
        self,
        *,
        lacking: Collection[str] = (),
        unlike: Collection[tuple[str, torch.Tensor, str]] = (),
        untied: Collection[tuple[str, str]] = (),
        reason: str = "",
    ) -> None:
        """Raises if it is given any fault."""
        faults = []
        if lacking:
            unknown = f" (it does have {quoted(sorted(self._unknown))})" if self._unknown else ""
            faults.append(f"lacks {quoted(lacking)}{unknown}")
        if unlike:
            faults.append("has " + listed(f"{key!r} as {_described(new)} instead of {old}" for key, new, old in unlike))
        if untied:
            faults.append("has different values for the tied " + listed(f"{a!r} and {b!r}" for a, b in untied))
        if reason:
            faults.append(reason)
        if faults:
            cure = (
                "the module keeps its weights until a revision fits"
                if self._is_update
                else "put weights that fit, remove the name so that it is made afresh, or choose another name"
            )
            if any(is_wrapper(new) != (" of " in old) for _, new, old in unlike):
                cure = f"quantise the weights as the module is before they are published; {cure}"
            raise InvalidArgument(f"{self._weights} does not fit the module: it {', and '.join(faults)}; {cure}")

    def _prepare(self, old_addresses: Collection[int]) -> None:
        for place, tensor in self._before:
            if not self._is_update:
                tensor.requires_grad_(False).grad = None
            if place.is_intercepted and not isinstance(tensor, nn.Parameter) and address_of(tensor) in old_addresses:
                # Loaders such as those of torch's observers resize a buffer, which shared memory does not allow.
                tensor.data = private_copy(tensor)
            if place.key in self._state or tensor.is_meta:
                continue
            if address_of(tensor) in old_addresses and not place.is_required:
                # Or it would hold the old revision in memory.
                tensor.data = private_copy(tensor)
            elif tensor.device != self._weights.device:
                tensor.data = tensor.to(self._weights.device)
        for key, own in self.own_state.items():
            if _is_extra_state(key) and is_plain(own) and is_plain(self._state.get(key)) and not own.is_meta:
                self._state[key] = self._state[key].to(own.device)

    def _take_buffers(self, offered: dict[Place, torch.Tensor]) -> None:
        """Those that the maker's build() made beside these weights."""
        # A hook may refresh one in place, which a GPU's shared memory does not allow.
        copying = runs_code_on_load(self._module)
        overruled = []
        for place, own in filled(offered):
            given = offered[place]
            if given.shape == own.shape and (given.dtype == own.dtype or given.is_floating_point()):
                if not (copying or self._is_update) and own.is_cpu and own.dtype == given.dtype:
                    with self._watch():
                        overruled += [] if same_bits(own, given.cpu()) else [place.key]
                given = private_copy(given) if copying else given
                if own.is_meta:
                    setattr(place.layer, place.attribute, given)
                else:
                    own.data = given
        if overruled:
            self.warnings.append(
                f"{self._weights} has other values for {quoted(overruled)} than this build() makes, and the module "
                "takes those; remove the name so that it is made afresh, if they are out of date"
            )

    def _share_buffers(self, offered: dict[Place, torch.Tensor]) -> None:
        ignored = []
        for place, own in filled(offered):
            if same_bits(own, offered[place]):
                own.data = offered[place]
            elif not self._weights.is_from_a_module:
                ignored.append(place.key)
        if ignored:
            self.warnings.append(
                f"{self._weights} has other values for {quoted(ignored)}, which are ignored, as load_state_dict "
                "ignores a buffer that is not persistent; make it persistent if it should be loaded"
            )

    def _versions(self) -> dict[str, dict[str, Any]]:
        """A bundle has no versions of layers. One that has all of a layer's keys is taken to be of its version."""
        own = getattr(self.own_state, "_metadata", {})
        if self._weights.is_from_a_module:
            older: set[str] = set()
        elif self._reading.expects_files:
            older = set(own)
        else:
            paths = [key.split(".") for key in self._absent()]
            older = {".".join(path[:length]) for path in paths for length in range(len(path))}
        # An override of load_state_dict may not pass `assign` on. This is where torch would note it.
        assigning = {"assign_to_params_buffers": True}
        return {path: ({} if path in older else dict(entry)) | assigning for path, entry in own.items()}

    def _absent(self) -> list[str]:
        return [key for key in self.own_state if key not in self._state and key not in self._optional]

    def _load(self) -> None:
        try:
            with self._watch():
                result = load_into(self._module, self._state, self._versions())
        except MemoryError:
            raise
        except Exception as error:
            text = " ".join(str(error).split())
            self._refuse(lacking=self._absent(), reason=f"makes load_state_dict raise {type(error).__name__}: {text}")
        missing = result.missing_keys if hasattr(result, "missing_keys") else self._absent()
        self._refuse(lacking=[key for key in missing if key not in self._optional])

    def _keep_objects(self) -> None:
        """Assigning made new tensors. The old ones take their data, so that ties and whatever refers to them hold."""
        successors: dict[int, torch.Tensor] = {}
        for place, old in self._before:
            new = place.tensor
            if new is None or not place.is_persistent:
                continue
            if id(old) in successors:
                wanted = successors[id(old)] if same_memory(successors[id(old)], new) else new
            elif new is old:
                wanted = old
            elif is_plain(old) and is_plain(new) and not (old.is_meta or new.is_meta):
                old.data = new
                wanted = old
                if self._is_update and not old.is_inference():
                    # For autograd, and for caches that watch their weight's version.
                    torch.autograd.graph.increment_version(old)
            elif _can_take_over(old, new):
                vars(old).update(vars(new))
                wanted = old
            else:
                # A tensor cannot leave the meta device in place.
                vars(new).update(vars(old) | vars(new) if old.is_meta and not is_wrapper(old) else {})
                wanted = new
            successors.setdefault(id(old), wanted)
            if wanted is not new:
                setattr(place.layer, place.attribute, wanted)

    def _review(self) -> None:
        places = places_of(self._module)
        if dropped := [place.key for place in places if place.tensor is None and place.key in self._state]:
            self.warnings.append(
                f"{self._weights} has {quoted(dropped)}, which the module has as None, so that load_state_dict "
                "ignores it; give it a tensor of that shape in build() if it should be loaded"
            )
        shared = self._weights.unwritten_addresses()
        counted = set()
        for place, tensor in filled(places):
            if tensor.is_meta or not (is_plain(tensor) or is_wrapper(tensor)) or id(tensor) in counted:
                continue
            counted.add(id(tensor))
            if not self._is_update and isinstance(tensor, nn.Parameter):
                tensor.requires_grad_(False)
            if is_plain(tensor) and tensor.device != self._weights.device:
                tensor.data = tensor.to(self._weights.device)
            size = sum(leaf.nbytes for leaf in leaves_of(tensor) if is_plain(leaf) and address_of(leaf) not in shared)
            if place.is_required and size:
                self.private[place.key] = size
        for key, value in self.own_state.items():
            if is_plain(value) or is_wrapper(value) or _is_extra_state(key):
                continue
            if size := sum(tensor.numel() * tensor.element_size() for tensor in tensors_within(value, {})):
                self.private[key] = self.unplaced[key] = size


def load_into(module: nn.Module, state: dict[str, Any], versions: dict[str, dict[str, Any]]) -> Any:
    """`load_state_dict`, assigning and not strict, as far as an override of it takes those arguments."""
    ordered = OrderedDict(state)
    ordered._metadata = versions  # type: ignore[attr-defined]
    parameters = inspect.signature(module.load_state_dict).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    options = {"strict": False, "assign": True}
    with torch.no_grad():
        return module.load_state_dict(ordered, **{k: v for k, v in options.items() if takes_any or k in parameters})

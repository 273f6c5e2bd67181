"""A trainer's weights, under the keys that the model has without its wrappers and adapters."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import nn

from tensord._adapters import base_state, child_of_peft_model, is_adapted, is_instance, merged_state
from tensord._errors import InvalidArgument
from tensord._places import joined
from tensord._ranks import gathered

if TYPE_CHECKING:
    from collections.abc import Callable

# Wrappers for activation checkpointing and for the first FSDP, which take themselves out of a state dict's keys.
_UNSEEN = ("_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_WRAPPERS_IN_KEY = re.compile(rf"(?:^|(?<=\.))(?:_orig_mod|{'|'.join(_UNSEEN)})\.")
_ADAPTER_IN_KEY = re.compile(r"^base_model\.model\.|\.base_layer\.")


class Part(NamedTuple):
    """Some keys whose values are made together."""

    # Values of the right shapes and dtypes.
    like: dict[str, Any]
    # It may need all ranks.
    make: Callable[[], dict[str, Any]]
    # What the trainer calls the tensors that these come from.
    trainers_keys: list[str]
    is_merged: bool = False


def parts_of(source: nn.Module | Mapping[str, Any]) -> list[Part]:
    if isinstance(source, nn.Module):
        return _Walk(source).parts
    if not isinstance(source, Mapping) or not all(isinstance(key, str) for key in source):
        raise InvalidArgument(f"give a torch.nn.Module or a state dict to publish, not a {type(source).__name__}")
    keys = {key: _WRAPPERS_IN_KEY.sub("", key) for key in source}
    if all(key.startswith("module.") for key in keys.values()):
        keys = {old: new.removeprefix("module.") for old, new in keys.items()}
    for old, new in keys.items():
        if _ADAPTER_IN_KEY.search(new):
            raise InvalidArgument(
                f"{old!r} is a key of a PEFT model, whose state dict does not say how to merge its adapters; "
                "publish the model itself"
            )
        if isinstance(source[old], Mapping) and not new.endswith("_extra_state"):
            raise InvalidArgument(f"there is a dict under {old!r}; publish the model's state dict alone")
    return [_single(old, new, source[old]) for old, new in keys.items()]


def _single(old: str, new: str, value: Any) -> Part:
    return Part({new: value}, lambda: {new: gathered(value)}, [old])


def _below(path: str, make: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    return {joined(path, key): value for key, value in make().items()}


def _wrapped_child(layer: nn.Module) -> str | None:
    if isinstance(layer, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
        return "module"
    if is_instance(layer, "torch._dynamo.eval_frame", "OptimizedModule"):
        return "_orig_mod"
    return child_of_peft_model(layer)


class _Walk:
    """Goes by the layers' classes, since a model may have a layer of its own that is called `module`."""

    def __init__(self, module: nn.Module) -> None:
        # This comes first, because FSDP puts its shards back into the layers for it.
        state = module.state_dict()
        self.parts: list[Part] = []
        # By a layer's path in that: its new path, the part that stands for it, or None if it is left out.
        self._fates: dict[str, str | Part | None] = {}
        # Telling that a class is no wrapper takes long, and a model has few classes.
        self._ordinary: set[type] = set()
        self._visit(module, "", "")
        for key, value in state.items():
            path = key.rpartition(".")[0]
            while path not in self._fates:
                path = path.rpartition(".")[0]
            fate = self._fates[path]
            if isinstance(fate, Part):
                fate.trainers_keys.append(key)
            elif fate is not None:
                self.parts.append(_single(key, joined(fate, key.removeprefix(joined(path, ""))), value))

    def _visit(self, layer: nn.Module, old: str, new: str) -> None:
        is_ordinary = type(layer) in self._ordinary
        if not is_ordinary and is_adapted(layer):
            like = _below(new, functools.partial(base_state, layer))
            make = functools.partial(_below, new, functools.partial(merged_state, layer))
            self._fates[old] = part = Part(like, make, [], is_merged=True)
            self.parts.append(part)
        elif not is_ordinary and (inner := _wrapped_child(layer)) is not None:
            self._fates[old] = None
            self._visit(getattr(layer, inner), joined(old, inner), new)
        else:
            self._ordinary.add(type(layer))
            self._fates[old] = new
            for name, child in layer._modules.items():
                if child is not None:
                    self._visit(child, *((old, new) if name in _UNSEEN else (joined(old, name), joined(new, name))))

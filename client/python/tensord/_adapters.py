"""Merges one PEFT layer's adapters into a copy of its weights, with PEFT's own code."""

from __future__ import annotations

import copy
import sys
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from tensord._errors import Unsupported
from tensord._ranks import gathered

if TYPE_CHECKING:
    from collections.abc import Callable

_TUNERS = "peft.tuners.tuners_utils"
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_state_dict_pre_hooks")


def is_instance(value: object, module: str, name: str) -> bool:
    """Without importing a library that the process does not use."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_adapted(layer: nn.Module) -> bool:
    wrappers = ("AuxiliaryTrainingWrapper", "ModulesToSaveWrapper")
    return is_instance(layer, _TUNERS, "BaseTunerLayer") or any(
        is_instance(layer, "peft.utils.other", name) for name in wrappers
    )


def child_of_peft_model(layer: Any) -> str | None:
    """The attribute under which one of PEFT's two outer wrappers has the model."""
    if is_instance(layer, _TUNERS, "BaseTuner"):
        try:
            layer._check_merge_allowed()
        except ValueError as error:
            raise Unsupported(f"PEFT cannot merge this model's adapters: {error}") from error
        return "model"
    if is_instance(layer, "peft", "PeftModel") or is_instance(layer, "peft", "PeftMixedModel"):
        if not is_instance(layer.base_model, _TUNERS, "BaseTuner"):
            raise Unsupported(
                "this kind of adapter, such as a learned prompt, cannot be merged into weights; "
                "publish get_base_model(), and load the adapter in each worker"
            )
        return "base_model"
    return None


def base_state(layer: nn.Module) -> dict[str, Any]:
    """The state dict of the layer without its adapters, whose keys and shapes are those of `merged_state`."""
    return _unloaded(_twin(layer, lambda tensor: tensor), merge=False).state_dict()


def merged_state(layer: nn.Module) -> dict[str, Any]:
    """That of a plain layer which computes what this one does now. Shards are gathered."""
    twin = _twin(layer, lambda tensor: gathered(tensor).clone())
    is_merged = is_instance(twin, _TUNERS, "BaseTunerLayer") and twin.merged
    try:
        with torch.no_grad():
            if is_merged and twin.disable_adapters:
                twin.unmerge()
            return _unloaded(twin, merge=not (is_merged or twin.disable_adapters)).state_dict()
    except NotImplementedError as error:
        raise Unsupported(f"PEFT cannot merge the adapters of a {type(layer).__name__}: {error}") from error


def _unloaded(layer: Any, *, merge: bool) -> nn.Module:
    if hasattr(type(layer), "unload_and_optionally_merge_module"):
        plain: nn.Module = layer.unload_and_optionally_merge_module(merge=merge, safe_merge=False, adapter_names=None)
        return plain
    if not hasattr(type(layer), "get_base_layer"):
        raise Unsupported(f"this version of PEFT cannot merge a {type(layer).__name__} by itself; upgrade it")
    if merge:
        layer.merge()
    base: nn.Module = layer.get_base_layer()
    return base


def _twin(layer: nn.Module, copied: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """FSDP refuses deepcopy, and its hooks would act on the original."""
    twin = object.__new__(type(layer))
    for name, value in vars(layer).items():
        vars(twin)[name] = copy.copy(value) if isinstance(value, (list, dict, set)) else value
    for name in _HOOKS:
        vars(twin)[name].clear()
    for name, parameter in layer._parameters.items():
        twin._parameters[name] = None if parameter is None else nn.Parameter(copied(parameter.detach()), False)
    for name, buffer in layer._buffers.items():
        twin._buffers[name] = None if buffer is None else copied(buffer)
    for name, child in layer._modules.items():
        twin._modules[name] = None if child is None else _twin(child, copied)
    return twin

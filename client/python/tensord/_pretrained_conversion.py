"""Turns a checkpoint that was put under a model's name into that model's weights, as transformers would load it.

One process converts, and publishes the result under a second name, which is evictable since it can be made again. The
checkpoint stays as it was put.
"""

from __future__ import annotations

import contextlib
import importlib
from typing import TYPE_CHECKING, Any, NamedTuple

from tensord._errors import InvalidArgument, OutOfMemory, PermissionDenied
from tensord._places import listed, quoted
from tensord._pretrained_request import digest, version
from tensord._staging import FLOATS
from tensord._subclasses import DESCRIPTION
from tensord._torch_memory import extent_of, release_heap, same_bits
from tensord._weights import CONVERTED_FROM, MADE_META, Weights, state_of

if TYPE_CHECKING:
    import torch

    from tensord._client import Client
    from tensord._loader import Revision
    from tensord._pretrained_request import Request

_CORE = "transformers.core_model_loading"
_CURE = "put a checkpoint of this model's class and config, or remove the name so that it is loaded afresh"


def spellings(prefix: str, key: str) -> list[str]:
    """Checkpoints come with and without the base model's prefix, and old ones name a LayerNorm's parts otherwise."""
    keys = [key, key.removeprefix(f"{prefix}."), f"{prefix}.{key}"]
    if "LayerNorm." not in key:
        return keys
    old = [
        one.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta") for one in keys
    ]
    return keys + old


class _Wanted(NamedTuple):
    """One tensor of the model. It has several keys if it is tied."""

    keys: list[str]
    shape: tuple[int, ...]
    dtype: str


class Conversion:
    """It is made with the model as it was built, before any adapter has changed its keys."""

    def __init__(self, name: str, request: Request, model: Any) -> None:
        self._name = name
        self._request = request
        self._class = type(model)
        self._prefix = model.base_model_prefix
        wanted: dict[int, _Wanted] = {}
        for key, tensor in (state := model.state_dict(keep_vars=True)).items():
            if hasattr(tensor, "shape") and not _is_counter(key):
                like = _Wanted([], tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))
                wanted.setdefault(id(tensor), like).keys.append(key)
        self._wanted = list(wanted.values())
        self._keys = dict.fromkeys(state, True)
        self._second_name = f"{name}@converted:{digest([self._class.__name__, request.conversion_settings()])}"
        self._has_second_name = False

    def fitted(self, client: Client, revision: Revision, model: Any, timeout: float | None) -> Weights:
        """The revision itself, if the model can take it as it is."""
        given = Weights(self._name, revision.value)
        # save_pretrained writes this meta, which outlasts a patch.
        is_file = bool(revision.path) or given.meta.get("format") == "pt"
        if is_file and not revision.path and (keys := self._keys.keys() & self._transformed(given, model)):
            raise InvalidArgument(
                f"{given} is a checkpoint that was patched, so it is not clear whether transformers should convert "
                f"{quoted(sorted(keys))}; put the whole checkpoint, or publish the whole model"
            )
        if revision.is_made or not self._is_needed(given, model, is_file):
            if self._has_second_name:
                with contextlib.suppress(PermissionDenied):
                    client.remove_many([self._second_name])
            self._has_second_name = False
            return given

        def make() -> object:
            # A mapping of its own, since transformers may write to it.
            state = given.bundle.torch()
            return _sharing(given, state, state_of(self._load(given, dict(state), model, is_file), whole=True))

        meta = given.meta | MADE_META | {CONVERTED_FROM: str(given.revision)}
        pool = next((tensor.pool for tensor in given.bundle.values()), None)
        outdated = None
        while True:
            try:
                value = client.get_or_put(
                    self._second_name, make, meta, newer_than=outdated, evictable=True, pool=pool, timeout=timeout
                )
            except (OutOfMemory, PermissionDenied) as error:
                raise type(error)(f"{given} must be converted for the model, and published again: {error}") from error
            # Another process may have come to a later revision already.
            if (source := int(value.meta.get(CONVERTED_FROM, 0))) >= given.revision:
                release_heap()
                self._has_second_name = True
                return Weights(self._name, value, source)
            outdated = value.revision

    def _is_needed(self, given: Weights, model: Any, is_file: bool) -> bool:
        if any(key.endswith(DESCRIPTION) for key in given.tensors):
            return False
        if self._request.quantization is not None or self._misfits(given):
            return True
        if self._request.asks_for_dtype or (is_file and self._request.dtype is not None):
            pairs = ((one.dtype, self._found(given, one).dtype) for one in self._wanted)
            if any(own != found and own in FLOATS and found in FLOATS for own, found in pairs):
                return True
        # What transformers would do to a file, even if its keys and shapes are the model's.
        return is_file and bool(self._keeps_some_in_float32(model) or self._transformed(given, model))

    def _found(self, given: Weights, wanted: _Wanted) -> Any:
        if wanted.keys[0] in given.tensors:
            return given.bundle._native.tensor(wanted.keys[0])
        spelled = (one for key in wanted.keys for one in spellings(self._prefix, key))
        return next((given.bundle[key] for key in spelled if key in given.tensors), None)

    def _misfits(self, given: Weights) -> list[str]:
        return [one.keys[0] for one in self._wanted if getattr(self._found(given, one), "shape", None) != one.shape]

    def _keeps_some_in_float32(self, model: Any) -> bool:
        halves = {one.dtype for one in self._wanted} & {"float16", "bfloat16"}
        strict = getattr(model, "_keep_in_fp32_modules_strict", None)
        return bool((halves and strict) or ("float16" in halves and model._keep_in_fp32_modules))

    def _transformed(self, given: Weights, model: Any) -> list[str]:
        """The keys whose values transformers 5 would change, or give to another key of the model."""
        if version() < (5, 0):
            return []
        core = importlib.import_module(_CORE)
        mapping = importlib.import_module("transformers.conversion_mapping")
        transforms = mapping.get_model_conversion_mapping(model, self._request.key_mapping)
        renamings = [one for one in transforms if isinstance(one, core.WeightRenaming)]
        converters = [one for one in transforms if isinstance(one, core.WeightConverter)]
        keys = []
        for key in given.bundle:
            target, converter = core.rename_source_key(key, renamings, converters, self._prefix, self._keys)
            if target in self._keys and (converter is not None or key not in spellings(self._prefix, target)):
                keys.append(key)
        return keys

    def _load(self, given: Weights, state: dict[str, torch.Tensor], model: Any, is_file: bool) -> Any:
        try:
            if not (is_file or self._misfits(given)) and self._transformed(given, model):
                # These are the model's own keys, and transformers would take them for a checkpoint's.
                state = importlib.import_module(_CORE).revert_weight_conversion(model, state)
            loaded, report = self._request.load_state(self._class, state)
        except MemoryError:
            raise
        except Exception as error:
            misfits = f" into {quoted(keys)}" if (keys := self._misfits(given)) else ""
            raise InvalidArgument(
                f"{given} does not fit the model: transformers cannot convert it{misfits} "
                f"({type(error).__name__}: {' '.join(str(error).split())}); {_CURE}"
            ) from error
        _require_whole(given, report)
        return loaded


def _is_counter(key: str) -> bool:
    return key.endswith(".num_batches_tracked")


def _require_whole(given: Weights, report: dict[str, Any]) -> None:
    """transformers fills what is missing with random numbers."""
    faults = []
    if lacking := sorted(key for key in report["missing_keys"] if not _is_counter(key)):
        unknown = f" (it does have {quoted(sorted(report['unexpected_keys']))})" if report["unexpected_keys"] else ""
        faults.append(f"lacks {quoted(lacking)}{unknown}")
    if unlike := sorted(report["mismatched_keys"]):
        # Some versions give only the keys.
        texts = (
            f"{one!r} in another shape" if isinstance(one, str) else f"{one[0]!r} as {[*one[1]]} instead of {[*one[2]]}"
            for one in unlike
        )
        faults.append(f"has {listed(texts)}")
    if faults:
        raise InvalidArgument(
            f"{given} does not fit the model: after transformers' conversions it {', and '.join(faults)}; {_CURE}"
        )


def _sharing(given: Weights, loaded_from: dict[str, torch.Tensor], entries: dict[str, torch.Tensor]) -> dict[str, Any]:
    """What was only renamed is not copied, unless that would keep a checkpoint in memory of which most is not used."""
    sources = {extent_of(tensor): key for key, tensor in loaded_from.items() if tensor.numel()}
    unwritten = given.bundle.torch()
    kept = {
        key: source
        for key, tensor in entries.items()
        if (source := sources.get(extent_of(tensor))) is not None and same_bits(tensor, unwritten[source])
    }
    if 2 * sum(unwritten[source].nbytes for source in set(kept.values())) < given.bundle.nbytes:
        return entries
    return entries | {key: given.bundle[source] for key, source in kept.items()}

"""Hugging Face Transformers models whose weights live in the daemon."""

from __future__ import annotations

import functools
import os
from typing import TYPE_CHECKING, Any

import torch
import transformers

from tensord._attachment import Attachment
from tensord._errors import InvalidArgument, Unsupported
from tensord._loader import Keeping
from tensord._loading import Reading
from tensord._ordinary import with_ordinary_tensors
from tensord._pickling import process_client
from tensord._pretrained_conversion import spellings
from tensord._pretrained_loader import PretrainedLoader, doubts
from tensord._pretrained_request import Request, dtype_key, version
from tensord._skeleton import build_and_load
from tensord._weights import device_of

if TYPE_CHECKING:
    from tensord._client import Client
    from tensord._skeleton import Watch

__all__ = ["from_pretrained"]

_SPREADING = ("auto", "balanced", "balanced_low_0", "sequential", "disk")

# The versions of transformers that scripts/test-transformers compares with, from the first up to but not the second.
_SUPPORTED = ((4, 46), (6, 0))


def from_pretrained(
    class_or_source: type | str | os.PathLike[str],
    source: str | os.PathLike[str] | None = None,
    /,
    *,
    model_class: type | None = None,
    name: str | None = None,
    device: str | int | torch.device | None = None,
    ttl: float | None = None,
    evictable: bool = False,
    persist: bool = False,
    client: Client | None = None,
    timeout: float | None = None,
    **kwargs: Any,
) -> Any:
    """As transformers' `from_pretrained`, with the parameters and buffers in the daemon.

    Call it with a hub id or a folder, and optionally a model class or Auto class before that or as `model_class`. The
    default class is the config's first architecture. One process reads the weights while the others wait for up to
    `timeout`, and later ones attach without reading. When the files or the hub's commit have changed it publishes a new
    revision, unless the present one was put by other means.

    With a `TorchAoConfig` as `quantization_config`, that process also quantises the weights, and all share the result.
    `device`, or a `device_map` that names one device, is where the weights go.
    `ttl`, `evictable` and `persist` are as in `Client.get_or_put`.
    `name` defaults to one made of the source, the class, the GPU and the arguments that affect the weights.
    `tensord.torch.update` makes the model follow it. A checkpoint that is put there is converted as transformers
    would load it, by one process for all.
    """
    if not _SUPPORTED[0] <= version() < _SUPPORTED[1]:
        raise Unsupported(
            f"transformers {transformers.__version__} is not supported; pip install 'transformers>=4.46,<6', "
            "or load the model in a build() for tensord.torch.load_module"
        )
    if source is not None and model_class is None and isinstance(class_or_source, type):
        model_class, class_or_source, source = class_or_source, source, None
    if (
        source is not None
        or not isinstance(class_or_source, (str, os.PathLike))
        or not (model_class is None or hasattr(model_class, "from_config") or hasattr(model_class, "_from_config"))
    ):
        raise InvalidArgument(
            "give a hub id or a folder, and at most one model class, "
            "as in from_pretrained(AutoModelForCausalLM, 'distilbert/distilgpt2')"
        )
    place = _device_from(device, kwargs.pop("device_map", None))
    request = Request(os.fspath(class_or_source), model_class, kwargs)
    client = process_client() if client is None else client
    keeping = Keeping(place, ttl, evictable, persist)

    def attach(model: Any, watch: Watch) -> Attachment:
        chosen = request.origin(model) + _suffix(client, place) if name is None else name
        loader = PretrainedLoader(chosen, client, keeping, request, model)
        revision = loader.obtain(timeout)
        weights = loader.weights_of(revision, model, timeout)
        weights.require_on(place)
        reading = Reading(
            functools.partial(spellings, model.base_model_prefix),
            doubts=functools.partial(doubts, request.config_digest),
            after_update=_forget_rescaling,
        )
        return Attachment(model, weights, reading, loader, loader.has_published(revision), watch)

    with with_ordinary_tensors():
        model, attachment = build_and_load(request.build, attach)
        attachment.keep(model)
    if getattr(model.config, dtype_key()) is None:
        setattr(model.config, dtype_key(), model.dtype)
    return model


def _forget_rescaling(model: Any) -> None:
    """RWKV rescales some weights in place when it first runs, and must do so again with new ones."""
    for layer in model.modules():
        if getattr(layer, "layers_are_rescaled", False):
            layer.layers_are_rescaled = False


def _device_from(device: object, device_map: object) -> torch.device | None:
    if device_map == "auto" and torch.cuda.device_count() <= 1:
        device_map = "cuda" if torch.cuda.device_count() else "cpu"
    mapped = list(device_map.values()) if isinstance(device_map, dict) else [device_map]
    spread = any(str(one) in _SPREADING for one in mapped)
    places = set() if spread else {device_of(one) for one in (device, *mapped) if one is not None}
    if spread or len(places) > 1:
        raise Unsupported(
            f"device_map={device_map!r} is not supported: a shared model lies on one device; give only device="
        )
    return places.pop() if places else None


def _suffix(client: Client, device: torch.device | None) -> str:
    """Processes number the GPUs differently, and agree on their pools."""
    return "" if device is None or device.type == "cpu" else f"@{client.empty(0, device=device).pool}"

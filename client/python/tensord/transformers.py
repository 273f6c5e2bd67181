"""Hugging Face Transformers models whose weights live in the daemon."""

from __future__ import annotations

import functools
import json
import os
from typing import TYPE_CHECKING, Any

import torch
import transformers

from tensord._attachment import Attachment, with_ordinary_tensors
from tensord._client import Client, connect
from tensord._errors import InvalidArgument, Unsupported
from tensord._loader import Loader
from tensord._loading import Reading
from tensord._places import places_of
from tensord._pretrained_conversion import Conversion, spellings
from tensord._pretrained_request import OTHER_WAY, Request, dtype_key, version
from tensord._skeleton import build_and_load
from tensord._torch_memory import release_heap
from tensord._weights import MADE_META, Weights, device_of, state_of

if TYPE_CHECKING:
    from collections.abc import Mapping

    from tensord._skeleton import Watch

__all__ = ["from_pretrained"]

_SPREADING = ("auto", "balanced", "balanced_low_0", "sequential", "disk")

# The versions of transformers that scripts/test-transformers compares with, from the first up to but not the second.
_SUPPORTED = ((4, 46), (6, 0))

# The meta of the revisions that this module publishes.
_ORIGIN = "transformers.origin"
_VERSIONS = "transformers.versions"
_CONFIG = "transformers.config"


def from_pretrained(
    class_or_source: type | str | os.PathLike[str],
    source: str | os.PathLike[str] | None = None,
    /,
    *,
    model_class: type | None = None,
    name: str | None = None,
    device: str | int | torch.device | None = None,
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
    client = connect() if client is None else client

    def attach(model: Any, watch: Watch) -> Attachment:
        origin = request.origin(model)
        chosen = origin + _suffix(client, place) if name is None else name
        loader = _PretrainedLoader(chosen, client, request, model)
        value = _get_current(client, chosen, origin, request, model, place, timeout)
        weights = loader.weights_of(value, model, timeout)
        weights.require_on(place)
        reading = Reading(
            functools.partial(spellings, model.base_model_prefix),
            doubts=functools.partial(_doubts, request.config_digest),
        )
        return Attachment(model, weights, reading, loader, watch)

    with with_ordinary_tensors():
        model, attachment = build_and_load(request.build, attach)
        attachment.keep(model)
    if getattr(model.config, dtype_key()) is None:
        setattr(model.config, dtype_key(), model.dtype)
    return model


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


def _get_current(
    client: Client, name: str, origin: str, request: Request, empty: Any, device: object, timeout: float | None
) -> object:
    made = False

    def make() -> object:
        nonlocal made
        made = True
        loaded = request.load()
        if extra := sorted({place.key for place in places_of(loaded)} - {place.key for place in places_of(empty)}):
            raise Unsupported(f"loading adds {extra[0]!r} to the model that the config describes; {OTHER_WAY}")
        return state_of(loaded, whole=request.quantization is not None)

    outdated = None
    while True:
        meta = MADE_META | {_ORIGIN: origin, _VERSIONS: json.dumps(request.versions()), _CONFIG: request.config_digest}
        value = client.get_or_put(name, make, meta, newer_than=outdated, device=device, timeout=timeout)
        if made:
            release_heap()
            return value
        if _ORIGIN not in value.meta:
            return value
        # A file that has gone is no change: what the daemon has is all that is left of it.
        if value.meta[_ORIGIN] == origin and request.versions().items() <= _published_versions(value.meta).items():
            return value
        outdated = value.revision


def _published_versions(meta: Mapping[str, str]) -> dict[str, str]:
    try:
        return dict(json.loads(meta[_VERSIONS]))
    except (KeyError, TypeError, ValueError):
        return {}


def _doubts(config_digest: str, weights: Weights) -> list[str]:
    if weights.bundle.meta.get(_CONFIG, config_digest) == config_digest:
        return []
    return [f"{weights} was loaded with another config than this model, which keeps its own; load the model again"]


class _PretrainedLoader(Loader):
    def __init__(self, name: str, client: Client, request: Request, model: Any) -> None:
        super().__init__(name, client)
        self._conversion = Conversion(name, request, model)

    def weights_of(self, value: object, module: Any, timeout: float | None) -> Weights:
        return self._conversion.fitted(self.client, Weights(self.name, value), module, timeout)

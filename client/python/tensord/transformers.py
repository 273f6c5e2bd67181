"""Hugging Face Transformers models whose weights live in the daemon."""

from __future__ import annotations

import copy
import functools
import hashlib
import json
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from transformers.utils.hub import cached_file

from tensord._attachment import Attachment, with_ordinary_tensors
from tensord._client import Client, connect
from tensord._errors import InvalidArgument, NotFound, Unsupported
from tensord._loading import Reading
from tensord._places import places_of
from tensord._pretrained_folder import require_one_save
from tensord._skeleton import build_and_load
from tensord._torch_memory import release_heap
from tensord._weights import MADE_META, Weights, device_of, state_of

if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping

    from tensord._skeleton import Watch

__all__ = ["from_pretrained"]

# The keyword arguments, by who takes them. Any other overrides the config or goes to the model's constructor.
_FOR_HUB = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_FOR_CODE = ("trust_remote_code", "code_revision")
_FOR_LAYERS = ("attn_implementation", "experts_implementation")
_FOR_CHOOSING_WEIGHTS = ("ignore_mismatched_sizes", "key_mapping", "use_safetensors", "variant")
_FOR_READING = ("disable_mmap", "low_cpu_mem_usage", "tqdm_class", "weights_only")
_SAME_WEIGHTS = ("output_attentions", "output_hidden_states", "return_dict", "use_cache")
_QUANTIZING = ("quantization_config", "load_in_4bit", "load_in_8bit", "gguf_file")
_UNSUPPORTED = (
    *("adapter_kwargs", "adapter_name", "state_dict", "output_loading_info"),
    *("device_mesh", "distributed_config", "tp_plan", "tp_size"),
    *("max_memory", "offload_buffers", "offload_folder", "offload_state_dict"),
    *("fusion_config", "kernel_config", "kernels_mode", "use_kernels"),
)
_SPREADING = ("auto", "balanced", "balanced_low_0", "sequential", "disk")
_OTHER_WAY = "load it in a build() for tensord.torch.load_module, or with transformers itself"

# The versions of transformers that scripts/test-transformers compares with, from the first up to but not the second.
_SUPPORTED = ((4, 46), (6, 0))
_ADAPTER_CONFIG = "adapter_config.json"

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

    `device`, or a `device_map` that names one device, is where the weights go.
    `name` defaults to one made of the source, the class, the GPU and the arguments that affect the weights.
    `tensord.torch.update` makes the model follow it.
    """
    if not _SUPPORTED[0] <= _version() < _SUPPORTED[1]:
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
    request = _Request(os.fspath(class_or_source), model_class, kwargs)
    client = connect() if client is None else client

    def attach(model: Any, watch: Watch) -> Attachment:
        origin = request.origin(model)
        chosen = origin + _suffix(client, place) if name is None else name
        weights = Weights(chosen, _get_current(client, chosen, origin, request, model, place, timeout))
        weights.require_on(place)
        reading = Reading(
            functools.partial(_spellings, model.base_model_prefix),
            doubts=functools.partial(_doubts, request.config_digest),
        )
        return Attachment(model, weights, reading, client, watch)

    with with_ordinary_tensors():
        model, attachment = build_and_load(request.build, attach)
        attachment.keep(model)
    if getattr(model.config, _dtype_key()) is None:
        setattr(model.config, _dtype_key(), model.dtype)
    return model


def _version() -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", transformers.__version__)[:2])


def _dtype_key() -> str:
    """The name of both the argument and the config's attribute."""
    return "dtype" if _version() >= (4, 56) else "torch_dtype"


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
    client: Client, name: str, origin: str, request: _Request, empty: Any, device: object, timeout: float | None
) -> object:
    made = False

    def make() -> object:
        nonlocal made
        made = True
        loaded = request.load()
        if extra := sorted({place.key for place in places_of(loaded)} - {place.key for place in places_of(empty)}):
            raise Unsupported(f"loading adds {extra[0]!r} to the model that the config describes; {_OTHER_WAY}")
        return state_of(loaded)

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


def _spellings(prefix: str, key: str) -> list[str]:
    """Checkpoints come with and without the base model's prefix, and old ones name a LayerNorm's parts otherwise."""
    keys = [key, key.removeprefix(f"{prefix}."), f"{prefix}.{key}"]
    old = [
        one.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta") for one in keys
    ]
    return keys + old


def _renew_buffers(model: Any) -> None:
    """As from_pretrained does: it computes those that are not persistent in float32, and not in the model's dtype."""
    for layer in model.modules():
        if layer._non_persistent_buffers_set:
            layer._is_hf_initialized = False
    model.initialize_weights()


def _take(arguments: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    taken = {key: arguments.pop(key, None) for key in keys}
    return {key: value for key, value in taken.items() if value is not None}


def _refuse_unsupported(arguments: dict[str, Any]) -> None:
    for key, value in _take(arguments, _QUANTIZING + _UNSUPPORTED).items():
        if value is not False:
            what = "quantized models cannot be shared" if key in _QUANTIZING else "a shared model cannot do that"
            raise Unsupported(f"{key} is not supported: {what}; leave it out, or load the model with transformers")


def _dtype_of(arguments: dict[str, Any]) -> torch.dtype | None:
    """None stands for that of the checkpoint."""
    default = "auto" if _version() >= (5, 0) else torch.get_default_dtype()
    given = next(iter(_take(arguments, ("dtype", "torch_dtype")).values()), default)
    dtype = getattr(torch, given, None) if isinstance(given, str) else given
    if given != "auto" and not isinstance(dtype, torch.dtype):
        raise InvalidArgument(f"dtype must be 'auto', a torch dtype or its name, not {given!r}")
    return dtype


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:12]


def _settings_in(config: Mapping[Any, Any]) -> dict[str, Any]:
    """Without what only says how the model was saved or is called."""
    ignored = (*_SAME_WEIGHTS, "architectures", "dtype", "torch_dtype", "transformers_version")
    return {
        str(key): _settings_in(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in ignored and not str(key).startswith("_")
    }


class _Request:
    """One call's source, class and arguments."""

    def __init__(self, source: str, model_class: Any, kwargs: Mapping[str, Any]) -> None:
        rest = dict(kwargs)
        _refuse_unsupported(rest)
        self._source = os.path.expanduser(source)
        self._is_local = os.path.isdir(self._source)
        if not self._is_local and (self._source.startswith(("/", ".")) or os.path.exists(self._source)):
            raise NotFound(f"{source!r} is not a folder; give the one that has the model's config.json, or a hub id")
        self._dtype = _dtype_of(rest)
        self._hub = _take(rest, _FOR_HUB)
        self._folder = Path(self._source, self._hub.get("subfolder", ""))
        self._code = _take(rest, _FOR_CODE)
        self._layers = _take(rest, _FOR_LAYERS)
        self._choosing = _take(rest, _FOR_CHOOSING_WEIGHTS)
        self._reading = _take(rest, _FOR_READING)
        self._generation_config = rest.pop("generation_config", None)
        self._given_config = rest.pop("config", None)
        self._overrides = rest
        self._branch = self._hub.get("revision", "main")
        if not self._is_local:
            # From here on every file comes from one commit.
            self._hub["revision"] = self._find_commit()
        else:
            self._require_no_adapter()
        self._config, self._for_constructor = self._read_config(getattr(model_class, "config_class", None))
        if getattr(self._config, "quantization_config", None):
            raise Unsupported(f"{source!r} is quantized, and such models cannot be shared; load it with transformers")
        self.config_digest = _digest(_settings_in(self._config.to_dict()))
        self._class = self._class_from_config() if model_class is None else model_class

    def origin(self, model: Any) -> str:
        """Tells apart the requests whose weights may differ."""
        arguments = {key: value for key, value in self._overrides.items() if key not in _SAME_WEIGHTS}
        arguments |= self._choosing
        if self._dtype not in (None, getattr(self._config, _dtype_key())):
            arguments["dtype"] = self._dtype
        if self._branch != "main" and not self._is_local:
            arguments["revision"] = self._branch
        if self._given_config is not None:
            arguments["config"] = self._config.to_json_string()
        where = os.path.abspath(self._source) if self._is_local else self._source
        where = os.path.join(where, self._hub.get("subfolder", "")).rstrip("/")
        return f"transformers:{where}:{type(model).__name__}" + (f":{_digest(arguments)}" if arguments else "")

    def versions(self) -> dict[str, str]:
        """What changes when the weights do, found without opening them."""
        if not self._is_local:
            return {"commit": self._hub["revision"]}
        folder = self._folder
        patterns = ("config.json", "*.safetensors", "pytorch_model*.bin", "*.index*.json")
        stats = {file.name: file.stat() for pattern in patterns for file in folder.glob(pattern) if file.exists()}
        return {file: f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ino}" for file, stat in stats.items()}

    def load(self) -> Any:
        """The model with private weights."""
        arguments = self._hub | self._code | self._layers | self._choosing | self._reading | self._overrides
        if self._given_config is not None:
            arguments["config"] = self._given_config
        if self._is_local and not getattr(self._config, "transformers_weights", None):
            require_one_save(self._folder, self._choosing.get("variant"), self._choosing.get("use_safetensors"))
        return self._class.from_pretrained(self._source, **{_dtype_key(): self._dtype or "auto"}, **arguments)

    def build(self) -> Any:
        """The model as load() gives it, except for the values of its weights."""
        config = copy.deepcopy(self._config)
        config.name_or_path = self._source
        dtype = self._dtype or getattr(config, _dtype_key())
        # Only recent versions of transformers do this when they build from a config.
        for part in (config, *(getattr(config, key) for key in getattr(config, "sub_configs", ()))):
            if part is not None:
                setattr(part, _dtype_key(), dtype)
        arguments = {_dtype_key(): dtype} | self._layers | self._for_constructor
        is_auto = not hasattr(self._class, "_from_config")
        if is_auto:
            model = self._class.from_config(config, **self._code, **arguments)
        else:
            model = self._class._from_config(config, **arguments)
        if _version() >= (5, 0):
            _renew_buffers(model)
        if model.can_generate():
            # An Auto class keeps the config's overrides from the generation config, and a model class does not.
            self._set_generation_config(model, self._for_constructor if is_auto else self._overrides)
        return model.eval()

    def _find_commit(self) -> str:
        try:
            config_file = cached_file(self._source, "config.json", **self._hub)
        except OSError:
            self._require_no_adapter()
            raise
        if config_file is None:
            self._require_no_adapter()
            raise Unsupported(f"{self._source!r} has no config.json; {_OTHER_WAY}")
        # The hub's cache keeps a commit's files in snapshots/COMMIT/.
        return Path(config_file).parents[len(Path(self._hub.get("subfolder", "")).parts)].name

    def _require_no_adapter(self) -> None:
        try:
            found = cached_file(self._source, _ADAPTER_CONFIG, **self._hub)
        except OSError:
            return
        if found is not None:
            raise Unsupported(
                f"{self._source!r} holds a PEFT adapter, such as LoRA ({_ADAPTER_CONFIG}), and adapters are not "
                "shared; load the base model from a folder of its own, and then call "
                "PeftModel.from_pretrained(base, adapter)"
            )

    def _read_config(self, config_class: Any) -> tuple[Any, dict[str, Any]]:
        """Returns it with the arguments that it had no use for."""
        if hasattr(self._given_config, "to_json_string"):
            return self._given_config, self._overrides
        where, arguments = self._given_config or self._source, self._hub | self._overrides
        if config_class is None:
            config_class, arguments = transformers.AutoConfig, arguments | self._code
        config, unused = config_class.from_pretrained(where, return_unused_kwargs=True, **arguments)
        return config, {key: value for key, value in unused.items() if key in self._overrides}

    def _class_from_config(self) -> Any:
        architecture = next(iter(self._config.architectures or ()), "")
        remote = getattr(self._config, "auto_map", {})
        auto_classes = [auto for auto, path in remote.items() if str(path).endswith(f".{architecture}")]
        for candidate in (architecture, *auto_classes):
            found = getattr(transformers, candidate, None)
            if hasattr(found, "_from_config") or hasattr(found, "from_config"):
                return found
        raise InvalidArgument(
            f"the config of {self._source!r} names no model class that transformers has; "
            f"give one, as in from_pretrained(AutoModel, {self._source!r})"
        )

    def _set_generation_config(self, model: Any, overrides: Mapping[str, Any]) -> None:
        if self._generation_config is not None:
            model.generation_config = copy.deepcopy(self._generation_config)
            return
        read = functools.partial(transformers.GenerationConfig.from_pretrained, self._source, **self._hub, **overrides)
        try:
            model.generation_config = read()
        except OSError:
            # Older models keep these settings in their config.
            model.generation_config = read(config_file_name="config.json", _from_model_config=True)

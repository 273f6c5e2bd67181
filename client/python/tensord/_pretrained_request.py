"""One call of from_pretrained: its arguments, and the model that they ask for, with or without weights."""

from __future__ import annotations

import copy
import functools
import hashlib
import importlib
import json
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from transformers.utils.hub import cached_file

from tensord._errors import InvalidArgument, NotFound, Unsupported
from tensord._pretrained_folder import require_one_save

if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping

# The keyword arguments, by who takes them. Any other overrides the config or goes to the model's constructor.
_FOR_HUB = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_FOR_CODE = ("trust_remote_code", "code_revision")
_FOR_LAYERS = ("attn_implementation", "experts_implementation")
_FOR_CHOOSING_WEIGHTS = ("ignore_mismatched_sizes", "key_mapping", "use_safetensors", "variant")
_FOR_READING = ("disable_mmap", "low_cpu_mem_usage", "tqdm_class", "weights_only")
_SAME_WEIGHTS = ("output_attentions", "output_hidden_states", "return_dict", "use_cache")
_QUANTIZING = ("load_in_4bit", "load_in_8bit", "gguf_file")
_UNSUPPORTED = (
    *("adapter_kwargs", "adapter_name", "state_dict", "output_loading_info"),
    *("device_mesh", "distributed_config", "tp_plan", "tp_size"),
    *("max_memory", "offload_buffers", "offload_folder", "offload_state_dict"),
    *("fusion_config", "kernel_config", "kernels_mode", "use_kernels"),
)
OTHER_WAY = "load it in a build() for tensord.torch.load_module, or with transformers itself"
_ONLY_TORCHAO = "quantized models are shared only with a TorchAoConfig, and with transformers 5"
_ADAPTER_CONFIG = "adapter_config.json"


def version() -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", transformers.__version__)[:2])


def dtype_key() -> str:
    """The name of both the argument and the config's attribute."""
    return "dtype" if version() >= (4, 56) else "torch_dtype"


def _renew_buffers(model: Any) -> None:
    """As from_pretrained does: it computes those that are not persistent in float32, and not in the model's dtype."""
    for layer in model.modules():
        if layer._non_persistent_buffers_set:
            layer._is_hf_initialized = False
    model.initialize_weights()


def _is_torchao(config: Any) -> bool:
    method = config.get("quant_method") if isinstance(config, dict) else getattr(config, "quant_method", None)
    return method == "torchao" and version() >= (5, 0)


def _mark_as_quantized(model: Any, config: Any) -> None:
    """As from_pretrained does. torchao changes no layer, so the rest comes with the weights."""
    quantizer = importlib.import_module("transformers.quantizers").AutoHfQuantizer.from_config(
        config, pre_quantized=False
    )
    quantizer.preprocess_model(model)
    model.hf_quantizer = quantizer
    quantizer.postprocess_model(model)
    if config.untie_embedding_weights and config.include_input_output_embeddings:
        model.config.get_text_config(decoder=True).tie_word_embeddings = False


def _take(arguments: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    taken = {key: arguments.pop(key, None) for key in keys}
    return {key: value for key, value in taken.items() if value is not None}


def _refuse_unsupported(arguments: dict[str, Any]) -> None:
    for key, value in _take(arguments, _QUANTIZING + _UNSUPPORTED).items():
        if value is not False:
            what = _ONLY_TORCHAO if key in _QUANTIZING else "a shared model cannot do that"
            raise Unsupported(f"{key} is not supported: {what}; leave it out, or load the model with transformers")


def _dtype_of(arguments: dict[str, Any]) -> torch.dtype | None:
    """None stands for that of the checkpoint."""
    default = "auto" if version() >= (5, 0) else torch.get_default_dtype()
    given = next(iter(_take(arguments, ("dtype", "torch_dtype")).values()), default)
    dtype = getattr(torch, given, None) if isinstance(given, str) else given
    if given != "auto" and not isinstance(dtype, torch.dtype):
        raise InvalidArgument(f"dtype must be 'auto', a torch dtype or its name, not {given!r}")
    return dtype


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:12]


def _settings_in(config: Mapping[Any, Any]) -> dict[str, Any]:
    """Without what only says how the model was saved or is called."""
    ignored = (*_SAME_WEIGHTS, "architectures", "dtype", "torch_dtype", "transformers_version")
    return {
        str(key): _settings_in(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in ignored and not str(key).startswith("_")
    }


class Request:
    """One call's source, class and arguments."""

    def __init__(self, source: str, model_class: Any, kwargs: Mapping[str, Any]) -> None:
        rest = dict(kwargs)
        _refuse_unsupported(rest)
        self._source = self._as_given = os.path.expanduser(source)
        self._is_local = os.path.isdir(self._source)
        if not self._is_local and (self._source.startswith(("/", ".")) or os.path.exists(self._source)):
            raise NotFound(f"{source!r} is not a folder; give the one that has the model's config.json, or a hub id")
        self.asks_for_dtype = any(rest.get(key) not in (None, "auto") for key in ("dtype", "torch_dtype"))
        if self._is_local:
            # The process may change its folder before the model is loaded again.
            self._source = str(Path(self._source).absolute())
        self._call = self._source, model_class, dict(kwargs)
        self._dtype = _dtype_of(rest)
        self._quantizing = _take(rest, ("quantization_config",))
        if self._quantizing and not _is_torchao(self._quantizing["quantization_config"]):
            raise Unsupported(
                f"this quantization_config is not supported: {_ONLY_TORCHAO}; leave it out, or load the model with "
                "transformers"
            )
        self._hub = _take(rest, _FOR_HUB)
        self._folder = Path(self._source, self._hub.get("subfolder", ""))
        self._code = _take(rest, _FOR_CODE)
        self._layers = _take(rest, _FOR_LAYERS)
        self._choosing = _take(rest, _FOR_CHOOSING_WEIGHTS)
        self.key_mapping = self._choosing.get("key_mapping")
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
        saved = getattr(self._config, "quantization_config", None)
        if saved and not _is_torchao(saved):
            raise Unsupported(f"{source!r} is quantized, and {_ONLY_TORCHAO}; load it with transformers")
        # As in transformers, a checkpoint that is quantized stays as it is.
        self.quantization: Any = saved or self._quantizing.get("quantization_config")
        if isinstance(self.quantization, dict):
            self.quantization = transformers.TorchAoConfig.from_dict(self.quantization)  # type: ignore[no-untyped-call]
        # None if only the weights can tell.
        self.dtype = self._dtype or getattr(self._config, dtype_key())
        self.config_digest = digest(_settings_in(self._config.to_dict()))
        self._class = self._class_from_config() if model_class is None else model_class

    def renewed(self) -> Request:
        """The same call made now, when the config or the hub's commit may be another."""
        return Request(*self._call)

    def origin(self, model: Any) -> str:
        """Tells apart the requests whose weights may differ."""
        arguments = {key: value for key, value in self._overrides.items() if key not in _SAME_WEIGHTS}
        arguments |= self._choosing
        if self._quantizing:
            arguments["quantization_config"] = self.quantization.to_dict()
        if self._dtype not in (None, getattr(self._config, dtype_key())):
            arguments["dtype"] = self._dtype
        if self._branch != "main" and not self._is_local:
            arguments["revision"] = self._branch
        if self._given_config is not None:
            arguments["config"] = self._config.to_json_string()
        where = os.path.abspath(self._source) if self._is_local else self._source
        where = os.path.join(where, self._hub.get("subfolder", "")).rstrip("/")
        return f"transformers:{where}:{type(model).__name__}" + (f":{digest(arguments)}" if arguments else "")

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
        arguments |= self._quantizing
        if self._given_config is not None:
            arguments["config"] = self._given_config
        if self._is_local and not getattr(self._config, "transformers_weights", None):
            require_one_save(self._folder, self._choosing.get("variant"), self._choosing.get("use_safetensors"))
        return self._class.from_pretrained(self._source, **{dtype_key(): self._dtype or "auto"}, **arguments)

    def conversion_settings(self) -> list[Any]:
        """All but the class that decides what `load_state` makes of a checkpoint."""
        quantization = None if self.quantization is None else self.quantization.to_dict()
        arguments = self._for_constructor, self.key_mapping
        return [transformers.__version__, self.config_digest, self.dtype, quantization, *arguments]

    def load_state(self, model_class: Any, state: dict[str, torch.Tensor]) -> tuple[Any, dict[str, Any]]:
        """The model with a checkpoint's tensors, and transformers' report of those that did not fit."""
        config = copy.deepcopy(self._config)
        arguments = {dtype_key(): self.dtype or "auto"} | self._layers | self._for_constructor
        if self.key_mapping is not None:
            arguments["key_mapping"] = self.key_mapping
        if self.quantization is not None:
            vars(config).pop("quantization_config", None)
            arguments["quantization_config"] = self.quantization
        options = {"output_loading_info": True, "ignore_mismatched_sizes": True}
        model, report = model_class.from_pretrained(None, config=config, state_dict=state, **options, **arguments)
        return model, report

    def build(self) -> Any:
        """The model as load() gives it, except for the values of its weights."""
        config = copy.deepcopy(self._config)
        config.name_or_path = self._as_given
        dtype = self.dtype
        # Only recent versions of transformers do this when they build from a config.
        for part in (config, *(getattr(config, key) for key in getattr(config, "sub_configs", ()))):
            if part is not None:
                setattr(part, dtype_key(), dtype)
        arguments = {dtype_key(): dtype} | self._layers | self._for_constructor
        is_auto = not hasattr(self._class, "_from_config")
        if is_auto:
            model = self._class.from_config(config, **self._code, **arguments)
        else:
            model = self._class._from_config(config, **arguments)
        if version() >= (5, 0):
            _renew_buffers(model)
        if model.can_generate():
            # An Auto class keeps the config's overrides from the generation config, and a model class does not.
            self._set_generation_config(model, self._for_constructor if is_auto else self._overrides)
        if self.quantization is not None:
            _mark_as_quantized(model, self.quantization)
        return model.eval()

    def _find_commit(self) -> str:
        try:
            config_file = cached_file(self._source, "config.json", **self._hub)
        except OSError:
            self._require_no_adapter()
            raise
        if config_file is None:
            self._require_no_adapter()
            raise Unsupported(f"{self._source!r} has no config.json; {OTHER_WAY}")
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

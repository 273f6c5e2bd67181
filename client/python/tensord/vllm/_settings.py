"""Which of vLLM's settings the connector can work with, and a hash of those that may bear on a block's bytes."""

from __future__ import annotations

import json
from typing import Any

import torch
import vllm
from vllm.config.utils import get_hash_factors
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import FullAttentionSpec, MLAAttentionSpec, UniformTypeKVCacheSpecs

from tensord._errors import Unsupported
from tensord.vllm._hashing import digest

# Every other field of the model's config counts, so that an oversight can only cause a miss.
_WHERE_FROM = {"model", "model_weights", "revision", "code_revision", "hf_config_path", "hf_token", "config_format"}
_BEFORE_THE_MODEL = {
    *("tokenizer", "tokenizer_mode", "tokenizer_revision", "skip_tokenizer_init", "served_model_name"),
    *("allowed_local_media_path", "allowed_media_domains", "io_processor_plugin", "renderer_num_workers"),
}
_AFTER_THE_MODEL = {
    *("seed", "generation_config", "override_generation_config", "logits_processors"),
    *("max_logprobs", "logprobs_mode", "return_sampling_mask"),
}
_HASHED_AS_RESOLVED = {"hf_config", "hf_text_config", "hf_overrides"}
# These guess tokens without a model, and so without a KV cache of their own.
_PLAIN_SPECULATION = ("ngram", "ngram_gpu", "suffix")


def layer_specs(kv_cache_config: Any) -> dict[str, Any]:
    specs: dict[str, Any] = {}
    for group in kv_cache_config.kv_cache_groups:
        spec = group.kv_cache_spec
        is_mixed = isinstance(spec, UniformTypeKVCacheSpecs)
        specs |= spec.kv_cache_specs if is_mixed else dict.fromkeys(group.layer_names, spec)
    return specs


def require_support(config: Any, kv_cache_config: Any) -> None:
    """A block must hold whole tokens, and depend on nothing that comes after them."""
    model, parallel, speculation = config.model_config, config.parallel_config, config.speculative_config
    specs = layer_specs(kv_cache_config).values()
    odd = sorted({type(spec).__name__ for spec in specs if type(spec) not in (FullAttentionSpec, MLAAttentionSpec)})
    refusals = {
        "a model that does not generate token by token": model.runner_type != "generate" or model.is_diffusion,
        f"a KV cache of the kind {', '.join(odd)}": odd,
        "a KV cache with several groups of layers, or with none": len(kv_cache_config.kv_cache_groups) != 1,
        "a KV cache of mixed precision": kv_cache_config.needs_kv_cache_zeroing,
        "a KV cache that compresses tokens": not odd and any(spec.tokens_per_state != 1 for spec in specs),
        "attention that is not causal": not odd and any(spec.non_causal for spec in specs),
        "context parallelism": parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1,
        "experts that move between workers": parallel.enable_eplb or parallel.enable_elastic_ep,
        "experts that are spread over engines": model.is_moe and parallel.data_parallel_size > 1,
        # Each rank then has a scheduler, and they must all decide alike.
        "the external launcher": parallel.distributed_executor_backend == "external_launcher"
        and parallel.world_size > 1,
        "speculative decoding with a draft model": speculation and speculation.method not in _PLAIN_SPECULATION,
        # The layers then take turns in a few buffers, so their parameters do not show their weights.
        "weights that are offloaded in groups": config.offload_config.prefetch.offload_group_size > 0,
        # What arrives cannot be checked against the request.
        "media that another engine encodes": config.ec_transfer_config is not None,
        # Those of loaded blocks are not known.
        "outputs for each token, such as its experts": config.aux_output_config.enabled,
    }
    for what, applies in refusals.items():
        if applies:
            raise Unsupported(f"TensordConnector does not work with {what}; run without one or the other")


def _without_paths(config: object) -> object:
    if not isinstance(config, dict):
        return config
    return {key: _without_paths(value) for key, value in config.items() if key not in ("_name_or_path", "_commit_hash")}


def _processor(device: torch.device) -> object:
    """Kernels round, and lay out a block, according to the processor."""
    if device.type == "cpu":
        return {feature: value for feature, value in torch.cpu.get_capabilities().items() if isinstance(value, bool)}
    return current_platform.get_device_name(device.index or 0)


def hash_settings(config: Any, kv_cache_config: Any, device: torch.device) -> bytes:
    model, parallel, compilation = config.model_config, config.parallel_config, config.compilation_config
    specs = layer_specs(kv_cache_config)
    layers = compilation.static_forward_context
    ignored = _WHERE_FROM | _BEFORE_THE_MODEL | _AFTER_THE_MODEL | _HASHED_AS_RESOLVED
    return digest(
        [vllm.__version__, str(torch.__version__), _processor(device), config.use_v2_model_runner],
        get_hash_factors(model, ignored),
        _without_paths(json.loads(model.hf_config.to_json_string(use_diff=False))),
        [part.compute_hash() for part in (config.cache_config, config.attention_config, config.kernel_config)],
        config.lora_config and config.lora_config.compute_hash(),
        [str(compilation.mode), compilation.backend, sorted(compilation.custom_ops)],
        compilation.pass_config.compute_hash(),
        [parallel.tensor_parallel_size, parallel.pipeline_parallel_size, parallel.enable_expert_parallel],
        {name: value for name, value in vllm.envs.compile_factors().items() if not name.startswith("VLLM_DP_")},
        repr(config.additional_config),
        kv_cache_config.kv_cache_layout,
        {name: [repr(spec), layers[name].get_attn_backend().get_name()] for name, spec in specs.items()},
    )

"""Hashes of the weights as they are in the engine's memory. Their files may have changed since, or never existed."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from tensord._errors import Unsupported
from tensord.vllm._hashing import digest

_MOST_THREADS = 8
_ROWS_AT_ONCE = 256
# Attention layers keep these beside their tensors, and some backends read only these.
_SCALES = ("_q_scale_float", "_k_scale_float", "_v_scale_float", "_prob_scale_float")


def hash_model(model: torch.nn.Module) -> bytes:
    """Of its parameters, its persistent buffers, and any code of its own. Raises Unsupported if it hides weights."""
    tensors: dict[str, torch.Tensor] = {}
    others: dict[str, object] = {}
    for path, module in model.named_modules():
        own = dict(_own_tensors(module))
        tensors |= {f"{path}.{name}": tensor for name, tensor in own.items()}
        others[path] = [vars(module).get(name) for name in _SCALES], _hash_hidden_weights(path, module, own)
    if any(tensor.is_cuda for tensor in tensors.values()):
        # Other threads have other streams.
        torch.accelerator.synchronize()
    with ThreadPoolExecutor(min(_MOST_THREADS, len(os.sched_getaffinity(0)))) as threads:
        hashes = dict(zip(tensors, threads.map(digest, tensors.values()), strict=True))
    kinds = {type(module) for module in model.modules()}
    return digest(hashes, others, sorted(map(_hash_code, kinds)))


def hash_adapter(adapter: Any) -> bytes:
    """Of one of vLLM's LoRAModels."""
    layers = [{name: vars(layer) for name, layer in kind.items()} for kind in (adapter.loras, adapter.modules_to_save)]
    return digest(adapter.rank, adapter.is_3d_lora_weight, layers)


def _own_tensors(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    for name, parameter in module.named_parameters(recurse=False):
        yield from _plain_tensors(name, parameter)
    for name, buffer in module.named_buffers(recurse=False):
        # The others are scratch space, or follow from the config.
        if name not in module._non_persistent_buffers_set:
            yield from _plain_tensors(name, buffer)


def _plain_tensors(name: str, tensor: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Some kinds of parameter keep their bytes in other tensors."""
    if hasattr(tensor, "partitions"):
        inner = tensor.partitions
    elif hasattr(tensor, "__tensor_flatten__"):
        inner = {key: getattr(tensor, key) for key in tensor.__tensor_flatten__()[0]}
    else:
        yield name, tensor.data
        return
    for key, part in inner.items():
        yield from _plain_tensors(f"{name}.{key}", part)


def _hash_hidden_weights(path: str, module: Any, own: dict[str, torch.Tensor]) -> bytes | None:
    """vLLM may hand a layer's weights to a kernel's library and drop them, as it does for every matrix on the CPU."""
    # A wrapper's property for its layer's method does not count.
    members = vars(module) | dict(module.named_children())
    method = {kind.__name__ for kind in type(members.get("quant_method")).__mro__}
    if "LinearMethodBase" in method and hasattr(module, "output_partition_sizes"):
        inputs = getattr(module, "input_size_per_partition", module.input_size)
        # Even quantized, a weight takes a bit.
        if any(8 * tensor.nbytes >= inputs * sum(module.output_partition_sizes) for tensor in own.values()):
            return None
        if "UnquantizedLinearMethod" in method and hasattr(module, "cpu_linear"):
            return _hash_by_multiplying(module, inputs)
    elif "FusedMoEMethodBase" not in method or not own or sum(t.ndim >= 3 and t.numel() > 0 for t in own.values()) >= 2:
        return None
    raise Unsupported(
        f"TensordConnector cannot read the weights of {path}, and so cannot tell this model from another; "
        "choose another quantization or kernel"
    )


def _hash_by_multiplying(module: Any, inputs: int) -> bytes:
    """The product with an identity matrix is the weights themselves."""
    pieces = []
    with torch.no_grad():
        for first in range(0, inputs, _ROWS_AT_ONCE):
            rows = torch.zeros(min(_ROWS_AT_ONCE, inputs - first), inputs, dtype=module.weight.dtype)
            rows.diagonal(first).fill_(1)
            pieces.append(digest(module.cpu_linear(rows, module.weight, None)))
    return digest(pieces)


def _hash_code(kind: type) -> bytes:
    """vLLM's and torch's code goes by their versions. Other code may have come with the model."""
    if kind.__module__.partition(".")[0] in ("vllm", "torch"):
        return digest(kind.__module__, kind.__qualname__)
    try:
        return digest(kind.__qualname__, Path(inspect.getfile(kind)).read_bytes())
    except (OSError, TypeError):
        return digest(kind.__module__, kind.__qualname__)

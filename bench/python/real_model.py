"""The model of the benchmarks that convert, switch and publish weights. Its checkpoint has bfloat16."""

from __future__ import annotations

import importlib
import os
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LABEL = "SmolLM2-135M"
PACKAGES = ("torch", "transformers", "torchao")


def arguments_for(conversion: str) -> dict[str, Any]:
    """Those of from_pretrained, for "int8" or a dtype."""
    if conversion != "int8":
        return {"dtype": conversion}
    from torchao.quantization import Int8WeightOnlyConfig
    from transformers import TorchAoConfig

    return {"quantization_config": TorchAoConfig(Int8WeightOnlyConfig())}


def checkpoint() -> str:
    """The path of its weights, beside its config."""
    from huggingface_hub import hf_hub_download

    hf_hub_download(MODEL, "config.json")
    return hf_hub_download(MODEL, "model.safetensors")


def private(folder: str, conversion: str) -> Any:
    """From a folder, so that no time goes into asking the hub."""
    import transformers

    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **arguments_for(conversion)).requires_grad_(False)


def shared(socket: str, folder: str, conversion: str, **options: Any) -> Any:
    os.environ["TENSORD_SOCKET"] = socket
    importlib.import_module("transformers").logging.disable_progress_bar()
    loader = importlib.import_module("tensord.transformers")
    return loader.from_pretrained(folder, **arguments_for(conversion), **options)


def output_of(model: Any) -> float:
    import torch

    with torch.no_grad():
        return float(model(torch.arange(2)[None]).logits.double().sum())

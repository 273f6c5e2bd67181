"""The model, its variants, and prompts whose continuation depends on all of them."""

import functools
import os
import random
import shutil
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WEIGHTS = "model.safetensors"


@functools.cache
def original():
    """TENSORD_TEST_MODEL names a folder with a copy, for a machine that has no network."""
    folder = os.environ.get("TENSORD_TEST_MODEL")
    return Path(folder or snapshot_download(MODEL, allow_patterns=["*.json", "merges.txt", WEIGHTS]))


def copy_model(folder):
    return Path(shutil.copytree(original(), folder))


def _replace_in_place(file, tensors):
    """Leaves the file's inode, size and time as they were."""
    before, new = file.stat(), file.with_suffix(".new")
    save_file(tensors, new, {"format": "pt"})
    assert new.stat().st_size == before.st_size
    shutil.copyfile(new, file)
    new.unlink()
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def retrain(folder):
    """Changes only matrices, which vLLM on the CPU keeps where torch cannot see them."""
    tensors = load_file(original() / WEIGHTS)
    for layer in range(4, 12):
        tensors[f"model.layers.{layer}.self_attn.v_proj.weight"] *= -1
    _replace_in_place(folder / WEIGHTS, tensors)


def write_adapter(folder, seed):
    folder.mkdir(exist_ok=True)
    config = '{"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["k_proj", "v_proj"], "bias": "none"}'
    (folder / "adapter_config.json").write_text(config)
    generator = torch.Generator().manual_seed(seed)
    tensors = {
        f"base_model.model.model.layers.{layer}.self_attn.{matrix}.lora_{half}.weight": (
            0.25 * torch.randn(shape, generator=generator)
        )
        for layer in range(0, 30, 3)
        for matrix in ("k_proj", "v_proj")
        for half, shape in (("A", (8, 576)), ("B", (192, 8)))
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    return str(folder)


@functools.cache
def _tokenizer():
    return Tokenizer.from_file(str(original() / "tokenizer.json"))


def encode(text):
    return _tokenizer().encode(text).ids


def prompt(seed, length):
    """Tokens that tell of a number first, and end by asking for it."""
    chance = random.Random(seed)
    things = ["door", "ship", "garden", "clock", "river", "tower", "horse", "lamp"]
    colours = ["red", "green", "old", "small", "quiet", "broken", "tall", "wet"]
    start = f"The secret number is {chance.randrange(10**9, 10**10)}."
    filler = "".join(
        f" The {chance.choice(colours)} {chance.choice(things)} is near the {chance.choice(things)}."
        for _ in range(length)
    )
    end = encode(".\nAs I said at the start, the secret number is")
    return encode(start + filler)[: length - len(end)] + end

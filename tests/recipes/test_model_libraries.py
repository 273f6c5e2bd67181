"""The code of docs/guides/model-libraries.md, against models from the hub."""

import warnings

# Imported once, before the workers are forked.
import diffusers
import numpy as np
import pytest
import sentence_transformers  # noqa: F401
import timm  # noqa: F401
import torch
import transformers
from model_support import bytes_of, in_daemon, in_processes
from support import Daemon, code_in, used_bytes

import tensord
import tensord.torch

EMBED, DIFFUSE, CLASSIFY = code_in("docs/guides/model-libraries.md", "python")

STABLE_DIFFUSION = """
import torch
from diffusers import AutoencoderKL, StableDiffusionPipeline, UNet2DConditionModel
from transformers import CLIPTextModel

from tensord.torch import load_module

classes = {"unet": UNet2DConditionModel, "vae": AutoencoderKL, "text_encoder": CLIPTextModel}
parts = {
    part: load_module(part, lambda: kind.from_pretrained("pipeline", subfolder=part)) for part, kind in classes.items()
}
pipeline = StableDiffusionPipeline.from_pretrained("pipeline", tokenizer=None, **parts)
prompt = pipeline.text_encoder(torch.arange(8)[None])[0]
options = dict(guidance_scale=1, num_inference_steps=2, generator=torch.manual_seed(0), output_type="np")
images = pipeline(prompt_embeds=prompt, **options).images
model = torch.nn.ModuleList([pipeline.unet, pipeline.vae, pipeline.text_encoder])
"""


@pytest.fixture
def client(monkeypatch):
    with Daemon() as daemon, tensord.connect(daemon.socket) as connected:
        monkeypatch.setenv("TENSORD_SOCKET", daemon.socket)
        yield connected


def check_sharing(client, code, module, result):
    """A worker that publishes and two that attach all give a private model's result, from one copy of the weights."""

    def shared(_):
        names = {}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            exec(code, names)
        assert [str(warning.message) for warning in caught if warning.filename == "<string>"] == []
        model = eval(module, names)
        assert in_daemon(*model.parameters())
        return np.asarray(names[result]), bytes_of(model)

    def private(_):
        tensord.torch.load_module = lambda name, build: build().requires_grad_(False)
        names = {}
        exec(code, names)
        return np.asarray(names[result])

    (expected,) = in_processes(1, private)
    assert expected.std() > 0
    assert client.names() == []
    for found, size in in_processes(1, shared) + in_processes(2, shared):
        np.testing.assert_array_equal(found, expected, strict=True)
        assert size <= used_bytes(client) < 1.05 * size


def test_sentence_transformers(client):
    check_sharing(client, EMBED, "model", "embeddings")


def test_sentence_transformers_in_another_dtype(client):
    check_sharing(client, EMBED.replace('"cpu"', '"cpu", model_kwargs={"dtype": "bfloat16"}'), "model", "embeddings")
    (name,) = client.names()
    assert {tensor.dtype for tensor in client.get(name).values()} <= {"bfloat16", "int64"}


def test_diffusers(client):
    check_sharing(client, DIFFUSE, "pipeline.unet", "images")


def test_timm(client):
    check_sharing(client, CLASSIFY, "model", "scores")


def test_the_parts_of_a_small_stable_diffusion_with_random_weights(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    text = transformers.CLIPTextConfig(
        vocab_size=100, hidden_size=32, intermediate_size=64, num_hidden_layers=2, bos_token_id=0, eos_token_id=2
    )
    diffusers.StableDiffusionPipeline(
        unet=diffusers.UNet2DConditionModel(
            sample_size=8,
            block_out_channels=(32, 64),
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
            cross_attention_dim=32,
        ),
        vae=diffusers.AutoencoderKL(),
        text_encoder=transformers.CLIPTextModel(text),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        tokenizer=None,
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained("pipeline")
    check_sharing(client, STABLE_DIFFUSION, "model", "images")

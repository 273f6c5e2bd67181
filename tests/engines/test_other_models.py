"""What SmolLM2 cannot show, with tiny models of random weights: images, several workers, and refusals."""

import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from engine import Engine, Failed, connector
from materials import WEIGHTS, original, prompt
from PIL import Image
from safetensors.torch import load_file, save_file
from setting import BLOCK, Pool

TEXT = {
    "vocab_size": 49152,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    # Large enough for the next token to depend on all before it.
    "initializer_range": 0.3,
}
VISION = {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
LIMITS = {"dtype": "float32", "block_size": BLOCK, "max_model_len": 512, "kv_cache_memory_bytes": 16 << 20}
IMAGE_TOKEN = "<file_sep>"


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    """An image takes 49 tokens, and so more than a block."""
    folder = tmp_path_factory.mktemp("llava")
    tokenizer = transformers.AutoTokenizer.from_pretrained(original())
    image_token = tokenizer.convert_tokens_to_ids(IMAGE_TOKEN)
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=56, patch_size=8, **VISION),
        text_config=transformers.LlamaConfig(**TEXT),
        image_token_index=image_token,
        image_seq_length=49,
    )
    torch.manual_seed(0)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    # vLLM expects the names of the published checkpoints.
    weights = {
        re.sub(r"^vision_tower\.(?!vision_model)", "vision_tower.vision_model.", name): tensor.clone()
        for name, tensor in load_file(folder / WEIGHTS).items()
    }
    save_file(weights, folder / WEIGHTS, {"format": "pt"})
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 56}, crop_size=56)
    options = {
        "image_token": IMAGE_TOKEN,
        "vision_feature_select_strategy": "default",
        "num_additional_image_tokens": 1,
    }
    transformers.LlavaProcessor(images, tokenizer, patch_size=8, **options).save_pretrained(folder)
    return folder, [*prompt(80, BLOCK + 8), image_token, *prompt(81, BLOCK + 12)]


def image(seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (56, 56, 3), "uint8")
    return {"multi_modal_data": {"image": Image.fromarray(pixels)}, "new_tokens": BLOCK + 4}


@pytest.fixture(scope="module")
def expected(llava, tmp_path_factory):
    folder, tokens = llava
    with Engine(tmp_path_factory.mktemp("logs") / "stock", folder, **LIMITS) as stock:
        answers = [stock.ask(tokens, **image(seed)).tokens for seed in (0, 1)]
    assert answers[0] != answers[1]
    return answers


@pytest.mark.parametrize(
    ("workers", "options"),
    [
        (1, {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}}),
        (2, {"tensor_parallel_size": 2}),
        (2, {"pipeline_parallel_size": 2}),
    ],
    ids=["speculation", "tensor_parallel", "pipeline_parallel"],
)
def test_images_go_by_their_contents(socket, llava, expected, tmp_path, workers, options):
    folder, tokens = llava
    with (
        Pool(socket) as pool,
        Engine(tmp_path / "log", folder, **LIMITS, **options, kv_transfer_config=connector(socket)) as engine,
    ):
        # An eager engine on the CPU has not warmed up, without which a pipeline's later stages lack their buffers.
        engine.call_workers("execute_dummy_batch")
        for seed, cached in ((0, 0), (1, BLOCK), (0, 4 * BLOCK), (1, 4 * BLOCK)):
            assert engine.ask(tokens, **image(seed))[:2] == (expected[seed], cached)
            engine.forget()
        assert len(pool.names()) == 9 * workers

        # The fifth block has generated tokens.
        longer = engine.ask(tokens + expected[0][:BLOCK], **image(0) | {"new_tokens": 4})
        assert longer[:2] == (expected[0][BLOCK:], 5 * BLOCK)
        engine.forget()

        # A block is of use only if every worker has its share.
        pool.client.remove_many(name for name in pool.names() if name.endswith(f"/{workers - 1}"))
        assert engine.ask(tokens, **image(0))[:2] == (expected[0], 0)


def _retrain_the_encoder(model):
    model.vision_tower.vision_model.embeddings.position_embedding.weight.data *= -50


def test_what_is_built_on_a_stale_image_is_not_saved(socket, llava, expected, tmp_path):
    """vLLM's own caches give such a request wrong tokens, which must not reach any other engine."""
    folder, tokens = llava
    one, other = (image(seed) | {"multi_modal_uuids": {"image": ["the same"]}} for seed in (0, 1))
    options = {"mm_processor_cache_gb": 0, "kv_transfer_config": connector(socket)}
    with Pool(socket) as pool, Engine(tmp_path / "log", folder, **LIMITS, **options) as engine:
        for forget_one_cache in (engine.forget, engine.forget_media):
            assert engine.ask(tokens, **one).tokens == expected[0]
            forget_one_cache()
            assert engine.ask(tokens, **other).tokens == expected[0]
            engine.forget()
            engine.forget_media()
        assert engine.ask(tokens, **other)[:2] == (expected[1], BLOCK)

        engine.call_workers("apply_model", fn=_retrain_the_encoder)
        engine.forget()
        names = pool.names()
        assert engine.ask(tokens, **other)[:2] == (expected[1], 0)
        assert pool.names() == names
        engine.forget()
        engine.forget_media()
        after = engine.ask(tokens, **other).tokens
        assert after != expected[1]
        engine.forget()
        assert engine.ask(tokens, **other)[:2] == (after, 4 * BLOCK)


def test_a_cache_that_is_not_understood_is_refused_at_start_up(socket, tmp_path):
    config = transformers.MistralConfig(sliding_window=64, **TEXT)
    transformers.MistralForCausalLM(config).save_pretrained(tmp_path / "model")
    for file in original().glob("tokenizer*"):
        shutil.copy(file, tmp_path / "model")
    with (
        Engine(tmp_path / "log", tmp_path / "model", **LIMITS, kv_transfer_config=connector(socket)) as engine,
        pytest.raises(Failed, match="TensordConnector does not work with a KV cache of the kind SlidingWindowSpec"),
    ):
        engine.wait_for_start()

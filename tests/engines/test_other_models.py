"""What SmolLM2 cannot show, with tiny models of random weights: images, several workers, and refusals."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from engine import Engine, Failed, connector
from materials import original, prompt
from PIL import Image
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

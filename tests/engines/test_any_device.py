"""vLLM's own choice of device, backend and blocks, with the asynchronous scheduler, which is its default on a GPU.

The model has random weights, so that this needs no network. It is the part `engines` of scripts/test-gpu.
"""

import random

import pytest
import torch
import transformers
from engine import Engine, connector
from setting import Pool

# A whole number of blocks on any device.
CACHED = 384
WORDS = 1000
OPTIONS = {
    "dtype": "bfloat16",
    "skip_tokenizer_init": True,
    "async_scheduling": True,
    "max_model_len": 1024,
    "max_num_seqs": 8,
    # For 2,048 tokens, so that blocks are soon used again.
    "kv_cache_memory_bytes": 4 << 20,
}


def prompt(seed):
    return random.Random(seed).choices(range(WORDS), k=CACHED + 5)


@pytest.fixture(scope="module")
def engines(tmp_path_factory, socket):
    folder = tmp_path_factory.mktemp("llama")
    config = transformers.LlamaConfig(
        vocab_size=WORDS,
        hidden_size=256,
        intermediate_size=256,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        # Large enough for the next token to depend on all before it.
        initializer_range=0.2,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "model")
    ours = OPTIONS | {"kv_transfer_config": connector(socket)}
    with (
        Engine(folder / "stock", folder / "model", **OPTIONS) as stock,
        Engine(folder / "first", folder / "model", **ours) as first,
        Engine(folder / "second", folder / "model", **ours) as second,
    ):
        for engine in (stock, first, second):
            engine.wait_for_start()
        yield stock, first, second


def test_a_hit_gives_the_tokens_of_a_hit_in_stock_vllm(socket, engines):
    """In bfloat16, those need not be the tokens of a miss."""
    stock, first, second = engines
    with Pool(socket):
        for seed in range(10):
            miss, hit = stock.ask(prompt(seed)), stock.ask(prompt(seed))
            assert (miss.cached, hit.cached) == (0, CACHED)
            assert first.ask(prompt(seed)) == miss
            assert second.ask(prompt(seed)) == hit


def test_generated_tokens_hit(socket, engines):
    stock, first, second = engines
    question = prompt(10)[: CACHED - 20]
    with Pool(socket):
        follow_up = question + stock.ask(question, new_tokens=25).tokens
        assert first.ask(question, new_tokens=25).tokens == follow_up[len(question) :]
        assert second.ask(follow_up)[:2] == (stock.ask(follow_up).tokens, CACHED)


def test_blocks_that_go_between_look_up_and_load_are_computed(socket, engines):
    _, first, second = engines
    with Pool(socket) as pool:
        miss = first.ask(prompt(11))
        with second.counting() as counts:
            second.add(prompt(11))
            second.step_until_looked_up()
            pool.client.remove_many(pool.names())
            assert second.finish()[0].tokens == miss.tokens
        assert counts["lost_blocks"] > 0


def _blocks(pool):
    return {name: pool.client.get(name).torch().view(torch.bfloat16).float() for name in pool.names()}


def test_what_is_saved_while_requests_are_aborted_and_preempted_is_right(socket, engines):
    _, first, second = engines
    prompts = [prompt(seed) for seed in range(20, 28)]
    with Pool(socket) as pool, first.counting() as counts:
        for steps, tokens in enumerate(prompts[:5], 1):
            first.add(tokens)
            first.step(steps)
            first.abort()
        for tokens in prompts:
            first.add(tokens, new_tokens=300)
        answers = first.finish()
        saved = _blocks(pool)
    assert counts["num_preemptions"] > 0

    with Pool(socket) as pool:
        for tokens, answer in zip(prompts, answers, strict=True):
            second.ask(tokens + answer.tokens, new_tokens=1)
        right = _blocks(pool)
    assert len(saved) > len(right) / 2
    # Rounding depends on the batch. Any other block would differ by more than its own length.
    assert max((block - right[name]).norm() / block.norm() for name, block in saved.items()) < 0.3

"""Blocks are never shared between requests that would compute them differently."""

import itertools
import shutil

import pytest
from engine import Engine, connector
from materials import WEIGHTS, original, prompt, retrain, write_adapter
from setting import BLOCK, BLOCK_BYTES, SMALL, Pool

TOKENS = prompt(30, 3 * BLOCK + 10)
ALL = 3 * BLOCK

_numbers = itertools.count(1)


def adapter(path, name=None):
    number = next(_numbers)
    return {"lora_name": name or f"adapter{number}", "lora_int_id": number, "lora_path": path}


def test_salts(pool, stock, first, second):
    expected = stock.ask(TOKENS).tokens
    for salt in ({}, {"cache_salt": "one"}, {"cache_salt": "two"}):
        assert first.ask(TOKENS, **salt)[:2] == (expected, 0)
        assert second.ask(TOKENS, **salt)[:2] == (expected, ALL)
    assert len(pool.names()) == 9


def test_adapters_go_by_their_contents(pool, stock, first, second, tmp_path):
    seen = [first.ask(TOKENS).tokens]
    for seed in (1, 2):
        here = adapter(write_adapter(tmp_path / f"here{seed}", seed))
        there = adapter(write_adapter(tmp_path / f"there{seed}", seed))
        expected = stock.ask(TOKENS, adapter=here).tokens
        assert expected not in seen
        seen.append(expected)
        assert first.ask(TOKENS, adapter=here)[:2] == (expected, 0)
        second.load_adapter(there)
        assert second.ask(TOKENS, adapter=there)[:2] == (expected, ALL)


def test_an_adapter_retrained_in_place(pool, stock, first, second, tmp_path):
    old = adapter(write_adapter(tmp_path, 3))
    before = first.ask(TOKENS, adapter=old).tokens
    write_adapter(tmp_path, 4)
    expected = stock.ask(TOKENS, adapter=old).tokens
    assert expected != before

    # One engine reads the new files, while the other goes on with what it has loaded.
    second.load_adapter(old)
    assert second.ask(TOKENS, adapter=old)[:2] == (expected, 0)
    first.forget()
    assert first.ask(TOKENS, adapter=old)[:2] == (before, ALL)

    first.forget()
    assert first.ask(TOKENS, adapter=old | {"load_inplace": True}).tokens == expected
    first.forget()
    assert first.ask(TOKENS, adapter=old)[:2] == (expected, ALL)


@pytest.fixture
def retrained(model, shared_engines):
    """Afterwards, the folder and the engines have the original weights again."""
    for engine in shared_engines:
        engine.wait_for_start()
    retrain(model)
    yield model
    shutil.copyfile(original() / WEIGHTS, model / WEIGHTS)
    for engine in shared_engines[:2]:
        engine.call_workers("reload_weights")


def test_two_models_in_one_folder_that_was_retrained_in_place(pool, stock, first, retrained, tmp_path):
    before = stock.ask(TOKENS).tokens
    assert first.ask(TOKENS)[:2] == (before, 0)
    stock.call_workers("reload_weights")
    stock.forget()
    after = stock.ask(TOKENS).tokens
    assert after != before

    with Engine(tmp_path / "log", retrained, **SMALL, kv_transfer_config=connector(pool.socket)) as new:
        assert new.ask(TOKENS)[:2] == (after, 0)
        for engine, expected in ((first, before), (new, after)):
            engine.forget()
            assert engine.ask(TOKENS)[:2] == (expected, ALL)
    assert len(pool.names()) == 6

    first.call_workers("reload_weights")
    first.forget()
    assert first.ask(TOKENS)[:2] == (after, ALL)


def test_blocks_of_mixed_weights_are_not_saved(pool, first, retrained):
    """vLLM keeps its running requests and its prefix cache through a reload, unless it is told otherwise."""
    first.ask(TOKENS)
    first.add(prompt(31, BLOCK + 25), new_tokens=BLOCK)
    first.step(4)
    first.call_workers("reload_weights")
    first.finish()
    assert len(pool.names()) == 4

    assert first.ask(TOKENS + prompt(32, 2 * BLOCK)).cached == ALL
    assert len(pool.names()) == 4
    first.forget()
    first.ask(TOKENS)
    assert len(pool.names()) == 7


def test_a_name_in_another_pool_is_not_accepted(socket, stock, first, second):
    with Pool(socket, settings='[pool.other]\ncapacity = "64MiB"') as pool:
        first.ask(TOKENS)
        for name in pool.names():
            pool.client.put(name, pool.client.zeros(BLOCK_BYTES, "uint8", pool="other"))
        with second.counting() as counts:
            assert second.ask(TOKENS).tokens == stock.ask(TOKENS).tokens
        assert (counts["lost_blocks"], counts["loaded_bytes"]) == (3, 0)

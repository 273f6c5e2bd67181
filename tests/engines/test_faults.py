"""Whatever happens to the pool, the daemon or another engine, requests get stock vLLM's tokens."""

import random

import pytest
from engine import Engine, connector
from materials import prompt
from setting import BLOCK, BLOCK_BYTES, SMALL, Pool
from support import eventually

TOKENS = prompt(50, 6 * BLOCK + 10)
ALL = 6 * BLOCK


@pytest.fixture(scope="module")
def expected(shared_engines):
    return shared_engines[0].ask(TOKENS).tokens


@pytest.mark.parametrize("kept", [0, 4])
def test_blocks_that_go_between_look_up_and_load_are_computed(pool, expected, first, second, kept):
    first.ask(TOKENS[: kept * BLOCK + 1], new_tokens=1)
    staying = pool.names()
    first.ask(TOKENS)
    with second.counting() as counts:
        second.add(TOKENS)
        second.step_until_looked_up()
        pool.client.remove_many(set(pool.names()) - set(staying))
        assert second.finish()[0].tokens == expected
    assert (counts["lost_blocks"], counts["loaded_bytes"]) == (6 - kept, kept * BLOCK_BYTES)
    first.forget()
    assert first.ask(TOKENS)[:2] == (expected, ALL)


def test_a_pool_that_evicts_all_the_time(socket, stock, first, second):
    prompts = [prompt(seed, 3 * BLOCK + seed % 20) for seed in range(51, 56)]
    wanted = [stock.ask(tokens, new_tokens=6).tokens for tokens in prompts]
    chance = random.Random(0)
    with Pool(socket, 8 * BLOCK_BYTES) as pool, first.counting() as ones, second.counting() as others:
        for _ in range(6):
            batches = {engine: chance.choices(range(len(prompts)), k=2) for engine in (first, second)}
            for engine, batch in batches.items():
                for index in batch:
                    engine.add(prompts[index], new_tokens=6)
            for _ in range(8):
                chance.choice([first, second]).step()
            for engine, batch in batches.items():
                assert [answer.tokens for answer in engine.finish()] == [wanted[index] for index in batch]
            first.forget()
        assert pool.figure("pool_evictions_total") > 8
    assert ones["loaded_bytes"] > 0
    assert others["loaded_bytes"] > 0


def test_a_prompts_first_blocks_are_evicted_last(socket, first, second):
    with Pool(socket, 8 * BLOCK_BYTES):
        first.ask(TOKENS)
        first.ask(prompt(56, 4 * BLOCK + 1))
        assert second.ask(TOKENS).cached == 4 * BLOCK


def test_a_pool_that_is_full(socket, expected, first):
    with Pool(socket, 8 * BLOCK_BYTES) as pool, pool.client.empty(8 * BLOCK_BYTES, "uint8"):
        with first.counting() as counts:
            assert first.ask(TOKENS).tokens == expected
        assert (counts["unsaved_blocks"], counts["saved_bytes"]) == (6, 0)


def test_blocks_on_a_disk_outlast_a_full_stop(socket, expected, first, second, tmp_path):
    disk = f'disk = "{tmp_path}/disk"\ndisk_capacity = "1GiB"'
    with Pool(socket, 8 * BLOCK_BYTES, disk) as pool:
        first.ask(TOKENS)
        pool.client.empty(8 * BLOCK_BYTES, "uint8", timeout=10).close()
        pool.stop()
    with Pool(socket, 8 * BLOCK_BYTES, disk) as pool:
        assert second.ask(TOKENS)[:2] == (expected, ALL)
        assert pool.figure("disk_reads_total") == 6


def test_the_daemon_is_killed_at_every_step(pool, expected, first, second):
    for engine, cached in ((first, 0), (second, ALL)):
        engine.add(TOKENS)
        for _ in range(4):
            engine.step()
            pool.restart()
        assert engine.finish()[0][:2] == (expected, cached)


def test_the_daemon_and_its_keeper_are_killed_in_mid_request(socket, expected, first, second):
    with Pool(socket) as pool:
        first.add(TOKENS)
        first.step(3)
        eventually(pool.names)
        second.add(TOKENS)
        second.step_until_looked_up()
        pool.kill()
    for engine in (first, second):
        assert engine.finish()[0].tokens == expected
    assert second.ask(TOKENS)[:2] == (expected, 0)

    with Pool(socket) as pool:
        # Its own prefix cache has the blocks, and fills the new pool.
        eventually(lambda: first.ask(TOKENS) and len(pool.names()) == 6)
        assert eventually(lambda: second.ask(TOKENS).cached) == ALL


def test_a_daemon_that_is_stopped_holds_up_no_request(pool, expected, first, second):
    first.ask(TOKENS)
    second.add(TOKENS)
    second.step_until_looked_up()
    with pool.stopped(), second.counting() as counts:
        assert second.finish()[0].tokens == expected
        assert second.ask(TOKENS)[:2] == (expected, 0)
    assert (counts["lost_blocks"], counts["loaded_bytes"]) == (6, 0)
    assert eventually(lambda: second.ask(TOKENS).cached) == ALL


def test_an_engine_is_killed_in_mid_request(pool, expected, model, second, tmp_path):
    with Engine(tmp_path / "log", model, **SMALL, kv_transfer_config=connector(pool.socket)) as victim:
        victim.add(TOKENS)
        victim.step(4)
        eventually(pool.names)
    answer = second.ask(TOKENS)
    assert answer.tokens == expected
    assert 0 < answer.cached < ALL
    eventually(lambda: pool.figure("pool_used_bytes") == 6 * BLOCK_BYTES)

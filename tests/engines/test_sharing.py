"""Engines use each other's blocks, and give the tokens that stock vLLM gives."""

from materials import prompt
from setting import BLOCK, BLOCK_BYTES


def test_a_miss_a_hit_and_a_partial_hit(pool, stock, first, second):
    whole = prompt(1, 5 * BLOCK + 9)
    expected = stock.ask(whole).tokens
    with first.counting() as counts:
        assert first.ask(whole)[:2] == (expected, 0)
    assert (counts["hit_blocks"], counts["missed_blocks"], counts["saved_bytes"]) == (0, 5, 5 * BLOCK_BYTES)
    assert (len(pool.names()), pool.figure("pool_used_bytes")) == (5, 5 * BLOCK_BYTES)

    with second.counting() as counts:
        assert second.ask(whole)[:2] == (expected, 5 * BLOCK)
    assert (counts["hit_blocks"], counts["missed_blocks"], counts["loaded_bytes"]) == (5, 0, 5 * BLOCK_BYTES)
    assert (counts["external_prefix_cache_hits"], counts["saved_bytes"]) == (5 * BLOCK, 0)

    branch = whole[: 2 * BLOCK + 20] + prompt(2, 4 * BLOCK)[40:]
    assert second.ask(branch)[:2] == (stock.ask(branch).tokens, 2 * BLOCK)
    # The first two are in its own prefix cache, and the rest in the pool.
    with first.counting() as counts:
        assert first.ask(branch)[:2] == (stock.ask(branch).tokens, 5 * BLOCK)
    assert counts["hit_blocks"] == 3


def test_these_tests_would_notice_a_wrong_block(pool, stock, first, second):
    question, decoy = prompt(3, 2 * BLOCK + 20), prompt(4, 2 * BLOCK + 20)
    first.ask(question[: BLOCK + 1], new_tokens=1)
    (name,) = pool.names()
    first.ask(decoy[: BLOCK + 1], new_tokens=1)
    (other,) = set(pool.names()) - {name}
    pool.client.put(name, pool.client.get(other).clone())
    assert second.ask(question).tokens != stock.ask(question).tokens


def test_a_prompt_of_whole_blocks_and_one_shorter_than_a_block(pool, stock, first, second):
    for tokens, cached in ((prompt(5, 3 * BLOCK), 2 * BLOCK), (prompt(6, BLOCK - 1), 0)):
        expected = stock.ask(tokens).tokens
        assert first.ask(tokens).tokens == expected
        assert second.ask(tokens)[:2] == (expected, cached)


def test_the_next_turn_of_a_chat_hits_the_generated_tokens(pool, stock, first, second):
    question = prompt(7, BLOCK + 20)
    # The last token that was generated has no keys and values, so the third block is one short.
    answer = first.ask(question, new_tokens=3 * BLOCK - len(question)).tokens
    assert len(pool.names()) == 2
    follow_up = question + answer + prompt(8, BLOCK)
    assert second.ask(follow_up)[:2] == (stock.ask(follow_up).tokens, 2 * BLOCK)


def test_one_engine_prefills_for_another(pool, stock, first, second):
    tokens = prompt(9, 4 * BLOCK + 3)
    prefilled = second.ask(tokens, new_tokens=1, transfer={"do_remote_decode": True})
    assert first.ask(tokens, transfer=prefilled.transfer)[:2] == (stock.ask(tokens).tokens, 4 * BLOCK)

    # The engine that decodes is asked before the blocks are there, and waits for them.
    tokens = prompt(10, 4 * BLOCK + 3)
    first.add(tokens, transfer=prefilled.transfer)
    first.step(10)
    second.ask(tokens, new_tokens=1)
    assert first.finish()[0][:2] == (stock.ask(tokens).tokens, 4 * BLOCK)


def test_preempted_requests_resume_from_the_pool(pool, stock, first, second):
    prompts = [prompt(seed, 4 * BLOCK + 25) for seed in range(11, 15)]
    for engine in (stock, first):
        for tokens in prompts:
            engine.add(tokens, new_tokens=50)
    expected = [answer.tokens for answer in stock.finish()]
    with first.counting() as counts:
        assert [answer.tokens for answer in first.finish()] == expected
    assert counts["num_preemptions"] > 0
    assert counts["hit_blocks"] > 0

    # What was saved under that pressure is right too.
    for tokens, answer in zip(prompts, expected, strict=True):
        second.add(tokens + answer[:40], new_tokens=10)
    answers = second.finish()
    assert [answer.tokens for answer in answers] == [answer[40:] for answer in expected]
    assert all(answer.cached >= 4 * BLOCK for answer in answers)


def test_requests_that_share_a_prefix_in_one_batch(pool, stock, first, second):
    start = prompt(15, 3 * BLOCK)[: 2 * BLOCK]
    prompts = [start + prompt(seed, 2 * BLOCK)[20:] for seed in (16, 17, 18)]
    expected = [stock.ask(tokens).tokens for tokens in prompts]
    for engine in (first, second):
        for tokens in prompts:
            engine.add(tokens)
        answers = engine.finish()
        assert [answer.tokens for answer in answers] == expected
    assert [answer.cached for answer in answers] == [3 * BLOCK] * 3


def test_a_request_may_be_aborted_at_any_step(pool, stock, first, second):
    tokens = prompt(19, 6 * BLOCK + 5)
    expected = stock.ask(tokens).tokens
    # At first it is computing and saving when it is aborted, and later looking up and loading.
    for steps in [*range(1, 7), *range(1, 5)]:
        first.add(tokens)
        first.step(steps)
        first.abort()
        first.finish()
        first.forget()
    assert first.ask(tokens)[:2] == (expected, 6 * BLOCK)
    assert second.ask(tokens)[:2] == (expected, 6 * BLOCK)

"""examples/python/replicas.py, as docs/guides/serving.md runs it."""

import contextlib
import json
import re
import subprocess
import sys
import urllib.error
import urllib.parse
import urllib.request

import pytest
from model_support import DISTILGPT2, require_distilgpt2
from support import PATIENCE, ROOT, eventually, used_bytes
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPTS = ["Shared memory is", "A", "The fox jumped over the fence, and", "Tensors", "Zürich lies", "In 1999 we"]
TOKENS = 24


@pytest.fixture
def start(client, tmp_path):
    require_distilgpt2()
    with contextlib.ExitStack() as stack:
        log = stack.enter_context((tmp_path / "log").open("a"))

        def started(*arguments):
            command = [sys.executable, ROOT / "examples/python/replicas.py", *arguments]
            process = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(process.kill)
            return process

        yield started


def plain_answers():
    tokenizer, model = AutoTokenizer.from_pretrained(DISTILGPT2), AutoModelForCausalLM.from_pretrained(DISTILGPT2)
    for prompt in PROMPTS:
        inputs = tokenizer(prompt, return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False, eos_token_id=None)
        yield tokenizer.decode(output[0, inputs.input_ids.shape[1] :], clean_up_tokenization_spaces=False)


def test_answers_are_whole_and_right_when_a_replica_is_killed_under_load(client, start, tmp_path):
    def members():
        return [end for channel in client.channels() for end in channel["receivers"]]

    def ask(prompt, tokens=TOKENS):
        query = urllib.parse.urlencode({"prompt": prompt, "tokens": tokens})
        return opener.open(f"http://127.0.0.1:{port}/generate?{query}", timeout=PATIENCE)

    log, opener = tmp_path / "log", urllib.request.build_opener(urllib.request.ProxyHandler({}))
    processes = [start("replica"), start("replica"), start("replica"), start("front", "0")]
    expected = list(plain_answers())
    eventually(lambda: len(members()) == 3 or any(process.poll() for process in processes), 5 * PATIENCE)
    assert len(members()) == 3, log.read_text()
    port = eventually(lambda: re.search(r"running on http://127.0.0.1:(\d+)", log.read_text()))[1]
    weights = client.info(client.names()[0])["nbytes"]

    # A response opens with its first token, so the last one's replica is in the middle of its answer.
    responses = [ask(prompt) for prompt in PROMPTS]
    busiest = max(members(), key=lambda end: end["kept"])["pid"]
    next(process for process in processes if process.pid == busiest).kill()
    assert [response.read().decode() for response in responses] == expected
    assert "resuming after" in log.read_text()

    with pytest.raises(urllib.error.HTTPError) as refusal:
        ask("A", 600)
    assert (refusal.value.code, "512 tokens" in json.load(refusal.value)["detail"]) == (422, True)
    ask("A", 500).close()
    assert ask(PROMPTS[0]).read().decode() == expected[0]

    for process in processes:
        process.kill()
    eventually(lambda: not client.channels() and used_bytes(client) < 1.01 * weights)

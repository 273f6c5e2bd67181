"""The examples of docs/guides/vllm.md, in bfloat16 and with vLLM's usual processes."""

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from engine import ENVIRONMENT, START_SECONDS, Engine
from materials import MODEL, encode, original, prompt
from setting import Pool
from support import PATIENCE, code_in, eventually

GUIDE = "docs/guides/vllm.md"
# Only what it takes to fit a small machine.
LIMITS = {"max_model_len": 1024, "kv_cache_memory_bytes": 128 << 20, "gpu_memory_utilization": 0.1}
BLOCK = 128
BLOCK_BYTES = 30 * 3 * 64 * 2 * BLOCK * 2


class Server:
    def __init__(self, environment, folder):
        (command,) = code_in(GUIDE, "sh")
        program, *arguments = shlex.split(command.replace("\\\n", "").replace(MODEL, str(original())))
        arguments += [f"--{key.replace('_', '-')}={value}" for key, value in LIMITS.items()]
        arguments += ["--enforce-eager", "--enable-prompt-tokens-details", f"--uds={folder}/http"]
        self._log = folder / "server.log"
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [Path(sys.executable).with_name(program), *arguments],
                stdout=log,
                stderr=log,
                env=environment,
                start_new_session=True,
            )
        transport = httpx.HTTPTransport(uds=f"{folder}/http")
        self.http = httpx.Client(transport=transport, base_url="http://localhost", timeout=PATIENCE)

    def wait_for_start(self):
        eventually(lambda: "startup complete" in self._log.read_text() or self._process.poll(), START_SECONDS)
        assert self._process.poll() is None, self._log.read_text()

    def request(self, tokens, **fields):
        greedy = {"temperature": 0, "ignore_eos": True, "max_tokens": 12, "return_token_ids": True}
        return {"method": "POST", "url": "/v1/completions", "json": {"prompt": tokens} | greedy | fields}

    def ask(self, tokens, **fields):
        answer = self.http.request(**self.request(tokens, **fields)).raise_for_status().json()
        return answer["choices"][0]["token_ids"], answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    def counter(self, name):
        return float(re.search(rf"^vllm:{name}{{.*}} (.*)", self.http.get("/metrics").text, re.MULTILINE)[1])

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


@pytest.fixture
def stock(tmp_path):
    with Engine(tmp_path / "stock.log", original(), **LIMITS) as engine:
        yield engine


def run_the_guides_program(environment, folder):
    (program,) = code_in(GUIDE, "python")
    program = program.replace(f'"{MODEL}"', f'"{original()}", enforce_eager=True, **{LIMITS}')
    (folder / "program.py").write_text(program)
    command = [sys.executable, folder / "program.py"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=START_SECONDS)
    assert result.returncode == 0, result.stdout + result.stderr
    return int(re.search(r"^\d+$", result.stdout, re.MULTILINE)[0])


def test_a_server_uses_the_blocks_of_a_program_that_has_ended(socket, stock, tmp_path):
    environment = os.environ | ENVIRONMENT | {"TENSORD_SOCKET": socket}
    with Pool(socket) as pool, contextlib.ExitStack() as stack:
        server = Server(environment, tmp_path)
        stack.callback(server.kill)
        assert run_the_guides_program(environment, tmp_path) == 0
        server.wait_for_start()
        pool.restart()

        story = encode("Once upon a time, there was a fox. " * 40)
        assert server.ask(story) == (stock.ask(story).tokens, 3 * BLOCK)
        question = prompt(70, 2 * BLOCK + 20)
        assert server.ask(question) == (stock.ask(question).tokens, 0)
        eventually(lambda: server.counter("tensord_saved_bytes_total") == 2 * BLOCK_BYTES)
        assert server.counter("tensord_loaded_bytes_total") == 3 * BLOCK_BYTES
        assert server.counter("tensord_hit_blocks_total") == 3
        assert server.counter("tensord_missed_blocks_total") == 2
        assert server.counter("external_prefix_cache_hits_total") == 3 * BLOCK

        prefill = server.request(question, max_tokens=1, kv_transfer_params={"do_remote_decode": True})
        assert server.http.request(**prefill).json()["kv_transfer_params"] == {"tensord_blocks": 2}

        # A client goes away in mid-request, then the daemon is killed in one, and at last the server is.
        with server.http.stream(**server.request(prompt(71, BLOCK + 5), stream=True, max_tokens=800)) as answer:
            next(answer.iter_lines())
        eventually(lambda: server.counter("num_requests_running") == 0)
        question = prompt(72, 2 * BLOCK - 10)
        with server.http.stream(**server.request(question, stream=True, max_tokens=20)) as answer:
            lines = answer.iter_lines()
            events = [next(lines)]
            pool.restart()
            events += lines
        pieces = [json.loads(event[5:])["choices"][0]["token_ids"] for event in events if event.startswith("data: {")]
        assert [token for piece in pieces for token in piece] == stock.ask(question, new_tokens=20).tokens
        eventually(lambda: len(pool.names()) == 8)
        with server.http.stream(**server.request(prompt(73, 6 * BLOCK), stream=True, max_tokens=200)) as answer:
            next(answer.iter_lines())
            server.kill()
        eventually(lambda: pool.figure("pool_used_bytes") == len(pool.names()) * BLOCK_BYTES)

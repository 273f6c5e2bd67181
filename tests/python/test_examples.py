"""The programs in examples/python, run as their docstrings say."""

import contextlib
import http.client
import json
import socket
import subprocess
import sys
import urllib.parse

import pytest
import torch
from model_support import DISTILGPT2, bytes_of, require_distilgpt2
from support import PATIENCE, ROOT, eventually, used_bytes
from transformers import AutoModelForCausalLM, AutoTokenizer

EXAMPLES = ROOT / "examples" / "python"
PROMPT = "Shared memory is"
WORKERS = 4


@pytest.fixture(scope="module")
def plain():
    """What the server should answer, and the size of the model."""
    require_distilgpt2()
    tokenizer, model = AutoTokenizer.from_pretrained(DISTILGPT2), AutoModelForCausalLM.from_pretrained(DISTILGPT2)
    inputs = tokenizer(PROMPT, return_tensors="pt")
    with torch.no_grad():
        logits = model(**inputs).logits[0, -1].tolist()
    text = tokenizer.decode(model.generate(**inputs, max_new_tokens=4, do_sample=False)[0])
    return logits, text, bytes_of(model)


@contextlib.contextmanager
def gunicorn(options, log):
    """Yields the port on which the example serves, once all its workers are up."""
    with socket.create_server(("127.0.0.1", 0)) as listener, log.open("w") as output:
        command = [sys.executable, "-m", "gunicorn", "server:app", "--workers", str(WORKERS), *options]
        command += ["--worker-class", "uvicorn.workers.UvicornWorker", "--timeout", "300"]
        command += ["--bind", f"fd://{listener.fileno()}"]
        server = subprocess.Popen(command, cwd=EXAMPLES, stdout=output, stderr=output, pass_fds=[listener.fileno()])
        try:
            started = "Application startup complete"
            eventually(lambda: log.read_text().count(started) == WORKERS or server.poll() is not None, 5 * PATIENCE)
            assert server.poll() is None, log.read_text()
            yield listener.getsockname()[1]
        finally:
            server.terminate()
            server.wait(PATIENCE)


def get(port, path, **query):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as connection:
        connection.request("GET", f"{path}?{urllib.parse.urlencode(query)}")
        response = connection.getresponse()
        return response.status, json.load(response)


@pytest.mark.parametrize("options", [[], ["--preload"]], ids=["plain", "preload"])
def test_the_servers_workers_share_one_model_that_gives_the_plain_logits(client, plain, options, tmp_path, monkeypatch):
    logits, text, model_bytes = plain
    # gunicorn keeps a control socket in one of these.
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    with gunicorn(options, tmp_path / "log") as port:
        for _ in range(WORKERS):
            assert get(port, "/logits", prompt=PROMPT)[1]["logits"] == logits
        assert get(port, "/generate", prompt=PROMPT, tokens=4)[1]["text"] == text
        assert get(port, "/generate", prompt="")[0] == 422
        (name,) = client.names()
        assert len({holder["pid"] for holder in client.clients(holding=name)}) == WORKERS + len(options)
        assert model_bytes <= used_bytes(client) < 1.05 * model_bytes


def test_onnx_runtime_reads_and_writes_pool_tensors(client):
    result = subprocess.run(
        [sys.executable, EXAMPLES / "onnx_io_binding.py"], capture_output=True, text=True, timeout=PATIENCE
    )
    assert result.stdout == "scores of shape (256, 10) in shm match NumPy's\n", result.stderr
    # The batch and the scores, and no copy of either.
    (pool,) = client.pools()
    assert pool["hits"] + pool["misses"] == 2
    eventually(lambda: used_bytes(client) == 0)

"""A release's workers and today's share models, whichever of them has loaded or published the weights."""

import os
import sys

import pytest
import torch
import transformers
from peer import Peer
from peers.models import Net, digest, load
from safetensors.torch import save_file
from versions import PEERS, Program

import tensord
from tensord.torch import attach, detach, info, publish, update

pytestmark = [
    pytest.mark.parametrize("kind", ["build", "file", "from_pretrained"]),
    pytest.mark.filterwarnings("error::UserWarning"),
]

LLAMA = {
    "vocab_size": 300,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


@pytest.fixture(scope="module")
def old(release):
    """One process for all tests, since it takes seconds to import torch. Only today's environment has that."""
    environment = {**os.environ, "PYTHONPATH": release.package.parent}
    program = Program(f"{release.name} worker", [sys.executable, PEERS / "models.py"], environment, release.extension())
    with Peer(program, "") as peer:
        assert peer.ask("package") == [str(release.package)]
        yield peer


@pytest.fixture
def client(service):
    with tensord.connect(service.socket) as connected:
        yield connected


def trained(kind, seed):
    if kind != "from_pretrained":
        return Net(seed)
    torch.manual_seed(seed)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA, tie_word_embeddings=True)).eval()


def saved(kind, seed, folder):
    """The digest of what a loader gives that starts now."""
    model = trained(kind, seed)
    if kind == "from_pretrained":
        model.save_pretrained(folder)
    elif kind == "file":
        save_file({key: tensor.clone() for key, tensor in model.state_dict().items()}, folder / "model.safetensors")
    return digest(model)


def test_an_old_worker_follows_what_todays_loaders_and_trainers_publish(service, client, old, kind, tmp_path):
    expected = saved(kind, 1, tmp_path)
    name, first = (about := info(load(client, kind, tmp_path, seed=1))).name, about.revision
    assert old.ask("load", service.socket, kind, tmp_path, 0) == [expected]
    assert (client.names(), client.info(name)["revision"]) == ([name], first)

    client.remove(name)
    expected = saved(kind, 2, tmp_path)
    revision = info(load(client, kind, tmp_path, seed=2)).revision
    assert old.ask("update") == [str(revision), expected]

    revision = publish(name, model := trained(kind, 3), meta={"step": "3"}, client=client)
    assert old.ask("update") == [str(revision), digest(model)]


def test_todays_worker_attaches_to_what_an_old_loader_published(service, client, old, kind, tmp_path):
    expected = saved(kind, 1, tmp_path)
    assert old.ask("load", service.socket, kind, tmp_path, 1) == [expected]
    (record,) = client.list()
    model = load(client, kind, tmp_path)
    assert (info(model).name, info(model).revision, digest(model)) == (record["name"], record["revision"], expected)
    assert not set(info(model).private_keys) & set(model.state_dict())
    detach(model)
    assert (attach(model), digest(model)) == (record["revision"], expected)

    client.remove(record["name"])
    expected = saved(kind, 2, tmp_path)
    assert old.ask("load", service.socket, kind, tmp_path, 2) == [expected]
    assert (update(model), digest(model)) == (client.info(record["name"])["revision"], expected)

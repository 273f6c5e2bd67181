"""tensord.torch.detach and attach, and the loaders' ttl, evictable and persist."""

import copy
import errno
import gc
import pickle
import random
import subprocess
import threading
import weakref

import peft
import pytest
import torch
from model_support import Tally, after_the_next_get, in_daemon, in_processes
from support import PATIENCE, PROGRAMS, Daemon, eventually, used_bytes
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

import tensord
from tensord import _pages
from tensord.torch import attach, detach, info, load_module, publish, update
from tensord.transformers import from_pretrained

pytestmark = pytest.mark.filterwarnings(
    "error:.*(stays in memory|was set after|had been changed|stay private|another config)"
)

INPUT = torch.linspace(-1, 1, 2 * 700).view(2, 700)
TOKENS = torch.arange(3, 15)[None]


class Net(nn.Module):
    """Just under 2 MiB."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.norm, self.last = nn.Linear(700, 700), nn.BatchNorm1d(700), nn.Linear(700, 700)
        self.last.weight = self.first.weight
        self.register_buffer("ramp", torch.linspace(1, 2, 700), persistent=False)
        self.eval().requires_grad_(False)

    def forward(self, x):
        return self.last(self.norm(self.first(x * self.ramp)))


def runs_as(module, other):
    return torch.equal(module(INPUT), other(INPUT))


def is_held(client, name="net"):
    with tensord.connect() as other:
        return bool(other.clients(name))


def test_a_detached_module_holds_nothing_and_refuses_to_run(client):
    net = load_module("net", Net)
    weight, revision = net.first.weight, info(net).revision
    for _ in range(2):
        detach(net)
        detach(net)
        assert not is_held(client)
        assert (info(net).revision, info(net).shared_bytes, info(net).private_bytes) == (None, 0, 700 * 4 + 8)
        others = [lambda _: net.norm.state_dict(), lambda _: update(net), lambda _: copy.deepcopy(net)]
        for use in (net, net.forward, net.first, *others):
            with pytest.raises(tensord.InvalidArgument, match=r"detached from 'net'.*attach"):
                use(INPUT)
        assert attach(net) == attach(net) == revision
        assert runs_as(net, Net())
        assert net.first.weight is net.last.weight is weight
        assert in_daemon(weight, net.ramp)
        assert info(net).private_keys == []
    publish("net", Net(1))
    assert update(net)
    assert runs_as(pickle.loads(pickle.dumps(net)), Net(1))


def test_attach_takes_the_newest_revision_or_stays_detached(client):
    net = load_module("net", Net)
    detach(net)
    client.put("net", {"first.bias": torch.zeros(700)})
    for _ in range(2):
        with pytest.raises(tensord.InvalidArgument, match=r"lacks 'first\.weight'"):
            attach(net)
        with pytest.raises(tensord.InvalidArgument, match="detached"):
            net(INPUT)
        assert not is_held(client)
    revision = publish("net", Net(1), meta={"step": "1"})
    assert (attach(net), info(net).meta) == (revision, {"step": "1"})
    assert runs_as(net, Net(1))
    assert net.first.weight is net.last.weight
    assert publish("net", Net(2)) == attach(net)
    assert runs_as(net, Net(2))


def test_what_this_process_has_changed_outlasts_a_detachment(client):
    def change(net):
        net.first.weight.data[0, 0] += 1
        net.norm.train()(INPUT)
        net.last.bias = nn.Parameter(net.first.bias.data.flip(0), requires_grad=False)
        net.first.bias = nn.Parameter(net.first.bias.data[1:2].expand(700), requires_grad=False)
        return net.eval()

    net = change(load_module("net", Net))
    detach(net)
    assert not is_held(client)
    attach(net)
    assert runs_as(net, change(Net()))
    detach(net)
    publish("net", Net(1))
    attach(net)
    assert runs_as(net, Net(1))


def test_a_newer_revision_warns_of_the_change_that_it_overwrites(client):
    net = load_module("net", Net)
    net.first.weight.data[350] += 1
    detach(net)
    publish("net", Net(1))
    with pytest.warns(UserWarning, match="weight' had been changed"):
        attach(net)


def test_a_tensor_that_no_revision_fills_is_never_left_without_values(client):
    net = load_module("net", Net)
    net.alias = nn.Parameter(net.first.bias.data)
    detach(net)
    publish("net", Net(1))
    with pytest.raises(tensord.InvalidArgument, match=r"no values to tensors that were made of 'first\.bias'"):
        attach(net)


def test_a_view_that_keeps_the_revision_is_named(client):
    net = load_module("net", Net)
    view = net.first.bias[:3]
    with pytest.warns(UserWarning, match=r"stays in memory.*'first\.bias'"):
        detach(net)
    assert torch.equal(view, Net().first.bias[:3])


@pytest.mark.parametrize("way", ["_scan", "_read"])
def test_a_write_is_found_with_and_without_the_kernels_scan(client, monkeypatch, way):
    def refuse(*arguments):
        raise OSError(errno.ENOTTY, "as before Linux 6.7")

    if way == "_read":
        monkeypatch.setattr(_pages, "_scan", refuse)
    client.put("large", torch.ones(3 << 20))
    tensor = client.get("large").torch()
    begin, end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
    assert _pages.copies_pages_of(begin, end) is False
    assert tensor.sum() == 3 << 20
    assert _pages.copies_pages_of(begin, end) is False
    tensor[-1] = 1
    assert _pages.copies_pages_of(begin, end) is True
    assert _pages.copies_pages_of(begin, (begin + end) // 2) is False


def test_adapters_and_compiled_forms_go_on_working(client):
    def adapted(net):
        torch.manual_seed(9)
        return peft.get_peft_model(net, peft.LoraConfig(target_modules=["last"], init_lora_weights=False))

    model = adapted(load_module("net", Net))
    compiled = torch.compile(model, backend="eager")
    assert runs_as(compiled, adapted(Net()))
    for seed in (0, 1):
        detach(compiled)
        assert not is_held(client)
        with pytest.raises(tensord.InvalidArgument, match="detached"):
            compiled(INPUT)
        if seed:
            publish("net", Net(seed))
        attach(model)
        assert runs_as(compiled, adapted(Net(seed)))


@pytest.fixture(params=["build", "file", "from_pretrained"])
def source(request, tmp_path, monkeypatch):
    """A loader with a relative path, and a function from its module to an output."""
    monkeypatch.chdir(tmp_path)
    if request.param == "from_pretrained":
        GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=1, n_embd=8)).save_pretrained("model")
        return lambda **options: from_pretrained("model", name="net", **options), lambda model: model(TOKENS).logits
    torch.save(Net(1).state_dict(), "net.pt")
    weights = "net.pt" if request.param == "file" else None
    return lambda **options: load_module("net", Net, weights=weights, **options), lambda net: net(INPUT)


def test_what_the_loader_had_published_is_loaded_again(client, source, monkeypatch):
    load, run = source
    first, second = load(evictable=True, ttl=600), load()
    output = run(first)
    monkeypatch.chdir("/")
    for model in (second, first):
        detach(model)
        client.remove("net")
        assert attach(model) == client.info("net")["revision"]
        assert torch.equal(run(model), output)
    assert client.info("net")["evictable"]
    assert 0 < client.info("net")["ttl"] <= 600


def test_the_loader_knows_its_own_revision_although_that_goes_just_after_it_was_got(client, source):
    load, run = source
    output = run(load())
    with after_the_next_get(lambda: client.remove("net")):
        model = load()
    detach(model)
    assert attach(model) == client.info("net")["revision"]
    assert torch.equal(run(model), output)


@pytest.mark.parametrize("change", ["publish", "patch", "misfit"])
def test_the_loader_never_takes_the_place_of_other_weights(client, source, change):
    model = source[0]()
    key, tensor = next(iter(copy.deepcopy(model).state_dict().items()))
    if change == "misfit":
        client.put("net", {"other": tensor})
        with pytest.raises(tensord.InvalidArgument):
            update(model)
    else:
        publish("net", model) if change == "publish" else client.patch("net", {key: tensor})
        assert update(model)
    detach(model)
    client.remove("net")
    with pytest.raises(tensord.NotFound, match="older weights"):
        attach(model)
    assert client.names() == []


def test_a_converted_checkpoint_is_attached_again_also_after_its_eviction(client, tmp_path):
    GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=1, n_embd=8)).save_pretrained(tmp_path)
    subprocess.run([PROGRAMS / "tensorctl", "put", "net", tmp_path], check=True, capture_output=True, timeout=PATIENCE)
    model = from_pretrained(tmp_path, name="net", dtype="bfloat16")
    output = model(TOKENS).logits
    for evicted in (False, True):
        detach(model)
        if evicted:
            assert client.remove_many(client.names("net@converted")) == 1
        assert attach(model) == client.info("net")["revision"]
        assert torch.equal(model(TOKENS).logits, output)


def test_a_build_keeps_neither_its_module_nor_a_checkpoint_alive(client):
    class Server:
        def __init__(self):
            self.net = load_module("net", self.build, evictable=True)

        def build(self):
            return Net()

    def load(state):
        return load_module("net", lambda: state and Net()), weakref.ref(state["w"])

    server = weakref.ref(Server())
    net, checkpoint = load({"w": torch.zeros(1 << 20)})
    gc.collect()
    assert server() is checkpoint() is None
    detach(net)
    client.remove("net")
    assert used_bytes(client) == 0
    with pytest.raises(tensord.NotFound, match=r"build\(\) was not kept"):
        attach(net)


@pytest.mark.parametrize("keeping", ["persist", "evictable"])
def test_twelve_models_are_served_from_room_for_four_and_again_after_a_reboot(tmp_path, monkeypatch, keeping):
    expected, conversions = [Net(seed).bfloat16()(INPUT.bfloat16()) for seed in range(12)], Tally()

    def build(seed):
        net = Net(seed).bfloat16()
        if not net.first.weight.is_meta:
            conversions.add()
        return net

    def serve(worker):
        nets = []
        for seed in range(12):
            nets.append(load_module(f"net{seed}", lambda seed=seed: build(seed), timeout=PATIENCE, **{keeping: True}))
            detach(nets[-1])
        for seed in random.Random(worker).choices(range(12), k=30):
            attach(nets[seed], timeout=PATIENCE)
            assert torch.equal(nets[seed](INPUT.bfloat16()), expected[seed])
            detach(nets[seed])

    for _ in ("first boot", "second boot"):
        with Daemon("4MiB", f'disk = "{tmp_path}/disk"' if keeping == "persist" else "") as daemon:
            monkeypatch.setenv("TENSORD_SOCKET", daemon.socket)
            in_processes(2, serve)
            assert 3 <= sum(record["resident"] for record in tensord.connect().list()) <= 4
    assert conversions.count == 12 if keeping == "persist" else conversions.count > 24


def test_attach_waits_for_room_only_with_a_timeout(tmp_path):
    with Daemon("2MiB", f'disk = "{tmp_path}/disk"') as daemon, tensord.connect(daemon.socket) as client:
        first = load_module("first", Net, client=client, persist=True)
        detach(first)
        second = load_module("second", Net, client=client, persist=True)
        with pytest.raises(tensord.OutOfMemory):
            attach(first)
        waiter = threading.Thread(target=attach, args=(first, PATIENCE))
        waiter.start()
        eventually(lambda: client.status()["waiting"])
        detach(second)
        waiter.join()
        assert runs_as(first, Net())


@pytest.mark.parametrize("own_client", [False, True])
def test_a_process_makes_one_connection_for_all_its_models(client, tmp_path, own_client):
    GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=1, n_embd=8)).save_pretrained(tmp_path)
    options = {"client": client} if own_client else {}
    models = [load_module("a", Net, **options), load_module("b", Net, **options), from_pretrained(tmp_path, **options)]
    for model in models:
        publish(info(model).name, model, **options)
        assert update(model)
        detach(model)
        attach(model)
    assert len(client.clients()) == (0 if own_client else 1)


def test_a_detached_module_is_not_converted_and_never_reads_its_weights_as_another_dtype(client):
    net = load_module("net", Net)
    detach(net)
    for convert in (net.bfloat16, net.norm.double, nn.Sequential(net).half):
        with pytest.raises(tensord.InvalidArgument, match="detached from 'net'"):
            convert()
    net.first.weight.data = net.first.weight.data.bfloat16()
    attach(net)
    assert runs_as(net, Net())
    assert torch.equal(net.double().first.weight, Net().double().first.weight)


def saved_gpt2(seed, folder, **settings):
    torch.manual_seed(seed)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2, **settings))
    model.save_pretrained(folder)
    return model.eval().requires_grad_(False)


def test_loading_again_does_not_go_back_to_an_older_commit(client, tmp_path):
    repository, models = tmp_path / "models--someone--tiny", []
    for seed, commit in enumerate(["a" * 40, "b" * 40]):
        newest = saved_gpt2(seed, repository / "snapshots" / commit)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / "main").write_text(commit)
        models.append(from_pretrained("someone/tiny", name="m", cache_dir=tmp_path, local_files_only=True))
        detach(models[-1])
    client.remove("m")
    for model in models:
        attach(model)
        assert torch.equal(model(TOKENS).logits, newest(TOKENS).logits)


def test_loading_again_warns_if_the_config_has_changed(client, tmp_path):
    saved_gpt2(0, tmp_path)
    model = from_pretrained(tmp_path, name="m")
    detach(model)
    client.remove("m")
    saved_gpt2(1, tmp_path, activation_function="relu")
    with pytest.warns(UserWarning, match="was loaded with another config than this model"):
        attach(model)

"""tensord.torch.publish and info"""

import copy
import warnings

import peft
import pytest
import torch
import torch.distributed as dist
from model_support import after_the_next_get, bytes_of, in_daemon, in_processes
from support import Daemon, used_bytes
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import tensord
from tensord.torch import info, load_module, publish, update

TOKENS = torch.arange(12).view(2, 6)


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.table = nn.Embedding(301, 64)
        # A name that DDP uses too.
        self.module = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 64))
        self.head = nn.Linear(64, 301, bias=False)
        self.head.weight = self.table.weight
        self.register_buffer("steps", torch.tensor(2**40 + seed))

    def forward(self, tokens):
        return self.head(self.module(self.table(tokens)))


def assert_same_state(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


def with_lora(net, **options):
    options = {"target_modules": ["0"], "r": 4, "lora_alpha": 12, "init_lora_weights": False} | options
    return peft.get_peft_model(net, peft.LoraConfig(**options))


def on_ranks(count, folder, work):
    def run(rank):
        dist.init_process_group("gloo", f"file://{folder}/ranks", rank=rank, world_size=count)
        result = work(rank)
        dist.barrier()
        return result

    return in_processes(count, run)


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def test_workers_run_the_converted_weights_and_see_their_meta(client):
    worker, trainer = load_module("net", Net, dtype="bfloat16"), Net(1)
    assert info(worker).meta == {}
    revision = publish("net", trainer, dtype="bfloat16", meta={"step": "40"})
    assert update(worker) == revision
    publish("net", Net(2), dtype=torch.bfloat16, meta={"step": "41"})

    assert_same_state(worker.state_dict(), Net(1).bfloat16().state_dict())
    assert_same_state(trainer.state_dict(), Net(1).state_dict())
    assert worker.head.weight is worker.table.weight
    assert info(worker) == tensord.torch.ModuleInfo("net", revision, {"step": "40"}, bytes_of(worker), 0, [])
    assert client.info("net")["nbytes"] < 1.1 * bytes_of(worker)


def test_info_counts_what_was_written_converted_or_added(client):
    net = load_module("net", Net)
    net.table.weight.data[150] += 1
    net.module[1].bias.data[0] += 1
    net.module[2].double()
    net.extra = nn.Linear(1, 1, bias=False)
    about = info(net)
    assert about.private_keys == ["table.weight", "module.2.weight", "module.2.bias", "module.1.bias", "extra.weight"]
    assert about.shared_bytes == bytes_of(net.module[0]) + 64 * 4 + 8
    assert about.shared_bytes + about.private_bytes == bytes_of(net)
    with pytest.raises(tensord.InvalidArgument, match="follows no name"):
        info(Net())


@pytest.mark.parametrize("form", [lambda module: module, nn.Module.state_dict], ids=["module", "state dict"])
def test_wrappers_leave_no_trace_in_the_keys(client, tmp_path, form):
    def work(_):
        net = Net(1)
        net.module[0] = torch.compile(net.module[0])
        net.module[2] = checkpoint_wrapper(net.module[2])
        publish("net", form(torch.compile(nn.parallel.DistributedDataParallel(net))))

    on_ranks(1, tmp_path, work)
    assert_same_state(client.get("net").torch(), Net(1).state_dict())


def test_a_worker_that_compiles_in_build_follows(client):
    worker = load_module("net", lambda: torch.compile(Net()))
    publish("net", Net(1))
    assert update(worker)
    assert_same_state(worker._orig_mod.state_dict(), Net(1).state_dict())


@pytest.mark.parametrize(("mesh", "lora"), [((2,), False), ((2,), True), ((2, 2), False)])
def test_fsdp2_is_gathered_and_published_once(client, tmp_path, mesh, lora):
    def trained(shard):
        net = Net(1)
        model = with_lora(net) if lora else net
        shard(net.module)
        shard(model)
        # The root keeps its parameters whole after this.
        with torch.no_grad():
            return model, model(TOKENS)

    def work(_):
        devices = init_device_mesh("cpu", mesh, mesh_dim_names=("copies", "shards")[-len(mesh) :])
        model, output = trained(lambda layer: fully_shard(layer, mesh=devices))
        revision = publish("net", model, dtype="float64", if_revision=0)
        with pytest.raises(tensord.Changed):
            publish("net", model, if_revision=0)
        with pytest.raises(tensord.NotFound, match="pool"):
            publish("net", model, pool="none")
        if not lora:
            publish("from a dict", model.state_dict())
        assert torch.equal(model(TOKENS), output)
        return revision

    assert set(on_ranks(torch.Size(mesh).numel(), tmp_path, work)) == {client.info("net")["revision"]}
    model, _ = trained(lambda layer: None)
    expected = (model.merge_and_unload() if lora else model).double()
    assert_same_state(client.get("net").torch(), expected.state_dict())
    assert client.info("net")["nbytes"] < 1.1 * bytes_of(expected)
    if not lora:
        assert_same_state(client.get("from a dict").torch(), Net(1).state_dict())


@pytest.mark.parametrize(
    "adapt",
    [
        with_lora,
        lambda net: with_lora(net, use_dora=True),
        lambda net: with_lora(net, modules_to_save=["2"], lora_bias=True),
        lambda net: peft.get_peft_model(net, peft.IA3Config(target_modules=["0"], feedforward_modules=[])),
        lambda net: peft.get_peft_model(net, peft.LoHaConfig(target_modules=["0", "2"])),
    ],
    ids=["lora", "dora", "modules_to_save", "ia3", "loha"],
)
def test_adapters_are_merged_and_the_trainers_model_stays_as_it_is(client, adapt):
    model = adapt(Net(1))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    before, output = copy.deepcopy(model), model(TOKENS)
    publish("net", model)
    assert_same_state(model.state_dict(), before.state_dict())
    assert torch.equal(model(TOKENS), output)
    assert_same_state(client.get("net").torch(), before.merge_and_unload().state_dict())
    assert not torch.equal(client.get("net")["module.0.weight"].torch(), Net(1).module[0].weight)


def test_adapters_count_as_the_model_runs_them(client):
    model = with_lora(Net(1))
    with model.disable_adapter():
        publish("net", model)
    assert_same_state(client.get("net").torch(), Net(1).state_dict())
    model.merge_adapter()
    publish("net", model)
    assert_same_state(client.get("net").torch(), model.unload().state_dict())


def test_an_adapter_on_a_tied_weight_does_not_reach_the_other(client):
    model = with_lora(Net(1), target_modules=["head"])
    publish("net", model)
    torch.testing.assert_close(load_module("net", Net)(TOKENS), model(TOKENS), rtol=1e-4, atol=1e-3)


def test_only_sends_those_keys_and_their_ties(client):
    worker = load_module("net", Net)
    publish("net", Net(0), meta={"run": "a", "step": "1"})
    update(worker)
    before, expected = used_bytes(client), Net(0)
    publish("net", nn.DataParallel(Net(1)), only=["module.module.0.bias"], meta={"step": "2"})
    assert used_bytes(client) - before <= 4096
    publish("net", Net(2), only=["head.weight"])
    update(worker)
    expected.module[0].bias, expected.table.weight.data = Net(1).module[0].bias, Net(2).table.weight
    assert_same_state(worker.state_dict(), expected.state_dict())
    assert info(worker).meta == {"run": "a", "step": "2"}


def test_only_never_patches_a_revision_that_it_has_not_checked(client):
    publish("net", Net(0))
    renamed = {f"model.{key}": tensor for key, tensor in Net(0).state_dict().items()}
    with (
        after_the_next_get(lambda: client.put("net", renamed)),
        pytest.raises(tensord.InvalidArgument, match="has no 'steps' to replace"),
    ):
        publish("net", Net(1), only=["steps"])
    assert list(client.get("net")) == list(renamed)


def test_only_starts_again_after_another_writer(client, monkeypatch):
    publish("net", Net(0))
    others = [lambda: publish("net", Net(2))]
    real = tensord.Client.patch
    monkeypatch.setattr(tensord.Client, "patch", lambda *a, **k: (others and others.pop()(), real(*a, **k))[1])
    publish("net", Net(1), only=["steps"])
    assert_same_state(client.get("net").torch(), Net(2).state_dict() | {"steps": Net(1).steps})


def test_an_adapters_key_stands_for_its_layer(client):
    model = with_lora(Net(1))
    publish("net", Net(0))
    publish("net", model, only=[key for key, one in model.named_parameters() if one.requires_grad])
    expected = Net(0)
    expected.module[0] = model.merge_and_unload().module[0]
    assert_same_state(client.get("net").torch(), expected.state_dict())


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (Net, {"only": ["tail.weight"]}, "no 'tail.weight'; its keys are"),
        (Net, {"only": "steps"}, "list of keys"),
        (Net, {"only": ["table.weight"], "dtype": "float16"}, r"as float32\[301, 64\], not as float16"),
        (Net, {"only": ["steps"], "ttl": 3}, "leave ttl out"),
        (lambda: nn.Linear(1, 1), {"only": ["bias"]}, "has no 'bias' to replace"),
        (lambda: with_lora(Net()).state_dict(), {}, "publish the model itself"),
        (lambda: {"model": Net().state_dict(), "epoch": 1}, {}, "a dict under 'model'"),
        (lambda: Net().to("meta"), {}, "on the meta device"),
        (lambda: [1], {}, "not a list"),
        (nn.ReLU, {}, "no weights"),
    ],
)
def test_mistakes_are_refused_and_change_nothing(client, source, options, message):
    revision = publish("net", Net())
    with pytest.raises(tensord.InvalidArgument, match=message):
        publish("net", source(), **options)
    assert client.info("net")["revision"] == revision


def test_state_that_is_no_tensor_travels_too(client):
    class Scaled(nn.Linear):
        scale = 1

        def get_extra_state(self):
            return {"scale": self.scale}

        def set_extra_state(self, state):
            self.scale = state["scale"]

    worker, trainer = load_module("net", lambda: Scaled(256, 256)), Scaled(256, 256)
    trainer.scale = 8
    publish("net", trainer)
    update(worker)
    assert worker.scale == 8
    assert in_daemon(worker.weight)
    trainer.scale = object()
    with pytest.raises(tensord.Unsupported, match="'_extra_state' is a dict"):
        publish("net", trainer)


def test_a_name_keeps_its_pool_and_its_persistence(tmp_path):
    settings = f'[pool.models]\nmemory = "shm"\ncapacity = "64MiB"\ndisk = "{tmp_path}/disk"'
    with Daemon("8MiB", settings) as daemon, tensord.connect(daemon.socket) as client:

        def record_after(**options):
            publish("net", Net(), client=client, **options)
            record = client.info("net")
            return record["pool"], record["persistent"], record["evictable"], record["ttl"] is not None

        assert record_after(pool="models", persist=True) == ("models", True, False, False)
        assert record_after() == record_after(only=["steps"]) == ("models", True, False, False)
        assert record_after(evictable=True, ttl=60) == ("models", False, True, True)
        with pytest.raises(tensord.AlreadyExists):
            record_after(replace=False)


def test_a_name_stays_persistent_if_a_worker_made_it_so_meanwhile(tmp_path, monkeypatch):
    with Daemon("8MiB", f'disk = "{tmp_path}/disk"') as daemon, tensord.connect(daemon.socket) as client:
        real = client.empty

        def allocate(self, *arguments, **options):
            load_module("net", Net, persist=True, client=client)
            return real(*arguments, **options)

        monkeypatch.setattr(tensord.Client, "empty", allocate)
        assert publish("net", Net(1), client=client) == client.info("net")["revision"]
        assert client.info("net")["persistent"]


def fill_a_cache(net):
    net.module[0].cache = net.module[0].weight * 2


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda net: None, None),
        (lambda net: net.table.weight.data.add_(1), "had been changed"),
        (lambda net: setattr(net.module[0].bias, "data", torch.ones(64)), "had been changed"),
        (lambda net: setattr(net.module[0], "bias", nn.Parameter(torch.ones(64))), None),
        (lambda net: net.register_load_state_dict_post_hook(lambda *_: warnings.warn("ran", stacklevel=1)), "ran"),
        (fill_a_cache, "was set after"),
    ],
)
def test_a_run_of_like_revisions_is_followed_with_the_same_checks(client, change, complaint):
    worker = load_module("net", Net)
    weight = worker.table.weight
    for seed in range(1, 5):
        version = weight._version
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            if seed == 4:
                change(worker)
            revision = publish("net", Net(seed), meta={"step": str(seed)})
            assert update(worker) == revision
        assert_same_state(worker.state_dict(), Net(seed).state_dict())
        assert (info(worker).revision, info(worker).meta) == (revision, {"step": str(seed)})
        assert weight is worker.head.weight
        assert weight._version > version
        assert used_bytes(client) < 1.5 * bytes_of(worker) or complaint
    assert [complaint in str(one.message) for one in caught] == [True] * bool(complaint)
    untied = Net(5)
    untied.head = nn.Linear(64, 301, bias=False)
    publish("net", untied)
    with pytest.raises(tensord.InvalidArgument, match="different values for the tied"):
        update(worker)


def test_a_negated_view_is_not_taken_for_a_tie(client):
    numbers = torch.tensor([1 + 2j, 3 + 4j])
    publish("net", {"plain": numbers.imag, "negated": numbers.conj().imag})
    found = client.get("net").torch()
    assert (found["plain"].tolist(), found["negated"].tolist()) == ([2, 4], [-2, -4])

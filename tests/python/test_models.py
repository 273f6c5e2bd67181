"""tensord.torch.load_module and update"""

import copy
import gc
import os
import signal
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import pytest
import safetensors.torch
import torch
from model_support import Tally, bytes_of, in_daemon, in_processes, mapping_of
from support import PATIENCE, PROGRAMS, eventually, used_bytes
from torch import nn

import tensord
from tensord.torch import load_module, update

TOKENS = torch.arange(12)


class Net(nn.Module):
    def __init__(self, seed=0, width=256):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(4096, width)
        self.hidden = nn.Linear(width, width)
        self.norm = nn.BatchNorm1d(width)
        self.norm.running_mean.normal_()
        self.head = nn.Linear(width, 4096, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("scale", torch.linspace(1, 2, width), persistent=False)
        self.eval()

    def forward(self, tokens):
        return self.head(self.norm(self.hidden(self.embed(tokens))) * self.scale)


class Adapter(nn.Module):
    def __init__(self, base, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.base = base
        self.down = nn.Linear(base.in_features, 2, bias=False)
        self.up = nn.Linear(2, base.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def adapted(net, seed):
    net.hidden = Adapter(net.hidden, seed)
    return net


def same_output(a, b):
    return torch.equal(a(TOKENS), b(TOKENS))


def all_in_daemon(module):
    return in_daemon(*module.parameters(), *module.buffers())


@pytest.fixture
def checkpoint(tmp_path):
    """Net(seed=1), without the tied duplicate and the non-persistent buffer."""
    path = tmp_path / "net.safetensors"
    safetensors.torch.save_model(Net(seed=1), str(path))
    return path


def test_workers_that_start_together_run_the_real_build_once(client):
    real_builds = Tally()

    def build():
        net = Net(seed=os.getpid()).to("cpu").cpu()
        if not net.hidden.weight.is_meta:
            real_builds.add()
        return net

    def work(_):
        net = load_module("net", build)
        return all_in_daemon(net), net.head.weight is net.embed.weight, net(TOKENS)[0, :8].tolist()

    results = in_processes(6, work)
    assert real_builds.count == 1
    assert results == [(True, True, results[0][2])] * 6
    eventually(lambda: used_bytes(client) < 1.5 * bytes_of(Net()))


def test_a_maker_that_is_killed_leaves_the_name_to_the_next_worker(client):
    if (maker := os.fork()) == 0:
        try:
            load_module("net", lambda: os.kill(os.getpid(), signal.SIGKILL))
        finally:
            os._exit(1)
    assert os.waitpid(maker, 0)[1] == signal.SIGKILL
    assert same_output(load_module("net", Net, timeout=PATIENCE), Net())


@pytest.mark.parametrize("training", [False, True])
def test_maker_and_later_callers_get_one_frozen_mapping_in_the_mode_of_build(client, training):
    for _ in ("maker", "later"):
        net = load_module("net", lambda: Net().train(training), client=client)
        assert all_in_daemon(net)
        assert len({mapping_of(tensor) for tensor in (*net.parameters(), *net.buffers())}) == 1
        assert [layer.training for layer in net.modules()] == [training] * 5
        assert not any(parameter.requires_grad for parameter in net.parameters())
        assert net.state_dict().keys() == Net().state_dict().keys()
        assert same_output(net, Net().train(training))


def test_a_write_to_a_parameter_stays_in_its_module(client):
    load_module("net", Net).embed.weight.zero_()
    assert same_output(load_module("net", Net), Net())


def test_a_parameter_that_is_registered_twice_stays_tied(client):
    def build():
        weight = nn.Parameter(torch.rand(300, 300))
        return nn.ParameterDict({"a": weight, "b": weight})

    first, second = load_module("pair", build), load_module("pair", build)
    assert second["a"] is second["b"]
    assert torch.equal(first["a"], second["b"])


@pytest.mark.parametrize("dropped", ["embed.weight", "head.weight"])
def test_either_alias_of_a_tied_tensor_is_enough(client, dropped):
    client.put("net", {key: value for key, value in Net(seed=1).state_dict().items() if key != dropped})
    net = load_module("net", Net)
    assert net.head.weight is net.embed.weight
    assert same_output(net, Net(seed=1))


def test_tied_keys_stay_tied_if_their_copies_are_equal_and_part_if_they_differ(client):
    source = Net(seed=1)
    client.put("equal", {key: value.clone() for key, value in source.state_dict().items()})
    net = load_module("equal", Net)
    assert net.head.weight is net.embed.weight

    source.head.weight = nn.Parameter(source.embed.weight + 1)
    client.put("different", source.state_dict())
    assert same_output(load_module("different", Net), source)


def test_weights_come_from_a_file_or_from_tensorctl(client, checkpoint):
    subprocess.run([PROGRAMS / "tensorctl", "put", "by-hand", checkpoint], check=True, capture_output=True)
    for net in (load_module("from-file", Net, weights=checkpoint), load_module("by-hand", Net)):
        assert in_daemon(*net.parameters())
        assert same_output(net, Net(seed=1))


def test_a_restarted_worker_attaches_when_the_file_has_gone(client, checkpoint):
    in_processes(1, lambda _: load_module("net", Net, weights=checkpoint) and None)
    checkpoint.unlink()
    with pytest.warns(UserWarning, match=r"using what 'net' already holds.*net\.safetensors"):
        assert same_output(load_module("net", Net, weights=checkpoint), Net(seed=1))
    with pytest.raises(tensord.NotFound, match=r"net\.safetensors"):
        load_module("other", Net, weights=checkpoint)


def test_a_worker_loads_its_file_if_what_was_in_the_way_goes_meanwhile(client, checkpoint):
    class Removing(tensord.Client):
        def _load(self, *arguments):
            try:
                return super()._load(*arguments)
            except tensord.AlreadyExists:
                self.remove("net")
                raise

    client.put("net", Net(seed=2).state_dict())
    assert same_output(load_module("net", Net, weights=checkpoint, client=Removing(client._native)), Net(seed=1))


def test_a_restarted_worker_keeps_a_revision_that_was_put_by_hand(client, checkpoint):
    client.put("net", Net(seed=2).state_dict())
    with pytest.warns(UserWarning, match="did not come from"):
        assert same_output(load_module("net", Net, weights=checkpoint), Net(seed=2))


def test_a_torch_load_inside_build_reads_the_weights_only_in_the_maker(client, tmp_path):
    torch.save(Net(seed=1).state_dict(), tmp_path / "net.pt")

    def build():
        net = Net()
        net.load_state_dict(torch.load(tmp_path / "net.pt"))
        return net

    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    load_module("net", build)
    before = bytes_read()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        net = load_module("net", build)
    assert bytes_read() - before < bytes_of(net) / 10
    assert same_output(net, Net(seed=1))


def test_warnings_of_build_itself_are_not_silenced(client):
    client.put("net", Net().state_dict())
    with pytest.warns(UserWarning, match="mine"):
        load_module("net", lambda: warnings.warn("mine", stacklevel=1) or Net())


@pytest.mark.parametrize("source", ["constant", "file", "number", "parameter", "item", "closure"])
def test_what_build_keeps_in_plain_attributes_is_right_in_every_worker(client, tmp_path, source):
    torch.save(torch.arange(1000.0), tmp_path / "table.pt")

    def build():
        net = Net()
        net.gain = gain = nn.Parameter(torch.full((3,), 2.0))
        net.extra = {
            "constant": lambda: torch.ones(3),
            "file": lambda: [torch.load(tmp_path / "table.pt") * 2],
            "number": lambda: float(torch.load(tmp_path / "table.pt")[777]),
            "parameter": lambda: net.hidden.bias.detach() * 2,
            "item": lambda: net.hidden.bias[0].item(),
            "closure": lambda: lambda: gain,
        }[source]()
        return net

    made, attached = load_module("net", build), load_module("net", build)
    if source == "closure":
        assert attached.extra() is attached.gain
    else:
        torch.testing.assert_close(attached.extra, made.extra)
    assert all_in_daemon(attached)


def test_other_threads_build_real_modules_meanwhile(client):
    client.put("net", Net().state_dict())
    others = []

    def build():
        thread = threading.Thread(target=lambda: others.append(nn.Linear(2, 2)))
        thread.start()
        thread.join()
        return Net()

    load_module("net", build)
    assert not any(layer.weight.is_meta for layer in [*others, nn.Linear(2, 2)])


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.LSTM(64, 128),
        lambda: nn.TransformerEncoderLayer(64, 4, dropout=0),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(64, 512)),
        lambda: nn.Linear(64, 512).double().to("cpu", torch.float32),
        lambda: nn.ReLU(),
    ],
    ids=["lstm", "transformer", "weight_norm", "moved", "no_weights"],
)
def test_stock_layers_give_the_makers_output(client, build):
    x = torch.rand(5, 64)
    made, attached = load_module("layer", build), load_module("layer", build)
    assert torch.equal(made(x)[0], attached(x)[0])
    assert all_in_daemon(attached)


def test_parameters_take_the_stored_precision(client):
    client.put("layer", nn.Linear(300, 300).bfloat16().state_dict())
    assert load_module("layer", lambda: nn.Linear(300, 300)).weight.dtype == torch.bfloat16


def test_weights_that_do_not_fit_are_an_error_that_lists_the_keys(client):
    state = Net().state_dict()
    state["module.hidden.bias"] = state.pop("hidden.bias")
    del state["norm.running_var"], state["norm.num_batches_tracked"]
    client.put("net", {**state, "hidden.weight": torch.zeros(2, 3)})
    with pytest.raises(tensord.InvalidArgument) as raised:
        load_module("net", Net)
    assert str(raised.value).endswith(
        "of 'net' does not fit the module: it lacks 'hidden.bias', 'norm.running_var' "
        "(it does have 'module.hidden.bias'), and has 'hidden.weight' as float32[2, 3] instead of float32[256, 256]; "
        "put weights that fit, remove the name so that it is made afresh, or choose another name"
    )


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (nn.Linear(2, 2), "not a Linear; write lambda"),
        (lambda: None, "must return a torch.nn.Module, not a NoneType"),
        (lambda: nn.LazyLinear(2), "'weight' is lazy"),
        (lambda: nn.Linear(2, 2, device="meta"), "weight.*meta device"),
    ],
)
def test_a_wrong_build_is_refused_and_publishes_nothing(client, build, message):
    with pytest.raises(tensord.InvalidArgument, match=message):
        load_module("net", build)
    assert client.names() == []


def test_a_name_that_holds_one_tensor_is_refused(client):
    client.put("net", torch.ones(3))
    with pytest.raises(tensord.InvalidArgument, match="holds one tensor"):
        load_module("net", Net)


def train_adapters_in_forked_workers():
    def train(net):
        optimizer = torch.optim.SGD([p for p in net.parameters() if p.requires_grad], lr=0.01)
        net(TOKENS).square().mean().backward()
        optimizer.step()
        return net(TOKENS)[0, :8].tolist()

    def work(index):
        net = adapted(load_module("base", Net), seed=index)
        output = train(net)
        # A page that was written would have become an anonymous copy.
        smaps = Path("/proc/self/smaps").read_text().partition(mapping_of(net.embed.weight))[2]
        copied = int(smaps.partition("Anonymous:")[2].split()[0])
        return output, in_daemon(net.embed.weight, net.hidden.base.weight), copied

    # The first optimizer imports much of torch, which each process would otherwise do again.
    torch.optim.SGD(Net().parameters())
    # Not here, since torch refuses backward() in the children of a process that has run it.
    expected = in_processes(3, lambda index: train(adapted(Net().requires_grad_(False), seed=index)))
    assert in_processes(3, work) == [(output, True, 0) for output in expected]
    assert expected[0] != expected[1]


def test_workers_that_each_train_an_adapter_share_one_copy_of_the_base(client):
    # From a new interpreter, since autograd does not survive a fork after much that earlier tests may have done.
    program = "import test_models; test_models.train_adapters_in_forked_workers()"
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parent, check=True, timeout=5 * PATIENCE)
    eventually(lambda: used_bytes(client) < 1.5 * bytes_of(Net()))


def test_update_switches_in_place_and_releases_the_old_revision(client):
    net = load_module("net", Net)
    weight, one_copy = net.hidden.weight, used_bytes(client)
    assert update(net) is None
    assert update(net, timeout=0.01) is None

    revision = client.put("net", Net(seed=1).state_dict())
    assert update(net) == revision
    assert same_output(net, Net(seed=1))
    assert net.hidden.weight is weight
    assert net.head.weight is net.embed.weight
    assert in_daemon(*net.parameters())
    eventually(lambda: used_bytes(client) <= one_copy)
    assert update(net) is None


def test_update_waits_for_the_next_revision(client):
    with tensord.connect() as closed_soon:
        net = load_module("net", Net, client=closed_soon)

    def work(index):
        if index == 0:
            return update(net, timeout=PATIENCE), same_output(net, Net(seed=1))
        eventually(lambda: client.status()["waiting"] == 1)
        return client.put("net", Net(seed=1).state_dict()), True

    waiter, publisher = in_processes(2, work)
    assert waiter == publisher


def test_update_reaches_the_base_through_adapters_and_wrappers(client):
    load_module("net", Net)
    wrapped = nn.Sequential(adapted(load_module("net", Net), seed=7))
    revision = client.put("net", Net(seed=1).state_dict())
    with torch.inference_mode():
        assert update(wrapped) == revision
    assert same_output(wrapped, adapted(Net(seed=1), seed=7))
    wrapped(TOKENS).sum().backward()
    assert wrapped[0].hidden.up.weight.grad is not None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"norm.bias": torch.zeros(3)}, r"'norm.bias' as float32\[3\]"),
        ({"norm.bias": torch.zeros(256).half()}, r"'norm.bias' as float16\[256\]"),
        ({"head.weight": torch.zeros(4096, 256)}, "different values for the tied 'embed.weight' and 'head.weight'"),
    ],
)
def test_a_revision_that_does_not_fit_changes_nothing_and_is_reported_once(client, change, message):
    net = load_module("net", Net)
    client.put("net", Net(seed=1).state_dict() | change)
    with pytest.raises(tensord.InvalidArgument, match=message):
        update(net)
    assert same_output(net, Net())
    assert update(net) is None
    revision = client.put("net", Net(seed=2).state_dict())
    assert update(net) == revision


def test_update_needs_exactly_one_shared_module(client):
    a, b = load_module("a", Net), load_module("b", Net)
    with pytest.raises(tensord.InvalidArgument, match="follows no name"):
        update(copy.deepcopy(a))
    with pytest.raises(tensord.InvalidArgument, match="follow 'a', 'b'; update each"):
        update(nn.Sequential(a, b))


def test_a_module_that_is_dropped_lets_go_of_its_memory(client):
    net = load_module("net", Net)
    client.remove("net")
    assert same_output(net, Net())
    del net
    gc.collect()
    eventually(lambda: used_bytes(client) == 0)

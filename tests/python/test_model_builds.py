"""What the build() of a later worker leaves in its module, although its parameters had no data."""

import contextlib
import functools
import io
import random
import threading
import types
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from model_support import in_daemon
from support import run_python
from torch import nn
from torch.ao.quantization import quantize_dynamic

import tensord
from tensord.torch import load_module

WIDTH = 160


def seeded_layer():
    torch.manual_seed(0)
    return nn.Linear(WIDTH, WIDTH)


def save_compressed(value, path):
    stream = io.BytesIO()
    torch.save(value, stream)
    with zipfile.ZipFile(stream) as plain, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as packed:
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))


def load_path(path):
    return torch.load(path, weights_only=False)


FILES = {
    "path": (torch.save, load_path),
    "path, to the CPU": (torch.save, lambda path: torch.load(str(path), map_location=torch.device("cpu"))),
    "path, through a function": (torch.save, lambda path: torch.load(path, lambda storage, _: storage)),
    "stream": (torch.save, lambda path: torch.load(io.BytesIO(path.read_bytes()))),
    "old format": (functools.partial(torch.save, _use_new_zipfile_serialization=False), load_path),
    "compressed": (save_compressed, load_path),
}
HIDING_PLACES = {
    "object": lambda mean: functools.partial(getattr, types.SimpleNamespace(mean=mean), "mean"),
    "closure": lambda mean: lambda: mean,
    "array": lambda mean: mean.numpy().view,
    "text": lambda mean: functools.partial(str, mean[:3]),
    "generator": lambda mean: (mean for _ in range(9)).__next__,
}


@pytest.mark.parametrize(
    ("file", "place"), [*((file, "object") for file in FILES), *(("path", place) for place in list(HIDING_PLACES)[1:])]
)
def test_what_build_keeps_of_a_checkpoint_is_right_and_outlasts_the_file(client, tmp_path, file, place):
    (save, load), path, real_load = FILES[file], tmp_path / "c.pt", torch.load
    save({"w": seeded_layer().state_dict(), "mean": torch.full((5000,), 7.0)}, path)

    def build():
        net, saved = nn.Linear(WIDTH, WIDTH), load(path)
        net.load_state_dict(saved["w"])
        net.mean = HIDING_PLACES[place](saved["mean"])
        return net

    expected = str(build().mean())
    nets = [load_module("net", build) for _ in ("first", "later")]
    path.write_bytes(bytes(path.stat().st_size))
    assert [str(net.mean()) for net in nets] == [expected] * 2
    assert str(path) not in Path("/proc/self/maps").read_text()
    assert in_daemon(*nets[1].parameters())
    assert torch.load is real_load


@pytest.mark.parametrize("assign", [False, True])
def test_a_checkpoint_that_build_caches_is_right_and_outlasts_the_file(client, tmp_path, assign):
    path = tmp_path / "c.pt"
    torch.save({"w": seeded_layer().state_dict(), "mean": torch.full((5000,), 7.0)}, path)
    checkpoint = functools.cache(lambda: torch.load(path))

    def build():
        net = nn.Linear(WIDTH, WIDTH)
        net.load_state_dict(checkpoint()["w"], assign=assign)
        net.mean = checkpoint()["mean"].numpy()
        return net

    client.put("net", seeded_layer().state_dict())
    net = load_module("net", build)
    path.write_bytes(bytes(path.stat().st_size))
    assert net.mean.tolist() == [7] * 5000
    assert torch.equal(checkpoint()["w"]["weight"], seeded_layer().weight)
    assert in_daemon(*net.parameters())


def test_a_build_that_runs_again_draws_the_numbers_that_its_caller_has_seeded(client):
    def build():
        net = nn.Linear(WIDTH, WIDTH)
        net.drawn = (torch.rand(3).tolist(), np.random.rand(), random.random())
        return net

    def seeded(make):
        torch.manual_seed(1), np.random.seed(1), random.seed(1)
        return make().drawn

    assert [seeded(lambda: load_module("net", build)) for _ in ("first", "later")] == [seeded(build)] * 2


def test_a_layer_without_data_that_build_leaves_outside_the_module_is_warned_of(client):
    helper = functools.cache(seeded_layer)
    client.put("net", seeded_layer().state_dict())
    with pytest.warns(UserWarning, match="something outside the module, such as a cache or a global, has kept them"):
        load_module("net", lambda: helper() and seeded_layer())


@pytest.mark.filterwarnings("error")
def test_a_tiny_module_with_a_hook_that_changes_nothing_has_nothing_private(client):
    def build():
        net = nn.Linear(2, 2)
        net.register_load_state_dict_post_hook(lambda *_: None)
        return net

    for _ in ("first", "later"):
        assert tensord.torch.info(load_module("net", build)).private_keys == []


def test_a_hook_may_give_a_parameter_another_storage_over_the_same_bytes(client):
    def rewrap(net, _):
        net.tail.data = torch.from_numpy(net.whole.detach().numpy()[1:])[3:]

    def build():
        net, values = nn.Module(), torch.arange(8.0)
        net.whole, net.tail = nn.Parameter(values), nn.Parameter(values[4:])
        net.register_load_state_dict_post_hook(rewrap)
        return net

    for _ in ("first", "later"):
        assert load_module("net", build).tail.tolist() == [4, 5, 6, 7]


def test_small_layers_that_are_not_registered_are_warned_of(client):
    def build():
        net = seeded_layer()
        net.heads = [nn.Linear(2, 2)]
        return net

    for _ in ("first", "later"):
        with pytest.warns(UserWarning, match=r"^24 bytes .* stay private to each process: 'heads'"):
            assert torch.equal(load_module("net", build).heads[0].weight, build().heads[0].weight)


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_a_whole_quantized_module_from_a_pickle_is_right_and_its_private_bytes_are_told(client, tmp_path):
    private = quantize_dynamic(nn.Sequential(nn.Linear(1024, 2048, bias=False), nn.LayerNorm(2048)))
    torch.save(private, tmp_path / "q.pt")
    x = torch.rand(2, 1024)
    for _ in range(3):
        with pytest.warns(UserWarning, match=r"2097152 bytes \(2.0 MiB\) of 'q' stay private.*'0._packed_params"):
            net = load_module("q", lambda: torch.load(tmp_path / "q.pt", weights_only=False))
        assert torch.equal(net(x), private(x))


def caught(net):
    with contextlib.suppress(Exception):
        return net.bias[0].item()


def from_another_thread(net):
    results = []
    thread = threading.Thread(target=lambda: results.append(net.bias.detach() * 2))
    thread.start()
    thread.join()
    return results[0]


def memory_of_a_parameter(net):
    memory = torch.zeros(3)
    net.gain = nn.Parameter(memory)
    nn.init.ones_(net.gain)
    return memory


def written_into(net):
    table = torch.zeros(2, WIDTH)
    table[1].add_(net.bias.detach())
    return table


def from_own_generator(net):
    generator = torch.Generator().manual_seed(1)
    nn.init.normal_(net.bias, generator=generator)
    return torch.randn(3, generator=generator)


@pytest.mark.parametrize(
    "derive",
    [
        pytest.param(lambda net: net.weight.detach().t(), id="view"),
        pytest.param(lambda net: nn.functional.linear(torch.ones(WIDTH), net.weight).detach(), id="product"),
        pytest.param(lambda net: net.weight.device, id="device"),
        pytest.param(lambda net: torch.ones(3, device=net.weight.device), id="on_its_device"),
        pytest.param(lambda net: torch.randperm(9).tolist(), id="random_list"),
        pytest.param(lambda net: torch.rand(3).numpy(), id="random_array"),
        pytest.param(lambda net: memory_of_a_parameter(net) * 2, id="from_memory_of_a_parameter"),
        memory_of_a_parameter,
        caught,
        from_another_thread,
        written_into,
        from_own_generator,
    ],
)
def test_what_build_derives_from_parameters_is_as_in_a_real_build(client, derive):
    def build():
        net = seeded_layer()
        net.helper = types.SimpleNamespace(value=derive(net))
        return net

    load_module("net", build)
    assert repr(load_module("net", build).helper) == repr(build().helper)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, batch_first=True), 2),
        lambda: nn.ParameterList([seeded_layer().weight, nn.Parameter(torch.randn(4) * 0.02)]),
        lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.GRU(4, 4)).to(device="cpu"),
        lambda: nn.utils.parametrizations.weight_norm(seeded_layer()),
    ],
    ids=["copied_layers", "random_parameter", "moved", "weight_norm"],
)
def test_ordinary_modules_are_built_once_and_without_data(client, tmp_path, make):
    torch.save(make().state_dict(), tmp_path / "net.pt")
    empty = []

    def build():
        net = make()
        net.table = torch.arange(3)
        net.load_state_dict(torch.load(tmp_path / "net.pt"))
        empty.append(all(parameter.is_meta for parameter in net.parameters()))
        return net

    load_module("net", build), load_module("net", build)
    assert empty == [False, True]


def test_a_build_that_caches_a_part_without_data_is_refused(client):
    @functools.cache
    def part():
        net = seeded_layer()
        net.doubled = net.bias.detach() * 2
        return net

    client.put("net", seeded_layer().state_dict())
    with pytest.raises(tensord.InvalidArgument, match=r"'doubled' is left from an earlier call of build\(\)"):
        load_module("net", part)


def test_a_buffer_that_stays_on_the_meta_device_is_refused(client):
    def build():
        with torch.device("meta"):
            net = seeded_layer()
            net.register_buffer("mask", torch.ones(3), persistent=False)
        return net

    client.put("net", seeded_layer().state_dict())
    with pytest.raises(tensord.InvalidArgument, match="leaves 'mask' on the meta device"):
        load_module("net", build)


def test_a_build_may_load_another_shared_module(client):
    def build():
        return nn.Sequential(load_module("inner", seeded_layer), nn.ReLU())

    client.put("outer", nn.Sequential(seeded_layer()).state_dict())
    assert torch.equal(load_module("outer", build)[0].weight, seeded_layer().weight)
    assert torch.equal(client.get("inner")["weight"].torch(), seeded_layer().weight)


def test_large_tensors_outside_the_state_are_warned_of(client):
    def build():
        net = seeded_layer()
        net.helper = types.SimpleNamespace(table=torch.zeros(1 << 19))
        return net

    for _ in ("first", "later"):
        with pytest.warns(UserWarning, match=r"\(2.0 MiB\) of 'net' stay private to each process: 'helper'"):
            load_module("net", build)


def test_attaching_and_updating_start_no_thread_that_a_fork_would_lose(client):
    client.put("net", {"0.weight": torch.ones(999, 999), "1.weight": torch.ones(999, 999), "mask": torch.ones(1 << 18)})
    source = """
        import os, numpy, torch, tensord.torch
        from torch import nn

        def build():
            net = nn.Sequential(nn.Linear(999, 999, bias=False), nn.Linear(999, 999, bias=False))
            net[1].weight = net[0].weight
            net.register_buffer("mask", torch.from_numpy(numpy.ones(1 << 18, "float32")), persistent=False)
            net.register_load_state_dict_post_hook(lambda *_: None)
            return net

        def threads():
            return len(os.listdir("/proc/self/task"))

        torch.set_num_threads(4)
        before = threads()
        net = tensord.torch.load_module("net", build)
        tensord.connect().put("net", {key: numpy.zeros((999, 999), "float32") for key in ("0.weight", "1.weight")})
        assert tensord.torch.update(net) and net[1].weight is net[0].weight
        assert threads() == before
        net[0].weight.sum()
        assert threads() > before
    """
    run_python(source)


def test_greenlets_build_and_update_side_by_side(client):
    client.put("net", seeded_layer().state_dict())
    source = """
        import gevent, gevent.event, torch, tensord.torch
        from torch import nn

        def build():
            torch.manual_seed(0)
            net = nn.Linear(160, 160)
            net.register_load_state_dict_post_hook(lambda *_: None)
            gevent.sleep(0)
            net.total = torch.zeros(160).add_(net.bias.detach())
            return net

        def together(*calls):
            return [greenlet.get() for greenlet in [gevent.spawn(call) for call in calls]]

        def load():
            return tensord.torch.load_module("net", build)

        first, second, bystander = together(load, load, lambda: [gevent.sleep(0) or nn.Linear(2, 2) for _ in range(99)])
        assert not any(layer.weight.is_meta for layer in bystander)
        assert torch.equal(first.total, build().total) and torch.equal(second.total, first.total)

        revision = tensord.connect().put("net", {"weight": torch.ones(160, 160), "bias": torch.ones(160)})
        results = together(*[lambda: tensord.torch.update(first)] * 3)
        assert (results.count(revision), results.count(None), first.bias[0]) == (1, 2, 1)
    """
    run_python(source)

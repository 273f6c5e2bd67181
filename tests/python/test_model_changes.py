"""update() of a module that was changed after loading, and state that plain torch would drop."""

import copy
import fractions
import types

import peft
import pytest
import torch
from awkward_modules import WIDTH, CachedOnFirstUse, Layer, TensorExtraState, Versioned
from model_support import in_daemon
from torch import nn
from torch.ao.quantization import quantize_dynamic
from torch.jit._script import script
from torch.jit._trace import trace
from torch.nn.utils import parametrizations, parametrize, prune

import tensord
from tensord.torch import load_module, update

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*deprecated")

INPUT = torch.linspace(-1, 1, 3 * WIDTH).view(3, WIDTH)


def net(seed=0):
    torch.manual_seed(seed)
    result = nn.Sequential(Layer(), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))
    nn.init.normal_(result[1].weight)
    result[3].weight = result[2].weight
    return result.eval().requires_grad_(False)


def output(module):
    with torch.no_grad():
        return module(INPUT)


def with_lora(base):
    torch.manual_seed(7)
    return peft.get_peft_model(base, peft.LoraConfig(target_modules=["0"], init_lora_weights=False))


class Doubling(nn.Module):
    def forward(self, weight):
        return weight * 2


def changing(change):
    return lambda module: [change(module), module][1]


def reusing_its_parameters(module):
    old, module[0] = module[0], Layer()
    module[0].weight, module[0].bias = old.weight, old.bias


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(with_lora, id="lora"),
        pytest.param(changing(lambda m: parametrize.register_parametrization(m[0], "weight", Doubling())), id="param"),
        pytest.param(changing(lambda m: prune.custom_from_mask(m[0], "weight", torch.eye(WIDTH))), id="pruned"),
        pytest.param(changing(lambda m: m.__delitem__(1)), id="renumbered"),
        pytest.param(changing(lambda m: m.__setitem__(1, nn.Identity())), id="removed"),
        pytest.param(changing(lambda m: m.__setitem__(0, nn.Sequential(m[0], nn.ReLU()))), id="wrapped"),
        pytest.param(changing(reusing_its_parameters), id="reused"),
    ],
)
def test_an_updated_worker_agrees_with_one_that_starts_now_and_makes_the_same_change(client, change):
    module = change(load_module("net", net))
    for seed in (1, 2):
        keys = list(module.state_dict())
        revision = client.put("net", net(seed).state_dict())
        assert update(module) == revision
        assert list(module.state_dict()) == keys
        assert torch.equal(output(module), output(change(net(seed))))


@pytest.mark.parametrize(
    ("change", "key"),
    [
        pytest.param(lambda m: quantize_dynamic(m, inplace=True), "2.weight", id="quantized"),
        pytest.param(lambda m: quantize_dynamic(m, {"3"}, inplace=True), "3.weight", id="one_of_a_tie_quantized"),
        pytest.param(lambda m: nn.utils.weight_norm(m[0]), "0.weight", id="weight_norm_by_hook"),
        pytest.param(lambda m: parametrizations.weight_norm(m[0]), "0.weight", id="weight_norm"),
        pytest.param(lambda m: parametrizations.spectral_norm(m[0]).eval(), "0.weight", id="spectral_norm"),
    ],
)
def test_a_module_with_converted_weights_is_refused_by_key(client, change, key):
    module = load_module("net", net)
    change(module)
    before = output(module)
    client.put("net", net(seed=1).state_dict())
    with pytest.raises(tensord.InvalidArgument, match=f"'{key}'.* cannot follow 'net'"):
        update(module)
    assert torch.equal(output(module), before)


def test_a_new_layer_in_the_place_of_a_shared_one_is_left_alone_with_a_warning(client):
    module, expected = load_module("net", net), net(seed=1)
    module[3] = expected[3] = nn.Linear(WIDTH, 2)
    client.put("net", net(seed=1).state_dict())
    with pytest.warns(UserWarning, match="'3.weight', '3.bias' no longer follow 'net'"):
        update(module)
    assert torch.equal(output(module), output(expected))


def test_a_merged_adapter_holds_the_update_back_until_it_is_unmerged(client):
    module = with_lora(load_module("net", net))
    module.merge_adapter()
    before = output(module)
    revision = client.put("net", net(seed=1).state_dict())
    with pytest.raises(tensord.InvalidArgument, match=r"'base_model.model.0' cannot follow.*unmerge_adapter"):
        update(module)
    assert torch.equal(output(module), before)
    module.unmerge_adapter()
    assert update(module) == revision
    assert torch.equal(output(module), output(with_lora(net(seed=1))))


class NeverCleared(CachedOnFirstUse):
    def __init__(self):
        super().__init__()
        self._load_state_dict_post_hooks.clear()


def test_a_buffer_that_was_filled_since_holds_the_update_back_until_it_is_cleared(client):
    module, newer = load_module("net", NeverCleared), NeverCleared()
    before, weight = output(module), module.weight.clone()
    revision = client.put("net", newer.state_dict())
    with pytest.raises(tensord.InvalidArgument, match=r"'doubled' cannot follow 'net'.*set it to None"):
        update(module)
    assert torch.equal(output(module), before)
    assert torch.equal(module.weight, weight)
    module.doubled = None
    assert update(module) == revision
    assert torch.equal(output(module), output(newer))


def test_a_view_of_a_weight_that_was_kept_since_holds_the_update_back(client):
    module = load_module("net", net)
    module[0].transposed = module[0].weight.t()
    client.put("net", net(seed=1).state_dict())
    with pytest.raises(tensord.InvalidArgument, match=r"^'0.transposed' cannot follow 'net'"):
        update(module)
    assert torch.equal(output(module), output(net()))


CACHES = {
    "attribute": (None, lambda layer, value: setattr(layer, "cache", value)),
    "dict": (dict, lambda layer, value: layer.cache.update(cpu=(value, 1))),
    "helper": (types.SimpleNamespace, lambda layer, value: setattr(layer.cache, "value", value)),
    "replaced": (lambda: torch.zeros(0), lambda layer, value: setattr(layer, "cache", value)),
    "in place": (lambda: torch.zeros(WIDTH), lambda layer, value: layer.cache.copy_(value)),
    "new buffer": (None, lambda layer, value: layer.register_buffer("cache", value, persistent=False)),
}


@pytest.mark.parametrize("kind", CACHES)
def test_a_tensor_that_was_set_since_is_warned_of_at_each_update(client, kind):
    empty, fill = CACHES[kind]

    def build():
        module = net()
        module[0].constant = torch.ones(3)
        if empty:
            module[0].cache = empty()
        return module

    module = load_module("net", build)
    fill(module[0], module[0].bias * 2)
    module[0].mask = torch.ones(3, dtype=torch.bool)
    for seed in (1, 2):
        client.put("net", net(seed).state_dict())
        with pytest.warns(UserWarning, match=r"^'0.cache' was set after 'net' was loaded"):
            update(module)


def test_a_hook_may_renew_a_buffer_that_was_added_since(client):
    module = load_module("net", net)
    module[0].register_buffer("doubled", module[0].bias * 2)
    module[0].register_load_state_dict_post_hook(lambda layer, _: setattr(layer, "doubled", layer.bias * 2))
    client.put("net", net(seed=1).state_dict())
    assert update(module)
    assert torch.equal(module.state_dict()["0.doubled"], net(seed=1)[0].bias * 2)


def with_pissa(base):
    return peft.get_peft_model(base, peft.LoraConfig(target_modules=["0"], init_lora_weights="pissa"))


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda m: with_lora(m).merge_and_unload(), id="merged_for_good"),
        pytest.param(lambda m: with_lora(m).merge_and_unload(safe_merge=True), id="merged_into_a_copy"),
        pytest.param(changing(lambda m: m[0].weight.mul_(2)), id="scaled"),
        with_pissa,
    ],
)
def test_a_change_to_frozen_weights_that_an_update_overwrites_is_warned_of(client, change):
    module = change(load_module("net", net))
    client.put("net", net(seed=1).state_dict())
    with pytest.warns(UserWarning, match=r"^'0.weight' had been changed since 'net' was loaded"):
        update(module)
    client.put("net", net(seed=2).state_dict())
    assert update(module)


def test_an_update_overwrites_training_without_a_warning(client):
    module = load_module("net", net).requires_grad_(True)
    # After backward(), torch would refuse it in the processes that later tests fork.
    module[0].weight.grad = torch.ones(WIDTH, WIDTH)
    torch.optim.SGD(module.parameters(), lr=1).step()
    client.put("net", net(seed=1).state_dict())
    assert update(module)
    assert torch.equal(output(module), output(net(seed=1)))


@pytest.mark.parametrize(
    "compiled",
    [
        pytest.param(lambda module: torch.compile(module, backend="aot_eager"), id="compiled"),
        pytest.param(lambda module: trace(module, INPUT), id="traced"),
        script,
    ],
)
def test_what_was_compiled_from_the_module_follows_it(client, compiled):
    module = load_module("net", net)
    fast = compiled(module)
    for seed in (1, 2):
        output(fast), output(fast)
        client.put("net", net(seed).state_dict())
        assert update(module)
        assert torch.equal(output(fast), output(net(seed)))


def with_table():
    module = net()
    module.register_buffer("table", torch.ones(3), persistent=False)
    return module


def test_a_buffer_that_the_module_has_replaced_stays(client):
    module = load_module("net", with_table)
    module.table = torch.zeros(3)
    client.remove("net")
    load_module("net", with_table)
    with pytest.warns(UserWarning, match="'table' was set after"):
        assert update(module)
    assert module.table.tolist() == [0, 0, 0]


def test_a_checkpoints_buffer_that_is_not_persistent_is_shared_if_equal_and_otherwise_ignored(client):
    client.put("net", net().state_dict() | {"table": torch.ones(3)})
    assert in_daemon(load_module("net", with_table).table)
    client.put("net", net().state_dict() | {"table": torch.zeros(3)})
    with pytest.warns(UserWarning, match="has other values for 'table', which are ignored"):
        assert load_module("net", with_table).table.tolist() == [1, 1, 1]


def test_a_build_whose_buffer_differs_from_the_first_workers_is_told_so(client):
    def build():
        module = with_table()
        module.table = torch.zeros(3)
        return module

    load_module("net", with_table)
    with pytest.warns(UserWarning, match=r"has other values for 'table' than this build\(\) makes"):
        assert load_module("net", build).table.tolist() == [1, 1, 1]


def test_state_for_a_place_that_is_none_is_warned_of(client):
    def build():
        module = nn.Linear(2, 2, bias=False)
        module.register_buffer("offset", None)
        return module

    running = load_module("net", build)
    client.put("net", nn.Linear(2, 2).state_dict() | {"offset": torch.ones(2), "unknown": torch.ones(1)})
    for call in (lambda: load_module("net", build), lambda: update(running)):
        with pytest.warns(UserWarning, match="has 'bias', 'offset', which the module has as None"):
            call()


def test_missing_extra_state_is_refused(client):
    client.put("net", Layer().state_dict())
    with pytest.raises(tensord.InvalidArgument, match="lacks '_extra_state'"):
        load_module("net", TensorExtraState)


class WithAnObject(Layer):
    def get_extra_state(self):
        return fractions.Fraction(1, 3)

    def set_extra_state(self, state):
        assert state == fractions.Fraction(1, 3)


def test_state_that_only_code_could_rebuild_is_not_published_and_cannot_follow(client):
    def load():
        with pytest.warns(UserWarning, match="has no value for '_extra_state', so the module keeps its own"):
            return load_module("net", WithAnObject)

    load()
    module = load()
    client.remove("net")
    load()
    with pytest.raises(tensord.InvalidArgument, match="lacks '_extra_state'"):
        update(module)


def test_a_layer_is_told_its_version_except_by_a_file(client, tmp_path):
    source = Versioned()
    tensord.save(source.state_dict(), tmp_path / "old.safetensors")
    client.put("put", source.state_dict())
    made = load_module("made", lambda: copy.deepcopy(source))
    for module in (made, load_module("made", Versioned), load_module("put", Versioned)):
        assert torch.equal(module.bias, source.bias)
    with pytest.warns(UserWarning, match="stay private"):
        assert torch.equal(load_module("file", Versioned, weights=tmp_path / "old.safetensors").bias, -source.bias)


def test_a_checkpoint_of_the_older_weight_norm_fits_the_newer(client):
    old = nn.utils.weight_norm(Layer())
    client.put("net", old.state_dict())
    torch.testing.assert_close(output(load_module("net", lambda: parametrizations.weight_norm(Layer()))), output(old))


def test_an_interrupted_update_changes_nothing_and_can_be_repeated(client):
    def interrupt(*_):
        hook.remove()
        raise KeyboardInterrupt

    module = load_module("net", net)
    hook = module[2].register_load_state_dict_post_hook(interrupt)
    revision = client.put("net", net(seed=1).state_dict())
    with pytest.raises(KeyboardInterrupt):
        update(module)
    assert torch.equal(output(module), output(net()))
    assert update(module) == revision
    assert torch.equal(output(module), output(net(seed=1)))

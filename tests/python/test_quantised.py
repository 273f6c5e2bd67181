"""Tensor subclasses, such as torchao's quantised weights, in load_module, from_pretrained and update."""

import pytest
import torch
import transformers
from model_support import Tally, in_daemon, in_processes
from support import used_bytes
from torch import nn
from torchao.prototype.quantization.int4.inference_workflow import PrototypeInt4WeightOnlyConfig
from torchao.quantization import (
    Int8DynamicActivationInt8WeightConfig,
    Int8WeightOnlyConfig,
    IntxWeightOnlyConfig,
    quantize_,
)
from torchao.quantization.granularity import PerGroup

import tensord
from tensord.torch import attach, detach, info, load_module, publish, update
from tensord.transformers import from_pretrained

pytestmark = pytest.mark.filterwarnings("error:.*stay private", "error:.*had been changed", "error:.*stays in")

INPUT = torch.linspace(-1, 1, 3 * 256).view(3, 256).bfloat16()
TOKENS = torch.arange(3, 15)[None]
SCHEMES = {
    "int8": Int8WeightOnlyConfig(),
    "int8 with activations": Int8DynamicActivationInt8WeightConfig(),
    "int4 packed": PrototypeInt4WeightOnlyConfig(group_size=32),
    "int4 unpacked": IntxWeightOnlyConfig(torch.int4, PerGroup(32)),
}


def net(seed, scheme=None):
    torch.manual_seed(seed)
    module = nn.Sequential(nn.Linear(256, 512), nn.LayerNorm(512), nn.Linear(512, 256)).bfloat16()
    if scheme:
        quantize_(module, SCHEMES[scheme])
    return module.requires_grad_(False)


def leaves(module):
    wrappers = [one for one in module.parameters() if hasattr(one, "__tensor_flatten__")]
    assert wrappers
    return [getattr(one, name) for one in wrappers for name in one.__tensor_flatten__()[0]]


def replace(client, build):
    client.remove("net")
    load_module("net", build)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_one_worker_quantises_and_the_others_attach(client, scheme):
    expected, with_data = net(0, scheme)(INPUT), Tally()

    def build():
        module = net(0, scheme)
        if not leaves(module)[0].is_meta:
            with_data.add()
        return module

    def work(_):
        module = load_module("net", build)
        return in_daemon(*leaves(module)) and torch.equal(module(INPUT), expected)

    assert in_processes(3, work) == [True] * 3
    assert with_data.count == 1


@pytest.mark.parametrize("scheme", SCHEMES)
def test_an_update_keeps_the_parameters_and_frees_the_old_revision(client, scheme):
    module = load_module("net", lambda: net(0, scheme))
    weight, one_copy = module[0].weight, used_bytes(client)
    replace(client, lambda: net(1, scheme))
    assert update(module)
    assert module[0].weight is weight
    assert in_daemon(*leaves(module))
    assert torch.equal(module(INPUT), net(1, scheme)(INPUT))
    # A small buffer's padding may or may not be counted.
    assert used_bytes(client) == pytest.approx(one_copy, abs=256)


@pytest.mark.parametrize(("own", "given"), [("int8", None), (None, "int8"), ("int8", "int4 packed")])
def test_a_revision_that_is_quantised_otherwise_is_refused(client, own, given):
    module = load_module("net", lambda: net(0, own))
    replace(client, lambda: net(1, given))
    with pytest.raises(tensord.InvalidArgument, match=r"'0.weight' as .*Tensor of"):
        update(module)
    assert torch.equal(module(INPUT), net(0, own)(INPUT))


def test_a_float_file_does_not_undo_the_quantising_of_build(client, tmp_path):
    tensord.save(net(0).state_dict(), tmp_path / "net.safetensors")
    with pytest.raises(tensord.InvalidArgument, match="quantise the weights as the module is"):
        load_module("net", lambda: net(0, "int8"), weights=tmp_path / "net.safetensors")


def test_a_hook_that_fails_leaves_the_old_quantised_weights(client):
    module = load_module("net", lambda: net(0, "int8"))
    replace(client, lambda: net(1, "int8"))
    module[2].register_load_state_dict_post_hook(lambda *_: 1 / 0)
    with pytest.raises(tensord.InvalidArgument, match="ZeroDivisionError"):
        update(module)
    assert torch.equal(module(INPUT), net(0, "int8")(INPUT))


def test_a_class_that_is_not_allowed_in_this_process_is_refused_by_name(client):
    kind = type(load_module("net", lambda: net(0, "int8"))[0].weight)

    def work(_):
        allowed = [one for one in torch.serialization.get_safe_globals() if one is not kind]
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals(allowed)
        with pytest.raises(tensord.InvalidArgument, match=r"needs torchao.*Int8Tensor.*add_safe_globals"):
            load_module("net", lambda: net(0))
        # Nor does it travel from here. Each worker then keeps what it has built.
        for _ in ("maker", "later"):
            with pytest.warns(UserWarning, match="keeps its own|stay private"):
                module = load_module("other", lambda: net(1, "int8"))
            assert torch.equal(module(INPUT), net(1, "int8")(INPUT))

    in_processes(1, work)


def test_a_description_cannot_run_code(client, tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    module = load_module("net", lambda: net(0, "int8"))
    torch.save(Payload(), tmp_path / "payload")
    client.patch("net", {"0.weight@subclass": (tmp_path / "payload").read_bytes()})
    with pytest.raises(tensord.InvalidArgument, match="not on torch's list"):
        update(module)
    assert not (tmp_path / "ran").exists()


@pytest.fixture
def folder(tmp_path):
    config = transformers.LlamaConfig(
        vocab_size=512, hidden_size=128, intermediate_size=256, num_hidden_layers=2, num_attention_heads=2
    )
    config.tie_word_embeddings = True
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        ("int8", {}),
        ("int4 packed", {}),
        ("int4 unpacked", {"include_input_output_embeddings": True, "untie_embedding_weights": True}),
    ],
)
def test_from_pretrained_quantises_once_and_gives_the_model_of_transformers(client, folder, scheme, options):
    config = transformers.TorchAoConfig(SCHEMES[scheme], **options)
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config).requires_grad_(False)
    for _ in ("maker", "later"):
        model = from_pretrained(folder, quantization_config=config)
        assert torch.equal(model(TOKENS).logits, plain(TOKENS).logits)
        assert in_daemon(*leaves(model))
        assert len(leaves(model)) == len(leaves(plain))
        assert model.is_quantized
        assert model.config.to_dict() == plain.config.to_dict()
        (folder / "model.safetensors").unlink(missing_ok=True)


def test_each_scheme_has_a_name_of_its_own(client, folder):
    from_pretrained(folder)
    for scheme in (Int8WeightOnlyConfig(), Int8WeightOnlyConfig(), SCHEMES["int8 with activations"]):
        from_pretrained(folder, quantization_config=transformers.TorchAoConfig(scheme))
    assert len(client.names()) == 3


def test_a_checkpoint_that_torchao_has_quantised_is_shared(client, folder, tmp_path):
    config = transformers.TorchAoConfig(SCHEMES["int8"])
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config).requires_grad_(False)
    plain.save_pretrained(tmp_path / "int8")
    for _ in ("maker", "later"):
        model = from_pretrained(tmp_path / "int8")
        assert torch.equal(model(TOKENS).logits, plain(TOKENS).logits)
        assert in_daemon(*leaves(model))


@pytest.mark.parametrize("only", [None, ["0.weight", "0.bias", "2.weight", "2.bias"]])
def test_a_quantised_module_is_published_like_any_other(client, only):
    module = load_module("net", lambda: net(0, "int4 packed"))
    publish("net", net(1, "int4 packed"), dtype="bfloat16", only=only)
    assert update(module)
    assert torch.equal(module(INPUT), net(1, "int4 packed")(INPUT))
    assert info(module).private_keys == []


def test_a_quantised_state_dict_is_loaded_from_torchs_file(client, tmp_path):
    torch.save(net(1, "int8").state_dict(), tmp_path / "net.pt")
    module = load_module("net", lambda: net(0), weights=tmp_path / "net.pt")
    assert torch.equal(module(INPUT), net(1, "int8")(INPUT))


def test_a_quantised_model_follows_a_trainer_that_has_floats(client, folder, tmp_path):
    config = transformers.TorchAoConfig(SCHEMES["int8"])
    model = from_pretrained(folder, name="policy", quantization_config=config)
    trainer = transformers.LlamaForCausalLM(transformers.LlamaConfig.from_pretrained(folder)).bfloat16()
    trainer.save_pretrained(tmp_path / "next")
    plain = type(trainer).from_pretrained(tmp_path / "next", quantization_config=config).requires_grad_(False)
    assert publish("policy", trainer) == update(model)
    for worker in (model, from_pretrained(folder, name="policy", quantization_config=config)):
        assert torch.equal(worker(TOKENS).logits, plain(TOKENS).logits)
        assert in_daemon(*leaves(worker))


def test_a_quantised_module_is_detached_and_attached(client):
    module = load_module("net", lambda: net(0, "int8"))
    for seed in (0, 1):
        detach(module)
        assert info(module).shared_bytes == info(module).private_bytes == 0
        if seed:
            publish("net", net(seed, "int8"))
        attach(module)
        assert torch.equal(module(INPUT), net(seed, "int8")(INPUT))

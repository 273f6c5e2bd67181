"""tensord.transformers.from_pretrained"""

import json
import os

import pytest
import torch
import transformers
from model_support import DISTILGPT2, Tally, bytes_of, in_daemon, in_processes, require_distilgpt2
from support import used_bytes
from transformers import AutoModel, AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

import tensord
from tensord.torch import attach, detach, load_module, update
from tensord.transformers import from_pretrained

TOKENS = torch.arange(3, 15)[None]
SMALL = {"vocab_size": 512, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}

VERSION = tuple(int(number) for number in transformers.__version__.split(".")[:2])
DTYPE = "dtype" if VERSION >= (4, 56) else "torch_dtype"


def gpt2(seed):
    torch.manual_seed(seed)
    return GPT2LMHeadModel(GPT2Config(**SMALL, bos_token_id=0, eos_token_id=1)).eval()


def same_output(a, b):
    return torch.equal(a(TOKENS)[0], b(TOKENS)[0])


@pytest.fixture
def folder(tmp_path):
    model = gpt2(seed=0)
    model.generation_config.max_new_tokens = 5
    model.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def test_distilgpt2_gives_the_logits_of_plain_from_pretrained(client):
    require_distilgpt2()
    plain = AutoModelForCausalLM.from_pretrained(DISTILGPT2)
    for model in (from_pretrained(DISTILGPT2), from_pretrained(AutoModelForCausalLM, DISTILGPT2)):
        assert same_output(model, plain)
        assert in_daemon(*model.parameters())
        assert model.lm_head.weight is model.transformer.wte.weight
        assert model.generation_config == plain.generation_config
        # transformers 4.46 leaves the precision out.
        assert model.config.to_dict() == plain.config.to_dict() | {DTYPE: "float32"}
    (name,) = client.names()
    # Before version 5 the default is float32 and not the checkpoint's precision, and this config names none.
    assert (name if VERSION >= (5, 0) else name.rpartition(":")[0]) == f"transformers:{DISTILGPT2}:GPT2LMHeadModel"
    assert used_bytes(client) < 1.05 * bytes_of(plain)


def test_rwkv_rescales_the_weights_of_each_revision_once(client, tmp_path):
    plain = []
    for seed in range(2):
        torch.manual_seed(seed)
        model = transformers.RwkvForCausalLM(transformers.RwkvConfig(**SMALL, rescale_every=1))
        for parameter in model.parameters():
            parameter.data += 0.1 * torch.rand_like(parameter)
        model.save_pretrained(tmp_path / str(seed))
        plain.append(AutoModelForCausalLM.from_pretrained(tmp_path / str(seed)))
    model = from_pretrained(tmp_path / "0", name="rwkv")
    assert same_output(model, plain[0])
    detach(model)
    attach(model)
    assert same_output(model, plain[0])
    client.load("rwkv", tmp_path / "1", if_different="replace")
    with pytest.warns(UserWarning, match="had been changed"):
        assert update(model)
    assert same_output(model, plain[1])


def test_workers_that_start_together_read_the_weights_once(client, folder, monkeypatch):
    reads, real = Tally(), GPT2LMHeadModel.from_pretrained
    monkeypatch.setattr(
        GPT2LMHeadModel, "from_pretrained", lambda *args, **kwargs: reads.add() or real(*args, **kwargs)
    )
    assert in_processes(4, lambda _: same_output(from_pretrained(folder), gpt2(seed=0))) == [True] * 4
    assert reads.count == 1


@pytest.mark.parametrize("fate", ["gone", "unreadable"])
def test_a_restarted_worker_needs_no_weights_file(client, folder, fate):
    in_processes(1, lambda _: from_pretrained(folder) and None)
    file = folder / "model.safetensors"
    if fate == "gone":
        file.unlink()
    else:
        # Permissions would not stop root.
        before = file.stat()
        file.write_bytes(bytes(before.st_size))
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    model = from_pretrained(folder)
    assert same_output(model, gpt2(seed=0))
    assert not model.training
    assert model.generate(TOKENS).shape == (1, TOKENS.shape[1] + 5)


@pytest.mark.parametrize(
    ("model_class", "config", "arguments"),
    [
        ("LlamaForCausalLM", {"intermediate_size": 128}, {DTYPE: torch.bfloat16, "attn_implementation": "eager"}),
        ("MixtralForCausalLM", {"intermediate_size": 32, "num_key_value_heads": 2}, {}),
        ("BertForMaskedLM", {"intermediate_size": 128}, {"layer_norm_eps": 0.1}),
        ("BertModel", {"intermediate_size": 128}, {"add_pooling_layer": False}),
        ("T5EncoderModel", {"d_ff": 128}, {DTYPE: torch.float16}),
    ],
)
def test_other_architectures_and_arguments_give_the_plain_model(client, tmp_path, model_class, config, arguments):
    model_class = getattr(transformers, model_class)
    model_class(model_class.config_class(**SMALL, **config)).save_pretrained(tmp_path)
    # torch picks some of its kernels by requires_grad, and they round differently.
    plain = model_class.from_pretrained(tmp_path, **arguments).requires_grad_(False)
    model = from_pretrained(tmp_path, **arguments)
    assert type(model) is model_class
    assert model.config._attn_implementation == plain.config._attn_implementation
    assert model.state_dict().keys() == plain.state_dict().keys()
    assert in_daemon(*model.parameters(), *model.buffers())
    assert same_output(model, plain)


@pytest.mark.parametrize("dtype", [None, "auto", torch.float16])
@pytest.mark.parametrize("config_says", ["bfloat16", None])
@pytest.mark.parametrize("model_class", [AutoModelForCausalLM, transformers.LlamaForCausalLM])
def test_precision_is_what_this_version_of_transformers_chooses(client, tmp_path, model_class, config_says, dtype):
    saved = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL, intermediate_size=128))
    saved.bfloat16().save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {DTYPE: config_says}))
    arguments = {} if dtype is None else {DTYPE: dtype}
    plain = model_class.from_pretrained(tmp_path, **arguments).requires_grad_(False)
    for _ in ("first", "later"):
        model = from_pretrained(model_class, tmp_path, **arguments)
        assert model.dtype == plain.dtype == getattr(model.config, DTYPE)
        assert same_output(model, plain)
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize("version", ["4.45.2", "6.0.0.dev0"])
def test_other_versions_of_transformers_are_refused(client, folder, monkeypatch, version):
    monkeypatch.setattr(tensord.transformers.transformers, "__version__", version)
    with pytest.raises(tensord.Unsupported, match=f"transformers {version} is not supported; pip install"):
        from_pretrained(folder)


def test_one_file_that_was_saved_over_shards_is_loaded(client, tmp_path):
    gpt2(seed=0).save_pretrained(tmp_path, max_shard_size="100KB")
    assert same_output(from_pretrained(tmp_path), gpt2(seed=0))
    gpt2(seed=1).save_pretrained(tmp_path)
    assert same_output(from_pretrained(tmp_path), gpt2(seed=1))


@pytest.mark.parametrize("variant", [None, "small"])
def test_shards_that_were_saved_beside_one_file_are_refused_until_that_is_deleted(client, tmp_path, variant):
    gpt2(seed=0).save_pretrained(tmp_path, variant=variant)
    from_pretrained(tmp_path, variant=variant)
    (stale,) = tmp_path.glob("*.safetensors")
    gpt2(seed=1).save_pretrained(tmp_path, variant=variant, max_shard_size="100KB")
    with pytest.raises(tensord.InvalidArgument, match=f"is ambiguous: it has both '{stale.name}' and .*index"):
        from_pretrained(tmp_path, variant=variant)
    stale.unlink()
    assert same_output(from_pretrained(tmp_path, variant=variant), gpt2(seed=1))


def test_a_pickle_beside_safetensors_is_refused_only_if_a_later_save_wrote_it(client, folder):
    torch.save(gpt2(seed=1).state_dict(), folder / "pytorch_model.bin")
    assert same_output(from_pretrained(folder), gpt2(seed=0))
    os.utime(folder / "model.safetensors", (1, 1))
    with pytest.raises(tensord.InvalidArgument, match=r"both 'model.safetensors' and 'pytorch_model.bin'"):
        from_pretrained(folder)
    assert same_output(from_pretrained(folder, use_safetensors=False), gpt2(seed=1))


@pytest.mark.parametrize("where", ["alone", "beside a model", "on the hub"])
def test_an_adapter_is_refused_by_name(client, folder, tmp_path, where):
    repository = tmp_path / "models--someone--lora"
    adapter = folder if where == "beside a model" else repository / "snapshots" / ("a" * 40)
    adapter.mkdir(parents=True, exist_ok=True)
    (adapter / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "base_model_name_or_path": "base"}))
    source, arguments = adapter, {}
    if where == "on the hub":
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text(adapter.name)
        source, arguments = "someone/lora", {"cache_dir": tmp_path, "local_files_only": True}
    with pytest.raises(tensord.Unsupported, match=r"holds a PEFT adapter.*PeftModel.from_pretrained"):
        from_pretrained(source, **arguments)


def test_requests_for_the_same_weights_share_a_name_and_others_do_not(client, folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    from_pretrained(folder)
    from_pretrained(AutoModelForCausalLM, "model/", dtype="float32", device_map="cpu")
    from_pretrained("./model", model_class=GPT2LMHeadModel, attn_implementation="eager", use_cache=False)
    (record,) = client.list()
    assert record["name"] == f"transformers:{folder}:GPT2LMHeadModel"

    assert type(from_pretrained(AutoModel, folder)).__name__ == "GPT2Model"
    assert from_pretrained(folder, dtype=torch.bfloat16).dtype == torch.bfloat16
    assert len(from_pretrained(folder, n_layer=1).transformer.h) == 1
    assert from_pretrained(folder, config=GPT2Config.from_pretrained(folder, n_layer=3)).config.n_layer == 3
    assert len(client.names()) == 5
    assert client.info(record["name"])["revision"] == record["revision"]


def test_changed_files_become_a_new_revision_that_running_models_can_follow(client, folder):
    running = from_pretrained(folder)
    gpt2(seed=1).save_pretrained(folder)
    assert same_output(from_pretrained(folder), gpt2(seed=1))
    assert same_output(running, gpt2(seed=0))
    assert update(running) == client.list()[0]["revision"]
    assert same_output(running, gpt2(seed=1))


@pytest.mark.filterwarnings("error:.*another config")
def test_an_update_warns_if_the_config_has_changed_with_the_weights(client, folder):
    running = from_pretrained(folder)
    gpt2(seed=1).save_pretrained(folder)
    from_pretrained(folder, use_cache=False)
    assert update(running)

    changed = gpt2(seed=2)
    changed.config.activation_function = "relu"
    changed.save_pretrained(folder)
    from_pretrained(folder)
    with pytest.warns(UserWarning, match="was loaded with another config than this model"):
        assert update(running)


def test_a_new_commit_on_the_hub_becomes_a_new_revision(client, tmp_path):
    repository = tmp_path / "models--someone--tiny"
    for seed, commit in enumerate(["a" * 40, "b" * 40]):
        gpt2(seed).save_pretrained(repository / "snapshots" / commit)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / "main").write_text(commit)
        assert same_output(from_pretrained("someone/tiny", cache_dir=tmp_path, local_files_only=True), gpt2(seed))
    assert client.names() == ["transformers:someone/tiny:GPT2LMHeadModel"]

    pinned = from_pretrained("someone/tiny", revision="a" * 40, cache_dir=tmp_path, local_files_only=True)
    assert same_output(pinned, gpt2(seed=0))
    assert len(client.names()) == 2


def test_what_release_0_1_0_published_is_kept_until_the_files_change(client, folder):
    from_pretrained(folder, name="chat")
    meta = {key: client.get("chat").meta[key] for key in ("transformers.origin", "transformers.versions")}
    revision = client.put("chat", gpt2(seed=0).state_dict(), meta)
    from_pretrained(folder, name="chat")
    assert client.info("chat")["revision"] == revision

    gpt2(seed=1).save_pretrained(folder)
    assert same_output(from_pretrained(folder, name="chat"), gpt2(seed=1))


def test_a_given_name_follows_its_latest_arguments(client, folder):
    from_pretrained(folder, name="chat")
    assert from_pretrained(folder, name="chat", dtype="bfloat16").dtype == torch.bfloat16


def test_a_revision_put_by_hand_stays_and_may_lack_the_base_models_prefix(client, folder):
    running = from_pretrained(folder, name="chat", client=client)
    revision = client.put("chat", gpt2(seed=1).transformer.state_dict())
    assert update(running) == revision
    assert same_output(running, gpt2(seed=1))

    gpt2(seed=2).save_pretrained(folder)
    assert same_output(from_pretrained(folder, name="chat"), gpt2(seed=1))


def test_a_worker_that_starts_on_a_revision_put_by_hand_computes_its_own_buffers_as_transformers_does(client, tmp_path):
    config = transformers.GPTJConfig(**SMALL, rotary_dim=12, bos_token_id=0, eos_token_id=1)
    transformers.GPTJForCausalLM(config).bfloat16().save_pretrained(tmp_path)
    plain = transformers.GPTJForCausalLM.from_pretrained(tmp_path).requires_grad_(False)
    client.put("chat", plain.state_dict())
    torch.testing.assert_close(
        dict(from_pretrained(tmp_path, name="chat").named_buffers()), dict(plain.named_buffers()), rtol=0, atol=0
    )


def test_plain_from_pretrained_works_as_a_build(client, folder):
    for _ in ("maker", "later"):
        model = load_module("chat", lambda: GPT2LMHeadModel.from_pretrained(folder))
        assert in_daemon(*model.parameters())
        assert model.lm_head.weight is model.transformer.wte.weight
        assert same_output(model, gpt2(seed=0))


@pytest.mark.parametrize(
    "arguments",
    [{"load_in_8bit": True}, {"quantization_config": {}}],
)
def test_arguments_that_cannot_work_are_refused(client, folder, arguments):
    with pytest.raises(tensord.Unsupported, match=f"{next(iter(arguments))}.* is not supported.*leave it out"):
        from_pretrained(folder, **arguments)
    assert client.names() == []


@pytest.mark.parametrize("device_map", ["balanced", {"transformer": "cpu", "lm_head": "disk"}])
def test_model_on_several_devices_is_refused(client, folder, device_map):
    with pytest.raises(tensord.Unsupported, match="lies on one device"):
        from_pretrained(folder, device_map=device_map)


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch has a GPU here")
@pytest.mark.parametrize("arguments", [{"device": "cuda"}, {"device_map": "cuda:0"}, {"device_map": {"": 0}}])
def test_gpu_that_torch_cannot_use_is_refused(client, folder, arguments):
    with pytest.raises(tensord.Unsupported, match="needs a GPU that torch can use"):
        from_pretrained(folder, **arguments)
    assert client.names() == []


def test_cpu_as_the_device_changes_nothing(client, folder):
    assert same_output(from_pretrained(folder, device="cpu"), from_pretrained(folder, device_map={"": "cpu"}))
    assert len(client.names()) == 1


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"quantization_config": {"quant_method": "gptq"}}, tensord.Unsupported, "is quantized"),
        ({"architectures": None}, tensord.InvalidArgument, "names no model class.*give one"),
    ],
)
def test_configs_that_cannot_work_are_refused(client, folder, change, error, message):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(error, match=message):
        from_pretrained(folder)


def test_wrong_arguments_are_refused(client, folder):
    for arguments in [(AutoModel,), (folder, AutoModel), (dict, folder)]:
        with pytest.raises(tensord.InvalidArgument, match="give a hub id or a folder"):
            from_pretrained(*arguments)
    with pytest.raises(tensord.InvalidArgument, match="dtype must be"):
        from_pretrained(folder, dtype="float17")
    for path in (folder / "missing", folder / "model.safetensors"):
        with pytest.raises(tensord.NotFound, match="is not a folder"):
            from_pretrained(path)

"""A checkpoint as the next revision of a model from from_pretrained."""

import subprocess

import pytest
import torch
import transformers
from model_support import Tally, after_the_next_get, bytes_of, in_processes
from safetensors.torch import load_file, save_file
from support import PATIENCE, PROGRAMS, eventually, used_bytes

import tensord
from tensord.torch import attach, detach, info, publish, update
from tensord.transformers import from_pretrained

VERSION = tuple(int(number) for number in transformers.__version__.split(".")[:2])
DTYPE = "dtype" if VERSION >= (4, 56) else "torch_dtype"
SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SMALL | {"vocab_size": 256, "num_key_value_heads": 2}
VISION = SMALL | {"image_size": 8, "patch_size": 4}
TOKENS = {"input_ids": torch.arange(3, 15)[None]}
PIXELS = {"pixel_values": torch.linspace(-1, 1, 192).view(1, 3, 8, 8)}
MODELS = {
    "ViTForImageClassification": (VISION, PIXELS),
    "MixtralForCausalLM": (TEXT, TOKENS),
    "LlavaForConditionalGeneration": (
        {
            "text_config": TEXT | {"model_type": "llama"},
            "vision_config": VISION,
            "image_token_index": 1,
            "image_seq_length": 0,
        },
        TOKENS,
    ),
}


def saved(name, seed, folder):
    model_class = getattr(transformers, name)
    torch.manual_seed(seed)
    settings = {key: dict(value) if isinstance(value, dict) else value for key, value in MODELS[name][0].items()}
    model_class(model_class.config_class(**settings)).save_pretrained(folder / str(seed))
    return folder / str(seed)


def logits(model):
    with torch.no_grad():
        return model.requires_grad_(False)(**MODELS[type(model).__name__][1]).logits


def expected(model, folder, **arguments):
    plain = type(model).from_pretrained(folder, **arguments)
    # torch 2.6 sums in another order for weights that are not aligned, as those of a mapped file may be.
    for parameter in plain.parameters():
        parameter.data = parameter.data.clone()
    return logits(plain)


def put(name, folder):
    subprocess.run([PROGRAMS / "tensorctl", "put", name, folder], check=True, capture_output=True, timeout=PATIENCE)


@pytest.mark.parametrize("name", MODELS)
def test_its_own_folder_is_converted_once_for_running_workers_and_new_ones(client, tmp_path, monkeypatch, name):
    first = saved(name, 0, tmp_path)
    running = from_pretrained(first, name="m")
    model_class, loads = type(running), Tally()
    real = model_class.from_pretrained
    for seed in (1, 2):
        put("m", folder := saved(name, seed, tmp_path))
        revision, wanted = client.info("m")["revision"], expected(running, folder)

        def work(index, revision=revision, wanted=wanted):
            monkeypatch.setattr(model_class, "from_pretrained", lambda *a, **k: loads.add() or real(*a, **k))
            model = running if index and update(running) else from_pretrained(first, name="m")
            assert (info(model).revision, info(model).meta) == (revision, {"format": "pt"})
            assert not set(info(model).private_keys) & set(model.state_dict())
            return torch.equal(logits(model), wanted)

        assert in_processes(3, work) == [True] * 3
        assert loads.count == (seed if len(client.names()) == 2 else 0)
        assert client.info("m")["revision"] == revision


def test_renaming_copies_nothing_and_the_second_name_goes_with_its_use(client, tmp_path):
    model = from_pretrained(first := saved("ViTForImageClassification", 0, tmp_path), name="m")
    put("m", first)
    assert update(model)
    eventually(lambda: used_bytes(client) < 1.2 * bytes_of(model))
    publish("m", model)
    assert update(model)
    assert client.names() == ["m"]


@pytest.mark.parametrize("fault", ["missing", "shape"])
@pytest.mark.parametrize("name", ["ViTForImageClassification", "MixtralForCausalLM"])
def test_a_checkpoint_that_still_does_not_fit_is_refused_by_its_keys(client, tmp_path, name, fault):
    model = from_pretrained(first := saved(name, 0, tmp_path), name="m")
    state = load_file(saved(name, 1, tmp_path) / "model.safetensors")
    key = next(key for key in state if key.endswith(("experts.3.w2.weight", "1.attention.attention.query.weight")))
    state[key if fault == "shape" else "other"] = state.pop(key)[:5].clone()
    save_file(state, tmp_path / "bad.safetensors")
    put("m", tmp_path / "bad.safetensors")
    for call in (lambda: update(model), lambda: from_pretrained(first, name="m")):
        with pytest.raises(tensord.InvalidArgument, match=r"does not fit.*(experts|q_proj|query).*remove the name"):
            call()
    assert update(model) is None
    assert torch.equal(logits(model), expected(model, first))
    assert client.names() == ["m"]


def test_floats_come_in_the_dtype_that_the_workers_asked_for(client, tmp_path):
    half = {DTYPE: torch.bfloat16}
    model = from_pretrained(saved("MixtralForCausalLM", 0, tmp_path), name="m", **half)
    put("m", folder := saved("MixtralForCausalLM", 1, tmp_path))
    assert update(model)
    assert torch.equal(logits(model), expected(model, folder, **half))

    folder = saved("MixtralForCausalLM", 2, tmp_path)
    revision = publish("m", type(model).from_pretrained(folder), meta={"step": "2"})
    assert (update(model), info(model).meta) == (revision, {"step": "2"})
    assert torch.equal(logits(model), expected(model, folder, **half))


def test_an_old_checkpoint_with_other_names_and_no_prefix_fits(client, tmp_path):
    config = transformers.BertConfig(**SMALL, vocab_size=256)
    transformers.BertModel(config).save_pretrained(tmp_path)
    model, trained = from_pretrained(tmp_path, name="m"), transformers.BertForPreTraining(config)
    old = {
        key.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta"): tensor
        for key, tensor in trained.state_dict().items()
    }
    torch.save(old, tmp_path / "pytorch_model.bin")
    client.load("m", tmp_path / "pytorch_model.bin", "replace")
    assert update(model)
    torch.testing.assert_close(model.state_dict(), trained.bert.state_dict(), rtol=0, atol=0)


if VERSION >= (5, 0):

    def transpose_on_loading():
        from transformers.conversion_mapping import register_checkpoint_conversion_mapping
        from transformers.core_model_loading import Transpose, WeightConverter

        turned = WeightConverter("o_proj.weight", "o_proj.weight", operations=[Transpose(0, 1)])
        register_checkpoint_conversion_mapping("mixtral", [turned], overwrite=True)

    def test_a_conversion_that_keeps_the_key_applies_to_files_and_not_to_state_dicts(client, tmp_path):
        def work(_):
            transpose_on_loading()
            half = {DTYPE: torch.bfloat16}
            folders = [saved("MixtralForCausalLM", seed, tmp_path) for seed in range(2)]
            for arguments in ({}, half):
                model = from_pretrained(folders[0], name=f"m{arguments}", **arguments)
                put(f"m{arguments}", folders[1])
                assert update(model)
                assert torch.equal(logits(model), expected(model, folders[1], **arguments))
                publish(f"m{arguments}", type(model).from_pretrained(folders[0]))
                assert update(model)
                assert torch.equal(logits(model), expected(model, folders[0], **arguments))

        in_processes(1, work)

    @pytest.mark.parametrize("change", ["put", "remove"])
    @pytest.mark.parametrize("call", ["update", "attach", "from_pretrained"])
    def test_a_file_is_converted_although_the_name_changes_just_after_it_was_got(client, tmp_path, call, change):
        def work(_):
            transpose_on_loading()
            first, second = (saved("MixtralForCausalLM", seed, tmp_path) for seed in range(2))
            model = from_pretrained(first, name="m")
            # Without save_pretrained's meta, and with keys and shapes that fit, only the path tells it is a file.
            save_file(load_file(second / "model.safetensors"), tmp_path / "bare.safetensors")
            put("m", tmp_path / "bare.safetensors")
            revision = client.info("m")["revision"]
            if call == "attach":
                detach(model)
            with after_the_next_get(lambda: client.put("m", b"later") if change == "put" else client.remove("m")):
                if call == "from_pretrained":
                    model = from_pretrained(first, name="m")
                else:
                    {"update": update, "attach": attach}[call](model)
            assert info(model).revision == revision
            assert torch.equal(logits(model), expected(model, second))

        in_processes(1, work)

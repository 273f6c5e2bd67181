"""The parts of the connector that need no vLLM. tests/engines has the rest."""

import sys
from types import SimpleNamespace

import pytest
import torch
from cuda_support import with_cuda
from kv_caches import LAYOUTS, assert_blocks_move_between_caches

import tensord
import tensord.vllm
from tensord.vllm._hashing import digest
from tensord.vllm._keys import Keys
from tensord.vllm._kv_cache import GpuKvCache, open_kv_cache
from tensord.vllm._options import Options
from tensord.vllm._store import Store


@pytest.mark.parametrize("version", ["0.31.2", "0.33.0", "0.320.0", "0.32.0rc1", "0.32.1.dev5+gabc", "dev"])
def test_another_version_of_vllm_is_refused(version, tmp_path, monkeypatch):
    (tmp_path / "vllm.py").write_text(f"__version__ = {version!r}")
    monkeypatch.syspath_prepend(tmp_path)
    try:
        with pytest.raises(tensord.Unsupported) as error:
            _ = tensord.vllm.TensordConnector
    finally:
        sys.modules.pop("vllm", None)
    assert f"works with vLLM 0.32, and this is {version};" in str(error.value)


@pytest.mark.parametrize(
    "given", [{"pol": "kv"}, {"pool": ""}, {"socket": 5}, {"timeout": 0}, {"timeout": "1"}, {"timeout": float("nan")}]
)
def test_a_bad_option_is_named(given):
    with pytest.raises(tensord.InvalidArgument, match=next(iter(given))):
        Options.parse(given)


def test_a_pool_that_would_not_do_is_refused(daemon):
    for pool, block_bytes, message in (("kv", 1, r"one of \['default'\]"), ("default", 3 << 30, "smaller than one")):
        store = Store(Options(pool), 0, block_bytes)
        with pytest.raises(tensord.InvalidArgument, match=message):
            store.check_pool()
        store.close()


def test_values_that_differ_have_different_digests():
    square = torch.arange(4, dtype=torch.int32).view(2, 2)
    values = [None, "None", b"None", 1, 1.0, True, "1", ["a", "b"], ["ab"], [["a"], "b"], {"a": "b"}, [["a", "b"]]]
    values += [square, square.T, square.view(4), square.view(torch.float32)]
    assert len(set(map(digest, values))) == len(values)
    assert digest(square.T) == digest(square.T.contiguous())


def names(tokens=range(12), model=b"model", **fields):
    plain = {"cache_salt": None, "prompt_embeds": None, "prompt_is_token_ids": None, "resumable": False}
    keys = Keys(SimpleNamespace(all_token_ids=list(tokens), **plain | {"mm_features": []} | fields), 4)
    return keys.names(model, 0, keys.within(len(tokens)))


def image(pixel=0, identifier="image", offset=6):
    data = None if pixel is None else SimpleNamespace(get_data=lambda: {"pixels": torch.tensor([pixel])})
    place = SimpleNamespace(offset=offset, length=3, is_embed=None)
    return [SimpleNamespace(data=data, identifier=identifier, mm_hash=identifier, mm_position=place, modality="image")]


def test_a_name_depends_on_all_up_to_the_end_of_its_block():
    from_the_first = [names(model=b"other"), names(cache_salt="salt"), names(prompt_embeds=torch.zeros(12, 2))]
    from_the_second = [names([*range(7), 99, *range(8, 12)])]
    from_the_second += [names(mm_features=one) for one in (image(), image(1), image(0, "other"), image(offset=7))]
    variants = [names(), *from_the_first, *from_the_second]
    assert [len(set(column)) for column in zip(*variants, strict=True)] == [4, 9, 9]
    assert names(range(11)) == names()[:2]


def test_names_are_those_of_the_first_format():
    """Blocks on a disk outlive an upgrade. A change of these needs another number in the prefix."""
    assert names(range(4)) == ["vllm/1/6d6f64656c/b767b1e0877b75c16812215ff86f1b4eaff1089a5971da786728c4380e49b11c"]
    assert names(cache_salt="salt", prompt_embeds=torch.ones(12, 2), mm_features=image())[2] == (
        "vllm/1/6d6f64656c/f8024434240e8d2e63feb0ce2eeac4f361fe09af109e1e96a3efb4ea6964d05f"
    )


def test_what_cannot_be_hashed_has_no_name():
    assert names(mm_features=image(None)) == names()[:1]
    assert names(resumable=True) == []


@pytest.mark.parametrize("layout", LAYOUTS)
def test_blocks_move_between_caches(client, layout):
    assert_blocks_move_between_caches(client, layout, "cpu")


@with_cuda
def test_a_gpu_would_copy_to_and_from_page_locked_pool_memory(client, folder):
    client.put("saved", b"block")
    for value in (client.empty(5, "uint8"), tensord.connect().get("saved")):
        array = GpuKvCache._pinned(value)
        assert (array.data_ptr(), array.shape, value.is_pinned) == (value.data_ptr(), (5,), True)


@pytest.mark.parametrize("layer", [None, torch.zeros(2, 6, 4, 2, 8), torch.zeros(6, 2, 4, 4), torch.zeros(7, 2, 4, 8)])
def test_a_layout_that_is_not_understood_is_refused(layer):
    with pytest.raises(tensord.Unsupported, match="does not understand the KV cache of first"):
        open_kv_cache({"first": layer}, 6, {"first": 2 * 4 * 8 * 4})

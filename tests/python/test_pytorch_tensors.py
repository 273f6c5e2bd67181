"""torch's tensors in and out, and copy-on-write for read-only data."""

import resource
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support import eventually, in_child, used_bytes

import tensord

LARGE = 1 << 20


def same(left, right):
    return (left.dtype, left.shape) == (right.dtype, right.shape) and torch.equal(left.double(), right.double())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "int64", "bool"])
def test_each_tensor_comes_back_with_its_dtype_and_shape(client, dtype):
    matrix = torch.arange(12).reshape(3, 4).to(getattr(torch, dtype))
    state = {"matrix": matrix, "strided": matrix.T[::2], "scalar": matrix[1, 1], "no elements": matrix[:0]}
    client.put("bundle", state)
    together = client.get("bundle").torch()
    for key, expected in state.items():
        client.put("alone", expected)
        assert client.get("alone").dtype == dtype
        assert same(client.get("alone").torch(), expected)
        # Older versions take no 8-bit floats through DLPack.
        if torch.__version__ >= "2.10" or not dtype.startswith("float8"):
            assert same(torch.from_dlpack(client.get("alone")), expected)
        assert same(together[key], expected)


def test_writable_memory_is_shared_both_ways(client):
    t = client.zeros((2, 3), torch.bfloat16, device=torch.device("cpu"))
    assert t.torch().data_ptr() == torch.from_dlpack(t).data_ptr() == t.data_ptr()
    t[:, 1].torch().add_(2)
    assert t.numpy().tolist() == [[0, 2, 0], [0, 2, 0]]
    source = torch.zeros(2, 3).T
    assert (tensord.wrap(source).data_ptr(), tensord.wrap(source).strides) == (source.data_ptr(), (4, 12))


def test_gradients_and_lazy_conjugates_are_resolved(client):
    leaf = torch.ones(2, requires_grad=True)
    client.put("name", {"leaf": leaf, "result": leaf * 2, "conjugate": torch.tensor([1 + 2j]).conj()})
    assert [array.tolist() for array in client.get("name").numpy().values()] == [[1, 1], [2, 2], [1 - 2j]]
    assert leaf.requires_grad


def test_putting_a_state_dict_leaves_it_unchanged(client):
    state = torch.nn.Linear(300, 300).state_dict()
    before = {key: (tensor, tensor.data_ptr(), tensor.clone()) for key, tensor in state.items()}
    client.put("model", state)
    assert list(state) == list(before)
    for key, (tensor, pointer, elements) in before.items():
        assert state[key] is tensor
        assert tensor.data_ptr() == pointer
        assert same(tensor, elements)
        tensor.zero_()
        assert same(client.get("model")[key].torch(), elements)


@pytest.mark.parametrize("size", [4, LARGE])
@pytest.mark.parametrize("convert", [tensord.Tensor.torch, torch.from_dlpack], ids=["torch", "dlpack"])
def test_torch_writes_to_read_only_data_and_nobody_else_sees_it(client, size, convert):
    client.put("name", np.ones(size, np.float32))
    t = client.get("name")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        written = convert(t).mul_(3)
    assert (written == 3).all()
    assert (convert(t) == 1).all()
    assert (t.numpy() == 1).all()
    in_child(lambda: np.testing.assert_array_equal(tensord.connect().get("name"), 1))


def test_a_private_mapping_shows_the_pools_own_pages(client):
    writer = client.zeros(LARGE)
    client.put("name", writer, writable=True)
    with tensord.connect() as reader:
        mapped = reader.get("name").torch()
    writer.numpy()[-1] = 5
    assert mapped[-1] == 5


def test_a_private_mapping_holds_its_buffer_and_does_not_survive_recycling(client):
    client.put("name", np.ones(LARGE, np.float32))
    written = client.get("name").torch()
    written[0] = 9
    client.remove("name")
    assert used_bytes(client) >= 4 * LARGE
    assert (written[1:] == 1).all()
    del written
    eventually(lambda: used_bytes(client) == 0)

    misses = client.pools()[0]["misses"]
    client.put("name", np.full(LARGE, 2, np.float32))
    assert client.pools()[0]["misses"] == misses
    assert (client.get("name").torch() == 2).all()


@pytest.mark.parametrize("size", [4, LARGE])
def test_a_bundle_gets_one_mapping_and_tied_weights_stay_tied(client, size):
    weight = torch.zeros(size)
    client.put("model", {"embedding": weight, "bias": torch.ones(4), "head": weight.detach()})
    assert used_bytes(client) < 6 * LARGE + 4096
    bundle = client.get("model")
    state = bundle.torch()
    assert len({state[key].data_ptr() - bundle[key].data_ptr() for key in bundle}) == 1
    state["embedding"][0] = 5
    assert (state["head"][0], bundle.torch()["head"][0]) == (5, 0)


def test_negative_strides_never_reach_torch(client):
    t = client.tensor([1, 2, 3])
    with pytest.raises(tensord.Unsupported, match="clone"):
        t[::-1].torch()
    client.put("name", t)
    assert t[::-1].torch().tolist() == [3, 2, 1]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_tensors_that_are_not_dense_are_refused_by_key(client):
    refused = {
        "sparse": torch.eye(2).to_sparse(),
        "nested": torch.nested.nested_tensor([torch.zeros(1), torch.zeros(2)]),
        "meta": torch.empty(2, device="meta"),
    }
    for cause, tensor in refused.items():
        with pytest.raises(tensord.InvalidArgument, match=f"the-key.*{cause}"):
            client.put("name", {"good": torch.zeros(2), "the-key": tensor})
    assert (client.names(), used_bytes(client)) == ([], 0)


@pytest.mark.parametrize("convert", [tensord.Tensor.torch, torch.from_dlpack], ids=["torch", "dlpack"])
@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="this torch has no 4-bit floats")
def test_a_files_4_bit_floats_reach_torch_in_pairs(client, tmp_path, convert):
    pairs = torch.arange(6, dtype=torch.uint8).view(2, 3)
    save_file({"w": pairs.view(torch.float4_e2m1fn_x2)}, tmp_path / "f4.safetensors")
    loaded = client.load("name", tmp_path / "f4.safetensors")["w"]
    assert (loaded.dtype, loaded.shape) == ("float4_e2m1fn", (2, 6))
    for t in (loaded, loaded.clone()):
        assert convert(t).dtype == torch.float4_e2m1fn_x2
        assert torch.equal(convert(t).view(torch.uint8), pairs)


def test_running_out_of_mappings_names_the_cure(client):
    client.put("name", np.ones(LARGE, np.float32))

    def exhaust():
        t = client.get("name")
        kept = [t.torch()]
        size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        # The kernel refuses a mapping alike for this limit and for vm.max_map_count.
        resource.setrlimit(resource.RLIMIT_AS, (size + 64 * t.nbytes, resource.RLIM_INFINITY))
        with pytest.raises(tensord.OutOfMemory, match=r"vm.max_map_count.*keep one and use it again"):
            kept.extend(t.torch() for _ in range(100))
        del kept[1:]
        assert t.torch()[-1] == kept[0][-1] == 1

    in_child(exhaust)

"""GPU tensors with torch, transformers and CuPy. Their kernels need a real GPU: see scripts/test-gpu."""

import importlib.util

import pytest
from cuda_support import ON_REAL_GPU, with_cuda
from support import eventually

import tensord

# Clock cycles, for a kernel that outlasts the calls after it.
LONG = 1_000_000_000


def needs(*modules):
    missing = [module for module in modules if importlib.util.find_spec(module) is None]
    reason = f"it needs {', '.join(missing)}" if ON_REAL_GPU else "it needs a real GPU; see scripts/test-gpu"
    return pytest.mark.skipif(bool(missing) or not ON_REAL_GPU, reason=reason)


@needs("torch")
@with_cuda
def test_torch_writes_in_place_and_publishing_waits_for_its_stream(client, folder):
    import torch

    for name, convert in (("method", tensord.Tensor.torch), ("dlpack", torch.from_dlpack)):
        tensor = client.zeros(1 << 20, "bfloat16", device="cuda:0")
        with torch.cuda.stream(torch.cuda.Stream()):
            array = convert(tensor)
            assert (array.data_ptr(), array.dtype) == (tensor.data_ptr(), torch.bfloat16)
            torch.cuda._sleep(LONG)
            array += 3
        client.put(name, tensor)
        assert client.get(name).torch().eq(3).all()


@needs("torch")
@with_cuda
def test_torchs_own_gpu_tensors_are_copied_after_their_work(client, folder):
    import torch

    with torch.cuda.stream(torch.cuda.Stream()):
        array = torch.zeros(2, 3, device="cuda")
        torch.cuda._sleep(LONG)
        array += torch.arange(3, device="cuda")
        client.put("name", {"plain": array, "transposed": array.clone().T})
    value = client.get("name")
    assert value["plain"].device == "cuda:0"
    assert value.torch()["transposed"].tolist() == [[0, 0], [1, 1], [2, 2]]


@needs("torch")
@with_cuda
def test_release_does_not_break_torchs_graph_capture(client, folder):
    import torch

    kept, dropped = (client.zeros(4, device="cuda:0") for _ in range(2))
    array = kept.torch()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dropped.close()
        array += 1
    graph.replay()
    assert array.tolist() == [1] * 4
    eventually(lambda: client.pools()[1]["buffers"] == 1)


@needs("torch")
@with_cuda
def test_modules_share_and_update_weights_on_the_gpu(client, folder):
    import torch

    from tensord.torch import load_module, update

    def build():
        return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)).eval()

    first, second = (load_module("model", build, device="cuda", client=client) for _ in range(2))
    assert first[0].weight.is_cuda
    assert first[0].weight.data_ptr() == second[0].weight.data_ptr()
    batch = torch.ones(2, 4, device="cuda")
    assert torch.equal(first(batch), second(batch))

    newer = build().cuda()
    client.put("model", newer.state_dict())
    assert update(first) is not None
    assert torch.equal(first(batch), newer(batch))
    with pytest.raises(tensord.InvalidArgument, match="is on cuda:0, not on cpu"):
        load_module("model", build, device="cpu", client=client)


@needs("torch", "transformers")
@with_cuda
def test_transformers_model_on_the_gpu_has_a_name_of_its_own(client, folder):
    import torch
    import transformers

    from tensord.transformers import from_pretrained

    config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=8, vocab_size=16, bos_token_id=0, eos_token_id=0)
    reference = transformers.GPT2LMHeadModel(config).eval()
    reference.save_pretrained(folder)
    model = from_pretrained(folder, device="cuda", client=client)
    again = from_pretrained(folder, device_map="cuda:0", client=client)
    assert model.lm_head.weight.data_ptr() == again.transformer.wte.weight.data_ptr()
    tokens = torch.tensor([[1, 2, 3]], device="cuda")
    torch.testing.assert_close(model(tokens).logits, reference.cuda()(tokens).logits)
    assert from_pretrained(folder, client=client).device.type == "cpu"
    assert len(client.names()) == 2


@needs("cupy")
@with_cuda
def test_cupy_takes_and_gives_gpu_arrays(client, folder):
    import cupy

    for convert in (cupy.from_dlpack, cupy.asarray):
        tensor = client.zeros(4, device="cuda:0")
        array = convert(tensor)
        assert array.data.ptr == tensor.data_ptr()
        array += 2
        assert tensor.to("cpu").numpy().tolist() == [2] * 4
    with cupy.cuda.Stream(non_blocking=True):
        client.put("name", cupy.arange(3))
    assert cupy.from_dlpack(client.get("name")).tolist() == [0, 1, 2]


@needs("torch")
@with_cuda
def test_vllms_blocks_move_after_the_work_that_was_launched_before(client, folder):
    import torch
    from kv_caches import LAYOUTS, assert_blocks_move_between_caches

    with torch.cuda.stream(torch.cuda.Stream()):
        for layout in LAYOUTS:
            assert_blocks_move_between_caches(client, layout, "cuda", lambda: torch.cuda._sleep(LONG // 4))

"""What load, load_module and tensorctl put read: floats in another dtype, and the files of torch.save."""

import itertools
import json
import os
import pty
import subprocess

import numpy as np
import pytest
import torch
from model_support import in_daemon
from safetensors.torch import save_file
from support import PATIENCE, PROGRAMS, python_command, used_bytes
from torch import nn

import tensord
from tensord.torch import load_module

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def assert_same(found, expected):
    """To the bit, but for the payloads of NaNs."""
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert torch.equal(found.isnan(), expected.isnan())
    assert torch.equal(*(one[~one.isnan()].view(torch.uint8) for one in (found, expected)))


def hard_values(dtype):
    """Every value of 16 bits. Wider ones also get the midpoints between those, their neighbours, and random bits."""
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    if dtype.itemsize == 2:
        return patterns.view(dtype)
    exact = [patterns.view(narrow).double() for narrow in FLOATS[:2]]
    middles = torch.cat([(one[1:] + one[:-1]) / 2 for one in exact] + [torch.tensor([65520.0, -65520.0])]).to(dtype)
    beside = [torch.nextafter(middles, middles * factor) for factor in (0, 2)]
    noise = torch.randint(256, (1 << 19,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    return torch.cat([*(one.to(dtype) for one in exact), middles, *beside, noise.view(dtype)])


def tensorctl(*arguments):
    return subprocess.run([PROGRAMS / "tensorctl", *arguments], capture_output=True, text=True, timeout=PATIENCE)


@pytest.mark.parametrize(("given", "wanted"), list(itertools.product(FLOATS, FLOATS)), ids=str)
def test_floats_are_rounded_as_torch_does(client, tmp_path, given, wanted):
    values = hard_values(given)
    save_file({"w": values}, tmp_path / "w.safetensors")
    assert_same(client.load("w", tmp_path / "w.safetensors", dtype=wanted)["w"].torch(), values.to(wanted))


@pytest.mark.parametrize("ending", ["safetensors", "pt"])
def test_only_floats_are_converted_and_only_if_asked(client, tmp_path, ending):
    state = {
        "ids": torch.tensor([2**53 + 1]),
        "mask": torch.tensor([True, False, True]),
        "eight": torch.tensor([0.5, 448]).to(torch.float8_e4m3fn),
        "complex": torch.tensor([1 + 2j]),
        "scalar": torch.tensor(1 / 3),
        "none": torch.empty(0, 3),
        "large": torch.linspace(-1, 1, 3_000_001).half(),
    }
    path = tmp_path / f"m.{ending}"
    (torch.save if ending == "pt" else save_file)(state, path)
    for name, dtype in [("as is", None), ("converted", "float64")]:
        loaded = client.load(name, path, dtype=dtype).torch()
        assert loaded.keys() == state.keys()
        for key, tensor in state.items():
            expected = tensor.double() if dtype and tensor.dtype in FLOATS else tensor
            assert (loaded[key].dtype, loaded[key].shape) == (expected.dtype, expected.shape)
            assert tensord.wrap(loaded[key]).tobytes() == tensord.wrap(expected).tobytes()


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("stored", ["<f8", ">f8", ">f2"])
def test_npy_files_of_any_order_are_converted(client, tmp_path, stored, order):
    array = np.arange(35).reshape(5, 7).astype(stored, order=order)
    np.save(tmp_path / "a.npy", array)
    loaded = client.load("a", tmp_path / "a.npy", dtype=np.float32).numpy()
    assert loaded.dtype == np.float32
    assert (loaded == array).all()


@pytest.mark.parametrize("ending", ["safetensors", "pt"])
def test_the_dtype_is_part_of_the_source(client, tmp_path, ending):
    path, save = tmp_path / f"m.{ending}", torch.save if ending == "pt" else save_file
    save({"w": torch.ones(2)}, path)
    first = client.load("m", path, dtype="float16").revision
    assert client.load("m", path, dtype=torch.float16).revision == first
    for other in (None, "bfloat16"):
        with pytest.raises(tensord.AlreadyExists, match=f"{ending} as float16"):
            client.load("m", path, dtype=other)
    assert client.load("m", path, "keep").revision == first
    save({"w": torch.zeros(3)}, path)
    assert client.load("m", path, dtype="float16")["w"].numpy().tolist() == [0, 0, 0]
    assert client.load("m", path, "replace", dtype="bfloat16")["w"].dtype == "bfloat16"


@pytest.mark.parametrize("dtype", ["int8", torch.float8_e5m2, "float17"])
def test_other_dtypes_are_refused(client, tmp_path, dtype):
    save_file({"w": torch.ones(2)}, tmp_path / "m.safetensors")
    with pytest.raises(tensord.InvalidArgument, match="use float16, bfloat16"):
        client.load("m", tmp_path / "m.safetensors", dtype=dtype)
    assert tensorctl("put", "m", tmp_path / "m.safetensors", "--dtype", str(dtype)).returncode == 2


def test_tensorctl_converts_and_names_the_cure_for_torchs_files(client, tmp_path):
    save_file({"w": torch.ones(2)}, tmp_path / "m.safetensors")
    assert tensorctl("put", "m", tmp_path / "m.safetensors", "--dtype", "bfloat16").returncode == 0
    revision = client.info("m")["revision"]
    assert client.load("m", tmp_path / "m.safetensors", dtype="bfloat16").revision == revision
    torch.save({"w": torch.ones(2)}, tmp_path / "m.pt")
    assert "Python's client.load" in tensorctl("put", "m", tmp_path / "m.pt").stderr


def test_torchs_old_format_is_refused_with_the_cure(client, tmp_path):
    torch.save({"w": torch.ones(1)}, tmp_path / "m.bin", _use_new_zipfile_serialization=False)
    with pytest.raises(tensord.Unsupported, match="save it again"):
        client.load("m", tmp_path / "m.bin")


def test_torchs_files_keep_ties_and_may_have_views(client, tmp_path):
    table = torch.arange(1 << 20).float().view(1024, 1024)
    state = {"a": table, "b": table, "turned": table[:4, :8].t()}
    torch.save(state, tmp_path / "m.bin")
    reports = []
    loaded = client.load("m", tmp_path / "m.bin", dtype="float64", progress=lambda *two: reports.append(two)).torch()
    assert all(torch.equal(loaded[key], state[key].double()) for key in state)
    assert used_bytes(client) < 3 * table.nbytes
    assert reports[-1] == ((tmp_path / "m.bin").stat().st_size,) * 2
    torch.save(table, tmp_path / "one.pt")
    assert torch.equal(client.load("one", tmp_path / "one.pt").torch(), table)


def test_a_folder_of_bin_shards_is_loaded_and_followed(client, tmp_path):
    shards = {"a": "pytorch_model-1.bin", "b": "pytorch_model-2.bin"}
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
    for size in (1, 2):
        for key, file in shards.items():
            torch.save({key: torch.ones(size)}, tmp_path / file)
        assert {key: one.shape for key, one in client.load("m", tmp_path).items()} == {"a": (size,), "b": (size,)}
    torch.save({}, tmp_path / shards["b"])
    with pytest.raises(tensord.NotFound, match="no shard has 'b'"):
        client.load("m", tmp_path)
    torch.save({}, tmp_path / "pytorch_model.bin")
    with pytest.raises(tensord.InvalidArgument, match="ambiguous"):
        client.load("m", tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (nn.Linear(1, 1), "needs torch.nn.modules.linear.Linear.*weights_only=True"),
        ({"model": {"w": torch.ones(1)}, "epoch": 3}, "a dict under 'model'"),
        ([torch.ones(1)], "holds a list"),
        ({"w": torch.eye(2).to_sparse()}, "'w': it is sparse"),
        (b"PK\3\4 and no more", "copy or save it again"),
    ],
    ids=["module", "nested", "list", "sparse", "damaged"],
)
def test_torchs_files_that_are_no_state_dict_are_refused(client, tmp_path, content, message):
    path = tmp_path / "m.pt"
    path.write_bytes(content) if isinstance(content, bytes) else torch.save(content, path)
    with pytest.raises(tensord.InvalidArgument, match=message):
        client.load("m", path)
    assert client.names() == []


@pytest.mark.parametrize("weights", [None, "net.pt", "net.safetensors"])
def test_load_module_converts_once_for_all(client, tmp_path, monkeypatch, weights):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(256, 256), nn.BatchNorm1d(256)).eval()

    monkeypatch.chdir(tmp_path)
    torch.save(build().state_dict(), "net.pt")
    save_file(build().state_dict(), "net.safetensors")
    x = torch.linspace(-1, 1, 512).view(2, 256).bfloat16()
    for _ in ("maker", "later"):
        net = load_module("net", build, weights=weights, dtype="bfloat16")
        assert in_daemon(*net.parameters())
        assert torch.equal(net(x), build().bfloat16().requires_grad_(False)(x))
    with pytest.raises(tensord.InvalidArgument, match="as bfloat16, not as float16"):
        load_module("net", build, dtype="float16")


def test_a_long_load_shows_its_progress_only_on_a_terminal(client, tmp_path):
    save_file({"w": torch.ones(2)}, tmp_path / "m.safetensors")
    program = """
        import sys, tensord
        tensord._progress._QUIET_SECONDS = float(sys.argv[2])
        tensord.connect().load("m", sys.argv[1], reload=True)
        print("end", end="", file=sys.stderr)
    """

    def shown(quiet_seconds, ends):
        command = python_command(program, tmp_path / "m.safetensors", quiet_seconds)
        subprocess.run(command, stderr=ends[1], check=True, timeout=PATIENCE)
        text = b""
        while not text.endswith(b"end"):
            text += os.read(ends[0], 1000)
        for end in ends:
            os.close(end)
        return text

    text = shown(0, pty.openpty())
    assert b"Loading: 0%" in text
    assert text.endswith(b"\r\x1b[Kend")
    assert shown(PATIENCE, pty.openpty()) == shown(0, os.pipe()) == b"end"

"""The code of docs/guides/triton.md, against a real server."""

import os
import subprocess
import types

import numpy as np
import pytest
from support import Daemon, code_in, eventually, python_command, run_python
from triton_server import Triton
from tritonclient.utils import InferenceServerException

PAGE = "docs/guides/triton.md"
FUNCTIONS, USE = code_in(PAGE, "python")
(POOLS,) = code_in(PAGE, "toml")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Triton(tmp_path_factory.mktemp("triton")) as started:
        yield started


@pytest.fixture
def daemon(monkeypatch):
    with Daemon(settings=POOLS.removeprefix("[pool.default]")) as started:
        monkeypatch.setenv("TENSORD_SOCKET", started.socket)
        yield started


@pytest.fixture
def recipe(server, daemon, monkeypatch):
    monkeypatch.setenv("TRITON_URL", server.url)
    module = types.ModuleType("recipe")
    exec(FUNCTIONS, vars(module))
    with module.client, module.triton:
        yield module
        module.triton.unregister_system_shared_memory()


def numbers(recipe, count, seed=0):
    return recipe.client.tensor(np.random.default_rng(seed).random(count, np.float32), pool="triton")


def doubled(recipe, x):
    return recipe.infer("double", x, x.shape, "float32")


def used_bytes(recipe):
    return next(pool["used_bytes"] for pool in recipe.client.pools() if pool["name"] == "triton")


def regions(recipe):
    return {region["key"] for region in recipe.triton.get_system_shared_memory_status()}


def test_the_page_runs_in_two_processes_that_share_a_segment(recipe):
    x = numbers(recipe, 3)
    doubled(recipe, x)
    assert run_python(FUNCTIONS + USE) == "[2. 4. 6.]\n"
    assert regions(recipe) == {x.shm_name}


def test_many_tensors_of_one_segment_and_large_ones_all_get_their_own_result(recipe):
    sizes = [1, 3, 1000, 1024, 1025, 70_000, 1 << 18, 3 << 19, 5]
    inputs = [numbers(recipe, size, seed) for seed, size in enumerate(sizes)]
    inputs.append(inputs[2][7:500])
    before = [x.numpy().copy() for x in inputs]
    outputs = [doubled(recipe, x) for x in inputs]
    assert inputs[0].shm_name == inputs[1].shm_name == outputs[0].shm_name
    assert any(x.shm_offset % 4096 for x in inputs)
    for original, x, y in zip(before, inputs, outputs, strict=True):
        np.testing.assert_array_equal(x.numpy(), original)
        np.testing.assert_array_equal(y.numpy(), 2 * original)


def test_a_named_tensor_goes_in_and_the_result_is_published_where_it_lies(recipe):
    recipe.client.put("x", np.float32([1, 2]), pool="triton")
    y = doubled(recipe, recipe.client.get("x"))
    recipe.client.put("y", y)
    published = recipe.client.get("y")
    assert published.numpy().tolist() == [2, 4]
    assert (published.shm_name, published.shm_offset) == (y.shm_name, y.shm_offset)


def test_a_region_for_each_tensor_fails_as_the_page_says(recipe):
    first, second = numbers(recipe, 1024), numbers(recipe, 1024)
    assert first.shm_name == second.shm_name
    with pytest.raises(InferenceServerException, match="unable to process address space"):
        recipe.triton.register_system_shared_memory("odd", first.shm_name, 256, 256)
    recipe.triton.register_system_shared_memory("first", first.shm_name, 4096, 0)
    with pytest.raises(InferenceServerException, match=r"Invalid shared memory region|invalid args"):
        recipe.triton.register_system_shared_memory("second", first.shm_name, 4096, 4096)


def test_a_tensor_that_triton_would_misread_is_refused(recipe):
    for x in (numbers(recipe, 8)[::2], recipe.client.zeros(8, pool="default")):
        with pytest.raises(ValueError, match="contiguous tensor of a posix pool"):
            doubled(recipe, x)
        np.testing.assert_array_equal(doubled(recipe, x.clone(pool="triton")).numpy(), 2 * x.numpy())


@pytest.mark.parametrize(("shape", "dtype"), [(9, "float32"), ((2, 4), "float32"), (8, "int32"), (7, "float32")])
def test_an_output_of_another_shape_or_dtype_is_an_error(recipe, shape, dtype):
    with pytest.raises((ValueError, InferenceServerException), match=r"gave FP32 of shape \[8\]|should be at least"):
        recipe.infer("double", numbers(recipe, 8), shape, dtype)


def test_segments_that_the_pool_gave_up_are_unregistered_and_nothing_is_held(recipe):
    doubled(recipe, numbers(recipe, 1 << 20))
    old = regions(recipe)
    eventually(lambda: used_bytes(recipe) == 0)
    recipe.client.trim()
    eventually(lambda: not any(os.path.exists("/dev/shm" + segment) for segment in old))
    x = numbers(recipe, 1 << 20, seed=1)
    y = doubled(recipe, x)
    np.testing.assert_array_equal(y.numpy(), 2 * x.numpy())
    assert regions(recipe) == {x.shm_name, y.shm_name}


def test_it_goes_on_after_the_daemon_or_the_server_has_restarted(recipe, daemon, server):
    x = numbers(recipe, 100)
    doubled(recipe, x)
    daemon.restart()
    np.testing.assert_array_equal(doubled(recipe, x).numpy(), 2 * x.numpy())
    server.restart()
    with pytest.raises(InferenceServerException, match="Unable to find shared memory region"):
        doubled(recipe, x)
    np.testing.assert_array_equal(doubled(recipe, x).numpy(), 2 * x.numpy())


def test_the_late_answer_to_a_client_that_died_overwrites_no_other_tensor(recipe, server):
    def answered():
        (model,) = recipe.triton.get_inference_statistics("double")["model_stats"]
        return model["execution_count"]

    before = answered()
    gate = server.folder / "gate"
    gate.touch()
    try:
        with subprocess.Popen(python_command(FUNCTIONS + USE)) as process:
            try:
                eventually((server.folder / "waiting").exists)
            finally:
                process.kill()
        eventually(lambda: not recipe.client.clients())
        others = [recipe.client.zeros(3, pool="triton") for _ in range(200)]
    finally:
        gate.unlink()
    eventually(lambda: answered() > before)
    assert not any(other.numpy().any() for other in others)

"""What docs/guides/onnx.md says of its code, which tests/python/test_docs.py runs too."""

import types

import numpy as np
import pytest
from support import ROOT, Daemon, code_in

(RECIPE,) = code_in("docs/guides/onnx.md", "python")
SETUP = (ROOT / "tests/python/doc_setups/guides/onnx.py").read_text()


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Daemon() as daemon:
        monkeypatch.setenv("TENSORD_SOCKET", daemon.socket)
        module = types.ModuleType("recipe")
        exec(SETUP + RECIPE, vars(module))
        with module.client:
            yield module


def test_the_result_is_written_into_the_pool(recipe):
    batch, scores = recipe.client.get_many(["batch", "scores"])
    np.testing.assert_array_equal(scores.numpy(), np.maximum(batch.numpy(), 0))
    (pool,) = recipe.client.pools()
    assert pool["hits"] + pool["misses"] == 2


def test_an_output_that_is_not_contiguous_is_left_as_it_was(recipe):
    scores = recipe.client.zeros((10, 256), "float32").permute(1, 0)
    binding = recipe.session.io_binding()
    binding.bind_cpu_input("batch", recipe.client.get("batch").numpy())
    binding.bind_ortvalue_output("scores", recipe.OrtValue.ortvalue_from_numpy(scores.numpy()))
    recipe.session.run_with_iobinding(binding)
    assert binding.copy_outputs_to_cpu()[0].any()
    assert not scores.numpy().any()


def test_a_read_only_input_is_used_where_it_lies(recipe):
    batch = recipe.client.tensor(np.zeros((4, 10), np.float32))
    read_only = batch.numpy()
    read_only.flags.writeable = False
    binding = recipe.session.io_binding()
    binding.bind_cpu_input("batch", read_only)
    binding.bind_output("scores")
    batch.numpy()[:] = 3
    recipe.session.run_with_iobinding(binding)
    assert (binding.copy_outputs_to_cpu()[0] == 3).all()


def test_an_input_that_is_not_contiguous_gives_the_right_result(recipe):
    view = recipe.client.get("batch")[::-3, ::-1]
    np.testing.assert_array_equal(recipe.classify(view).numpy(), np.maximum(view.numpy(), 0))


@pytest.mark.parametrize(
    ("shape", "dtype", "error"), [((4, 10), "int32", "Unexpected input data type"), ((4, 9), "float32", "dimensions")]
)
def test_a_wrong_input_is_refused(recipe, shape, dtype, error):
    with pytest.raises(RuntimeError, match=error):
        recipe.classify(recipe.client.zeros(shape, dtype))


@pytest.mark.parametrize(
    ("shape", "dtype", "error"), [((256, 10), "int32", "Unexpected output data type"), ((257, 10), "float32", "shape")]
)
def test_a_wrong_output_is_refused(recipe, shape, dtype, error):
    binding = recipe.session.io_binding()
    binding.bind_cpu_input("batch", recipe.client.get("batch").numpy())
    binding.bind_ortvalue_output(
        "scores", recipe.OrtValue.ortvalue_from_numpy(recipe.client.zeros(shape, dtype).numpy())
    )
    with pytest.raises(RuntimeError, match=error):
        recipe.session.run_with_iobinding(binding)

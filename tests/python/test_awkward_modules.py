"""One table of awkward modules through every way to get weights, against plain torch."""

import contextlib
import copy
import re
import warnings

import pytest
import torch
from awkward_modules import CASES, WIDTH
from model_support import in_daemon, in_processes

import tensord
from tensord.torch import load_module, update

# torch's own, of the older ways to quantize and normalise.
pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")

INPUT = torch.linspace(-1, 1, 3 * WIDTH).view(3, WIDTH)


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


def made(case, seed=0):
    torch.manual_seed(seed)
    return case.make().eval()


def trained_state(case, seed):
    module = made(case, seed)
    if case.train:
        case.train(module)
    return module.state_dict()


def dense_part(state):
    dense = {key: value for key, value in state.items() if torch.is_tensor(value) and not value.is_sparse}
    return {key: value.contiguous() for key, value in dense.items() if not value.is_quantized}


def loaded(module, state):
    """By plain torch."""
    torch.nn.Module.load_state_dict(module, copy.deepcopy(state), strict=False, assign=True)
    return module


def output(module):
    with torch.no_grad():
        return module(INPUT).tolist()


@contextlib.contextmanager
def warning_only_of(*patterns):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    texts = [str(one.message) for one in caught if one.filename == __file__]
    patterns = [pattern for pattern in patterns if pattern]
    assert len(texts) == len(patterns), texts
    assert all(any(re.search(pattern, text) for text in texts) for pattern in patterns), texts


def require_shared(case, module):
    assert case.warning or in_daemon(*module.parameters())


def test_first_and_later_workers(client, case, tmp_path):
    torch.save(trained_state(case, seed=1), tmp_path / "state.pt")

    def build():
        return loaded(made(case), torch.load(tmp_path / "state.pt"))

    def work(_):
        with warning_only_of(case.warning):
            module = load_module("m", build)
        require_shared(case, module)
        return output(module)

    expected = output(loaded(build(), build().state_dict()))
    assert expected != output(made(case))
    assert in_processes(1, work) + in_processes(2, work) == [expected] * 3


def test_a_later_worker_takes_its_state_from_the_name_and_not_from_build(client, case):
    def first():
        return loaded(made(case), trained_state(case, seed=1))

    with warning_only_of(case.warning, case.warning):
        load_module("m", first)
        module = load_module("m", lambda: made(case))
    require_shared(case, module)
    assert output(module) == output(loaded(made(case), first().state_dict()))


def test_weights_from_a_file(client, case, tmp_path):
    state = dense_part(trained_state(case, seed=1))
    tensord.save(state, tmp_path / "state.safetensors")
    for _ in ("first", "later"):
        if case.refused:
            with pytest.raises(tensord.InvalidArgument, match=f"lacks .*{case.refused}"):
                load_module("m", lambda: made(case), weights=tmp_path / "state.safetensors")
            continue
        with warning_only_of(case.warning, case.left_out, case.as_old):
            module = load_module("m", lambda: made(case), weights=tmp_path / "state.safetensors")
        require_shared(case, module)
        assert output(module) == output(loaded(made(case), state))


@pytest.mark.parametrize("worker", [0, 1], ids=["first", "later"])
def test_update_to_revisions_that_were_put(client, case, worker):
    with warning_only_of(case.warning, case.warning):
        module = [load_module("m", lambda: made(case)) for _ in range(2)][worker]
    for seed in (1, 2):
        before, state = output(module), dense_part(trained_state(case, seed))
        revision = client.put("m", state)
        if case.refused:
            with pytest.raises(tensord.InvalidArgument, match=f"lacks .*{case.refused}"):
                update(module)
            assert output(module) == before
            continue
        with warning_only_of(*[case.warning, case.left_out] * 2):
            assert update(module) == revision
            starting_now = load_module("m", lambda: made(case))
        require_shared(case, module)
        assert output(module) == output(starting_now) == output(loaded(made(case), state)) != before


def test_update_to_a_name_that_was_made_afresh(client, case):
    def newer():
        return loaded(made(case), trained_state(case, seed=1))

    with warning_only_of(*[case.warning] * 3):
        module = load_module("m", lambda: made(case))
        before = output(module)
        client.remove("m")
        starting_now = load_module("m", newer)
        assert update(module)
    assert output(module) == output(starting_now) == output(loaded(made(case), newer().state_dict())) != before


@pytest.mark.parametrize("fault", ["a key too few", "a hook that raises"])
def test_an_update_that_fails_changes_nothing(client, case, fault):
    def reject_once(*_):
        hook.remove()
        raise ValueError("not this one")

    with warning_only_of(case.warning):
        module = load_module("m", lambda: torch.nn.Sequential(made(case), torch.nn.Linear(WIDTH, 1)))
    before = output(module)
    state = {f"0.{key}": value for key, value in dense_part(trained_state(case, seed=1)).items()}
    state["1.weight"] = torch.ones(1, WIDTH)
    if fault == "a hook that raises":
        state["1.bias"] = torch.ones(1)
        hook = module.register_load_state_dict_post_hook(reject_once)
    client.put("m", state)
    with pytest.raises(tensord.InvalidArgument, match=f"'1.bias'|not this one|{case.refused}"):
        update(module)
    assert output(module) == before
    require_shared(case, module)

"""Engines are slow to start, so the tests share three. Each test has a new daemon, on the socket that they know."""

import sys
import tempfile
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1] / "python"))

from engine import Engine, connector
from materials import copy_model
from setting import SMALL, Pool


@pytest.fixture(scope="session")
def socket():
    with tempfile.TemporaryDirectory(prefix="tensord-") as folder:
        yield f"{folder}/socket"


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return copy_model(tmp_path_factory.mktemp("models") / "model")


@pytest.fixture(scope="session")
def shared_engines(tmp_path_factory, socket, model):
    """They start while there is no daemon. The second differs in ways that must not keep it from sharing."""
    logs = tmp_path_factory.mktemp("logs")
    ours = SMALL | {"kv_transfer_config": connector(socket)}
    other = {"enable_prefix_caching": False, "num_gpu_blocks_override": 100, "max_num_batched_tokens": 1024, "seed": 7}
    with (
        Engine(logs / "stock", model, **SMALL) as stock,
        Engine(logs / "first", model, **ours) as first,
        Engine(logs / "second", copy_model(model.with_name("copy")), **ours | other) as second,
    ):
        yield stock, first, second


def _emptied(engine):
    engine.forget()
    return engine


@pytest.fixture
def stock(shared_engines):
    return _emptied(shared_engines[0])


@pytest.fixture
def first(shared_engines):
    return _emptied(shared_engines[1])


@pytest.fixture
def second(shared_engines):
    return _emptied(shared_engines[2])


@pytest.fixture
def pool(shared_engines, socket):
    for engine in shared_engines:
        engine.wait_for_start()
    with Pool(socket) as started:
        yield started

import numpy as np
import pytest
from support import Daemon

import tensord


@pytest.fixture
def start(tmp_path):
    """Starts a new daemon on the same folder each time, as a new container on one volume does."""
    return lambda: Daemon("8MiB", f'disk = "{tmp_path}/disk"')


def test_each_way_to_persist_outlives_the_daemon(start, tmp_path):
    np.save(tmp_path / "file.npy", np.arange(5))
    with start() as daemon, tensord.connect(daemon.socket) as client:
        revision = client.put("put", np.arange(2), {"step": "3"}, persist=True)
        client.put_many({"many": np.arange(3)}, persist=True)
        client.get_or_put("made", lambda: np.arange(4), persist=True)
        client.load("loaded", tmp_path / "file.npy")
        client.load("loaded", tmp_path / "file.npy", persist=True)
        client.put("plain", np.arange(6))
        assert (client.info("put")["persistent"], client.info("plain")["persistent"]) == (True, False)

    with start() as daemon, tensord.connect(daemon.socket) as client:
        assert {info["name"]: info["resident"] for info in client.list()} == dict.fromkeys(
            ["put", "many", "made", "loaded"], False
        )
        assert (client.get("put").revision, client.get("put").meta) == (revision, {"step": "3"})
        assert client.info("put")["resident"]
        assert client.get_many(["many"])[0].numpy().tolist() == [0, 1, 2]
        assert client.get_or_put("made", pytest.fail, persist=True).numpy().tolist() == [0, 1, 2, 3]
        before = client.info("loaded")["revision"]
        assert client.load("loaded", tmp_path / "file.npy", persist=True).revision == before


def test_a_batch_larger_than_the_pool_goes_through_to_the_disk(start):
    with start() as daemon, tensord.connect(daemon.socket) as client:
        for option in ("evictable", "persist"):
            blocks = {f"{option}/{number}": np.full(1 << 20, number, "uint8") for number in range(20)}
            client.put_many(blocks, **{option: True})
            assert all(np.array_equal(client.get(name).numpy(), block) for name, block in blocks.items())


def test_what_cannot_persist_is_refused(client):
    with pytest.raises(tensord.InvalidArgument, match="cannot be evictable"):
        client.put("a", b"a", evictable=True, persist=True)
    with pytest.raises(tensord.Unsupported, match="give it the key disk"):
        client.put("a", b"a", persist=True)
    assert client.names() == []

"""Putting a name only if it has not changed."""

import contextlib

import numpy as np
import pytest
from support import Daemon, child, finish

import tensord


def count_up(times):
    client = tensord.connect()
    while times:
        with contextlib.suppress(tensord.Changed):
            counter = client.get("counter")
            client.put("counter", counter.numpy() + 1, if_revision=counter.revision)
            times -= 1


def test_processes_that_count_together_lose_nothing_even_in_a_restart(daemon, client):
    first = client.put("counter", np.zeros(1, "int64"), if_revision=0)
    with child(count_up, 150) as one, child(count_up, 150) as other:
        client.get("counter", None, newer_than=first + 20)
        daemon.restart()
        finish(one)
        finish(other)
    assert client.get("counter").numpy().tolist() == [300]


def test_it_compares_with_a_name_that_is_only_on_the_disk(tmp_path):
    with Daemon("8MiB", f'disk = "{tmp_path}/disk"') as daemon, tensord.connect(daemon.socket) as client:
        revision = client.put("kept", b"first", if_revision=0, persist=True)
    with Daemon("8MiB", f'disk = "{tmp_path}/disk"') as daemon, tensord.connect(daemon.socket) as client:
        with pytest.raises(tensord.Changed, match="exists already"):
            client.put("kept", b"lost", if_revision=0)
        client.put("kept", b"second", if_revision=revision, persist=True)
        assert client.get("kept").tobytes() == b"second"


@pytest.mark.parametrize("revision", [-1, 2**64, 1.0, "1", True])
def test_what_is_no_revision_is_refused(client, revision):
    with pytest.raises(tensord.InvalidArgument, match="if_revision must be"):
        client.put("a", b"a", if_revision=revision)

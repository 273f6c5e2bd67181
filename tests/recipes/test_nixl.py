"""The code of docs/guides/nixl.md, between two daemons in network namespaces."""

import os
import textwrap

import ml_dtypes
import numpy as np
import pytest
from machines import two_machines
from support import PATIENCE, code_in, eventually, used_bytes

import tensord

FUNCTIONS, RECEIVE, SEND = code_in("docs/guides/nixl.md", "python")
EMBEDDINGS = np.random.default_rng(0).random((4099, 1024), np.float32)

# Runs a statement in the sender as soon as it has made its offer.
AFTER_THE_OFFER = """
import signal
from multiprocessing.connection import Connection

def send_the_offer(peer, offer, send=Connection.send):
    Connection.send = send
    send(peer, offer)
    {}

Connection.send = send_the_offer
"""

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can make network namespaces")


class Pair:
    def __init__(self, here, there):
        self.here, self.there = here, there
        self.ours, self.theirs = tensord.connect(here.daemon.socket), tensord.connect(there.daemon.socket)

    def start(self, send=SEND, receive=RECEIVE):
        receiver = self.there.start(FUNCTIONS + receive)
        eventually(lambda: self.there.listens(7000) or receiver.poll() is not None)
        return self.here.start(FUNCTIONS + send), receiver


@pytest.fixture
def pair():
    with two_machines(("256MiB", "64MiB")) as machines:
        pair = Pair(*machines)
        with pair.ours, pair.theirs:
            yield pair


def output_of(process):
    output, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode == 0, errors
    return output


def error_of(process):
    _, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode == 1, errors
    return errors


def test_a_tensor_crosses_the_network_into_the_other_pool_with_no_further_copy(pair):
    pair.ours.put("embeddings", EMBEDDINGS, {"model": "mini"})
    sender, receiver = pair.start()
    output_of(sender)
    assert output_of(receiver) == "embeddings\n"
    with pair.theirs.get("embeddings") as arrived:
        np.testing.assert_array_equal(arrived.numpy(), EMBEDDINGS, strict=True)
        assert arrived.meta == {"model": "mini"}
    assert pair.there.bytes_received() > EMBEDDINGS.nbytes
    for client in (pair.ours, pair.theirs):
        (pool,) = client.pools()
        assert pool["hits"] + pool["misses"] == 1
        client.remove("embeddings")
        eventually(lambda client=client: used_bytes(client) == 0)


def test_one_connection_carries_many_tensors_of_any_layout_and_dtype_and_leaks_no_descriptor(pair):
    matrix = pair.ours.tensor(EMBEDDINGS[:33, :65])
    values = {
        "scalar": np.array(7, np.int64),
        "bytes": b"odd",
        "bfloat16": pair.ours.tensor(EMBEDDINGS[0].view(ml_dtypes.bfloat16)),
        "transposed": matrix.permute(1, 0),
        "reversed": pair.ours.tensor(EMBEDDINGS[1])[::-1],
        "slice": pair.ours.tensor(EMBEDDINGS[2])[5:900],
    }
    for name, value in values.items():
        pair.ours.put(name, value, {"name": name})
    assert not pair.ours.get("transposed").is_contiguous
    names = list(values)

    def repeated(block):
        opening, _, call = block.partition("\n")
        body = call.replace('"embeddings"', "name") + "    counts.add(len(os.listdir('/proc/self/fd')))\n"
        loop = f"    for name in {names}:\n" + textwrap.indent(body, "    ")
        return f"counts = set()\n{opening}\n{loop}assert len(counts) == 1, f'descriptors leak: {{counts}}'\n"

    sender, receiver = pair.start(repeated(SEND), repeated(RECEIVE))
    assert output_of(receiver).split() == names
    output_of(sender)
    for name in values:
        sent, arrived = pair.ours.get(name), pair.theirs.get(name)
        assert (arrived.shape, arrived.dtype, arrived.meta) == (sent.shape, sent.dtype, {"name": name})
        assert arrived.tobytes() == sent.tobytes()


def test_a_name_that_is_replaced_meanwhile_arrives_as_it_was(pair):
    pair.ours.put("embeddings", EMBEDDINGS)
    replace = "client.remove('embeddings'); client.put('embeddings', client.zeros(offer[1]))"
    for process in pair.start(AFTER_THE_OFFER.format(replace) + SEND):
        output_of(process)
    np.testing.assert_array_equal(pair.theirs.get("embeddings").numpy(), EMBEDDINGS)


@pytest.mark.parametrize(
    "mishap",
    ["os.kill(os.getpid(), signal.SIGKILL)", "raise RuntimeError", "peer.recv(); raise RuntimeError"],
    ids=["killed", "gives up at once", "gives up once it was read"],
)
def test_nothing_is_published_if_the_sender_does_not_see_it_through(pair, mishap):
    pair.ours.put("embeddings", EMBEDDINGS)
    pair.theirs.put("embeddings", b"old")
    _, receiver = pair.start(AFTER_THE_OFFER.format(mishap) + SEND)
    assert "in receive" in error_of(receiver)
    assert pair.theirs.get("embeddings").tobytes() == b"old"


def test_a_full_pool_ends_both_sides(pair):
    pair.ours.put("embeddings", pair.ours.zeros(100 << 20, "uint8"))
    sender, receiver = pair.start()
    assert "OutOfMemory" in error_of(receiver)
    assert "EOFError" in error_of(sender)
    assert pair.theirs.names() == []


@pytest.mark.parametrize("value", [{"a": EMBEDDINGS[0]}, EMBEDDINGS[:0]], ids=["bundle", "empty"])
def test_what_the_recipe_cannot_send_is_refused(pair, value):
    pair.ours.put("embeddings", value)
    sender, receiver = pair.start()
    assert "embeddings must be one tensor" in error_of(sender)
    assert "EOFError" in error_of(receiver)

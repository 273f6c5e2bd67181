"""pack and unpack without pickle."""

import asyncio
import collections
import gc
import random

import ml_dtypes
import numpy as np
import pytest
import torch
from pack_support import DOCUMENT, described, random_object
from support import PATIENCE, Daemon, child, eventually, finish, run_python, used_bytes

import tensord
from tensord import InvalidArgument, pack, unpack

# A process that has used torch's thread pool hangs in it after a fork.
torch.set_num_threads(1)

Pair = collections.namedtuple("Pair", "a b")


def through(client, item):
    client.put("name", pack(item))
    return unpack(client.get("name"))


def request():
    return {"id": "r1", "texts": ["a", "ü"], "inputs": {"ids": torch.arange(4)}, "mask": None, "size": (2, np.eye(2))}


def nested(wrap, depth, item):
    for _ in range(depth):
        item = wrap(item)
    return item


@pytest.mark.parametrize("seed", range(3))
def test_random_objects_come_back_with_their_types_and_bits(client, seed):
    generator = random.Random(seed)
    for _ in range(150):
        item = random_object(generator)
        assert described(unpack(pack(item))) == described(through(client, item)) == described(item)


def test_each_kind_of_array_comes_back_as_it_was(client):
    items = [
        np.array(["a", "bcd"]),
        np.arange(6).astype(ml_dtypes.bfloat16)[::2],
        ml_dtypes.float8_e4m3fn(1.5),
        np.arange("2020-01", "2021-01", dtype="M8[M]").reshape(3, 4)[:, 1],
        np.broadcast_to(np.float32(2), (2, 3)),
        torch.arange(6.0).reshape(2, 3).T,
        torch.ones(2, dtype=torch.bfloat16),
        torch.ones(2).to(torch.float8_e5m2),
        torch.tensor([1j]).conj(),
        torch.tensor(True),
        torch.empty(0, 3),
        torch.ones(2, requires_grad=True) * 2,
        torch.nn.Parameter(torch.ones(2)),
        torch.nn.Parameter(torch.arange(2), requires_grad=False),
        client.zeros((2, 2), "int4"),
        client.tensor(np.arange(9))[::-2],
    ]
    assert described(through(client, items)) == described(items)


def test_an_image_keeps_its_layout_and_a_packed_value_can_be_packed(client):
    image = client.empty_image(tensord.Image("NV12", 64, 32))
    got = through(client, {"frame": image, "inner": pack({"$": "x"})})
    assert got["frame"].image == image.image
    assert unpack(got["inner"]) == {"$": "x"}


def test_pack_copies_no_array_and_put_copies_each_once(client):
    arrays = [np.ones((1024, 512), "uint8")[:, ::2], np.zeros(1 << 15, "M8[s]"), torch.ones(1 << 16)]
    addresses = [array.ctypes.data for array in arrays[:2]] + [arrays[2].data_ptr()]
    value = pack([arrays, arrays])
    assert [tensor.data_ptr() for key, tensor in value.items() if key != DOCUMENT] == addresses
    client.put("name", value)
    assert 3 << 18 < client.info("name")["nbytes"] < (3 << 18) + 1024


def test_unpack_copies_no_array(client):
    pooled = client.zeros(1 << 16)
    client.put(
        "name", pack([np.ones(1 << 16), np.zeros(1 << 16, "M8[s]"), pooled, torch.zeros(1 << 16)]), writable=True
    )
    value = client.get("name", writable=True)
    numbers, dates, tensor, of_torch = unpack(value)
    addresses = [numbers.ctypes.data, dates.ctypes.data, tensor.data_ptr(), of_torch.data_ptr()]
    assert addresses == [part.data_ptr() for key, part in value.items() if key != DOCUMENT]
    assert tensor.data_ptr() == pooled.data_ptr()


def test_a_reader_cannot_change_what_others_read(client):
    array, tensor = through(client, (np.zeros(1 << 16), torch.zeros(1 << 16)))
    with pytest.raises(ValueError, match="read-only"):
        array[0] = 1
    tensor += 1
    assert not unpack(client.get("name"))[1].any()


def test_what_shared_memory_still_does(client):
    array, tensor = np.arange(4.0), torch.arange(1 << 16)
    got = through(client, [array, array, array[1:], tensor, tensor, tensor[1:]])
    assert got[0] is got[1] and got[3] is got[4]
    assert got[2].ctypes.data == got[0].ctypes.data + 8
    assert got[5].data_ptr() == got[3].data_ptr() + 8


def test_arrays_that_were_unpacked_go_on_without_a_copy(client):
    arrays = through(client, [np.ones(1 << 16), np.zeros(1 << 16, "M8[s]")])
    client.put("next", pack({"stage": 2, "arrays": arrays}))
    forwarded = unpack(client.get("next"))["arrays"]
    assert [array.ctypes.data for array in forwarded] == [array.ctypes.data for array in arrays]


def test_the_memory_goes_with_the_last_array_and_needs_no_collection(client):
    gc.disable()
    try:
        array = through(client, {"array": np.ones(1 << 20), "tensor": torch.ones(3), "data": bytes(999)})["array"]
        client.remove("name")
        assert array.sum() == 1 << 20
        del array
        eventually(lambda: client.trim() >= 0 and used_bytes(client) == 0)
    finally:
        gc.enable()


def answer_one(socket):
    message = tensord.connect(socket).receiver("embed").recv(PATIENCE)
    assert message.reply(pack({"got": unpack(message.value)}))


def test_a_request_and_its_answer_cross_a_channel(daemon, client):
    with child(answer_one, daemon.socket) as server:
        answer = client.sender("embed", min_receivers=1).request(pack(request()), timeout=PATIENCE)
        finish(server)
    assert described(unpack(answer.value)) == described({"got": request()})


def test_it_works_with_every_call_that_takes_a_value(client, tmp_path):
    client.put_many({"many": pack(request())})
    tensord.save(pack(request()), tmp_path / "request.safetensors")
    receiver = client.receiver("channel")
    asyncio.run(client.sender("channel").send_async(pack(request()), {"meta": "is the user's"}))
    values = [
        client.get_many(["many"])[0],
        client.get_or_put("made", lambda: pack(request())),
        client.claim(client.share(pack(request()))),
        client.load("loaded", tmp_path / "request.safetensors"),
        receiver.recv(PATIENCE).value,
    ]
    assert [described(unpack(value)) for value in values] == [described(request())] * len(values)


def test_more_pool_tensors_than_a_message_can_lend_arrive(client):
    tensors = {number: client.tensor(np.full(1 << 15, number)) for number in range(40)}
    receiver, sender = client.receiver("channel"), client.sender("channel")
    sender.send(pack(tensors))
    assert described(unpack(receiver.recv(PATIENCE).value)) == described(tensors)


def test_a_persistent_value_outlives_the_daemon(tmp_path):
    pickled = collections.OrderedDict(array=np.arange(1000))
    with Daemon("8MiB", f'disk = "{tmp_path}/disk"') as daemon, tensord.connect(daemon.socket) as client:
        client.put_many({"plain": pack(request()), "pickled": pack(pickled, allow_pickle=True)}, persist=True)
    with Daemon("8MiB", f'disk = "{tmp_path}/disk"') as daemon, tensord.connect(daemon.socket) as client:
        assert described(unpack(client.get("plain"))) == described(request())
        assert described(unpack(client.get("pickled"), allow_pickle=True)["array"]) == described(pickled["array"])


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ({"a": [0, {1, 2}]}, r"the item at \['a'\]\[1\]: it is of the type set; pass allow_pickle=True"),
        ({1: (object(),)}, r"at \[1\]\[0\]: it is of the type object"),
        ({frozenset(): 1}, "frozenset"),
        (collections.OrderedDict(), r"the object: it is of the type OrderedDict; convert it with dict\(\), or pass"),
        (Pair(1, 2), r"tuple\(\)"),
        (bytearray(1), r"bytes\(\)"),
        (np.ma.masked_array([1], [True]), "MaskedArray; pass"),
        (np.ones(2).view(np.recarray), r"numpy.asarray\(\)"),
        (np.array([None]), "dtype is object"),
        (np.zeros(1, "i4,f4"), "its dtype is"),
        (np.zeros(1, "i4,f4")[0], "its dtype is"),
        (np.zeros([1] * (32 if np.__version__ < "2" else 64), "M8[s]"), "as many axes"),
        (np.zeros(1, np.longdouble), "its dtype is"),
        (np.zeros(1, np.dtype("i4", metadata={"enum": 1})), "with metadata"),
        (np.zeros(1, ml_dtypes.int4), "its dtype is int4"),
        ([torch.eye(2).to_sparse()], r"at \[0\]: it is sparse"),
        (torch.empty(1, device="meta"), "meta device"),
    ],
)
def test_what_would_not_come_back_as_it_was_is_refused_and_taken_with_pickle(item, message):
    with pytest.raises(InvalidArgument, match=message):
        pack(item)
    assert type(unpack(pack(item, allow_pickle=True), allow_pickle=True)) is type(item)


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: (x,), lambda x: {"a": x}, lambda x: {1: x}])
def test_the_limit_on_depth_is_exact(wrap):
    deepest = nested(wrap, 100, tensord.Bundle({"key": b"x"}))
    assert described(unpack(pack(deepest))) == described(deepest)
    with pytest.raises(InvalidArgument, match="nested more than 100 deep"):
        pack(wrap(deepest))


def test_a_list_that_contains_itself_is_refused():
    cycle = []
    cycle.append(cycle)
    with pytest.raises(InvalidArgument, match=r"(\[0\]){8}\.\.\.: .* or contains itself"):
        pack(cycle)


def test_the_limit_on_size_counts_bytes_and_stops_an_object_that_repeats_itself(monkeypatch):
    for module in ("_pack", "_pack_writer"):
        monkeypatch.setattr(f"tensord.{module}.MAX_DOCUMENT_BYTES", 1000)
    assert unpack(pack("ü" * 499)) == "ü" * 499
    assert unpack(pack(bytes(2000))) == bytes(2000)
    doubled = [nested(wrap, 90, 0) for wrap in (lambda x: [x, x], lambda x: {"a": x, "b": x}, lambda x: {1: x, 2: x})]
    for item in ("ü" * 499 + "a", *doubled):
        with pytest.raises(InvalidArgument, match="keep the bulk in arrays"):
            pack(item)
    with pytest.raises(InvalidArgument, match="larger than"):
        unpack(tensord.Bundle({DOCUMENT: b" " * 1000 + b"0"}))


@pytest.mark.parametrize("item", ["text", None, {"id": "r1"}, {"a": {"b": [1]}}, {1: [1]}, [[1], [1, 2]], object()])
def test_the_refusals_of_put_and_send_name_pack(client, item):
    for call in (lambda: client.put("name", item), lambda: client.sender("channel").send(item)):
        with pytest.raises(InvalidArgument, match=r"tensord\.pack\(\)"):
            call()


def test_what_is_not_a_packed_value_is_refused(client):
    receiver, sender = client.receiver("channel"), client.sender("channel")
    sender.send(pack(1))
    wrong = {
        "pass its value": receiver.recv(PATIENCE),
        "a Tensor is not a packed value": client.zeros(1),
        "not made by pack": tensord.Bundle({"a": b""}),
    }
    for message, value in wrong.items():
        with pytest.raises(InvalidArgument, match=message):
            unpack(value)


def test_plain_objects_need_no_import():
    program = """
        import sys, numpy as np, tensord
        sys.meta_path.clear()
        print(tensord.unpack(tensord.pack({"a": (np.arange(2), 1, b"x", 1j, "[" * 400)}))["a"][:4])
    """
    assert run_python(program) == "(array([0, 1]), 1, b'x', 1j)\n"

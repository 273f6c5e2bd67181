"""pack and unpack with pickle, on the objects of real libraries."""

import dataclasses
import gc
import pickle
import threading
import weakref

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from pack_support import described
from support import eventually, used_bytes

import tensord
from tensord import InvalidArgument, pack, unpack

# A process that has used torch's thread pool hangs in it after a fork.
torch.set_num_threads(1)

PICKLE = "tensord.pickle/1"
# Enough that torch maps its tensors instead of copying them.
COUNT = 100_000


@dataclasses.dataclass
class Box:
    item: object


class Marked(torch.Tensor):
    pass


def in_pool(address):
    with open("/proc/self/maps") as maps:
        ranges = [line.split()[0].split("-") for line in maps if "memfd:tensord" in line]
    return any(int(begin, 16) <= address < int(end, 16) for begin, end in ranges)


def address_of(array):
    if isinstance(array, pa.Array):
        return array.buffers()[-1].address
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data_ptr()


@pytest.fixture
def shared(client):
    """Gives an object as a reader gets it, after checking that the arrays which `arrays_of` picks lie in the pool."""

    def through(item, arrays_of):
        client.put("name", pack(item, allow_pickle=True))
        value = client.get("name")
        assert value[PICKLE].nbytes < 20_000
        got = unpack(value, allow_pickle=True)
        assert type(got) is type(item)
        assert {in_pool(address_of(array)) for array in arrays_of(got)} == {True}
        assert not any(in_pool(address_of(array)) for array in arrays_of(item))
        return got

    return through


def test_pandas(shared):
    numbers = np.arange(COUNT)
    frame = pd.DataFrame(
        {
            "a": numbers / 2,
            "b": numbers / 3,
            "when": pd.to_datetime(numbers, unit="s"),
            "kind": pd.Categorical.from_codes(numbers % 2, ["x", "y"]),
            "gaps": pd.array(numbers, "Int32"),
            "text": pd.array(numbers.astype(str), "string[pyarrow]"),
        },
        index=numbers**2,
    )
    frame.loc[4, "gaps"] = pd.NA
    got = shared(frame, lambda f: [f["a"].to_numpy(), f["when"].to_numpy(), f["kind"].array.codes, f.index.to_numpy()])
    pd.testing.assert_frame_equal(got, frame)
    rows = pd.DataFrame(np.arange(COUNT).reshape(-1, 4), copy=False)
    pd.testing.assert_frame_equal(shared(rows, lambda f: [f.to_numpy()]), rows)


def test_arrow(shared):
    table = pa.table({"number": np.arange(COUNT), "text": [None, "ab"] * (COUNT // 2)})
    assert shared(table, lambda t: [column.chunk(0) for column in t.columns]).equals(table)


def test_scipy_and_scikit_learn(shared):
    from scipy import sparse
    from sklearn.linear_model import Ridge

    generator = np.random.default_rng(0)
    matrix = sparse.csr_matrix(generator.random((300, 400)).round())
    assert (shared(matrix, lambda m: [m.data, m.indices, m.indptr]) != matrix).nnz == 0
    model = Ridge().fit(matrix, generator.random(300))
    assert np.array_equal(shared(model, lambda m: [m.coef_]).predict(matrix), model.predict(matrix))


def test_transformers(shared):
    from transformers import BatchEncoding, DynamicCache
    from transformers.modeling_outputs import CausalLMOutputWithPast

    encoding = BatchEncoding({"input_ids": torch.arange(COUNT)[None]})
    assert torch.equal(shared(encoding, lambda e: [e.input_ids]).input_ids, encoding.input_ids)

    cache = DynamicCache()
    keys = torch.arange(COUNT * 1.0).reshape(1, 2, -1, 10)
    cache.update(keys, -keys, 0)
    output = CausalLMOutputWithPast(None, torch.ones(COUNT), cache)
    got = shared(output, lambda o: [o.logits, *next(iter(o[1]))[:2]])
    assert list(got) == list(output)
    step = torch.ones(1, 2, 1, 10)
    assert described(got[1].update(step, step, 0)) == described(cache.update(step, step, 0))


def test_tensordict(shared):
    from tensordict import TensorDict

    batch = TensorDict({"seen": torch.arange(COUNT * 1.0), "next": {"reward": torch.ones(COUNT, 2)}}, [COUNT])
    for item in (batch, batch.consolidate()):
        got = shared(item, lambda b: [b["seen"], b["next", "reward"]])
        assert got.batch_size == batch.batch_size and (got == batch).all()


def test_a_torch_module_keeps_its_ties(shared):
    model = torch.nn.Sequential(torch.nn.Embedding(1000, 64), torch.nn.Linear(64, 1000))
    model[1].weight = model[0].weight
    got = shared(model, lambda m: list(m.parameters()))
    assert got[0].weight is got[1].weight
    assert described(list(got.parameters())) == described(list(model.parameters()))
    state = shared(model.state_dict(), lambda s: s.values())
    assert state["0.weight"].data_ptr() == state["1.weight"].data_ptr()


def test_torch_tensors_that_pickle_by_their_storage(shared):
    noted = torch.arange(COUNT).to(torch.float8_e5m2)
    noted.note = "kept"
    items = [torch.arange(COUNT)[5::2].as_subclass(Marked), noted]
    got = shared(Box(items), lambda box: box.item).item
    assert (described(got), got[1].note) == (described(items), "kept")
    sparse = torch.arange(COUNT * 1.0).to_sparse()
    assert torch.equal(shared(sparse, lambda s: [s.values(), s.indices()]).to_dense(), sparse.to_dense())


def test_a_slice_of_a_torch_tensor_takes_only_its_own_elements():
    assert pack(Box(torch.zeros(COUNT)[:10]), allow_pickle=True).nbytes < 1000


def test_numpy_arrays_of_any_layout(shared):
    table = np.arange(COUNT).reshape(100, -1)
    records = np.zeros(table.shape, [("when", "M8[s]"), ("size", ">f4")])
    records["size"] = table
    arrays = [table.T, table[::2, ::-3], table.astype("M8[s]"), table.astype("U6"), records, records[::2], records.T]
    got = shared(Box([*arrays, table.astype(np.longdouble)]), lambda box: box.item).item
    assert described(got[:-1]) == described(arrays)
    assert np.array_equal(got[-1], table)
    assert got[0].flags.f_contiguous


def test_pack_copies_no_array(client):
    table, tensor, pooled = np.ones((1000, 100)), torch.ones(COUNT), client.zeros(4)
    buffer = pa.py_buffer(bytes(COUNT))
    value = pack(Box([table.T, table[1:, ::2], tensor, pooled, buffer]), allow_pickle=True)
    addresses = [table.ctypes.data, table[1:].ctypes.data, tensor.data_ptr(), pooled.data_ptr(), buffer.address]
    assert [part.data_ptr() for key, part in value.items() if key != PICKLE] == addresses
    client.put("name", value)
    assert not pooled.writable
    assert described(unpack(client.get("name"), allow_pickle=True).item[3]) == described(pooled)


def test_only_what_needs_pickle_gets_it():
    assert unpack(pack({"a": [1, (), ()]}, allow_pickle=True)) == {"a": [1, (), ()]}
    twice = [1]
    cycle = {"twice": [twice, twice]}
    for item in (cycle.copy(), cycle):
        cycle["self"] = cycle
        got = unpack(pack(item, allow_pickle=True), allow_pickle=True)
        assert got["twice"][0] is got["twice"][1]
    assert got["self"] is got


def test_neither_side_needs_a_collection_to_let_go(client):
    gc.disable()
    try:
        array = np.ones(COUNT)
        alive = weakref.ref(array)
        client.put("name", pack([Box(array), pickle.PickleBuffer(array)], allow_pickle=True))
        del array
        assert alive() is None
        assert unpack(client.get("name"), allow_pickle=True)[0].item.sum() == COUNT
        client.remove("name")
        eventually(lambda: client.trim() >= 0 and used_bytes(client) == 0)
    finally:
        gc.enable()


def test_pickles_own_failures_are_explained():
    with pytest.raises(InvalidArgument, match=r"pickle cannot take the object .*lock"):
        pack([threading.Lock()], allow_pickle=True)
    with pytest.raises(InvalidArgument, match=r"No module named 'not_installed'.*needs the same classes"):
        unpack(tensord.Bundle({PICKLE: b"cnot_installed\nThing\n."}), allow_pickle=True)
    value = pack(Box(np.ones(COUNT)), allow_pickle=True)
    with pytest.raises(InvalidArgument, match="pass the whole"):
        pickle.loads(value[PICKLE].tobytes())
    with pytest.raises(InvalidArgument, match="lacks the tensor"):
        unpack(tensord.Bundle({PICKLE: value[PICKLE]}), allow_pickle=True)

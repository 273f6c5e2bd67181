"""A value comes back exactly, or is refused: lists, tables, columns and torch's unusual tensors."""

import collections
import itertools
import warnings

import ml_dtypes
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from numpy.testing import assert_array_equal
from support import run_python, used_bytes

import tensord

# NumPy 1 refuses some lists by itself.
OR_NUMPYS = "|ragged|NumPy cannot" if np.__version__.startswith("1.") else ""
ID = 2**53 + 1
IDS, SCORES = np.array([ID, 2]), np.float32([0.5, 1.5])
MASKED = np.ma.array([1, 2], mask=[0, 1])


class OwnMasked(np.ma.MaskedArray):
    pass


class Variable:
    """As netCDF's, it shows its mask only when it is read."""

    def __array__(self, dtype=None, copy=None):
        return MASKED


class Wrapper(torch.Tensor):
    @staticmethod
    def __new__(cls):
        return torch.Tensor._make_wrapper_subclass(cls, (4,), strides=(1,), storage_offset=4)

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return cls()


class Tagged(torch.Tensor):
    pass


class Packed(torch.Tensor):
    shape = torch.Size([4])


def endless():
    nest = []
    nest.append(nest)
    return nest


def freed():
    part = torch.ones(1 << 20)[1000:]
    part.untyped_storage().resize_(0)
    return part


def fake():
    with torch._subclasses.FakeTensorMode():
        return torch.ones(8)[4:]


def quantized():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8)


REFUSED = {
    "ids and scores": (lambda: (IDS, SCORES), "mixes dtypes.*float32 and int64.*separate keys"),
    "ids and a mask": (lambda: (IDS, IDS > 2), "bool and int64"),
    "torch's ids and mask": (lambda: [torch.tensor([1, 2]), torch.tensor([True, False])], f"bool and int64{OR_NUMPYS}"),
    "deep down": (lambda: collections.deque([[IDS], [IDS.astype("int32")]]), "int32 and int64"),
    "an array and a list": (lambda: [SCORES, [0.1, 0.2]], "float32 beside other numbers"),
    "an id among floats": (lambda: [[0.5], [ID]], f"{ID} would be rounded"),
    "NumPy's id among floats": (lambda: [np.int64(ID), np.float32(1)], f"{ID} would be rounded"),
    "an id among complex numbers": (lambda: [ID, 1j], f"{ID} would be rounded"),
    "both ends of 64 bits": (lambda: [2**63, -1], "int64 and uint64"),
    "beyond 64 bits": (lambda: [2**64, 1.5], "object array"),
    "masked rows": (lambda: [MASKED, MASKED], "masked elements"),
    "a masked subclass": (lambda: MASKED.view(OwnMasked), "masked elements"),
    "the masked constant": (lambda: np.ma.masked, "masked elements"),
    "a mask that reading gives": (Variable, "masked elements"),
    "rows whose reading gives masks": (lambda: [Variable()], f"masked elements{OR_NUMPYS}"),
    "a mapping in a list": (lambda: [collections.UserDict({0: 5})], "mapping inside"),
    "a mixed table": (lambda: pa.table({"id": IDS, "score": SCORES}), "mixes dtypes"),
    "a mixed frame": (lambda: pd.DataFrame({"id": IDS, "score": SCORES}), "mixes dtypes"),
    "a table with nulls": (lambda: pa.table({"a": [1.5, None]}), "missing values"),
    "Arrow's nulls": (lambda: pa.array([ID, None]), "missing values"),
    "chunks with nulls": (lambda: pa.chunked_array([[ID], [None]]), "missing values"),
    "a dictionary's nulls": (lambda: pa.chunked_array([pa.DictionaryArray.from_arrays([0, 1], [ID, None])]), "missing"),
    "Arrow's text": (lambda: pa.array(["a"]), "object array"),
    "pandas' NA": (lambda: pd.Series([ID, None], dtype="Int64"), "missing values"),
    "NA among floats": (lambda: pd.array([1.5, None], dtype="Float32"), "missing values"),
    "a missing category": (lambda: pd.Categorical([ID, None]), "missing values"),
    "a wrapper subclass": (Wrapper, r"Wrapper.*full_tensor\(\)"),
    "a fake tensor": (fake, "FakeTensor"),
    "freed storage": (freed, "not in its storage"),
    "freed storage in a list": (lambda: [[freed()]], "not in its storage"),
    "wrappers in a list": (lambda: [Wrapper()], r"full_tensor\(\)"),
    "a subclass that claims another shape": (lambda: torch.zeros(2).as_subclass(Packed), "Packed.*dequantize"),
    "a list in itself": (endless, "NumPy cannot make an array"),
    "an endless iterator": (lambda: [itertools.count()], "object array"),
    "a storage": (lambda: torch.ones(1).untyped_storage(), "torch storage"),
    "a lazy parameter": (lambda: torch.nn.LazyLinear(2).weight, "lazy module"),
    "a quantized tensor": (quantized, "quantized"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_would_change_is_refused_on_every_way_in(client, tmp_path, case):
    make, cause = REFUSED[case]
    value = make()
    ways = [
        lambda: client.put("name", {"key": value}),
        lambda: client.get_or_put("name", lambda: {"key": value}),
        lambda: client.share({"key": value}),
        lambda: client.sender("channel").send({"key": value}),
        lambda: client.tensor(value),
        lambda: tensord.wrap(value),
        lambda: tensord.zeros(2).copy_from(value),
        lambda: tensord.save({"key": value}, tmp_path / "file.safetensors"),
    ]
    for way in ways:
        with pytest.raises(tensord.InvalidArgument, match=cause):
            way()
    assert (client.names(), used_bytes(client), list(tmp_path.iterdir())) == ([], 0, [])


EXACT = {
    "rows of one dtype": (lambda: (IDS, IDS.astype(">i8")), np.stack([IDS, IDS])),
    "an array and a list": (lambda: [IDS, [3, 4]], np.array([IDS, [3, 4]])),
    "whole numbers among floats": (lambda: [1, 2**60, True, 0.5], np.array([1, 2**60, 1, 0.5])),
    "NumPy's numbers among Python's": (lambda: [np.float32(0.5), 0.1], np.array([0.5, 0.1])),
    "the upper half of uint64": (lambda: [2**64 - 1], np.uint64([2**64 - 1])),
    "a range": (lambda: range(2), np.arange(2)),
    "rows of bytes": (lambda: [bytearray(b"a")], np.uint8([[97]])),
    "nothing masked": (lambda: [np.ma.array(IDS, mask=False)], IDS[None]),
    "a table of one dtype": (lambda: pa.table({"a": IDS, "b": IDS}), np.stack([IDS, IDS], 1)),
    "a frame of one dtype": (lambda: pd.DataFrame({"a": IDS, "b": IDS}), np.stack([IDS, IDS], 1)),
    "a slice of Arrow's": (lambda: pa.array([None, ID, 2])[1:], IDS),
    "Arrow's booleans": (lambda: pa.array([True, False]), np.array([True, False])),
    "Arrow's NaN": (lambda: pa.chunked_array([[np.nan]]), np.array([np.nan])),
    "pandas' NaN": (lambda: pd.Series([np.nan]), np.array([np.nan])),
    "sparse NaN": (lambda: pd.arrays.SparseArray([np.nan, 1]), np.array([np.nan, 1])),
    "no NA": (lambda: pd.Series(IDS, dtype="Int64"), IDS),
    "swapped bfloat16": (
        lambda: SCORES.astype(ml_dtypes.bfloat16).byteswap().view(np.dtype(ml_dtypes.bfloat16).newbyteorder(">")),
        SCORES.astype(ml_dtypes.bfloat16),
    ),
    "a lazy negation": (lambda: torch.tensor([1 + 2j]).conj().imag, np.float32([-2])),
    "a subclass with storage": (lambda: torch.from_numpy(IDS).as_subclass(Tagged)[1:], IDS[1:]),
}


@pytest.mark.parametrize("case", EXACT)
def test_what_stays_equal_is_taken(client, case):
    make, expected = EXACT[case]
    client.put("name", {"key": make()})
    assert_array_equal(client.get("name")["key"].numpy(), expected, strict=True)


@pytest.mark.parametrize("table", [pa.table, pa.record_batch, pd.DataFrame])
def test_a_table_is_a_bundle_of_its_columns(client, table):
    columns = {"score": SCORES, "id": IDS, "seen": IDS > 2}
    client.put("name", table(columns))
    assert list(client.get("name")) == list(columns)
    for key, array in client.get("name").numpy().items():
        assert_array_equal(array, columns[key], strict=True)


def test_a_tables_bad_column_is_named(client):
    with pytest.raises(tensord.InvalidArgument, match=r"'id'.*missing values"):
        client.put("name", pa.table({"score": SCORES, "id": [ID, None]}))
    with pytest.raises(tensord.InvalidArgument, match="'id' is given twice"):
        client.put("name", pa.table([IDS, IDS], names=["id", "id"]))


def test_a_labelled_series_keeps_its_dtype(client):
    client.put("name", pd.Series(SCORES, index=["a", "b"]))
    assert_array_equal(client.get("name")["b"].numpy(), SCORES[1], strict=True)


def test_torchs_placeholder_dtypes_do_not_pass_as_bytes():
    with pytest.raises(tensord.Unsupported, match="uint4"):
        tensord.tensor(torch.zeros(2, dtype=torch.uint8).view(torch.uint4))


def test_a_tensor_under_vmap_is_refused():
    with pytest.raises(tensord.InvalidArgument, match="vmap"):
        torch.vmap(lambda row: tensord.tensor(row[1:]))(torch.ones(2, 3))


def test_a_dtensor_is_refused_and_its_full_tensor_is_taken():
    program = """
        import tensord, torch
        from torch import distributed
        from torch.distributed.tensor import Replicate, distribute_tensor, init_device_mesh
        from torch.testing._internal.distributed.fake_pg import FakeStore

        distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
        part = distribute_tensor(torch.arange(4), init_device_mesh("cpu", (1,)), [Replicate()]).chunk(2)[1]
        try:
            tensord.tensor(part)
        except tensord.InvalidArgument as error:
            print("full_tensor()" in str(error), tensord.tensor(part.full_tensor()).numpy())
    """
    assert run_python(program) == "True [2 3]\n"

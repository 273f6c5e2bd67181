"""The encoding of packed values: what is stored stays readable, and what is damaged is refused."""

import collections
import json
import pickle
import random
import re
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from pack_support import DOCUMENT, check_any_value, described, random_object, with_document
from support import ROOT, code_in, run_python

import tensord
from tensord import InvalidArgument, Unsupported, pack, unpack
from tensord._pack_reader import _MAKERS

SAMPLES = Path(__file__).with_name("pack_samples")
BYTES = np.arange(8, dtype="uint8")
TENSORS = {
    "bytes": BYTES,
    "later bytes": BYTES[7:],
    "floats": np.ones(8, "float32"),
    "torch.0": np.arange(3),
    "huge": np.broadcast_to(np.uint8(0), 1 << 40),
}


def plain_sample():
    """What plain-1.safetensors was made of. Neither may change."""
    return {
        "json": [None, True, -(2**63), 2**64 - 1, 0.1, 1.0, 'ü"\n', {"$ref": []}],
        "containers": ((), {1: "a", (2,): "b"}, {"$": 0}),
        "bytes": [b"\0\xff", bytes(range(200))],
        "beyond json": ["\udcff", -(2**64), float("-inf"), 1 - 2j],
        "scalars": [np.float32(1.5), np.datetime64("2020-01-02"), np.str_("a"), np.bytes_(b"b"), ml_dtypes.bfloat16(2)],
        "numpy": [np.arange(6, dtype="int16").reshape(2, 3), np.array(["ab", "c"]), np.array([1, 2], ">u2")],
        "torch": [torch.arange(3), torch.ones(1, requires_grad=True), torch.nn.Parameter(torch.ones(2).bfloat16())],
        "tensord": [tensord.tensor([1, 2]), tensord.Bundle({"w": np.ones(2)}, {"step": "7"})],
    }


def pickled_sample():
    """The same for pickled-1.safetensors."""
    marked = torch.arange(4)
    marked.note = "kept"
    return collections.OrderedDict(array=np.arange(256), buffer=pickle.PickleBuffer(bytes(1024)), marked=marked)


def test_the_stored_plain_sample_is_read_and_is_what_pack_writes(client):
    stored = client.load("sample", SAMPLES / "plain-1.safetensors")
    assert described(unpack(stored)) == described(plain_sample())
    written = pack(plain_sample())
    assert {key: described(part) for key, part in written.items()} == {k: described(v) for k, v in stored.items()}
    assert set(re.findall(r'"\$":"(\w+)"', stored[DOCUMENT].tobytes().decode())) == set(_MAKERS)


def test_the_stored_pickled_sample_is_read(client):
    got = unpack(client.load("sample", SAMPLES / "pickled-1.safetensors"), allow_pickle=True)
    expected = pickled_sample()
    assert described([got["array"], got["marked"]]) == described([expected["array"], expected["marked"]])
    assert (type(got), bytes(got["buffer"]), got["marked"].note) == (collections.OrderedDict, bytes(1024), "kept")


def test_the_formats_page_has_every_tag_and_its_example_is_what_pack_writes():
    page = (ROOT / "docs/reference/pack-format.md").read_text()
    assert set(re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE)) == set(_MAKERS)
    (example,) = code_in("docs/reference/pack-format.md", "json")
    value = pack({"id": "r1", "size": (2, 3), "image": np.zeros((2, 3), "uint8"), "mask": None})
    assert json.loads(example) == json.loads(value[DOCUMENT].tobytes())


def test_the_document_that_the_pages_cpp_writes_is_read():
    (program,) = code_in("docs/reference/pack-format.md", "cpp")
    scores = np.arange(3.0)
    answer = unpack(with_document(re.search(r'R"\((.*)\)"', program)[1], {"scores": scores}))
    assert described(answer) == described({"label": "cat", "scores": scores})


@pytest.mark.parametrize(
    "document",
    [
        "",
        "[1,]",
        "1 2",
        "NaN",
        b'"\xff"',
        np.zeros(4, "int32"),
        TENSORS["huge"],
        '{"$":1}',
        '{"$":{"$":"numpy","key":"floats"}}',
        '{"$":"tuple","items":"ab"}',
        '{"$":"dict","items":["ab"]}',
        '{"$":"dict","items":[[1]]}',
        '{"$":"dict","items":[[[],1]]}',
        '{"$":"dict","items":[[1,1],[1,2]]}',
        '{"$":"bytes"}',
        '{"$":"bytes","hex":"f"}',
        '{"$":"bytes","key":"missing"}',
        '{"$":"bytes","key":"floats"}',
        '{"$":"bytes","key":"huge"}',
        '[{"$":"bytes","key":"bytes"},{"$":"bytes","key":"later bytes"}]',
        '[{"$":"bytes","key":"later bytes"},{"$":"bytes","key":"bytes"}]',
        '{"$":"str","hex":"ff"}',
        '{"$":"float","hex":"00"}',
        '{"$":"scalar","dtype":"<f4","hex":"0000000000000000"}',
        '{"$":"scalar","dtype":"|O8","key":"bytes"}',
        '{"$":"numpy","key":"bytes","dtype":"O"}',
        '{"$":"numpy","key":"bytes","dtype":"<M8[0s]"}',
        '{"$":"numpy","key":"bytes","dtype":"<i4"}',
        '{"$":"numpy","key":"floats","dtype":"<i8"}',
        '{"$":"numpy","key":"\\ud800"}',
        '{"$":"torch","key":"floats"}',
        '{"$":"torch","key":"torch.0","requires_grad":true}',
        '{"$":"bundle","keys":[[1,"bytes"]],"meta":[]}',
    ],
    ids=lambda document: document if type(document) is str else type(document).__name__,
)
def test_damage_is_refused(document):
    with pytest.raises(InvalidArgument, match="damaged"):
        unpack(with_document(document, TENSORS))


def test_a_torch_tensor_that_would_have_to_be_copied_is_refused():
    backwards = np.broadcast_to(np.arange(2)[::-1], (1 << 30, 2))
    with pytest.raises(InvalidArgument, match="negative stride"):
        unpack(with_document('{"$":"torch","key":"torch.0"}', {"torch.0": backwards}))


def test_a_later_version_or_tag_asks_for_an_upgrade():
    later = [tensord.Bundle({key: b"0"}) for key in ("tensord.pack/2", "tensord.pickle/2")]
    for value in (*later, with_document('{"$":"set","items":[]}')):
        with pytest.raises(Unsupported, match="upgrade tensord"):
            unpack(value, allow_pickle=True)


def test_nesting_is_counted_outside_strings_only():
    for text in ("[" * 400, '\\"' + "{" * 400, "\\\\"):
        assert len(unpack(with_document(f'["{text}",{"[" * 302}{"]" * 302}{",[]" * 400}]'))) == 402
    for text in ("]" * 400, '\\"' + "}" * 400, "\\\\"):
        with pytest.raises(InvalidArgument, match="nested more than 303 deep"):
            unpack(with_document(f'["{text}",{"[" * 303}{"]" * 303}]'))


def test_deep_nesting_cannot_overflow_the_stack():
    program = """
        import sys, tensord
        sys.setrecursionlimit(10**8)
        try:
            tensord.unpack(tensord.Bundle({"tensord.pack/1": b"[" * 10**6}))
        except tensord.InvalidArgument as error:
            print(error)
    """
    assert "nested more than" in run_python(program)


def test_without_allow_pickle_nothing_that_the_data_names_is_imported_or_run(tmp_path, monkeypatch):
    (tmp_path / "named_by_data.py").write_text("value = 7")
    monkeypatch.syspath_prepend(tmp_path)
    pickled = tensord.Bundle({"tensord.pickle/1": b"cnamed_by_data\nvalue\n."})
    with pytest.raises(InvalidArgument, match="allow_pickle=True"):
        unpack(pickled)
    for node in ('{"$":"named_by_data.value"}', '{"$":"scalar","dtype":"named_by_data.value","hex":""}'):
        assert not check_any_value(with_document(node))
    assert "named_by_data" not in sys.modules
    assert unpack(pickled, allow_pickle=True) == 7


def test_a_changed_document_is_refused_or_read_and_never_fails_otherwise():
    generator = random.Random(0)
    values = [pack(plain_sample()), *(pack(random_object(generator)) for _ in range(30))]
    split = [re.findall(rb'"[^"]*"|[\w.-]+|.', value[DOCUMENT].tobytes()) for value in values]
    words = [word for document in split for word in document]
    read = 0
    for _ in range(3000):
        number = generator.randrange(len(values))
        document = split[number].copy()
        place = generator.randrange(len(document))
        document[place : place + generator.choice([0, 1, 1, 1, 4])] = [generator.choice(words)]
        read += check_any_value(with_document(b"".join(document), values[number]))
    assert 100 < read < 2900

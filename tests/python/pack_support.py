"""Random objects and damaged values for the tests of pack and unpack, and for the fuzzer."""

import struct
import sys

import numpy as np

import tensord

DOCUMENT = "tensord.pack/1"
DTYPES = ["?", "u1", "i2", ">i4", "i8", "f2", "f4", ">f8", "c8", "M8[ns]", "m8[3D]", "S3", "V2"]
TEXTS = ["", "$", "key", "ü\0\n", '"[{\\', "\\", "😀", "\ud83d\ude00", "\udcff" * 50]
NUMBERS = [0, -1, 2**63, -(2**63), 2**64 - 1, 2**64, -(2**63) - 1, 7**400, 1.0, -0.0, 1e22, 5e-324, 0.1, True, 1 - 2j]
NOT_FINITE = [float("inf"), -float("inf"), float("nan"), struct.unpack("<d", b"\1\0\0\0\0\0\xf8\xff")[0]]


def described(item):
    """What is equal for two objects only if their types, their order and their bits are."""
    kind = type(item)
    if kind is dict or kind is tensord.Bundle:
        return kind, [(described(key), described(value)) for key, value in item.items()], getattr(item, "meta", None)
    if kind is list or kind is tuple:
        return kind, [described(part) for part in item]
    if kind is float or kind is complex:
        return kind, struct.pack("<dd", item.real, item.imag)
    if kind in (np.str_, np.bytes_):
        return kind, item
    if isinstance(item, (np.ndarray, np.generic, tensord.Tensor)):
        return kind, item.dtype, item.shape, item.tobytes()
    if (torch := sys.modules.get("torch")) is not None and isinstance(item, torch.Tensor):
        return kind, item.requires_grad, described(tensord.wrap(item))
    return kind, item


def random_array(random):
    shape = [random.randrange(4) for _ in range(random.randrange(4))]
    dtype = np.dtype(random.choice(DTYPES))
    data = bytes(random.randrange(2 if dtype.kind == "b" else 256) for _ in range(int(np.prod(shape)) * dtype.itemsize))
    array = np.frombuffer(data, dtype).reshape(shape)
    return random.choice([array, array.T, array[::-1]]) if shape else array


def random_key(random):
    return random.choice([*TEXTS, *TEXTS, *NUMBERS, None, b"key", (1, ("a",)), np.int16(5)])


def random_object(random, depth=4):
    def several():
        return [random_object(random, depth - 1) for _ in range(random.randrange(5))]

    leaves = [
        lambda: random_key(random),
        lambda: random.choice(NOT_FINITE),
        lambda: random.randbytes(random.choice([0, 1, 128, 129])),
        lambda: random_array(random),
        lambda: np.frombuffer(random.randbytes(8), random.choice(["i8", "f4", "f8", "M8[s]", "u1", "V8"]))[0],
        lambda: random.choice([np.str_("a\0"), np.str_(""), np.bytes_(b"a\0"), np.True_]),
        lambda: tensord.tensor(np.arange(random.randrange(5))),
        lambda: tensord.Bundle({"$": np.arange(3), "": b"x"}, {"$": "meta"}),
        lambda: [random.choice([1, -5, 2**64 - 1])] * 8 + [random.choice(NUMBERS)],
        lambda: (random.random(),) * 8 + (random.choice(NUMBERS + NOT_FINITE),),
    ]
    containers = [several, lambda: tuple(several()), lambda: {random_key(random): part for part in several()}]
    return random.choice(containers if depth and random.random() < 0.6 else leaves)()


def with_document(document, tensors=None):
    return tensord.Bundle({**(tensors or {}), DOCUMENT: document.encode() if type(document) is str else document})


def check_any_value(value):
    """Whatever the value has, unpack gives an error of its own or an object that survives another trip."""
    try:
        item = tensord.unpack(value)
    except (tensord.InvalidArgument, tensord.Unsupported):
        return False
    try:
        again = tensord.pack(item)
    except tensord.InvalidArgument as error:
        # Plain lists take one level of JSON each, so more of them can be read than written.
        assert "nested more than" in str(error)
    else:
        assert described(tensord.unpack(again)) == described(item)
    return True

"""Fuzzes tensord.unpack without pickle, with any document over tensors of any dtype and layout.

scripts/fuzz runs it. To repeat a failure: build/venv/bin/python tests/fuzz/unpack.py FILE
"""

import json
import sys
from pathlib import Path

import atheris
import numpy as np

sys.path.append(str(Path(__file__).parents[1] / "python"))
with atheris.instrument_imports(include=["tensord"], enable_loader_override=False):
    import tensord
    from tensord._pack_reader import _MAKERS
import torch  # noqa: F401  # Now, or the first input that needs it would time out.
from pack_support import DTYPES, NUMBERS, TEXTS, check_any_value, with_document

KEYS = ["bytes.0", "numpy.1", "torch.2", "torch.3"]
TENSOR_DTYPES = ["uint8", "uint8", "bool", "int64", "uint16", "float32", "bfloat16", "complex32", "complex128", "int4"]
TENSOR_DTYPES += ["float8_e4m3fn", "float8_e3m4", "float4_e2m1fn", "float4_e2m1fn_x2"]
NAMES = [np.dtype(dtype).str for dtype in DTYPES] + ["<U1", "|O8", "str", "bytes", "bfloat16", "float8_e5m2"]
LENGTHS = [0, 1, 2, 3, 4, 8, 16]
MEMORY = tensord.tensor(np.arange(1024).astype("uint8"))


def tensors_from(data):
    for key in KEYS:
        shape = [data.ConsumeIntInRange(0, 8) for _ in range(data.ConsumeIntInRange(0, 3))]
        strides = [data.ConsumeIntInRange(-16, 16) for _ in shape] if data.ConsumeBool() else []
        layout = data.PickValueInList(TENSOR_DTYPES), shape, strides, data.ConsumeIntInRange(0, 255)
        try:
            yield key, tensord._core.in_buffer_of(MEMORY, *layout, 0)
        except tensord.InvalidArgument:
            continue


def node_from(data, depth):
    """The JSON parser gives the fuzzer no coverage, so on its own it would seldom get as far as a node."""

    def several():
        return [node_from(data, depth - 1) for _ in range(data.ConsumeIntInRange(0, 3))]

    def tagged():
        fields = {
            "key": lambda: data.PickValueInList(KEYS),
            "hex": lambda: data.ConsumeBytes(n := data.PickValueInList(LENGTHS)).ljust(n).hex(),
            "dtype": lambda: data.PickValueInList(NAMES) if data.ConsumeBool() else data.ConsumeUnicode(12),
            "requires_grad": data.ConsumeBool,
            "items": several,
            "keys": lambda: [[leaf(), data.PickValueInList(KEYS)] for _ in range(data.ConsumeIntInRange(0, 2))],
            "meta": lambda: [[leaf(), leaf()] for _ in range(data.ConsumeIntInRange(0, 2))],
        }
        node = {"$": data.PickValueInList(list(_MAKERS))}
        for name, make in fields.items():
            if data.ConsumeBool():
                node[name] = make() if data.ConsumeIntInRange(0, 15) else node_from(data, depth - 1)
        return node

    def leaf():
        return data.PickValueInList([None, *TEXTS, *NUMBERS[:-1]])

    def mapping():
        return {data.PickValueInList(TEXTS): part for part in several()}

    return data.PickValueInList([leaf, several, mapping, tagged, tagged])() if depth > 0 else leaf()


def check(raw):
    data = atheris.FuzzedDataProvider(raw)
    tensors = dict(tensors_from(data))
    document = json.dumps(node_from(data, 5)).encode()
    place = data.ConsumeIntInRange(0, len(document))
    splice = data.ConsumeBytes(data.remaining_bytes())
    for text in (document, document[:place] + splice + document[place:], splice):
        check_any_value(with_document(text, tensors))


if __name__ == "__main__":
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()

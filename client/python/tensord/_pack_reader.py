"""From the JSON and the tensors of a packed value to plain objects. It trusts none of them."""

from __future__ import annotations

import bisect
import json
import reprlib
import struct
import sys
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import numpy as np

from tensord import _core
from tensord._bundle import Bundle
from tensord._errors import Error, InvalidArgument, NotFound, Unsupported
from tensord._pack_format import MAX_NESTING, TORCH_PREFIX, dtype_named
from tensord._torch_bridge import to_torch

if TYPE_CHECKING:
    from collections.abc import Callable

Node = dict[str, Any]
Field = TypeVar("Field")

_NOT_STRUCTURE = bytes(byte for byte in range(256) if byte not in b'"[]{}')
_STEPS = bytes.maketrans(b'"[{]}', b"\x00\x01\x01\xff\xff")


def damaged(why: str) -> InvalidArgument:
    return InvalidArgument(f"the packed value is damaged: {why}; pack it again")


class Reader:
    """Makes the objects of one packed value. It is in no cycle, so the memory goes with the last of its arrays."""

    __slots__ = ("_copied", "_made", "_parts", "_torch")

    def __init__(self, parts: _core.Bundle) -> None:
        self._parts = parts
        # By tag and key, so that what was one object is one again.
        self._made: dict[tuple[str, str], Any] = {}
        self._torch: dict[str, Any] | None = None
        # The ranges of addresses that have been copied, in order.
        self._copied: list[tuple[int, int]] = []

    def read(self, document: bytes) -> Any:
        if len(document) > MAX_NESTING and _nests_too_deep(document):
            raise damaged(f"its JSON is nested more than {MAX_NESTING} deep")
        try:
            return json.JSONDecoder(object_hook=self._node, parse_constant=_refuse_constant).decode(document.decode())
        except Error:
            raise
        except (ValueError, TypeError, struct.error) as error:
            raise damaged(str(error)) from None

    def tensor(self, key: str) -> _core.Tensor:
        try:
            return self._parts.tensor(key)
        except NotFound:
            raise damaged(f"it lacks the tensor {reprlib.repr(key)}") from None

    def run_of_bytes(self, key: str) -> _core.Tensor:
        tensor = self.tensor(key)
        if tensor.dtype != "uint8" or tensor.ndim != 1 or not tensor.is_contiguous:
            raise damaged(f"the tensor {reprlib.repr(key)} is not a run of bytes")
        return tensor

    def _node(self, node: Node) -> Any:
        """The parser calls it for each JSON object, innermost first. So a field may be an object of any kind."""
        if "$" not in node:
            return node
        tag = _field(node, "$", str)
        if (make := _MAKERS.get(tag)) is None:
            raise Unsupported(f"the packed value has a {reprlib.repr(tag)}, which is unknown here; upgrade tensord")
        if "key" not in node:
            return make(self, node)
        identity = tag, _field(node, "key", str)
        if (made := self._made.get(identity)) is None:
            made = self._made[identity] = make(self, node)
        return made

    def _bytes(self, node: Node) -> bytes:
        if "key" not in node:
            return bytes.fromhex(_field(node, "hex", str))
        tensor = self.run_of_bytes(node["key"])
        # Or a small value could have the same bytes copied until memory runs out.
        begin, end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
        place = bisect.bisect(self._copied, (begin, end))
        if any(first < end and begin < last for first, last in self._copied[max(place - 1, 0) : place + 1]):
            raise damaged("two of its runs of bytes overlap")
        if begin != end:
            self._copied.insert(place, (begin, end))
        return tensor.tobytes()

    def _numpy(self, node: Node) -> Any:
        array = self.tensor(_field(node, "key", str)).numpy()
        if "dtype" not in node:
            return array
        dtype = _dtype(node)
        if array.dtype != np.uint8 or array.shape[-1:] != (dtype.itemsize,):
            raise damaged(f"an array's last axis is not the bytes of a {dtype}")
        return array.view(dtype)[..., 0]

    def _scalar(self, node: Node) -> Any:
        name, data = _field(node, "dtype", str), self._bytes(node)
        if name in ("str", "bytes"):
            return np.str_(data.decode(errors="surrogatepass")) if name == "str" else np.bytes_(data)
        dtype = _dtype(node)
        if len(data) != dtype.itemsize or dtype.kind in "SU":
            raise damaged(f"{len(data)} bytes are no scalar of {dtype}")
        return np.frombuffer(data, dtype).copy()[0]

    def _torch_tensor(self, node: Node) -> Any:
        key = _field(node, "key", str)
        if self._torch is None:
            # All at once, so that they take one mapping, and those that shared bytes still do.
            tensors = {name: self.tensor(name) for name in self._parts.keys() if name.startswith(TORCH_PREFIX)}  # noqa: SIM118
            if any(stride < 0 for tensor in tensors.values() for stride in tensor.strides):
                raise damaged("a torch tensor has a negative stride")
            self._torch = dict(zip(tensors, to_torch(list(tensors.values())), strict=True))
        if key not in self._torch:
            raise damaged(f"it lacks the torch tensor {reprlib.repr(key)}")
        tensor = self._torch[key]
        requires_grad = "requires_grad" in node and _field(node, "requires_grad", bool)
        if requires_grad and not (tensor.is_floating_point() or tensor.is_complex()):
            raise damaged(f"a tensor of {tensor.dtype} cannot require a gradient")
        if node["$"] == "parameter":
            return sys.modules["torch"].nn.Parameter(tensor, requires_grad)
        return tensor.requires_grad_() if requires_grad else tensor

    def _bundle(self, node: Node) -> Bundle:
        keys, meta = _pairs(node, "keys"), _pairs(node, "meta")
        if any(type(text) is not str for pairs in (keys, meta) for pair in pairs.items() for text in pair):
            raise damaged("a bundle's keys or meta are not strings")
        return Bundle({name: self.tensor(key) for name, key in keys.items()}, meta)


_MAKERS: dict[str, Callable[[Reader, Node], Any]] = {
    "tuple": lambda _, node: tuple(_field(node, "items", list)),
    "dict": lambda _, node: _pairs(node, "items"),
    "bytes": Reader._bytes,
    "str": lambda reader, node: reader._bytes(node).decode(errors="surrogatepass"),
    "int": lambda reader, node: int.from_bytes(reader._bytes(node), "little", signed=True),
    "float": lambda reader, node: struct.unpack("<d", reader._bytes(node))[0],
    "complex": lambda reader, node: complex(*struct.unpack("<dd", reader._bytes(node))),
    "scalar": Reader._scalar,
    "numpy": Reader._numpy,
    "torch": Reader._torch_tensor,
    "parameter": Reader._torch_tensor,
    "tensor": lambda reader, node: reader.tensor(_field(node, "key", str)),
    "bundle": Reader._bundle,
}


def _field(node: Node, name: str, kind: type[Field]) -> Field:
    found = node.get(name)
    if type(found) is not kind:
        raise damaged(f"a node's {name!r} is missing, or is no {kind.__name__}")
    return found


def _pairs(node: Node, name: str) -> dict[Any, Any]:
    pairs = _field(node, name, list)
    if any(type(pair) is not list for pair in pairs) or len(made := dict(pairs)) != len(pairs):
        raise damaged(f"a node's {name!r} are not pairs with different keys")
    return made


def _dtype(node: Node) -> np.dtype[Any]:
    name = _field(node, "dtype", str)
    if (dtype := dtype_named(name)) is None:
        raise damaged(f"{reprlib.repr(name)} is not a dtype that it may have")
    return dtype


def _refuse_constant(name: str) -> NoReturn:
    raise damaged(f"JSON has no {name}")


def _nests_too_deep(document: bytes) -> bool:
    """The parser recurses, and under a raised recursion limit it would overflow the stack."""
    if b"\\" in document:
        document = document.replace(b"\\\\", b"").replace(b'\\"', b"")
    structure = document.translate(_STEPS, _NOT_STRUCTURE)
    if structure.count(1) <= MAX_NESTING:
        return False
    steps = np.frombuffer(structure, np.int8)
    in_string = np.logical_xor.accumulate(steps == 0)
    return bool(steps[~in_string].cumsum(dtype=np.int32).max(initial=0) > MAX_NESTING)

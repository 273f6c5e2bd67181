"""From plain objects to the JSON and the tensors of a packed value."""

from __future__ import annotations

import json
import math
import struct
import sys
from json.encoder import encode_basestring
from typing import TYPE_CHECKING, Any

import numpy as np

from tensord import _core
from tensord._bundle import Bundle
from tensord._errors import InvalidArgument, Unsupported
from tensord._pack_format import MAX_DEPTH, MAX_DOCUMENT_BYTES, TORCH_PREFIX, name_of_dtype

if TYPE_CHECKING:
    from collections.abc import Iterable

    from numpy.typing import NDArray

# What a JSON parser in C++ reads exactly.
_LOWEST, _HIGHEST = -(2**63), 2**64 - 1
# A tensor of its own would take more room and more time than this many bytes do in hexadecimal.
_MOST_BYTES_INLINE = 128
# From here on it pays to find out whether a list is all numbers, such as token ids, which repr() writes at once.
_LONG_LIST = 8
_TENSOR_DTYPES = frozenset(map(np.dtype, "?BHILbhilefdFD"))
_CONVERSIONS = (dict, list, tuple, str, bytes, int, float)


class NotPlain(Exception):
    """Something that only pickle could keep. Each container on the way out adds its key to `path`."""

    def __init__(self, reason: str, cure: str = "") -> None:
        self.reason = reason
        self.cure = cure
        self.path: list[object] = []


class Writer:
    """Turns the parts of one object into JSON, and gathers the arrays that it refers to, without copying them.

    With `exact` it also refuses what would come back equal but not alike, since pickle is there to do better.
    """

    __slots__ = ("_exact", "_seen", "parts")

    def __init__(self, exact: bool) -> None:
        self.parts: dict[str, Any] = {}
        self._exact = exact
        # By id. The object is kept beside its JSON, so that no other gets that id.
        self._seen: dict[int, tuple[object, str]] = {}

    def write(self, item: Any, depth: int = 0) -> str:
        kind = type(item)
        if kind is str:
            if item.isascii() or _is_unicode(item):
                return encode_basestring(item)
            return self._with_bytes('"str"', item.encode(errors="surrogatepass"))
        if kind is int:
            if _LOWEST <= item <= _HIGHEST:
                return repr(item)
            return self._with_bytes('"int"', item.to_bytes(item.bit_length() // 8 + 1, "little", signed=True))
        if kind is dict or kind is list or kind is tuple:
            if depth == MAX_DEPTH:
                raise NotPlain(f"it is nested more than {MAX_DEPTH} deep, or contains itself")
            if self._exact and kind is not tuple:
                self._require_first_sight(item)
            if kind is dict:
                return self._dict(item, depth + 1)
            items = self._list(item, depth + 1)
            return items if kind is list else f'{{"$":"tuple","items":{items}}}'
        if item is None:
            return "null"
        if kind is float:
            return repr(item) if math.isfinite(item) else self._with_bytes('"float"', struct.pack("<d", item))
        if kind is bool:
            return "true" if item else "false"
        if (seen := self._seen.get(id(item))) is None:
            seen = self._seen[id(item)] = item, self._array(item) if kind is np.ndarray else self._other(item)
        return seen[1]

    def _require_first_sight(self, container: object) -> None:
        if id(container) in self._seen:
            raise NotPlain("it occurs twice")
        self._seen[id(container)] = container, ""

    def _dict(self, items: dict[Any, Any], depth: int) -> str:
        for key in items:
            if type(key) is not str or key == "$" or not (key.isascii() or _is_unicode(key)):
                return self._pairs(items.items(), depth)
        texts = []
        size = 0
        try:
            for key, item in items.items():
                texts.append(text := f"{encode_basestring(key)}:{self.write(item, depth)}")
                if (size := size + len(text)) > MAX_DOCUMENT_BYTES:
                    raise too_large()
        except NotPlain as refusal:
            refusal.path.append(key)
            raise
        return f"{{{','.join(texts)}}}"

    def _pairs(self, pairs: Iterable[tuple[Any, Any]], depth: int) -> str:
        texts = []
        size = 0
        try:
            for key, item in pairs:
                texts.append(text := f"[{self.write(key, depth)},{self.write(item, depth)}]")
                if (size := size + len(text)) > MAX_DOCUMENT_BYTES:
                    raise too_large()
        except NotPlain as refusal:
            refusal.path.append(key)
            raise
        return f'{{"$":"dict","items":[{",".join(texts)}]}}'

    def _list(self, items: list[Any] | tuple[Any, ...], depth: int) -> str:
        if len(items) >= _LONG_LIST and _are_json_numbers(items):
            return repr(list(items))
        texts: list[str] = []
        size = 0
        for item in items:
            try:
                texts.append(text := self.write(item, depth))
            except NotPlain as refusal:
                refusal.path.append(len(texts))
                raise
            # As it goes, since a small object can hold the same large one many times over.
            if (size := size + len(text)) > MAX_DOCUMENT_BYTES:
                raise too_large()
        return f"[{','.join(texts)}]"

    def _add(self, prefix: str, part: object) -> str:
        key = f"{prefix}{len(self.parts)}"
        self.parts[key] = part
        return key

    def _with_bytes(self, head: str, data: bytes) -> str:
        if len(data) <= _MOST_BYTES_INLINE:
            return f'{{"$":{head},"hex":"{data.hex()}"}}'
        return f'{{"$":{head},"key":"{self._add("bytes.", data)}"}}'

    def _array(self, array: NDArray[Any]) -> str:
        dtype = array.dtype
        if dtype not in _TENSOR_DTYPES or dtype.metadata is not None:
            name = _required_name(dtype)
            if dtype.type.__module__ != "ml_dtypes":
                key = self._add("numpy.", _as_bytes(array))
                return f'{{"$":"numpy","key":"{key}","dtype":"{name}"}}'
        return f'{{"$":"numpy","key":"{self._add("numpy.", array)}"}}'

    def _other(self, item: Any) -> str:
        kind = type(item)
        if kind is bytes:
            return self._with_bytes('"bytes"', item)
        if kind is _core.Tensor:
            return f'{{"$":"tensor","key":"{self._add("tensor.", item)}"}}'
        torch = sys.modules.get("torch")
        if torch is not None and (kind is torch.Tensor or kind is torch.nn.Parameter):
            return self._torch("torch" if kind is torch.Tensor else "parameter", item)
        if isinstance(item, np.generic) and kind is item.dtype.type:
            return self._scalar(item)
        if kind is complex:
            return self._with_bytes('"complex"', struct.pack("<dd", item.real, item.imag))
        if kind is Bundle:
            keys = {name: self._add("tensor.", tensor) for name, tensor in item.items()}
            # As pairs, since a name may be "$".
            node = {"$": "bundle", "keys": list(keys.items()), "meta": list(item.meta.items())}
            return json.dumps(node, separators=(",", ":"))
        raise NotPlain(f"it is of the type {kind.__qualname__}", _conversion_of(item))

    def _torch(self, tag: str, tensor: Any) -> str:
        if self._exact and vars(tensor):
            raise NotPlain("it has attributes of its own")
        try:
            key = self._add(TORCH_PREFIX, _core.wrap(tensor))
        except (InvalidArgument, Unsupported) as error:
            reason, _, cure = str(error).partition("; ")
            raise NotPlain(reason, cure) from None
        gradient = ',"requires_grad":true' if tensor.requires_grad else ""
        return f'{{"$":"{tag}","key":"{key}"{gradient}}}'

    def _scalar(self, scalar: np.generic) -> str:
        # As elements of an array, these two would lose the NULs at their end.
        if isinstance(scalar, np.str_):
            return self._with_bytes('"scalar","dtype":"str"', scalar.encode(errors="surrogatepass"))
        if isinstance(scalar, np.bytes_):
            return self._with_bytes('"scalar","dtype":"bytes"', b"".join([scalar]))
        return self._with_bytes(f'"scalar","dtype":"{_required_name(scalar.dtype)}"', np.asarray(scalar).tobytes())


def too_large() -> NotPlain:
    return NotPlain(
        f"its strings, numbers and structure take more than {MAX_DOCUMENT_BYTES >> 20} MiB",
        "keep the bulk in arrays or bytes",
    )


def _is_unicode(text: str) -> bool:
    """A str may also have surrogates, as from os.fsdecode(), which JSON would refuse or join."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _are_json_numbers(items: list[Any] | tuple[Any, ...]) -> bool:
    kinds = set(map(type, items))
    if kinds == {int}:
        return bool(min(items) >= _LOWEST and max(items) <= _HIGHEST)
    return kinds == {float} and math.isfinite(sum(items))


def _required_name(dtype: np.dtype[Any]) -> str:
    if (name := name_of_dtype(dtype)) is None:
        raise NotPlain(f"its dtype is {dtype}" + (" with metadata" if dtype.metadata is not None else ""))
    return name


def _as_bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    """With an axis for each element's bytes, it is a view whatever its strides are."""
    try:
        return array[..., None].view(np.uint8)
    except IndexError:
        raise NotPlain(f"it has as many axes as NumPy allows, and its dtype {array.dtype} needs one more") from None


def _conversion_of(item: object) -> str:
    if isinstance(item, np.ndarray) and not hasattr(item, "mask"):
        return "convert it with numpy.asarray()"
    if isinstance(item, (bytearray, memoryview)):
        return "convert it with bytes()"
    return next((f"convert it with {kind.__name__}()" for kind in _CONVERSIONS if isinstance(item, kind)), "")

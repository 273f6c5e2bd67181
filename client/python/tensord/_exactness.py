"""What NumPy would change or drop, without a word, in making an array of a list, a table or a column."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import NDArray

Leaves = dict[type, list[Any]]

_LARGEST_RANK = 64
_NUMBERS = (int, float, complex, np.generic)
_ARRAY_PROTOCOLS = ("__array__", "__array_interface__", "__array_struct__")
_SEPARATE_KEYS = "put them under separate keys of a dict, or convert them to one dtype"


def columns_of(value: Any) -> list[tuple[Any, Any]] | None:
    """The names and columns of a table of Arrow's, Polars' or pandas', or None for anything else."""
    kind = type(value)
    if hasattr(kind, "column_names") and hasattr(kind, "columns"):
        return list(zip(value.column_names, value.columns, strict=True))
    if hasattr(kind, "get_columns"):
        return [(column.name, column) for column in value.get_columns()]
    if hasattr(kind, "columns") and hasattr(kind, "items"):
        return list(value.items())
    return None


def gaps_in(value: Any) -> str | None:
    """Why an array or a column cannot be a tensor, if it marks some of its elements as absent."""
    if isinstance(value, np.ndarray):
        # Not numpy.ma's own test, which would import that and know no other library's masked arrays.
        mask = getattr(value, "mask", None)
        if isinstance(mask, (np.ndarray, np.bool_)) and mask.dtype == bool and mask.any():
            return "it has masked elements, and tensors have no mask; put filled(), or its data and its mask"
    elif _has_nulls(value):
        return "it has missing values, and tensors have none; fill them, or put its values and a mask"
    return None


def _has_nulls(column: Any) -> bool:
    if hasattr(column, "null_count") and hasattr(column, "is_null"):
        # Arrow's null_count leaves out the nulls that a dictionary or a run stands for, and so does is_null() in
        # older versions.
        chunks = getattr(column, "chunks", [column])
        coded = (chunk.dictionary_decode() for chunk in chunks if hasattr(chunk, "dictionary_decode"))
        return bool(np.asarray(column.is_null()).any()) or any(chunk.null_count for chunk in coded)
    # Of pandas' types only the extensions have a missing value other than NaN.
    dtype = getattr(column, "dtype", None)
    if not hasattr(dtype, "na_value") or not hasattr(column, "isna"):
        return False
    stored = getattr(dtype, "subtype", getattr(dtype, "numpy_dtype", None))
    holds_nan = isinstance(getattr(dtype, "na_value", None), float) and getattr(stored, "kind", None) == "f"
    return not holds_nan and bool(column.isna().any())


def leaves_of(value: Any) -> Leaves:
    """The numbers and arrays that NumPy would stack to make an array of the value, by their type."""
    leaves: Leaves = {}
    level = [value]
    # A list may contain itself. NumPy refuses what lies deeper.
    for _ in range(_LARGEST_RANK + 1):
        inner: list[Any] = []
        kinds = set(map(type, level))
        for kind in kinds:
            items = level if len(kinds) == 1 else [item for item in level if type(item) is kind]
            if issubclass(kind, _NUMBERS) or _parts_of(items[0]) is None:
                leaves.setdefault(kind, []).extend(items)
            else:
                inner += map(_parts_of, items)
        if not (level := list(itertools.chain.from_iterable(inner))):
            break
    return leaves


def _parts_of(item: Any) -> Any:
    """What NumPy stacks to make an array of the item, or None if it takes the item whole."""
    if type(item) in (list, tuple):
        return item
    if (columns := columns_of(item)) is not None:
        return [column for _, column in columns]
    is_sequence = hasattr(item, "__len__") and hasattr(item, "__getitem__") and not isinstance(item, (str, Mapping))
    if not is_sequence or any(hasattr(item, protocol) for protocol in _ARRAY_PROTOCOLS):
        return None
    try:
        memoryview(item)
    except TypeError:
        return list(item)
    return None


def loss_in(array: NDArray[Any], value: Any, leaves: Leaves) -> str | None:
    """Why `array`, which NumPy made of the value with these leaves, is not that value, or None if it is.

    Arrays must keep their dtype. Single numbers may be widened, as long as they stay equal.
    """
    if any(issubclass(kind, Mapping) and not hasattr(kind, "__array__") for kind in leaves):
        return "it has a mapping inside, of which NumPy would keep only the keys; join nested keys with a dot"
    given = [item for kind, items in leaves.items() if not issubclass(kind, _NUMBERS) for item in items]
    # Converting may read a file, as for a variable of HDF5 or netCDF. Only then does the latter show its mask.
    arrays = [array] if len(given) == 1 and given[0] is value else list(map(np.asanyarray, given))
    if gaps := next(filter(None, map(gaps_in, given + arrays)), None):
        return gaps
    dtypes = {dtype.name for dtype in {part.dtype for part in arrays}}
    if dtypes - {array.dtype.name}:
        mixed = " and ".join(sorted(dtypes)) + (" beside other numbers" if len(dtypes) == 1 else "")
        return f"it mixes dtypes ({mixed}), which would all become {array.dtype}; {_SEPARATE_KEYS}"

    whole = [kind for kind in leaves if issubclass(kind, (int, np.integer, np.bool_))]
    if not whole or array.dtype.kind in "biu":
        return None
    if len(whole) == len(leaves):
        return f"its integers mix int64 and uint64, and would become {array.dtype}; make it an array of one of those"
    integers = [int(item) for kind in whole for item in leaves[kind]]
    for integer, kept in zip(integers, np.array(integers).astype(array.dtype).tolist(), strict=True):
        if integer != kept:
            return f"the integer {integer} would be rounded to {array.dtype}, like the other numbers; {_SEPARATE_KEYS}"
    return None

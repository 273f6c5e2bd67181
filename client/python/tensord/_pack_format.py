"""What the writer and the reader of packed values agree on. docs/reference/pack-format.md specifies it."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from tensord._foreign import numpy_dtype

# A packed value is a bundle with one of these keys, each of which ends in its version.
DOCUMENT_KEY = "tensord.pack/1"
PICKLE_KEY = "tensord.pickle/1"
ANY_VERSION = ("tensord.pack/", "tensord.pickle/")
# The reader exports all of torch's tensors at once, so it must know them by their keys.
TORCH_PREFIX = "torch."
BUFFER_PREFIX = "buffer."

MAX_DEPTH = 100
# A dict that is written as pairs takes three levels of JSON, and a bundle at the bottom takes three more.
MAX_NESTING = 3 * MAX_DEPTH + 3
MAX_DOCUMENT_BYTES = 128 << 20

# Any bytes are a harmless element of these. numpy.dtype() alone would also take "O", whose elements are pointers.
_TIME_UNIT = r"\[(?:[1-9][0-9]{0,8})?(?:[YMWDhms]|[munpfa]s)\]"
_NUMPYS_OWN = re.compile(
    rf"\|[biu]1|[<>](?:[iuf][248]|c8|c16|[mM]8(?:{_TIME_UNIT})?)|(?:\|[SV]|[<>]U)[1-9][0-9]{{0,7}}"
)
_OF_ML_DTYPES = re.compile(r"bfloat16|float8_e[0-9]m[0-9][a-z0-9]{0,8}")


def name_of_dtype(dtype: np.dtype[Any]) -> str | None:
    """None if the format has no name for exactly this dtype."""
    if dtype.metadata is not None or dtype.names is not None:
        return None
    if dtype.type.__module__ == "ml_dtypes":
        return dtype.name if dtype.isnative and _OF_ML_DTYPES.fullmatch(dtype.name) else None
    return dtype.str if _NUMPYS_OWN.fullmatch(dtype.str) and np.dtype(dtype.str) == dtype else None


def dtype_named(name: str) -> np.dtype[Any] | None:
    if _NUMPYS_OWN.fullmatch(name):
        return np.dtype(name)
    return numpy_dtype(name) if _OF_ML_DTYPES.fullmatch(name) else None

"""Tells the picklers that feed worker processes from those whose output is kept."""

from __future__ import annotations

import sys
from types import FrameType

# Each pickle that these modules make is read once, by a process of this machine. They all take their reducers from
# copyreg. Registering with them instead would need them imported first, and joblib.pool has nothing to register with.
_FOR_WORKERS = (
    "billiard.reduction",
    "multiprocess.reduction",
    "joblib.pool",
    "joblib.externals.loky.backend.reduction",
    "loky.backend.reduction",
)
# These pickle for whoever calls them.
_GO_BETWEENS = (
    "tensord",
    "pickle",
    "dill",
    "cloudpickle",
    "joblib.externals.cloudpickle",
    "joblib.externals.loky.cloudpickle_wrapper",
    "loky.cloudpickle_wrapper",
)
_PREFIXES = tuple(f"{package}." for package in _GO_BETWEENS)


def pickling_for_a_worker() -> bool:
    """Whether the reducer that calls this runs for joblib's, loky's, billiard's or multiprocess's workers."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        module = frame.f_globals.get("__name__")
        if not f"{module}.".startswith(_PREFIXES):
            return module in _FOR_WORKERS
        frame = frame.f_back
    return False

"""Shared tensor memory for the processes of one machine. Start at `connect()`.

`tensord.torch` and `tensord.transformers` share whole models, `tensord.ray` copies names between machines, and
`tensord.vllm` has a KV connector. They need those libraries, so they load on first use.
"""

import importlib
from typing import TYPE_CHECKING

# The extension module calls into some of these. They load now, because a process that has changed its user, its root or
# its installation may not be able to read them later.
from tensord import _channel_waits, _core, _foreign, _pickling, _torch_pickling  # noqa: F401
from tensord._bundle import Bundle
from tensord._client import Client, connect
from tensord._core import AnswerStream, Guard, Message, Receiver, Sender, Tensor
from tensord._errors import (
    AlreadyExists,
    Changed,
    Closed,
    Error,
    Failed,
    InvalidArgument,
    NotFound,
    OutOfMemory,
    PermissionDenied,
    Timeout,
    Torn,
    Unavailable,
    Unsupported,
)
from tensord._image import Image, Plane
from tensord._local import empty, save, tensor, wrap, zeros
from tensord._pack import pack, unpack
from tensord._watch import NameEvent, Watch

__all__ = [
    "AlreadyExists",
    "AnswerStream",
    "Bundle",
    "Changed",
    "Client",
    "Closed",
    "Error",
    "Failed",
    "Guard",
    "Image",
    "InvalidArgument",
    "Message",
    "NameEvent",
    "NotFound",
    "OutOfMemory",
    "PermissionDenied",
    "Plane",
    "Receiver",
    "Sender",
    "Tensor",
    "Timeout",
    "Torn",
    "Unavailable",
    "Unsupported",
    "Watch",
    "connect",
    "empty",
    "pack",
    "save",
    "tensor",
    "unpack",
    "wrap",
    "zeros",
]
__version__: str = _core.version

# So that tracebacks and pickles give the public names.
for _name in __all__:
    globals()[_name].__module__ = __name__
_pickling.register()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("ray", "torch", "transformers", "vllm"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

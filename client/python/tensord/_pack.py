"""tensord.pack and tensord.unpack"""

from __future__ import annotations

import reprlib
from typing import Any

from tensord import _core, _pack_pickle
from tensord._bundle import Bundle
from tensord._errors import Error, InvalidArgument, Unsupported
from tensord._pack_format import ANY_VERSION, DOCUMENT_KEY, MAX_DOCUMENT_BYTES, PICKLE_KEY
from tensord._pack_reader import Reader, damaged
from tensord._pack_writer import NotPlain, Writer, too_large

_STEPS_SHOWN = 8


def pack(obj: Any, *, allow_pickle: bool = False) -> Bundle:
    """Any object as an ordinary value, to put, send, share or save. `unpack` gives the object back.

    It takes nested dicts, lists and tuples of strings, bytes, numbers, None, and NumPy's, torch's and tensord's
    tensors. With `allow_pickle`, an object that has anything else in it is pickled, with its large arrays kept apart.

    The result refers to the object's arrays without copying them, so leave them unchanged until it is put or sent.
    """
    writer = Writer(allow_pickle)
    try:
        document = writer.write(obj).encode()
        if len(document) > MAX_DOCUMENT_BYTES:
            raise too_large()
    except NotPlain as refusal:
        if not allow_pickle:
            raise _explained(refusal) from None
    else:
        return Bundle({DOCUMENT_KEY: document, **writer.parts})
    return Bundle(_pack_pickle.dump(obj))


def unpack(value: Bundle, *, allow_pickle: bool = False) -> Any:
    """The object that `pack` made this value of. Its arrays show the value's memory, and keep it alive.

    From a name or a channel, NumPy's arrays are read-only and torch's are copy-on-write.

    A pickled object is refused without `allow_pickle`. With it, whoever can write the pool can run any code here.
    """
    if not isinstance(value, Bundle):
        cure = "its value" if isinstance(value, _core.Message) else "a Bundle that pack() has made"
        raise InvalidArgument(f"a {type(value).__name__} is not a packed value; pass {cure}")
    parts = value._native
    if parts.contains(DOCUMENT_KEY):
        reader = Reader(parts)
        document = reader.run_of_bytes(DOCUMENT_KEY)
        if document.nbytes > MAX_DOCUMENT_BYTES:
            raise damaged(f"its JSON is larger than {MAX_DOCUMENT_BYTES >> 20} MiB")
        return reader.read(document.tobytes())
    if not parts.contains(PICKLE_KEY):
        raise _not_packed(value)
    if not allow_pickle:
        raise InvalidArgument(
            "the value is pickled, so unpacking it can run any code; "
            "pass allow_pickle=True if you trust everyone who can write its pool"
        )
    return _pack_pickle.load(parts)


def _explained(refusal: NotPlain) -> InvalidArgument:
    steps = [f"[{reprlib.repr(key)}]" for key in reversed(refusal.path)]
    place = "".join(steps[:_STEPS_SHOWN]) + "..." * (len(steps) > _STEPS_SHOWN)
    what = f"the item at {place}" if place else "the object"
    cure = f"{refusal.cure}, or " if refusal.cure else ""
    return InvalidArgument(f"cannot pack {what}: {refusal.reason}; {cure}pass allow_pickle=True")


def _not_packed(bundle: Bundle) -> Error:
    for key in bundle:
        if key.startswith(ANY_VERSION):
            return Unsupported(f"the value is packed in a newer format, {reprlib.repr(key)}; upgrade tensord")
    return InvalidArgument("the bundle was not made by pack(); use its tensors as they are")

"""Writes a trainer's weights into a pool, and makes them a name's next revision."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from tensord._bundle import Bundle
from tensord._errors import Changed, InvalidArgument, NotFound
from tensord._places import quoted
from tensord._ranks import Ranks
from tensord._staging import Slot, Staging, identity_of, wrapped
from tensord._subclasses import is_dtensor, is_wrapper, leaves_of
from tensord._torch_memory import is_plain
from tensord._trained import Part, parts_of
from tensord._weights import entries_of

if TYPE_CHECKING:
    from collections.abc import Hashable

    from torch import nn

    from tensord._client import Client
    from tensord._core import Tensor

_PLACEMENT = ("pool", "memory", "device", "stream", "timeout")
# With the values that ask for nothing.
_NOT_FOR_A_PATCH = {
    **{"replace": True, "evictable": False, "writable": False},
    **dict.fromkeys(("ttl", "persist", "pool", "memory", "device")),
}


def _identity(value: Any) -> Hashable:
    """Equal for tied tensors, and on all ranks alike."""
    if is_dtensor(value):
        return identity_of(value.to_local()), tuple(value.shape)
    leaves = leaves_of(value)
    return tuple((identity_of(leaf), leaf.shape) for leaf in leaves) if all(map(is_plain, leaves)) else id(value)


def _chosen(parts: list[Part], only: Iterable[str]) -> list[Part]:
    """With what is tied to those keys."""
    if isinstance(only, (str, bytes)) or not isinstance(only, Iterable):
        raise InvalidArgument(f"only must be a list of keys, not a {type(only).__name__}")
    asked = set(only)
    if unknown := asked.difference(*(part.like for part in parts), *(part.trainers_keys for part in parts)):
        some = quoted(key for part in parts for key in part.like)
        raise InvalidArgument(f"the model has no {quoted(sorted(unknown, key=str))}; its keys are {some}")
    keys = asked.union(*(part.like for part in parts if not asked.isdisjoint(part.trainers_keys)))
    tied = {_identity(value) for part in parts for key, value in part.like.items() if key in keys}
    narrowed = (
        part._replace(like={key: value for key, value in part.like.items() if _identity(value) in tied})
        for part in parts
    )
    return [part for part in narrowed if part.like]


class Publication:
    """One call of `publish`. `options` are those of `Client.put`."""

    def __init__(self, client: Client, name: str, dtype: str | None, options: dict[str, Any]) -> None:
        self._client = client
        self._name = name
        self._dtype = dtype
        self._options = options
        self._slots: dict[str, Slot] = {}
        # The values that the parts are like, as tensord has checked and wrapped them.
        self._wrapped: dict[str, Tensor] = {}
        self._staging: Staging | None = None
        self._failure: Exception | None = None

    def run(self, source: nn.Module | Mapping[str, Any], only: Iterable[str] | None) -> int:
        parts = parts_of(source)
        if not parts:
            raise InvalidArgument("there are no weights to publish: the state dict is empty")
        values = [value for part in parts for value in part.like.values()]
        if only is not None:
            self._require_options_of_a_patch()
            parts = _chosen(parts, only)
        ranks = Ranks(values, self._client._native.socket())
        ranks.by_writer(lambda: self._allocate(parts, is_patch=only is not None))

        # What is gathered or merged takes memory, and so is written at once. The rest goes in one call, on all cores.
        at_hand: dict[str, Any] = {}
        for part in parts:
            made = {key: value for key, value in part.make().items() if key in part.like}
            if all(value is part.like[key] for key, value in made.items()):
                at_hand |= made
            else:
                self._fill(made, {})
        self._fill(at_hand, self._wrapped)
        return ranks.by_writer(self._put if only is None else self._patch)

    def _require_options_of_a_patch(self) -> None:
        for option, default in _NOT_FOR_A_PATCH.items():
            if self._options[option] != default:
                raise InvalidArgument(f"with only=, the name stays where and as it is; leave {option} out")

    def _allocate(self, parts: list[Part], *, is_patch: bool) -> None:
        slots = self._slots_for(parts)
        if is_patch:
            self._within_the_name(slots)
        options = self._options
        if options["pool"] is options["memory"] is options["device"] is None:
            record = self._record()
            values = (value for part in parts for value in part.like.values())
            on_a_gpu = next((value.device for value in values if getattr(value, "is_cuda", False)), None)
            options.update({"pool": record["pool"]} if record else {"device": on_a_gpu})
        where = {option: options[option] for option in _PLACEMENT}
        self._slots = slots
        self._staging = Staging(slots, lambda size: self._client.empty(size, "uint8", **where))

    def _record(self) -> dict[str, Any]:
        try:
            return self._client.info(self._name)
        except NotFound:
            return {}

    def _slots_for(self, parts: list[Part]) -> dict[str, Slot]:
        slots = {}
        state = {key: value for part in parts for key, value in part.like.items()}
        merged = {key for part in parts if part.is_merged for key in part.like}
        if len(state) < sum(len(part.like) for part in parts):
            raise InvalidArgument("two keys are the same without their wrappers; publish the model itself")
        entries: dict[str, Any] = entries_of(
            {key: value for key, value in state.items() if not is_dtensor(value)}, whole=True
        )
        self._wrapped = {key: wrapped(key, value) for key, value in entries.items()}
        for key, value in (entries | {key: value for key, value in state.items() if is_dtensor(value)}).items():
            if is_dtensor(value) and is_wrapper(value.to_local()):
                raise InvalidArgument(f"the shards of {key!r} are no plain tensors; publish a gathered state dict")
            # Merging unties a weight. The scales of a quantised tensor stay as they are.
            identity = key if key.partition("@")[0] in merged else _identity(value)
            slots[key] = Slot.of(value, self._dtype if key in state else None, identity)
        return slots

    def _within_the_name(self, slots: dict[str, Slot]) -> tuple[int, list[str]]:
        """The name's revision, and the keys to replace in it. A file has one key of each tie.

        Workers would ignore a key that is new, and so go on with the old weights.
        """
        # Staging may have moved the name to a disk, from where it needs room to come back.
        present = self._client._native.get_present(self._name, self._options["timeout"])[0]
        held = present if isinstance(present, Bundle) else {}
        kept = {key: slot for key, slot in slots.items() if key in held}
        covered = set(kept.values())
        if lacking := [key for key, slot in slots.items() if slot not in covered]:
            raise InvalidArgument(f"{self._name!r} has no {quoted(lacking)} to replace; publish the whole model once")
        for key, slot in kept.items():
            if "@" not in key and (held[key].shape, held[key].dtype) != (slot.shape, slot.dtype):
                raise InvalidArgument(
                    f"{self._name!r} has {key!r} as {held[key].dtype}{list(held[key].shape)}, not as "
                    f"{slot.dtype}{list(slot.shape)}; give its dtype, or publish the whole model"
                )
        return present.revision, list(kept)

    def _fill(self, values: dict[str, Any], already_wrapped: Mapping[str, Tensor]) -> None:
        """A failure is kept for later, because the other ranks need this one to go on gathering."""
        if self._staging is None or self._failure is not None:
            return
        try:
            entries = entries_of(values, whole=True)
            self._staging.fill({key: tensor for key, tensor in entries.items() if key in self._slots}, already_wrapped)
        except Exception as error:
            self._failure = error

    def _tensors(self) -> Mapping[str, Any]:
        if self._failure is not None:
            raise self._failure
        assert self._staging is not None
        return self._staging.tensors()

    def _put(self) -> int:
        tensors, options = self._tensors(), self._options
        # It asks only now, since a worker that starts may make the name persistent while the buffer is filled.
        if options["persist"] is None and not (options["evictable"] or options["writable"]):
            options["persist"] = self._record().get("persistent")
        return self._client.put(self._name, tensors, **options)

    def _patch(self) -> int:
        """It patches only a revision that it has found the keys to fit."""
        tensors, asked = self._tensors(), self._options["if_revision"]
        options = {option: self._options[option] for option in ("meta", "stream", "timeout")}
        while True:
            revision, keys = self._within_the_name(self._slots)
            options["if_revision"] = revision if asked is None else asked
            try:
                return self._client.patch(self._name, {key: tensors[key] for key in keys}, **options)
            except Changed:
                if asked is not None:
                    raise

"""Refuses folders out of which transformers would load something other than what was saved last."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, NamedTuple

from tensord._errors import InvalidArgument

if TYPE_CHECKING:
    from pathlib import Path

# In the order in which transformers looks for them.
_SAFETENSORS = ("model.safetensors", "model.safetensors.index.json")
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")


class _Save(NamedTuple):
    """A file of weights, or an index that has its shards."""

    name: str
    is_safetensors: bool
    written_ns: int


def _has_its_shards(index: Path) -> bool:
    try:
        return all(
            (index.parent / shard).is_file() for shard in set(json.loads(index.read_bytes())["weight_map"].values())
        )
    except (ValueError, KeyError, TypeError, AttributeError):
        return False


def _saves_in(folder: Path, variant: str | None, use_safetensors: bool | None) -> list[_Save]:
    saves = []
    for plain in {None: _SAFETENSORS + _PICKLES, True: _SAFETENSORS, False: _PICKLES}[use_safetensors]:
        stem, _, ending = plain.rpartition(".")
        file = folder / (f"{stem}.{variant}.{ending}" if variant else plain)
        # Saving one file deletes the earlier shards, and leaves their index.
        if file.is_file() and (ending != "json" or _has_its_shards(file)):
            saves.append(_Save(file.name, plain in _SAFETENSORS, file.stat().st_mtime_ns))
    return saves


def require_one_save(folder: Path, variant: str | None, use_safetensors: bool | None) -> None:
    """transformers takes the first kind of file that it finds, and saving leaves the files of the other kinds."""
    saves = _saves_in(folder, variant, None if use_safetensors is None else bool(use_safetensors))
    config = folder / "config.json"
    config_ns = config.stat().st_mtime_ns if config.exists() else 0
    for other in saves[1:]:
        # Downloads often have one model in both formats, with any times. Each save writes the config first, though.
        is_later = saves[0].written_ns < config_ns <= other.written_ns
        if is_later or other.is_safetensors == saves[0].is_safetensors:
            raise InvalidArgument(
                f"the folder {str(folder)!r} is ambiguous: it has both {saves[0].name!r} and {other.name!r}, and "
                "transformers would load the first, which may be left from an earlier save; delete the stale one"
            )

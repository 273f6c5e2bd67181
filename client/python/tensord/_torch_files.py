"""Checkpoints that torch.save has written, which `Client.load` reads with `weights_only=True`."""

from __future__ import annotations

import json
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensord._errors import InvalidArgument, NotFound, Unsupported
from tensord._staging import staged
from tensord._subclasses import Descriptions

if TYPE_CHECKING:
    from collections.abc import Callable

    from tensord._core import Tensor

_ENDINGS = (".pt", ".pth", ".bin", ".ckpt")
_INDEX_ENDING = ".bin.index.json"
_IN_A_FOLDER = [
    f"{stem}{ending}" for stem in ("pytorch_model", "diffusion_pytorch_model") for ending in (".bin", _INDEX_ENDING)
]
# A zip archive, or a pickle that is not the length of a safetensors header.
_SIGNATURE = re.compile(rb"PK\x03\x04|\x80[\x02-\x05](?!..\0\0\0\0)", re.DOTALL)


def torch_files(path: str) -> list[Path]:
    """The index or the single file, and then any shards. Empty for what the library reads or refuses by itself."""
    try:
        entry = Path(path).absolute()
        if path and entry.is_dir():
            return _in_folder(entry)
        if entry.name.endswith(_INDEX_ENDING):
            return [entry, *_shards_of(entry)]
        if entry.suffix not in _ENDINGS or not entry.is_file():
            return []
        with entry.open("rb") as file:
            return [entry] if _SIGNATURE.match(file.read(8)) else []
    except OSError:
        return []


def _in_folder(folder: Path) -> list[Path]:
    if any(".safetensors" in file.name and not file.name.startswith(".") for file in folder.iterdir()):
        return []
    found = [folder / name for name in _IN_A_FOLDER if (folder / name).exists()]
    if len(found) > 1:
        raise InvalidArgument(
            f"cannot load {str(folder)!r}: the folder is ambiguous: it has both {found[0].name!r} and "
            f"{found[1].name!r}; delete the stale one, or give the path of the other"
        )
    return torch_files(str(found[0])) if found else []


def _shards_of(index: Path) -> list[Path]:
    try:
        return [index.parent / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InvalidArgument(f"cannot load {str(index)!r}: it is no index with a weight_map; copy it again") from None


def read(
    files: list[Path],
    dtype: str | None,
    allocate: Callable[[int], Tensor],
    progress: Callable[[int, int], object],
) -> Tensor | dict[str, Tensor]:
    """Their tensors, in one new buffer."""
    try:
        import torch
    except ImportError as error:
        raise Unsupported(
            f"cannot load {str(files[0])!r} without PyTorch ({error}); pip install torch, or use a .safetensors file"
        ) from error

    shards = files[1:] if files[0].name.endswith(_INDEX_ENDING) else files
    sizes = [shard.stat().st_size for shard in shards]
    state: dict[str, Any] = {}
    is_bundle = True
    progress(0, sum(sizes))
    for count, shard in enumerate(shards, 1):
        loaded = _unpickled(torch, shard)
        is_bundle = not (isinstance(loaded, torch.Tensor) and len(files) == 1)
        _add(torch, state, loaded if is_bundle else {"": loaded}, shard)
        progress(sum(sizes[:count]), sum(sizes))
    if shards is not files and (lacking := json.loads(files[0].read_bytes())["weight_map"].keys() - state.keys()):
        raise NotFound(f"cannot load {str(files[0])!r}: no shard has {min(lacking)!r}; copy the model again")

    descriptions = Descriptions()
    parts = {key: part for item in state.items() for key, part in descriptions.flattened(*item).items()}
    # The scales of a quantised tensor stay as they are.
    tensors = staged(parts, dtype, state, allocate)
    return tensors if is_bundle or "" not in tensors else tensors[""]


def _unpickled(torch: Any, file: Path) -> Any:
    try:
        # A mapped file that is saved again meanwhile would end this process with SIGBUS.
        return torch.load(file, map_location="cpu", weights_only=True, mmap=False)
    except MemoryError:
        raise
    except pickle.UnpicklingError as error:
        if "zipfile format" in str(error):
            raise Unsupported(
                f"cannot load {str(file)!r}: it has the format of torch 1.5, which this torch does not read with "
                "weights_only=True; if you trust it, load it with weights_only=False and save it again"
            ) from error
        needed = re.search(r"GLOBAL ([\w.]+)", str(error))
        cause = f"it needs {needed[1]}, and" if needed else "it is damaged, or has objects that could run code;"
        raise InvalidArgument(
            f"cannot load {str(file)!r}: {cause} only what torch.load takes with weights_only=True is read; "
            "save the state_dict() alone, or allow a class that you trust with torch.serialization.add_safe_globals"
        ) from error
    except Exception as error:
        raise InvalidArgument(
            f"cannot load {str(file)!r}: torch.load raises {error!r}; copy or save it again"
        ) from error


def _add(torch: Any, state: dict[str, Any], loaded: Any, file: Path) -> None:
    cure = "save the state_dict() alone, or put the part of torch.load(...) that is one"
    if not isinstance(loaded, Mapping):
        raise InvalidArgument(f"cannot load {str(file)!r}: it holds a {type(loaded).__name__}; {cure}")
    for key, value in loaded.items():
        if not (isinstance(key, str) and isinstance(value, torch.Tensor)):
            raise InvalidArgument(
                f"cannot load {str(file)!r}: it has a {type(value).__name__} under {key!r}, and is no flat dict from "
                f"names to tensors; {cure}"
            )
        if state.setdefault(key, value) is not value:
            raise InvalidArgument(f"cannot load {str(file)!r}: another shard has {key!r} too; copy the model again")

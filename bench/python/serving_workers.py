"""All the memory that a model adds in four workers that have run it, beside workers that each load it themselves."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import progress
import real_model
from harness import Row, absent, check
from own_memory import WORKERS, added_mib
from stores import daemon

import tensord

CONVERSIONS = {"int8": "quantised to int8", "float32": "converted to float32", "bfloat16": "as it is stored"}


def _with_imports() -> list[Any]:
    for module in ("tensord.transformers", "transformers.models.llama.modeling_llama", "torchao.quantization"):
        importlib.import_module(module)
    return []


def _serve(kept: list[Any], socket: str | None, folder: str, conversion: str) -> float:
    from tensord._torch_memory import release_heap

    kept.append(real_model.shared(socket, folder, conversion) if socket else real_model.private(folder, conversion))
    output = real_model.output_of(kept[-1])
    # Or what loading has freed would count against the workers without tensord.
    release_heap()
    return output


def _added(folder: str, conversion: str, shared: bool) -> tuple[float, float]:
    """The MiB, and the sum of the workers' outputs."""
    with daemon() as socket, tensord.connect(socket, timeout=10) as client:
        mib, outputs = added_mib(client, _with_imports, _serve, socket if shared else None, folder, conversion)
    return mib, sum(outputs)


def measure(repetitions: int) -> Iterator[Row]:
    """Runs once, since memory does not vary as times do."""
    if reason := absent(*real_model.PACKAGES):
        yield Row(f"memory added by {WORKERS} workers", reason, "", "", "", "not run")
        return
    folder = str(Path(real_model.checkpoint()).parent)
    for conversion, label in CONVERSIONS.items():
        progress.show(label)
        (ours, our_output), (theirs, their_output) = (_added(folder, conversion, shared) for shared in (True, False))
        work = f"memory added by {WORKERS} workers with {real_model.LABEL}, {label}"
        check(work, our_output, their_output)
        peer = "each worker's own `from_pretrained`"
        figures = {"unit": "bytes", "median": ours * 2**20, "peer": peer, "peer_median": theirs * 2**20}
        yield Row(
            work, f"{ours:.0f} MiB", f"{theirs:.0f} MiB {peer}", f"{ours / theirs:.2f}x the memory", "", "", figures
        )

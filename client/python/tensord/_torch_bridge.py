"""From tensors to torch's."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tensord import _core
from tensord._errors import Unsupported

if TYPE_CHECKING:
    from collections.abc import Sequence

    import torch

# These dtypes travel as uint8.
_AS_BYTES = ("float8", "float4")


def to_torch(
    tensors: _core.Bundle | Sequence[_core.Tensor], exports: _core.Exports | None = None
) -> list[torch.Tensor]:
    """Read-only tensors of one host buffer get one copy-on-write mapping, so that those that shared bytes still do."""
    try:
        import torch
    except ImportError as error:
        raise Unsupported(f"torch() needs PyTorch ({error}); pip install torch, or use numpy()") from error

    names = _core.dtypes_of(tensors)
    dtypes: dict[str, Any] = {name: getattr(torch, name, None) for name in set(names)}
    for name, dtype in dtypes.items():
        if name == "float4_e2m1fn":
            dtypes[name] = dtype = getattr(torch, "float4_e2m1fn_x2", None)
        if dtype is None or name in ("int4", "uint4"):
            raise Unsupported(f"this version of torch has no dtype laid out like {name}; use tobytes()")

    def stream_on(device: str) -> torch.cuda.Stream:
        if not torch.cuda.is_available():
            raise Unsupported(f"the tensor is on {device}, and this torch cannot use CUDA; use to('cpu').torch()")
        return torch.cuda.current_stream(device)

    # For a capsule, torch.from_dlpack comes to this call after as long again in Python.
    converted = list(map(torch._C._from_dlpack, _core.torch_capsules(tensors, stream_on, exports)))
    if not any(name.startswith(_AS_BYTES) for name in dtypes):
        return converted
    return [
        one if one.dtype is dtypes[name] else one.view(dtypes[name]) for one, name in zip(converted, names, strict=True)
    ]

"""Other libraries' arrays and dtypes. The extension module calls this for what the buffer protocol cannot describe."""

from __future__ import annotations

import importlib
import re
import sys
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tensord._errors import InvalidArgument, Unsupported
from tensord._exactness import columns_of, gaps_in, leaves_of, loss_in

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

    from tensord._core import Tensor

_DLPACK_HOST_DEVICES = (1, 3)
# The second is managed memory.
_DLPACK_CUDA_DEVICES = (2, 13)
# In DLPack's protocol. A wrapped GPU array is used on this stream, so its library makes that wait for its own.
_DEFAULT_STREAM = 1
_PACKED = ("float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn", "int4", "uint4")
# DLPack would pass these of torch's off as bytes.
_TORCH_PLACEHOLDER = re.compile(r"u?int[1-7]|bits.*")


class Adapted(NamedTuple):
    """A buffer or a DLPack capsule, and the dtype that its elements really have if it says another."""

    source: object
    dtype: str | None = None


class Refusal(NamedTuple):
    reason: str
    unsupported: bool = False


def dtype_name(dtype: Any) -> str:
    if type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.")
    try:
        described = None if dtype is None else np.dtype(dtype)
    except (TypeError, ValueError):
        described = None
    if described is None or not described.isnative:
        raise InvalidArgument(f"{dtype!r} is not a dtype; give a name such as 'float32', or a NumPy or torch dtype")
    return str(described.name)


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name in _PACKED or name in ("complex32", "float4_e2m1fn_x2"):
        raise Unsupported(f"NumPy has no dtype laid out like {name}; use torch(), DLPack or tobytes()")
    if not name.startswith(("bfloat", "float8")):
        return np.dtype(name)
    try:
        found: np.dtype[Any] = np.dtype(getattr(importlib.import_module("ml_dtypes"), name))
    except (ImportError, AttributeError):
        raise Unsupported(f"NumPy needs a recent ml_dtypes for {name}; pip install ml_dtypes, or use torch()") from None
    return found


def as_array(tensor: Tensor, dtype: DTypeLike | None, copy: bool | None) -> NDArray[Any]:
    array = tensor.numpy()
    if copy is False and dtype is not None and array.dtype != dtype:
        raise InvalidArgument(f"{array.dtype} cannot become {dtype} without a copy")
    return np.array(array, dtype) if copy else np.asarray(array, dtype)


def items_of(value: Any) -> Any:
    """The keys and arrays of a mapping or a table, or None for a single array."""
    if (columns := columns_of(value)) is not None:
        return columns
    if not hasattr(value, "items") or hasattr(value, "nnz"):
        return None
    # The items() of a pandas Series are Python's numbers, which have lost its dtype.
    return zip(value.index, value.array, strict=True) if hasattr(type(value), "iloc") else value.items()


def adapt(value: Any) -> Adapted | Refusal:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        return _adapt_torch(torch, value)
    if torch is not None and torch.is_storage(value):
        return Refusal("it is a torch storage, whose elements NumPy would widen; put a tensor of it")
    if columns_of(value) is None and (gaps := gaps_in(value)):
        return Refusal(gaps)
    if isinstance(value, (np.ndarray, np.generic)):
        return _adapt_numpy(np.asarray(value))
    if hasattr(value, "__dlpack__"):
        return _adapt_dlpack(value)
    if type(value).__name__ == "PyCapsule":
        return Adapted(value)
    if hasattr(value, "nnz"):
        return Refusal("it is a sparse matrix, and tensors are dense; put its parts, or toarray()")
    if hasattr(value, "items") and not hasattr(value, "__array__"):
        return Refusal("it is a mapping, where a tensor is needed; a bundle is flat, so join nested keys with a dot")
    if value is None or isinstance(value, str):
        return Refusal(f"a {type(value).__name__} is not a tensor, an array or bytes; text can go in meta, or encoded")
    return _adapt_by_conversion(value)


def _adapt_by_conversion(value: Any) -> Adapted | Refusal:
    leaves = leaves_of(value)
    # NumPy would read at whatever address a torch tensor gives it.
    if (torch := sys.modules.get("torch")) is not None:
        tensors = (item for kind, items in leaves.items() if issubclass(kind, torch.Tensor) for item in items)
        if refusal := next(filter(None, (_refusal_of_torch(torch, tensor) for tensor in tensors)), None):
            return refusal
    try:
        array = np.asanyarray(value)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        ragged = "inhomogeneous" in str(error)
        return Refusal(
            "the list is ragged: its items differ in shape; pad them, or put them under separate keys"
            if ragged
            else f"NumPy cannot make an array of it: {error}"
        )
    if array.dtype.hasobject and array.ndim == 0:
        return Refusal(f"this {type(value).__name__} is not a tensor, an array, bytes or a number of up to 64 bits")
    adapted = _adapt_numpy(np.asarray(array))
    loss = loss_in(array, value, leaves) if isinstance(adapted, Adapted) else None
    return adapted if loss is None else Refusal(loss)


def _adapt_numpy(array: NDArray[Any]) -> Adapted | Refusal:
    name = array.dtype.name
    if array.dtype.hasobject:
        return Refusal("it is an object array, whose elements exist only in this process; convert it to numbers")
    if name in _PACKED:
        return Refusal(f"NumPy pads {name} to bytes, and tensors pack it; put it viewed as uint8", unsupported=True)
    if name.startswith(("bfloat", "float8")):
        bits = np.dtype(f"u{array.itemsize}")
        return Adapted(array.view(bits.newbyteorder(array.dtype.byteorder)).astype(bits, copy=False), name)
    if array.dtype.kind not in "biufc" or array.dtype.char in "gG":
        return Refusal(f"its dtype is {array.dtype}, and tensors hold only booleans and numbers of up to 64 bits")
    return Adapted(array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("=")))


def _adapt_torch(torch: Any, tensor: Any) -> Adapted | Refusal:
    if refusal := _refusal_of_torch(torch, tensor):
        return refusal
    with torch._C.DisableTorchFunctionSubclass():
        plain = torch.Tensor.detach(tensor).resolve_conj().resolve_neg()
    if plain.is_cuda:
        torch.cuda.default_stream(plain.device).wait_stream(torch.cuda.current_stream(plain.device))
    if plain.is_floating_point() and plain.element_size() == 1:
        return Adapted(torch.to_dlpack(plain.view(torch.uint8)), dtype_name(plain.dtype))
    return Adapted(torch.to_dlpack(plain))


def _refusal_of_torch(torch: Any, tensor: Any) -> Refusal | None:
    if type(tensor) is torch.Tensor:
        return _refusal_of_plain(torch, tensor)
    if isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin):
        return Refusal("it belongs to a lazy module, and has no data yet; run the module once")
    if type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        with torch._C.DisableTorchFunctionSubclass():
            plain = torch.Tensor.detach(tensor)
        # Older wrappers are a placeholder or packed bytes that claim another shape or dtype.
        if plain.is_nested or (tensor.shape, tensor.dtype) == (plain.shape, plain.dtype):
            return _refusal_of_plain(torch, plain)
    return Refusal(
        f"it is a {type(tensor).__name__}, a subclass that computes its elements instead of storing them; put a plain "
        "tensor, such as a DTensor's full_tensor(), a quantized one's dequantize() or a ragged one's padded form"
    )


def _refusal_of_plain(torch: Any, tensor: Any) -> Refusal | None:
    if tensor.is_nested:
        return Refusal("it is a nested tensor, whose rows are ragged; pad it, or put its rows under separate keys")
    if tensor.layout != torch.strided:
        return Refusal(f"it is sparse ({tensor.layout}), and tensors are dense; put its parts, or to_dense()")
    if tensor.is_quantized:
        return Refusal("it is a quantized tensor; put its int_repr() and its scales, or dequantize() it")
    if tensor.is_meta:
        return Refusal("it is on the meta device, and has no data")
    if not (tensor.is_cpu or (tensor.is_cuda and not torch.version.hip)):
        return Refusal(f"it is on {tensor.device}, which is not the host or an NVIDIA GPU; use cpu()", unsupported=True)
    if _TORCH_PLACEHOLDER.fullmatch(dtype_name(tensor.dtype)):
        return Refusal(f"tensors have no dtype laid out like {tensor.dtype}; put it viewed as uint8", unsupported=True)
    if not _stores_its_elements(tensor):
        return Refusal(
            "its elements are not in its storage, as when FSDP has freed that, or under vmap, grad or a fake mode; "
            "put a tensor that has its data"
        )
    return None


def _stores_its_elements(tensor: Any) -> bool:
    """DLPack takes that on trust, and so gives an address at which nothing lies."""
    if tensor.numel() == 0:
        return True
    last = tensor.storage_offset() + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    try:
        storage = tensor.untyped_storage()
        there = storage.device == tensor.device and storage.data_ptr() != 0
        return bool(there and (last + 1) * tensor.element_size() <= storage.nbytes())
    except RuntimeError:
        return False


def _adapt_dlpack(value: Any) -> Adapted | Refusal:
    try:
        device = value.__dlpack_device__()[0] if hasattr(value, "__dlpack_device__") else _DLPACK_HOST_DEVICES[0]
        if device not in (*_DLPACK_HOST_DEVICES, *_DLPACK_CUDA_DEVICES):
            return Refusal("it is not in host memory or an NVIDIA GPU's; move it to the CPU", unsupported=True)
        stream = {"stream": _DEFAULT_STREAM} if device in _DLPACK_CUDA_DEVICES else {}
        try:
            return Adapted(value.__dlpack__(max_version=(1, 1), **stream))
        except TypeError as error:
            # Only Python's own says that the library is too old for that argument.
            if type(error) is not TypeError:
                raise
            return Adapted(value.__dlpack__(**stream))
    except (BufferError, TypeError) as error:
        # Arrow says this of its booleans, which are bits, and of all that is no number.
        if isinstance(error, TypeError) and hasattr(value, "__array__"):
            return _adapt_by_conversion(value)
        return Refusal(f"it refuses to be exported through DLPack: {error}")

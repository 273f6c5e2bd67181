"""Copies between the engine's KV cache and values in the pool. A value is one block's bytes, layer after layer."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy
import torch

from tensord._core import Tensor
from tensord._errors import Unsupported


def _bytes_by_block(name: str, layer: object, blocks: int, page_bytes: int) -> torch.Tensor:
    """A view of a layer as bytes, with vLLM's blocks on its first axis and the rest in the order of memory."""
    if isinstance(layer, torch.Tensor) and layer.ndim == 4 and layer.stride(-1) == 1 and len(layer) % blocks == 0:
        # A backend may cut each of vLLM's blocks into several of its own.
        view: torch.Tensor = layer.view(torch.uint8).view(blocks, -1, *layer.view(torch.uint8).shape[1:])
        if view[0].numel() == page_bytes:
            return view.permute(0, *sorted(range(1, 4), key=lambda axis: -view.stride()[axis]), 4)
    found = f"the shape {tuple(layer.shape)}" if isinstance(layer, torch.Tensor) else f"a {type(layer).__name__}"
    raise Unsupported(
        f"TensordConnector does not understand the KV cache of {name}: it expects {blocks} blocks of {page_bytes} "
        f"bytes, as [block, head, token, content], and found {found}; choose another attention backend"
    )


def _stacked(layers: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """One view of all the layers if they lie evenly in one allocation, as they do in vLLM, and otherwise one each.

    A block is then one copy. Each further one would cost a kernel's launch, or a wait for Python's lock.
    """
    first = layers[0]
    kinds = {(layer.untyped_storage().data_ptr(), layer.shape, layer.stride()) for layer in layers}
    gaps = {after.data_ptr() - before.data_ptr() for before, after in itertools.pairwise(layers)}
    if len(kinds) > 1 or len(gaps) != 1 or min(gaps) < 0:
        return list(layers)
    shape, strides = list(first.shape), list(first.stride())
    return [first.as_strided([shape[0], len(layers), *shape[1:]], [strides[0], gaps.pop(), *strides[1:]])]


class KvCache:
    """For a cache in host memory. `read` and `write` return when the copy is complete, and may run at the same time."""

    def __init__(self, layers: Mapping[str, torch.Tensor]) -> None:
        self._parts = _stacked(list(layers.values()))
        self.block_bytes = sum(part[0].numel() for part in self._parts)
        # All that decides where a byte lies in a value. The number of blocks does not.
        self.layout = {name: list(layer.shape[1:]) for name, layer in layers.items()}, list(layers)

    def order_reads(self) -> None:
        """Has later reads wait for the work that the calling thread has launched."""

    def order_writes(self) -> None:
        """The same for writes."""

    # NumPy copies on the calling thread alone, where torch would start threads that compete with the model's.
    def read(self, blocks: Sequence[int], values: Sequence[Tensor]) -> None:
        for in_cache, in_value in self._pieces(blocks, (value.numpy() for value in values)):
            numpy.copyto(in_value, in_cache.numpy())

    def write(self, blocks: Sequence[int], values: Sequence[Tensor]) -> None:
        for in_cache, in_value in self._pieces(blocks, (value.numpy() for value in values)):
            numpy.copyto(in_cache.numpy(), in_value)

    def _pieces(self, blocks: Sequence[int], arrays: Iterable[Any]) -> Iterator[tuple[torch.Tensor, Any]]:
        for block, array in zip(blocks, arrays, strict=True):
            offset = 0
            for part in self._parts:
                piece = part[block]
                yield piece, array[offset : offset + piece.numel()].reshape(piece.shape)
                offset += piece.numel()


class GpuKvCache(KvCache):
    """Copies straight to and from page-locked pool memory, on a stream for each direction."""

    def __init__(self, layers: Mapping[str, torch.Tensor]) -> None:
        super().__init__(layers)
        self._device = self._parts[0].device
        self._reads = torch.Stream(self._device)
        self._writes = torch.Stream(self._device)

    def order_reads(self) -> None:
        self._reads.wait_stream(torch.accelerator.current_stream(self._device))

    def order_writes(self) -> None:
        self._writes.wait_stream(torch.accelerator.current_stream(self._device))

    def read(self, blocks: Sequence[int], values: Sequence[Tensor]) -> None:
        with self._copying_on(self._reads):
            for in_cache, in_value in self._pieces(blocks, map(self._pinned, values)):
                in_value.copy_(in_cache, non_blocking=True)

    def write(self, blocks: Sequence[int], values: Sequence[Tensor]) -> None:
        with self._copying_on(self._writes):
            for in_cache, in_value in self._pieces(blocks, map(self._pinned, values)):
                in_cache.copy_(in_value, non_blocking=True)

    @contextlib.contextmanager
    def _copying_on(self, stream: torch.Stream) -> Iterator[None]:
        # A new thread starts on GPU 0, and vLLM may have made the cache in inference mode.
        torch.accelerator.set_device_index(self._device)
        torch.accelerator.set_stream(stream)
        with torch.inference_mode():
            try:
                yield
            finally:
                stream.synchronize()

    @staticmethod
    def _pinned(value: Tensor) -> torch.Tensor:
        # Where the driver refuses, it copies through a buffer of its own.
        with contextlib.suppress(Unsupported):
            value.pin()
        # For a read-only value, torch() would be another mapping, which is not page-locked.
        return torch.frombuffer((ctypes.c_char * value.nbytes).from_address(value.data_ptr()), dtype=torch.uint8)


def open_kv_cache(layers: Mapping[str, object], blocks: int, page_bytes: Mapping[str, int]) -> KvCache:
    """`page_bytes` has the size of one block of each layer that has a cache of its own."""
    views = {name: _bytes_by_block(name, layers.get(name), blocks, size) for name, size in page_bytes.items()}
    devices = {view.device for view in views.values()}
    kinds = {"cpu": KvCache, "cuda": GpuKvCache}
    if len(devices) != 1 or (kind := kinds.get(next(iter(devices)).type)) is None:
        raise Unsupported(f"TensordConnector needs a KV cache on the CPU or on one CUDA GPU, not on {devices}")
    return kind(views)

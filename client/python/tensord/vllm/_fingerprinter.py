"""Keeps a worker's fingerprints true while its weights and adapters are replaced."""

from __future__ import annotations

import functools
import logging
import os
import weakref
from collections.abc import Callable
from typing import Any

from tensord.vllm._hashing import digest
from tensord.vllm._messages import Adapter
from tensord.vllm._weights import hash_adapter, hash_model

logger = logging.getLogger("vllm.tensord")

# The methods of vLLM's worker that may change weights.
_CHANGES = ("reload_weights", "update_weights", "finish_weight_update", "reset_weights", "apply_model", "wake_up")


def call_before(owner: object, method: str, action: Callable[[], None]) -> None:
    """vLLM tells a connector neither of new weights nor of freeing the cache, so this wraps one object's method."""
    original = getattr(owner, method)

    @functools.wraps(original)
    def wrapper(*arguments: object, **options: object) -> object:
        action()
        return original(*arguments, **options)

    setattr(owner, method, wrapper)


class Fingerprinter:
    """Only for the engine's own thread. `settings` is a hash of all but the weights."""

    def __init__(self, worker: Any, settings: bytes) -> None:
        self._worker = worker
        self._settings = settings
        self._adapters: weakref.WeakKeyDictionary[Any, bytes] = weakref.WeakKeyDictionary()
        self._model: bytes | None = digest(settings, hash_model(worker.get_model()))
        for method in _CHANGES:
            call_before(worker, method, self.forget)
        # Trainers that extend the worker call this themselves.
        call_before(worker.get_model(), "load_weights", self.forget)

    def forget(self) -> None:
        self._model = None

    def of(self, adapter: Adapter | None) -> bytes | None:
        """None if the adapter is not loaded."""
        if self._model is None:
            self._model = digest(self._settings, _or_unique(hash_model, self._worker.get_model()))
        if adapter is None:
            return self._model
        # Unlike get_adapter, this does not count as a use.
        loaded = self._worker.model_runner.lora_manager._adapter_manager.list_adapters().get(adapter.number)
        if loaded is None:
            return None
        if loaded not in self._adapters:
            self._adapters[loaded] = _or_unique(hash_adapter, loaded)
        return digest(self._model, self._adapters[loaded])


def _or_unique(hash_weights: Callable[[Any], bytes], weights: Any) -> bytes:
    """It is too late to refuse, and no request may fail."""
    try:
        return hash_weights(weights)
    except Exception:
        logger.exception("The weights could not be hashed, so no other engine will share their blocks")
        return os.urandom(32)

"""Sets aside the modes in which the caller may have torch, while weights are loaded or published."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

import torch

from tensord._mapped_loads import mapped_loads
from tensord._tracing import untraced

if TYPE_CHECKING:
    from collections.abc import Iterator


@contextlib.contextmanager
def with_ordinary_tensors() -> Iterator[None]:
    """Leaves inference mode, whose tensors cannot be trained through or switched, and the build() of another model."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(untraced())
        stack.enter_context(mapped_loads(None))
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
        yield

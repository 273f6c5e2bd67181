"""tensord.torch.ModuleInfo"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class ModuleInfo:
    """Which weights a module is running, and where they lie."""

    name: str
    """The name that it follows."""
    revision: int | None
    """The revision that it has, which need not be the newest, or None while it is detached."""
    meta: dict[str, str]
    """The strings that were published with that revision."""
    shared_bytes: int
    """The size of its parameters and buffers that lie in the daemon's memory."""
    private_bytes: int
    """The size of the others, such as adapters and weights that were written to."""
    private_keys: list[str]
    """The keys of those, the largest first."""

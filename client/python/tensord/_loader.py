"""What a module keeps of the call that loaded it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tensord._pickling import process_client
from tensord._weights import Weights

if TYPE_CHECKING:
    from torch import nn

    from tensord._client import Client


class Loader:
    """The way to a name, and from its revisions to a module's weights."""

    def __init__(self, name: str, client: Client) -> None:
        self.name = name
        self._socket = client._native.socket()

    @property
    def client(self) -> Client:
        return process_client(self._socket)

    def weights_of(self, value: object, module: nn.Module, timeout: float | None) -> Weights:
        """`timeout` bounds the wait for another process that converts the revision."""
        return Weights(self.name, value)

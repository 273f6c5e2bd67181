"""One worker's blocks in the pool."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Iterator, Mapping, Sequence

from tensord._client import Client, connect
from tensord._core import Tensor
from tensord._errors import Error, InvalidArgument, Unavailable
from tensord.vllm._options import Options

# Below vLLM's logger, so that it follows vLLM's settings.
logger = logging.getLogger("vllm.tensord")

# What one call moves. It bounds what a worker holds, and the time between two signs of progress.
_BATCH_BYTES = 16 << 20


class Store:
    """After start-up no call raises: when the daemon is away or refuses, blocks are missing. Any thread may call it."""

    def __init__(self, options: Options, rank: int, block_bytes: int) -> None:
        self.block_bytes = block_bytes
        self.batch = max(1, _BATCH_BYTES // block_bytes)
        self._options = options
        self._suffix = f"/{rank}"
        self._lock = threading.Lock()
        self._client: Client | None = None
        self._logged: set[type[Error]] = set()

    def check_pool(self) -> None:
        """Raises if the daemon is there, and has no pool that would do."""
        pools = None
        with self._tolerating():
            pools = {pool["name"]: pool for pool in self._connected().pools()}
        if pools is None:
            return
        name = self._options.pool
        usable = [pool["name"] for pool in pools.values() if pool["memory"] == "shm"]
        if name not in usable:
            raise InvalidArgument(
                f"TensordConnector needs a pool of shm memory that this user may read, and {name!r} is not one; "
                f'set "pool" in kv_connector_extra_config to one of {usable}'
            )
        if pools[name]["capacity_bytes"] < self.block_bytes:
            raise InvalidArgument(
                f"the pool {name!r} is smaller than one block of {self.block_bytes} bytes; enlarge it"
            )

    def contains(self, names: Sequence[str]) -> list[bool] | None:
        with self._tolerating():
            return self._connected().contains_many(name + self._suffix for name in names)
        return None

    def get(self, names: Sequence[str]) -> list[Tensor | None]:
        with self._tolerating():
            values = self._connected().get_many(name + self._suffix for name in names)
            return [value if self._is_block(value) else None for value in values]
        return [None] * len(names)

    def _is_block(self, value: object) -> bool:
        """Anyone who may write any pool can take a free name, but only this pool's writers are trusted."""
        return (
            isinstance(value, Tensor)
            and (value.pool, value.dtype, value.shape) == (self._options.pool, "uint8", (self.block_bytes,))
            and value.is_contiguous
        )

    def allocate(self, count: int) -> list[Tensor]:
        """As many of them as there is room for."""
        values: list[Tensor] = []
        with self._tolerating():
            while len(values) < count:
                values.append(self._connected().empty(self.block_bytes, "uint8", pool=self._options.pool))
        return values

    def put(self, values: Mapping[str, Tensor]) -> bool:
        with self._tolerating():
            named = {name + self._suffix: value for name, value in values.items()}
            self._connected().put_many(named, evictable=True, pool=self._options.pool)
            self._logged.clear()
            return True
        return False

    def close(self) -> None:
        if self._client is not None:
            self._client.close()

    def _connected(self) -> Client:
        with self._lock:
            if self._client is None:
                # Polling for replies would take a core from the model.
                self._client = connect(self._options.socket, spin=0)
            return self._client

    @contextlib.contextmanager
    def _tolerating(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            if isinstance(error, Unavailable):
                # Only a new client starts the user's own daemon again.
                self._client = None
            if type(error) not in self._logged:
                self._logged.add(type(error))
                logger.warning("Going on without tensord where it fails: %s", error)

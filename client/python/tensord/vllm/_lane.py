"""A thread for calls to the daemon, which the engine's own thread must never wait for."""

from __future__ import annotations

import logging
import queue
import threading
import time
from collections.abc import Iterator

logger = logging.getLogger("vllm.tensord")

# It yields whenever it has made progress.
Job = Iterator[None]


class Lane:
    """Runs jobs in order. It is stalled while one has made no progress for `timeout` seconds."""

    def __init__(self, name: str, timeout: float) -> None:
        self._timeout = timeout
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._progress: float | None = None
        self._thread = threading.Thread(target=self._run, name=f"tensord-{name}", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        self._jobs.put(job)

    @property
    def stalled(self) -> bool:
        progress = self._progress
        return progress is not None and time.monotonic() - progress > self._timeout

    def close(self) -> None:
        """Waits for the jobs that have been submitted, unless they stall."""
        self._jobs.put(None)
        while self._thread.is_alive() and not self.stalled:
            self._thread.join(0.01)

    def _run(self) -> None:
        while (job := self._jobs.get()) is not None:
            self._progress = time.monotonic()
            try:
                for _ in job:
                    self._progress = time.monotonic()
            except Exception:
                logger.exception("A transfer of blocks has failed")
            self._progress = None

"""What the scheduler knows of the weights that the workers compute with."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

from tensord.vllm._messages import Adapter, Fingerprints, Report


class Model:
    """The weights and one adapter, or none, from one change to the next. Two are the same only if they are one object.

    It has no fingerprints until the workers have first reported them.
    """

    def __init__(self, fingerprints: Fingerprints = ()) -> None:
        self.fingerprints = fingerprints

    @property
    def hash(self) -> bytes:
        """Over all workers, since each one's blocks depend on the others' weights too."""
        return hashlib.sha256(b"".join(self.fingerprints)).digest()


class Models:
    def __init__(self, workers: int) -> None:
        self._workers = workers
        # Keyed as vLLM's prefix cache is, so that a block from there is of the model that the request expects.
        self._current: dict[tuple[str, str] | None, Model] = {}

    def current(self, adapter: Adapter | None) -> Model:
        key = self._key(adapter)
        if key not in self._current:
            self._current[key] = Model()
        return self._current[key]

    def update(self, reports: Sequence[Report]) -> None:
        """Takes the reports of one step."""
        by_rank = sorted(reports, key=lambda report: report.rank)
        for adapter in {adapter for report in reports for adapter in report.fingerprints}:
            fingerprints = tuple(report.fingerprints[adapter] for report in by_rank if adapter in report.fingerprints)
            if len(fingerprints) < self._workers:
                continue
            model = self.current(adapter)
            if not model.fingerprints:
                model.fingerprints = fingerprints
            elif model.fingerprints != fingerprints:
                self._current[self._key(adapter)] = Model(fingerprints)

    @staticmethod
    def _key(adapter: Adapter | None) -> tuple[str, str] | None:
        return None if adapter is None else (adapter.name, adapter.path)

"""Finds out, through the workers, how many of a waiting request's blocks are in the pool."""

from __future__ import annotations

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from tensord.vllm._keys import Keys
from tensord.vllm._messages import Adapter, Fingerprints, LookUp, Report
from tensord.vllm._models import Models


@dataclass
class _Question:
    number: int
    fingerprints: Fingerprints
    first: int
    # By rank, how many blocks from the first on are there.
    answers: dict[int, int] = field(default_factory=dict)


class Finder:
    """The scheduler never calls the daemon itself: it must not wait, and the workers may be on other machines."""

    def __init__(self, models: Models, workers: int) -> None:
        self._models = models
        self._workers = workers
        self._numbers = itertools.count()
        self._by_request: dict[str, _Question] = {}
        self._by_number: dict[int, _Question] = {}
        self._unsent: list[LookUp] = []

    def find(
        self, request: str, adapter: Adapter | None, keys: Keys, blocks: range, promised: int, deadline: float
    ) -> int | None:
        """How many of the blocks are there, or None until that is known.

        Until the deadline, it waits for the request's first `promised` blocks, which another engine is saving.
        """
        model = self._models.current(adapter)
        if question := self._by_request.get(request):
            if len(question.answers) < self._workers:
                return None
            end = question.first + min(question.answers.values())
            is_awaited = end < min(promised, blocks.stop) and time.monotonic() < deadline
            if question.fingerprints == model.fingerprints and question.first <= blocks.start and not is_awaited:
                return max(0, min(end, blocks.stop) - blocks.start)
            self.forget(request)

        question = _Question(next(self._numbers), model.fingerprints, blocks.start)
        self._by_request[request] = self._by_number[question.number] = question
        # Without fingerprints there are no names yet, but the answer will bring them.
        names = keys.names(model.hash, blocks.start, blocks.stop) if model.fingerprints else []
        self._unsent.append(LookUp(question.number, adapter, model.fingerprints, names))
        return None

    def forget(self, request: str) -> None:
        if question := self._by_request.pop(request, None):
            del self._by_number[question.number]

    def take_look_ups(self) -> list[LookUp]:
        taken, self._unsent = self._unsent, []
        return taken

    def update(self, reports: Sequence[Report]) -> None:
        for report in reports:
            for number, count in report.found.items():
                if question := self._by_number.get(number):
                    question.answers[report.rank] = count

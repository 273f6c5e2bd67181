"""A worker's half of the connector: it carries out the planner's steps."""

from __future__ import annotations

from tensord.vllm._fingerprinter import Fingerprinter
from tensord.vllm._kv_cache import KvCache
from tensord.vllm._loader import Loader, Results
from tensord.vllm._messages import Adapter, Load, LookUp, Report, Step
from tensord.vllm._saver import Saver
from tensord.vllm._store import Store

# A step with nothing to compute waits this long for a result, which saves the engine a round of polling.
_IDLE_WAIT_SECONDS = 0.01


class Mover:
    def __init__(self, rank: int, store: Store, cache: KvCache, fingerprinter: Fingerprinter, timeout: float) -> None:
        self._rank = rank
        self._store = store
        self._fingerprinter = fingerprinter
        self._loader = Loader(store, cache, timeout)
        self._saver = Saver(store, cache, timeout)

    def begin(self, step: Step) -> None:
        """Must come before the step writes to any block."""
        if step.weights_may_have_changed:
            self._fingerprinter.forget()
        for save in step.saves:
            self._saver.save(save)
        for names in step.used:
            self._saver.mark_used(names)
        if step.reused:
            self._saver.give_up(step.reused)
        for look_up in step.look_ups:
            self._loader.look_up(look_up, self._is_valid(look_up))
        for load in step.loads:
            self._loader.load(load, self._is_valid(load))

    def _is_valid(self, order: LookUp | Load) -> bool:
        return bool(order.fingerprints) and order.fingerprints[self._rank] == self._fingerprinter.of(order.adapter)

    def end(self, step: Step) -> tuple[Report, Results]:
        """Must come after the step has loaded its adapters."""
        # Only those in use: an idle engine may be asleep, with no weights to hash.
        adapters = step.adapters | {order.adapter for order in step.look_ups} | {load.adapter for load in step.loads}
        if adapters:
            # An encoder of media may compute without them.
            adapters.add(None)
        fingerprints: dict[Adapter | None, bytes] = {}
        for adapter in adapters:
            if fingerprint := self._fingerprinter.of(adapter):
                fingerprints[adapter] = fingerprint
        results = self._loader.take_results(0 if step.adapters else _IDLE_WAIT_SECONDS)
        counts, saving = self._saver.take_counts()
        results.counts += counts
        return Report(self._rank, fingerprints, results.found, saving), results

    def stop_reading(self) -> None:
        self._saver.give_up_all()

    def close(self) -> None:
        self._loader.close()
        self._saver.close()
        self._store.close()

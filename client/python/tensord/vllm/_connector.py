"""vLLM's interface for KV connectors, in terms of the planner and the mover."""

from __future__ import annotations

import inspect
import logging
import time
from dataclasses import dataclass
from typing import Any

from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    KVConnectorRole,
    KVConnectorWorkerMetadata,
)
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from tensord._errors import Unsupported
from tensord.vllm._fingerprinter import Fingerprinter, call_before
from tensord.vllm._hashing import digest
from tensord.vllm._kv_cache import open_kv_cache
from tensord.vllm._loader import Results
from tensord.vllm._messages import Report, Step
from tensord.vllm._metrics import Metrics, Stats
from tensord.vllm._mover import Mover
from tensord.vllm._options import Options
from tensord.vllm._planner import Planner
from tensord.vllm._settings import hash_settings, layer_specs, require_support
from tensord.vllm._store import Store

logger = logging.getLogger("vllm.tensord")


@dataclass
class _Orders(KVConnectorMetadata):
    step: Step


@dataclass
class _Reports(KVConnectorWorkerMetadata):
    reports: list[Report]

    def aggregate(self, other: _Reports) -> _Reports:
        return _Reports(self.reports + other.reports)


def _calling_worker() -> Any:
    """vLLM gives a connector no way to the model, but it is the worker that has it register the caches."""
    frame = inspect.currentframe()
    while frame is not None:
        caller = frame.f_locals.get("self")
        if any(kind.__name__ == "WorkerBase" for kind in type(caller).__mro__):
            return caller
        frame = frame.f_back
    raise Unsupported("TensordConnector cannot find the model of this kind of worker; use one of vLLM's own")


class TensordConnector(KVConnectorBase_V1):
    """Keeps vLLM's KV blocks in a pool, where every engine on the machine finds them.

    vLLM makes one for its scheduler and one for each worker. `kv_connector_extra_config` may give `pool`, `socket` and
    `timeout`.
    """

    _cache_hit_source = CacheHitSource.HOST

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        transfer = vllm_config.kv_transfer_config
        self._options = Options.parse(transfer.kv_connector_extra_config)
        require_support(vllm_config, kv_cache_config)
        # By default vLLM fails a request whose block was evicted after the look-up. It reads this once we return.
        transfer.kv_load_failure_policy = "recompute"
        self._mover: Mover | None = None
        self._report: Report | None = None
        self._results = Results()
        if role == KVConnectorRole.SCHEDULER:
            self._planner = Planner(
                kv_cache_config.kv_cache_groups[0].kv_cache_spec.block_size,
                vllm_config.parallel_config.tensor_parallel_size * vllm_config.parallel_config.pipeline_parallel_size,
                loads=transfer.is_kv_consumer,
                saves=transfer.is_kv_producer,
                timeout=self._options.timeout,
            )

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    # In the scheduler.

    def on_new_request(self, request: Any) -> None:
        self._planner.add(request)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        tokens = self._planner.find(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._planner.admit(request, blocks.get_block_ids()[0], num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> _Orders:
        running = scheduler_output.scheduled_cached_reqs
        new_blocks = {
            request: groups[0]
            for request, groups in zip(running.req_ids, running.new_block_ids, strict=True)
            if groups and request not in running.resumed_req_ids
        }
        self._planner.encode(scheduler_output.scheduled_encoder_inputs, scheduler_output.free_encoder_mm_hashes)
        return _Orders(self._planner.plan(scheduler_output.num_scheduled_tokens, new_blocks))

    def update_connector_output(self, connector_output: Any) -> None:
        if connector_output.kv_connector_worker_meta is not None:
            self._planner.update(connector_output.kv_connector_worker_meta.reports)

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, dict[str, Any] | None]:
        return False, self._planner.finish(request)

    def has_pending_push_work(self) -> bool:
        return self._planner.needs_a_step()

    def reset_cache(self) -> bool:
        """Names stay, since they go by the weights' contents."""
        self._planner.reset()
        return True

    # In a worker.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        start = time.monotonic()
        worker = _calling_worker()
        config = self._kv_cache_config
        pages = {name: spec.unpadded_page_size_bytes for name, spec in layer_specs(config).items()}
        cache = open_kv_cache(kv_caches, config.num_blocks, pages)
        rank = get_pp_group().rank_in_group * get_tp_group().world_size + get_tp_group().rank_in_group
        store = Store(self._options, rank, cache.block_bytes)
        store.check_pool()
        settings = digest(hash_settings(self._vllm_config, config, worker.device), cache.layout, self._options.pool)
        self._mover = Mover(rank, store, cache, Fingerprinter(worker, settings), self._options.timeout)
        for method in ("sleep", "discard"):
            call_before(worker, method, self._mover.stop_reading)
        logger.info(
            "Keeping blocks of %d bytes in the tensord pool %r. The settings hash to %s, and hashing took %.1f s.",
            *(cache.block_bytes, self._options.pool, settings.hex()[:12], time.monotonic() - start),
        )

    def handle_preemptions(self, kv_connector_metadata: _Orders) -> None:
        """This is the one call that always comes before the model runs."""
        assert self._mover is not None
        self._mover.begin(kv_connector_metadata.step)

    def get_finished(self, finished_req_ids: set[str]) -> tuple[None, set[str]]:
        """After the model has run, vLLM calls this first, and then the methods that give the rest of its results."""
        assert self._mover is not None
        self._report, self._results = self._mover.end(self._get_connector_metadata().step)
        return None, self._results.ended

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._results.unfilled_blocks

    def build_connector_worker_meta(self) -> _Reports:
        assert self._report is not None
        return _Reports([self._report])

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """Whole blocks move between steps, so there is nothing to do in this method or the next three."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any) -> None:
        pass

    def wait_for_save(self) -> None:
        pass

    def shutdown(self) -> None:
        if self._mover is not None:
            self._mover.close()

    # In both, and in the front end.

    def get_kv_connector_stats(self) -> Stats | None:
        counts = self._planner.take_counts() if self.role == KVConnectorRole.SCHEDULER else self._results.counts
        return Stats(dict(counts)) if any(counts.values()) else None

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, int] | None = None) -> Stats:
        return Stats(dict(data or {}))

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: list[str], per_engine_labelvalues: Any
    ) -> Metrics:
        return Metrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)

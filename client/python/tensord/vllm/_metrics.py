"""The connector's counters, in vLLM's log and among its Prometheus metrics."""

from __future__ import annotations

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

from tensord.vllm._messages import COUNTERS


class Stats(KVConnectorStats):
    data: dict[str, int]

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: Stats) -> Stats:
        self.data = {name: self.data.get(name, 0) + other.data.get(name, 0) for name in COUNTERS}
        return self

    def reduce(self) -> dict[str, int]:
        return {f"tensord_{name}": self.data.get(name, 0) for name in COUNTERS}

    def is_empty(self) -> bool:
        return not any(self.data.values())


class Metrics(KVConnectorPromMetrics):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._counters: dict[tuple[str, int], Any] = {}
        for name, meaning in COUNTERS.items():
            counter = self._counter_cls(name=f"vllm:tensord_{name}", documentation=meaning, labelnames=self._labelnames)
            for engine, labels in self.per_engine_labelvalues.items():
                self._counters[name, engine] = counter.labels(*labels)

    def observe(self, transfer_stats_data: dict[str, int], engine_idx: int = 0) -> None:
        for name, count in transfer_stats_data.items():
            self._counters[name, engine_idx].inc(count)

"""The run's counters and gauges, for Prometheus. Ray puts `ray_` before each name."""

from __future__ import annotations

import time
from collections.abc import Mapping

from ray.util.metrics import Counter, Gauge

from pipeline.execution.cluster import internals
from pipeline.execution.updates import Update
from pipeline.output.runs import RUN_COUNTS
from pipeline.output.summary import device_busy

BUSY_WINDOW_SECONDS = 5.0

_COUNTERS = {
    **{key: (f"shardtok_{key}", description) for key, description in RUN_COUNTS.items()},
    "skipped": ("shardtok_skipped_samples", "Samples skipped as unreadable."),
    "filtered": ("shardtok_filtered_samples", "Samples removed by a filter."),
    "retries": ("shardtok_retries", "Attempts at a shard after its first."),
}


class Metrics:
    def __init__(self, output: str) -> None:
        def tagged(kind: type, name: str, description: str) -> Counter | Gauge:
            return kind(name, description, ("output",)).set_default_tags({"output": output})

        self._counters = {key: tagged(Counter, *about) for key, about in _COUNTERS.items()}
        self._busy = tagged(Gauge, "shardtok_device_busy", "Busy share of the working devices.")
        self._workers = tagged(Gauge, "shardtok_workers", "Workers that are ready for shards.")
        self._counted: dict[str, float] = {}
        self._window: tuple[float, Mapping[str, float]] = 0.0, {}
        for counter in self._counters.values():
            internals.start_at_zero(counter)  # So that a rate can be taken from the start.

    def add(self, update: Update) -> None:
        for key, counter in self._counters.items():
            if (more := update.totals.get(key, 0) - self._counted.get(key, 0)) > 0:
                counter.inc(more)
                self._counted[key] = update.totals[key]
        self._workers.set(update.workers)
        began_at, before = self._window
        if time.monotonic() - began_at >= BUSY_WINDOW_SECONDS:
            since = {key: amount - before.get(key, 0) for key, amount in update.totals.items()}
            self._busy.set(device_busy(since) or 0)
            self._window = time.monotonic(), update.totals

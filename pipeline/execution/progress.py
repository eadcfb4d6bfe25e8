"""How far a run is, and how fast it goes."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Sequence

from pipeline.execution.updates import Update
from pipeline.output.runs import Progress, progress_count
from pipeline.shards.naming import Shard

WINDOW_SECONDS = 60.0


class Meter:
    def __init__(self, shards: Sequence[Shard]) -> None:
        self._sizes = {shard.name: shard.file.size for shard in shards}
        self._total_bytes = sum(self._sizes.values()) or 1
        self._done = self._done_bytes = 0
        self._points: deque[tuple[float, int, float]] = deque()

    def measure(self, update: Update) -> Progress:
        self._done += len(update.outcomes)
        self._done_bytes += sum(self._sizes[name] for name, _ in update.outcomes)
        count = progress_count(update.totals)
        now, share = time.monotonic(), (self._done_bytes + update.bytes_done) / self._total_bytes
        share = min(1.0, share)
        if not share:  # Starting the workers says nothing about the rate.
            self._points.clear()
        self._points.append((now, count, share))
        while len(self._points) > 2 and now - self._points[1][0] > WINDOW_SECONDS:
            self._points.popleft()
        then, count_then, share_then = self._points[0]
        span = now - then
        rate = (count - count_then) / span if span else 0.0
        left = (1 - share) * span / (share - share_then) if share > share_then else None
        return Progress(
            self._done,
            len(self._sizes),
            count,
            rate,
            left,
            update.workers,
            share,
            update.waiting_for,
        )

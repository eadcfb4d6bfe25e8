"""How far a run is, and how fast it goes."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.execution.tracker import News
from pipeline.shards.naming import Shard

WINDOW_SECONDS = 60.0


@dataclass(frozen=True)
class Progress:
    """Of this run's shards. One that failed counts as done."""

    shards_done: int
    shards_total: int
    images: int = 0
    images_per_second: float = 0.0
    seconds_left: float | None = None
    workers: int = 0
    share: float = 0.0
    """Of the input's bytes."""


class Meter:
    def __init__(self, shards: Sequence[Shard]) -> None:
        self._sizes = {shard.name: shard.file.size for shard in shards}
        self._total_bytes = sum(self._sizes.values()) or 1
        self._done = self._done_bytes = 0
        self._points: deque[tuple[float, int, float]] = deque()

    def update(self, news: News) -> Progress:
        self._done += len(news.outcomes)
        self._done_bytes += sum(self._sizes[name] for name, _ in news.outcomes)
        # Tasks that see no images, such as packing, count samples.
        images = int(news.totals.get("images") or news.totals.get("written", 0))
        now, share = time.monotonic(), (self._done_bytes + news.bytes_done) / self._total_bytes
        share = min(1.0, share)
        if not share:  # Starting the workers says nothing about the rate.
            self._points.clear()
        self._points.append((now, images, share))
        while len(self._points) > 2 and now - self._points[1][0] > WINDOW_SECONDS:
            self._points.popleft()
        then, images_then, share_then = self._points[0]
        span = now - then
        rate = (images - images_then) / span if span else 0.0
        left = (1 - share) * span / (share - share_then) if share > share_then else None
        return Progress(self._done, len(self._sizes), images, rate, left, news.workers, share)

"""One try at one shard, as its worker sees it."""

from __future__ import annotations

import hashlib
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, cast

from pipeline.errors import SampleError, ShardtokError
from pipeline.output.commit import Spool
from pipeline.shards.naming import Shard


class AbandonedError(ShardtokError):
    """The run is stopping, or the shard has gone to another worker."""


class Attempt:
    def __init__(self, shard: Shard, spool: Spool, careful: bool = False) -> None:
        self.shard, self.spool = shard, spool
        self.careful = careful
        """An earlier attempt ended with its process, so decoders are not to be trusted."""
        self.counts: Counter[str] = Counter(written=0, skipped=0, filtered=0)
        self.histograms: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.settings: dict[str, Any] = {}
        self.skipped: list[dict[str, Any]] = []
        self.filtered: list[dict[str, Any]] = []
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.bytes_read = 0
        self.samples_read = 0
        """Counted by a worker that reads ahead of its work."""
        self.abandoned = False
        self.began_at = self.moved_at = time.monotonic()
        self._digest = hashlib.sha256()
        self._timing = threading.Lock()
        self._input: BinaryIO

    def read_from(self, stream: BinaryIO) -> None:
        self._input = stream

    @property
    def stream(self) -> BinaryIO:
        """The input at its pinned version. It offers `read` alone."""
        return cast(BinaryIO, self)

    def read(self, size: int = -1) -> bytes:
        start = time.perf_counter()
        data = self._input.read(size)
        self.add_seconds("storage", time.perf_counter() - start)
        self._digest.update(data)
        self.bytes_read += len(data)
        self.beat()
        return data

    @property
    def bytes_done(self) -> int:
        through = sum(self.counts[fate] for fate in ("written", "skipped", "filtered"))
        return (
            self.bytes_read * through // self.samples_read if self.samples_read else self.bytes_read
        )

    def input_sha256(self) -> str:
        while self.read(1 << 20):
            pass
        return self._digest.hexdigest()

    def skip(self, key: str, error: SampleError) -> None:
        self.counts.update(("skipped", f"skipped:{error.reason}"))
        self.skipped.append(
            {"key": key, "field": error.field, "reason": error.reason, "detail": error.detail}
        )

    def filter(self, key: str, reason: str, **facts: Any) -> None:
        self.counts.update(("filtered", f"filtered:{reason}"))
        self.filtered.append({"key": key, "reason": reason, **facts})

    def beat(self, excused_seconds: float = 0.0) -> None:
        """Tells the watchdog of progress, or of a wait that is no stall."""
        if self.abandoned:
            raise AbandonedError
        self.moved_at = max(self.moved_at, time.monotonic() + excused_seconds)

    def add_seconds(self, stage: str, seconds: float) -> None:
        with self._timing:
            self.seconds[stage] += seconds

    @contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.add_seconds(stage, time.perf_counter() - start)
        self.beat()

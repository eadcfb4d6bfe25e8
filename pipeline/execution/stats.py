"""What a worker counts and times in one shard. It all goes into the shard's receipt."""

from __future__ import annotations

import threading
from collections import Counter, defaultdict
from typing import Any

from pipeline.errors import SampleError

FATES = ("written", "skipped", "filtered")


class ShardStats:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter(dict.fromkeys(FATES, 0))
        self.histograms: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.settings: dict[str, Any] = {}
        self.skipped: list[dict[str, Any]] = []
        self.filtered: list[dict[str, Any]] = []
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.bytes_read = 0
        self.samples_read = 0
        """Counted by a worker that reads ahead of its work."""
        self._timing = threading.Lock()

    @property
    def samples_done(self) -> int:
        return sum(self.counts[fate] for fate in FATES)

    @property
    def bytes_done(self) -> int:
        if not self.samples_read:
            return self.bytes_read
        return self.bytes_read * self.samples_done // self.samples_read

    def count(self, **amounts: int) -> None:
        """A count that stays at zero is left out of the receipt."""
        self.counts.update({name: amount for name, amount in amounts.items() if amount})

    def skip(self, key: str, error: SampleError) -> None:
        self.counts.update(("skipped", f"skipped:{error.reason}"))
        self.skipped.append(
            {"key": key, "field": error.field, "reason": error.reason, "detail": error.detail}
        )

    def filter(self, key: str, reason: str, **facts: Any) -> None:
        self.counts.update(("filtered", f"filtered:{reason}"))
        self.filtered.append({"key": key, "reason": reason, **facts})

    def add_seconds(self, stage: str, seconds: float) -> None:
        with self._timing:
            self.seconds[stage] += seconds

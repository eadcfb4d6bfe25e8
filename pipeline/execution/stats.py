"""What a worker counts and times in one shard. It all goes into the shard's receipt."""

from __future__ import annotations

import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from pipeline.errors import SampleError

FATES = ("written", "skipped", "filtered")
EXAMPLES = 3
"""Of each reason, in the receipt of a shard whose table lists every sample."""
MOST_FIELD_SETS, OTHER_FIELD_SETS = 32, "others"
"""The sets of field names are stored with every shard's record, so they are bounded."""


class ShardStats:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter(dict.fromkeys(FATES, 0))
        self.histograms: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.settings: dict[str, Any] = {}
        self.skipped: list[dict[str, Any]] = []
        self.filtered: list[dict[str, Any]] = []
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.revision = ""
        self.bytes_read = 0
        self.samples_read = 0
        """Counted by a worker that reads ahead of its work."""
        self._timing = threading.Lock()

    @property
    def samples_done(self) -> int:
        return sum(self.counts[fate] for fate in (*FATES, "removed"))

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

    def leave_out(self, key: str, fate: str, reason: str | None, **facts: Any) -> None:
        """For a shard with a table: counts the sample, and keeps it only as an example."""
        self.counts[fate] += 1
        if reason:
            self.counts[f"{fate}:{reason}"] += 1
            if self.counts[f"{fate}:{reason}"] <= EXAMPLES:
                getattr(self, fate).append({"key": key, "reason": reason, **facts})

    def add_to_histograms(self, bins: Mapping[str, Iterable[str]]) -> None:
        for name, own in bins.items():
            for each in own:
                counts = self.histograms[name]
                is_full = name == "fields" and each not in counts and len(counts) >= MOST_FIELD_SETS
                counts[OTHER_FIELD_SETS if is_full else each] += 1

    def add_seconds(self, stage: str, seconds: float) -> None:
        with self._timing:
            self.seconds[stage] += seconds

"""Finds a worker that is far slower than the others, as a throttled GPU is."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from pipeline.execution.stats import FATES

TIMES_SLOWER = 3.0
TELLING_SECONDS = 10.0
"""Of work, before a worker is judged. A third of it is enough for those it is compared with."""
HALF_LIFE_SECONDS = 300.0
"""Old work counts less and less, so that a worker that slows down after days is found."""


class Speeds:
    def __init__(self) -> None:
        self.slow: dict[str, str] = {}
        self._sums: dict[str, dict[str, float]] = {}

    def add(self, worker: str, before: Mapping[str, float], now: Mapping[str, float]) -> None:
        """`before` and `now` are the totals in two heartbeats of one process."""
        earlier, later = _measures(before), _measures(now)
        if not earlier["samples"]:  # The first batch may be compiling.
            return
        sums = self._sums.setdefault(worker, defaultdict(float))
        weight = 0.5 ** ((later["seconds"] - earlier["seconds"]) / HALF_LIFE_SECONDS)
        for name, amount in later.items():
            sums[name] = sums[name] * weight + amount - earlier[name]

    def newly_slow(self, workers: Collection[str]) -> Iterator[tuple[str, str]]:
        """Shards differ in their images' sizes and in what is filtered, so both rates must lag."""
        rates = {
            worker: {unit: sums[unit] / sums["seconds"] for unit in ("tokens", "samples")}
            for worker, sums in self._sums.items()
            if worker in workers and sums["seconds"] >= TELLING_SECONDS / 3
        }
        if len(rates) < 2:
            return
        usual = {
            unit: median
            for unit in ("tokens", "samples")
            if (median := statistics.median_high(each[unit] for each in rates.values()))
        }
        for worker, own in rates.items():
            lags = usual and all(own[unit] * TIMES_SLOWER < usual[unit] for unit in usual)
            is_known = self._sums[worker]["seconds"] >= TELLING_SECONDS
            if lags and is_known and worker not in self.slow:
                unit = next(iter(usual))
                self.slow[worker] = (
                    f"it does {own[unit]:,.1f} {unit} a second, where the others do "
                    f"{usual[unit]:,.1f}."
                )
                yield worker, self.slow[worker]


def _measures(totals: Mapping[str, float]) -> dict[str, float]:
    return {
        "seconds": totals.get("seconds:active", 0),
        "tokens": totals.get("tokens", 0),
        "samples": sum(totals.get(fate, 0) for fate in FATES),
    }

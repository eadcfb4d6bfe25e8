"""Samples a second over time, from when each shard was finished and how long it took."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from pipeline.output.ledger import LedgerEntry
from pipeline.tools.report.charts import Chart, Column, column_chart, compact, round_step
from pipeline.wording import duration, rounded

COLUMNS = 72
PAUSE_SECONDS = 1.0
"""All time without a shard in flight is cut out. From this length on, the plot marks the cut."""


@dataclass(frozen=True)
class Throughput:
    chart: Chart
    seconds: float
    pauses: int
    last: float


def throughput(entries: Iterable[LedgerEntry]) -> Throughput | None:
    spans = sorted(
        (t.finished_at - max(t.seconds.get("wall", 0), 1e-3), t.finished_at, t.counts["written"])
        for t in entries
        if "written" in t.counts
    )
    if not spans:
        return None
    starts, ends, samples = np.array(spans).T
    idle = np.maximum(starts - np.maximum.accumulate(np.r_[starts[0], ends[:-1]]), 0)
    is_pause = idle > PAUSE_SECONDS
    shift = starts[0] + np.cumsum(idle)
    starts, ends = starts - shift, ends - shift
    seconds = float(ends.max())
    edges = np.linspace(0, seconds, COLUMNS + 1)
    written = [samples @ np.clip((edge - starts) / (ends - starts), 0, 1) for edge in edges]
    columns = [
        Column(rate, f"{rounded(rate)} samples/s after {duration(edge)}")
        for edge, rate in zip(edges[1:], np.diff(written) * COLUMNS / seconds, strict=True)
    ]
    marks = sorted({round(100 * start / seconds) for start in starts[is_pause]})
    chart = column_chart("Samples written a second", columns, _ticks(seconds), compact, marks)
    return Throughput(chart, seconds, int(is_pause.sum()), max(s[1] for s in spans))


def _ticks(seconds: float) -> list[tuple[float, str]]:
    units = (86400, "d"), (3600, "h"), (60, "min")
    length, unit = next((each for each in units if seconds >= 3 * each[0]), (1, "s"))
    step = round_step(seconds / length / 6)
    values = (n * step for n in range(int(seconds / length / step) + 1))
    return [(100 * value * length / seconds, f"{value:g} {unit}") for value in values]

"""The distribution of CLIP scores, and what a threshold would drop."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from pipeline.tools.report.charts import Chart, Column, column_chart, percent, round_step

SHARES_TO_DROP = 0.1, 0.25, 0.5


@dataclass(frozen=True)
class Scores:
    samples: int
    chart: Chart
    thresholds: Mapping[float, float]
    """Values for `--min-clip-score`, and the share of samples below each."""


def scores_of(histogram: Mapping[str, int], minimum: float | None) -> Scores | None:
    counts: Counter[int] = Counter()
    for text, count in histogram.items():
        if math.isfinite(score := float(text)):
            counts[round(score * 100)] += count
    if not (total := counts.total()):
        return None
    cut = [] if minimum is None else [minimum * 100]
    steps = range(math.floor(min([*counts, *cut])) - 1, math.ceil(max([*counts, *cut])) + 2)

    def place(hundredths: float) -> float:
        return 100 * (hundredths - steps[0] + 0.5) / len(steps)

    columns = [
        Column(counts[n] / total, f"{n / 100:.2f}: {counts[n]:,}", any(n < c - 1e-6 for c in cut))
        for n in steps
    ]
    every = max(1, round(round_step(len(steps) / 6)))
    ticks = [(place(n), f"{n / 100:.2f}") for n in steps if n % every == 0]
    chart = column_chart("Share of samples, by score", columns, ticks, percent, [*map(place, cut)])
    # Scores are counted to two places, so the share is known only below the edge of a column.
    below = {(n + 0.5) / 100: sum(c for m, c in counts.items() if m <= n) / total for n in steps}
    nearest = {min(below, key=lambda edge: abs(below[edge] - s)) for s in SHARES_TO_DROP}
    return Scores(total, chart, {e: below[e] for e in sorted(nearest) if 0 < below[e] < 1})

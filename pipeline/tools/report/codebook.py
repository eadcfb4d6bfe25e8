"""How evenly a sample of the output uses the codebook."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pipeline.tools.report.charts import Chart, Column, column_chart, percent

COLUMNS = 64
COLLAPSED_SHARE = 0.02
"""Of the perplexity that even use would give."""
COLLAPSED_PERPLEXITY = 4
TOKENS_TO_JUDGE = 256


@dataclass(frozen=True)
class Usage:
    codes: int
    tokens: int
    used: int
    perplexity: float
    commonest_share: float
    chart: Chart

    @property
    def is_collapsed(self) -> bool:
        # A sample cannot show more codes than it has tokens.
        even = min(self.codes, self.tokens)
        limit = max(COLLAPSED_SHARE * even, min(COLLAPSED_PERPLEXITY, even / 4))
        return self.tokens >= TOKENS_TO_JUDGE and self.perplexity < limit


def usage_of(counts: np.ndarray) -> Usage | None:
    """`counts` has the occurrences of each id."""
    if not (tokens := int(counts.sum())):
        return None
    shares = np.sort(counts)[::-1] / tokens
    used = shares[shares > 0]
    columns, rank = [], 0
    for group in np.array_split(shares, min(COLUMNS, len(shares))):
        title = f"ranks {rank + 1:,} to {rank + len(group):,}: {percent(group.sum())} of tokens"
        columns.append(Column(float(group.sum()), title))
        rank += len(group)
    ticks = [(25.0 * n, f"{max(1, len(counts) * n // 4):,}") for n in range(5)]
    return Usage(
        codes=len(counts),
        tokens=tokens,
        used=len(used),
        perplexity=float(np.exp(-used @ np.log(used))),
        commonest_share=float(shares[0]),
        chart=column_chart("Share of tokens, by rank of code", columns, ticks, percent),
    )

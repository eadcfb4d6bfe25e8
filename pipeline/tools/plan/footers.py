"""Estimates a sum over a Parquet file's rows. Its footer counts them, and a few are read."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Callable, Mapping
from itertools import islice

from pipeline.shards.parquet.file import ParquetFile
from pipeline.shards.parquet.rows import Rows
from pipeline.shards.sample import InputFile, ReadOptions, Sample


class RowGroups:
    def __init__(self, file: InputFile, options: ReadOptions) -> None:
        self._file, self._options = ParquetFile(file, options.max_member_bytes), options
        self.rows = sum(self._file.group_rows)

    def estimate(
        self, cost_of: Callable[[Sample], Mapping[str, float]], most_bytes: int, most_rows: int
    ) -> tuple[dict[str, float], int]:
        """The sums for the whole file, and the number of rows that they rest on."""
        if not self.rows:
            return {}, 0
        rows, sizes = Rows(self._file, self._options), self._file.group_rows
        groups = self._draw_groups(most_bytes)
        sums: Counter[str] = Counter()
        read = 0
        for group, stands_for in groups.items():
            step = -(-sizes[group] // max(1, most_rows // len(groups)))
            costs = [cost_of(row) for row in islice(rows.of_group(group), step // 2, None, step)]
            for cost in costs:
                sums.update({name: n * stands_for / len(costs) for name, n in cost.items()})
            read += len(costs)
        return dict(sums), read

    def _draw_groups(self, most_bytes: int) -> dict[int, int]:
        """One from each equal stretch of the file, with the rows of its stretch."""
        sizes = self._file.group_rows
        groups = [group for group, rows in enumerate(sizes) if rows]
        all_bytes = sum(end - start for start, end in map(self._file.span, groups))
        count = min(len(groups), max(1, len(groups) * most_bytes // max(all_bytes, 1)))
        chance, drawn = random.Random(all_bytes), {}
        for n in range(count):
            stretch = groups[n * len(groups) // count : (n + 1) * len(groups) // count]
            rows = [sizes[group] for group in stretch]
            drawn[chance.choices(stretch, rows)[0]] = sum(rows)
        return drawn

"""Estimates a sum over the rows of Parquet files. Footers count the rows, and a few are read."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice

from pipeline.shards.naming import Shard
from pipeline.shards.parquet.file import ParquetFile
from pipeline.shards.parquet.rows import Rows
from pipeline.shards.sample import InputFile, ReadOptions, Sample
from pipeline.shards.sampling import draw_weighted, spread
from pipeline.storage import Storage
from pipeline.threads import in_parallel
from pipeline.tools.plan.estimate import UNREADABLE, Effort, Totals

LEAST_FILES = 8
"""A row group is read from this many files, however large the row groups are."""

CostOfRow = Callable[[Sample], Mapping[str, float]]


def estimate_rows(
    shards: Sequence[Shard],
    storage: Storage,
    options: ReadOptions,
    cost_in: Callable[[Shard, Sample], Mapping[str, float]],
    effort: Effort,
) -> Totals:
    """The rows of a file that is not read are taken to be like the rows that were read."""
    weights = draw_weighted(shards, effort.shards)
    totals = Totals(shards_read=len(weights))
    rows: dict[Shard, int] = {}
    group_bytes: dict[Shard, float] = {}

    @contextmanager
    def noting_damage(shard: Shard) -> Iterator[None]:
        try:
            yield
        except UNREADABLE as error:
            totals.unreadable[shard.name] = str(error).rstrip(".")
            rows.pop(shard, None)

    def read_footer(shard: Shard) -> None:
        with noting_damage(shard), InputFile.open(storage, shard.file) as file:
            if any(sizes := ParquetFile(file).group_rows):
                rows[shard], group_bytes[shard] = sum(sizes), file.size / len(sizes)

    list(in_parallel(read_footer, weights))
    affordable = effort.streamed_bytes * len(rows) / (sum(group_bytes.values()) or 1)
    chosen = spread([each for each in weights if each in rows], max(LEAST_FILES, int(affordable)))
    rows_read = 0.0
    for shard in chosen:  # One at a time, since each holds a row group in memory.
        most = effort.streamed_bytes // len(chosen), effort.streamed_samples // len(chosen)
        with noting_damage(shard), InputFile.open(storage, shard.file) as file:
            parquet = ParquetFile(file, options.max_member_bytes)
            sums, count = _estimate_file(Rows(parquet, options), partial(cost_in, shard), *most)
            totals.add(sums, weights[shard])
            totals.samples_read += count
            rows_read += rows[shard] * weights[shard]
    if rows_read:
        all_rows = sum(rows[shard] * weights[shard] for shard in weights if shard in rows)
        totals.add(dict(totals.sums), all_rows / rows_read - 1)
    return totals


def _estimate_file(
    rows: Rows, cost_of: CostOfRow, most_bytes: int, most_rows: int
) -> tuple[Counter[str], int]:
    """The sums for the whole file, and the number of rows that they rest on."""
    groups = _draw_groups(rows.file, most_bytes)
    sums: Counter[str] = Counter()
    count = 0
    for group, stands_for in groups.items():
        size = rows.file.group_rows[group]
        places = set(
            random.Random(group).sample(range(size), min(size, most_rows // len(groups) + 1))
        )
        read = enumerate(islice(rows.of_group(group), max(places) + 1))
        for cost in (cost_of(row) for place, row in read if place in places):
            sums.update({name: n * stands_for / len(places) for name, n in cost.items()})
        count += len(places)
    return sums, count


def _draw_groups(file: ParquetFile, most_bytes: int) -> dict[int, int]:
    """One row group from each equal stretch of the file, with the rows of its stretch."""
    groups = [group for group, rows in enumerate(file.group_rows) if rows]
    all_bytes = sum(end - start for start, end in map(file.span, groups))
    count = min(len(groups), max(1, len(groups) * most_bytes // max(all_bytes, 1)))
    chance, drawn = random.Random(all_bytes), {}
    for n in range(count):
        stretch = groups[n * len(groups) // count : (n + 1) * len(groups) // count]
        rows = [file.group_rows[group] for group in stretch]
        drawn[chance.choices(stretch, rows)[0]] = sum(rows)
    return drawn

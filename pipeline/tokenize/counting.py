"""What a sample adds to its receipt, for the summary's notes and warnings."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from pipeline.errors import SampleError
from pipeline.execution.stats import ShardStats
from pipeline.images.formats.reader import CODECS_ADVICE
from pipeline.shards.write import fits_plain_header

MOST_FIELD_SETS, MOST_FIELD_SET_LENGTH = 32, 1000
"""The sets of field names are stored with every shard's record, so they are bounded."""
OTHER_FIELD_SETS = "others"


def count_fields(stats: ShardStats, key: str, fields: Collection[str]) -> None:
    sets, names = stats.histograms["fields"], ",".join(sorted(map(str.lower, fields)))
    if len(names) > MOST_FIELD_SET_LENGTH:
        names = f"{names[:100]}… ({len(fields):,} fields)"
    sets[names if names in sets or len(sets) < MOST_FIELD_SETS else OTHER_FIELD_SETS] += 1
    if not all(fits_plain_header(f"{key}.{name}") for name in fields):
        stats.count(long_names=1)


def count_dropped(stats: ShardStats, dropped: Mapping[str, SampleError]) -> None:
    for error in dropped.values():
        stats.counts.update(("dropped_images", f"dropped:{error.reason}"))
        count_missing_codec(stats, error)


def count_missing_codec(stats: ShardStats, error: SampleError) -> None:
    stats.count(needs_codecs=int(error.detail.endswith(CODECS_ADVICE)))

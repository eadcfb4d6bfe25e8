"""The worker's side of `select`: one shard of the source becomes one of the result.

A shard of the result depends on more than its source shard: on the lists, the joined table, and
the duplicates in earlier shards. Its revision is a digest of those, and a new one redoes it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pipeline.derive.select.rules import Rules
from pipeline.errors import SampleError, ShardError
from pipeline.execution.attempt import Attempt
from pipeline.execution.stats import ShardStats
from pipeline.filters.duplicates import Duplicates
from pipeline.filters.removals import Removals
from pipeline.output.layout import Output
from pipeline.output.manifest import Manifest
from pipeline.output.records import digest
from pipeline.output.samples import StoredSample, Tally, stored_samples
from pipeline.output.spool import Spool
from pipeline.output.table import SampleRow, SampleTable, read_table
from pipeline.shards.sample import Sample

UNHASHED = "unhashed"
"""A count in the receipt of a shard whose table lacks hashes, because its source had none."""
INHERITED_SETTINGS = ("allow_truncated", "precision")
"""They say how a shard's ids were made, which reuse and `verify` ask."""


@dataclass(frozen=True)
class Selector:
    source: Output
    to: Output
    manifest: Manifest
    rules: Rules
    tables: Mapping[str, str | None]
    """The checksums of the source's tables, by shard."""
    settings: Mapping[str, Mapping[str, Any]]
    """The source's `INHERITED_SETTINGS`, by shard."""
    duplicates: Duplicates | None

    def with_removals(self) -> Selector:
        """In a worker, and so under the lease, which keeps the removal lists as they are."""
        return replace(self, rules=replace(self.rules, removals=Removals.read(self.to)))

    def revision(self, shard: str) -> str:
        files = {option: each.attachment.digest for option, each in self.rules.entries.items()}
        return digest([files, self.tables.get(shard), self._copies_in(shard)])

    def convert(self, samples: Iterator[Sample], attempt: Attempt, spool: Spool) -> None:
        shard, stats = attempt.shard.name, attempt.stats
        table = read_table(self.source, shard, self.tables.get(shard))
        if table is None and shard in self.tables:
            raise damaged_table(self.source, shard)
        stored = stored_samples(shard, samples, table, self.manifest)
        copies = set(self._copies_in(shard))
        rows: list[Sequence[SampleRow]] = []
        matched: dict[str, set[int]] = {option: set() for option in self.rules.entries}
        with spool.create_tar() as tar:
            for position, sample in enumerate(each for each in stored if each.status == "written"):
                sample = self._decide(shard, sample, position in copies, matched)
                if sample.status == "written":
                    tar.add(sample.key, sample.fields)
                self._count(sample, stats)
                rows.append(sample.rows)
        result = SampleTable(rows, matched)
        spool.table, stats.revision = result.encode(shard), self.revision(shard)
        stats.count(**{UNHASHED: int(not result.has_hashes)})
        stats.settings |= self.settings.get(shard, {})

    def _decide(
        self, shard: str, sample: StoredSample, is_copy: bool, matched: dict[str, set[int]]
    ) -> StoredSample:
        try:
            candidate, status, reason = self.rules.judge(shard, sample)
        except SampleError as error:
            return sample.left_out("skipped", error.reason, error.detail)
        for option, numbers in candidate.matched.items():
            matched[option].update(numbers)
        if status == "written" and is_copy:
            status, reason = "filtered", "duplicate"
        if status == "written":
            return StoredSample(sample.rows, candidate.fields)
        return sample.left_out(status, reason)

    def _count(self, sample: StoredSample, stats: ShardStats) -> None:
        if sample.status == "written":
            tally = Tally.of(sample, self.manifest)
            stats.count(written=1, reused=tally.counts["images"], tokens=tally.counts["tokens"])
            stats.add_to_histograms(tally.histograms)
        else:
            row = sample.rows[0]
            facts = {"field": None, "detail": row.detail} if row.status == "skipped" else {}
            stats.leave_out(row.key, row.status, row.reason, **facts)

    def _copies_in(self, shard: str) -> list[int]:
        return self.duplicates.positions(shard) if self.duplicates else []


def damaged_table(output: Output, shard: str) -> ShardError:
    return ShardError(
        "bad_table",
        f"the sample table of {output}/{shard} is damaged; `shardtok run --add-tables` mends it",
    )

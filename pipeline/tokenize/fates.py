"""What became of each sample of a shard: its rows of the table, and its counts in the receipt."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from pipeline.errors import SampleError, ShardError
from pipeline.execution.stats import ShardStats
from pipeline.images.formats.reader import CODECS_ADVICE
from pipeline.output.samples import bins_of
from pipeline.output.table import SampleRow, SampleTable, best_score
from pipeline.shards.webdataset import is_in_metadata_folder
from pipeline.shards.write import fits_plain_header
from pipeline.tokenize.prepared import LeftOut, Prepared


class Fates:
    def __init__(self, stats: ShardStats) -> None:
        self._stats = stats
        self._rows: list[Sequence[SampleRow]] = []
        self._matched: defaultdict[str, set[int]] = defaultdict(set)

    @property
    def table(self) -> SampleTable:
        return SampleTable(self._rows, self._matched)

    def record(self, results: Iterable[Prepared | LeftOut]) -> Iterator[Prepared]:
        """Gives each sample its place in the table, and yields those that go on."""
        for position, result in enumerate(results):
            self._rows.append(result.rows)
            for option, numbers in result.matched.items():
                self._matched[option].update(numbers)
            if isinstance(result, Prepared):
                yield replace(result, position=position)
            else:
                self._leave_out(result.rows, result.error)

    def above(self, threshold: float | None, scored: Iterable[Prepared]) -> Iterator[Prepared]:
        """Filters by CLIP's score. A sample without one stays."""
        for sample in scored:
            score = best_score(sample.rows)
            self._stats.count(no_caption=int(score is None))
            if score is None or threshold is None or score >= threshold:
                yield sample
                continue
            rows = [row._replace(status="filtered", reason="clip_score") for row in sample.rows]
            self._rows[sample.position] = rows
            self._leave_out(rows)

    def written(
        self, sample: Prepared, fields: Collection[str], shapes: Sequence[Sequence[int]]
    ) -> None:
        """`shapes` are those of the grids that the encoder has made for it."""
        stats, shapes = self._stats, [*shapes, *sample.reused]
        self._rows[sample.position] = sample.rows
        stats.add_to_histograms(bins_of(fields, shapes, sample.rows))
        stats.count(
            written=1,
            images=len(sample.images),
            reused=len(sample.reused),
            tokens=sum(row.tokens or 0 for row in sample.rows),
            several_pages=sample.several_pages,
            text_only=int(not shapes),
            long_names=int(not all(fits_plain_header(f"{sample.key}.{name}") for name in fields)),
            metadata_folder=int(is_in_metadata_folder(sample.key)),
        )
        for error in sample.dropped.values():
            stats.counts.update(("dropped_images", f"dropped:{error.reason}"))
            self._count_missing_codec(error)

    def check_skipped_share(self, max_skipped: float) -> None:
        counts, total = self._stats.counts, self._stats.samples_done
        skipped = counts["skipped"]
        if not total or (skipped < total and skipped / total <= max_skipped):
            return
        example = max(self._stats.skipped, key=lambda row: counts["skipped:" + row["reason"]])
        share = f", over --max-skipped {max_skipped:g}" if skipped < total else ""
        raise ShardError(
            "too_many_skipped",
            f"{skipped:,} of {total:,} samples are unreadable{share}; "
            f"for example {example['key']}: {example['detail']} ({example['reason']})",
        )

    def _leave_out(self, rows: Sequence[SampleRow], error: SampleError | None = None) -> None:
        row, score = rows[0], best_score(rows)
        if error:
            self._stats.leave_out(
                row.key, "skipped", row.reason, field=error.field, detail=row.detail
            )
            self._count_missing_codec(error)
        elif score is None:
            self._stats.leave_out(row.key, row.status, row.reason)
        else:
            self._stats.leave_out(row.key, row.status, row.reason, score=score)
            self._stats.add_to_histograms(bins_of((), (), rows))

    def _count_missing_codec(self, error: SampleError) -> None:
        self._stats.count(needs_codecs=int(error.detail.endswith(CODECS_ADVICE)))

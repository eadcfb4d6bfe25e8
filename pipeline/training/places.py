"""Finds the sample for each place of an epoch, also after shards have lost some of theirs.

An epoch is planned on the shards as they were when it began. If it is resumed after a removal,
every reader keeps its places, and those of removed samples are empty.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import dropwhile, tee
from typing import NamedTuple

from pipeline.output.layout import Output
from pipeline.output.receipt import Receipt
from pipeline.output.table import read_table
from pipeline.shards.sample import Sample
from pipeline.training.fetching import Part, TokenShards
from pipeline.training.schedule import Span
from pipeline.training.states import Listed

MARK_DIGITS = 16


class Place(NamedTuple):
    shard: int  # in the epoch's list
    number: int  # in that shard, when the epoch began
    sample: Sample | None


class Places:
    def __init__(self, shards: TokenShards, planned: Mapping[str, Listed]) -> None:
        self._shards = shards
        self.names = list(planned)
        self.counts = [listed.samples or 0 for listed in planned.values()]
        self._marks = [listed.mark for listed in planned.values()]
        self._renumbered: dict[int, Sequence[int | None]] = {}

    def read(
        self, spans: Iterable[Span], fetch: Callable[[Iterable[Part]], Iterator[Sample]]
    ) -> Iterator[Place]:
        spans, ahead = tee(spans)
        samples = fetch(filter(None, map(self._part, ahead)))
        for span in spans:
            for number, now in enumerate(self._numbers_now(span), span.start):
                yield Place(span.shard, number, None if now is None else next(samples))

    def _part(self, span: Span) -> Part | None:
        kept = [number for number in self._numbers_now(span) if number is not None]
        return (self.names[span.shard], kept[0], kept[-1] + 1) if kept else None

    def _numbers_now(self, span: Span) -> Sequence[int | None]:
        shard = self._shards.indexed.get(self.names[span.shard])
        if shard is None:
            return [None] * (span.stop - span.start)
        if shard.sha256[:MARK_DIGITS] == self._marks[span.shard]:
            return range(span.start, span.stop)
        if span.shard not in self._renumbered:
            self._renumbered[span.shard] = self._renumber(span.shard)
        return self._renumbered[span.shard][span.start : span.stop]

    def _renumber(self, shard: int) -> list[int | None]:
        """For each sample that a changed shard had, its number now."""
        name, before = self.names[shard], self.counts[shard]
        now, receipt = self._shards.indexed[name].nsamples, self._shards.receipt(name)
        stayed = receipt and (
            _stayed_by_receipt(receipt, self._marks[shard], before)
            or _stayed_by_table(self._shards.output, receipt, before)
        )
        if not stayed or len(stayed) != now:
            stayed = list(range(now))  # It is not known which went, so places keep their numbers.
        numbers = {old: new for new, old in enumerate(stayed)}
        return [numbers.get(old) for old in range(before)]


def _stayed_by_receipt(receipt: Receipt, mark: str, before: int) -> list[int] | None:
    """For a tar that `shardtok remove` has rewritten, however often."""
    since = list(dropwhile(lambda sha256: not sha256.startswith(mark), receipt.taken_out))
    stayed = list(range(before))
    for gone in (set(receipt.taken_out[sha256]) for sha256 in since):
        stayed = [old for number, old in enumerate(stayed) if number not in gone]
    return stayed if since else None


def _stayed_by_table(output: Output, receipt: Receipt, before: int) -> list[int] | None:
    """For a tar that was made anew. It tells only if every removed sample was in the old tar."""
    table = read_table(output, receipt.shard, receipt.table_sha256)
    statuses = [rows[0].status for rows in table.samples] if table else []
    old = [status for status in statuses if status in ("written", "removed")]
    if len(old) != before:
        return None
    return [number for number, status in enumerate(old) if status == "written"]

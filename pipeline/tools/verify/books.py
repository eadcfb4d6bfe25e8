"""Whether files, receipts, ledger and indexes agree. No shard is read for this."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pipeline.errors import NotFoundError, UsageError
from pipeline.output.index import index_rows, read_index
from pipeline.output.layout import CARD, INDEX, KINDS, SIZES, Output
from pipeline.output.ledger import Ledger
from pipeline.output.survey import Survey, take_survey
from pipeline.tools.verify.contents import Fault

INDEXES = INDEX, SIZES, CARD


@dataclass(frozen=True)
class Books:
    survey: Survey
    stored: Ledger
    """As it was saved, while the survey's is in line with the listing."""
    indexes: Mapping[str, Mapping[str, Any] | None]
    """Each index's rows by shard, or None if it cannot be read."""

    @classmethod
    def read(cls, output: Output) -> Books:
        dataset = output.dataset()
        # The listing comes last, so that whatever a live run has published is in it.
        indexes = _read_indexes(output) if KINDS[dataset.kind].is_tar else {}
        stored = Ledger.load(output)
        return cls(take_survey(output, dataset, stored), stored, indexes)

    def state(self, name: str) -> object:
        """Differs between two readings if a run has touched this shard or index."""
        receipts = sorted(self.survey.receipts.get(name, ()))
        return self.survey.files.get(name), receipts, self.indexes.get(name)

    def faults(self, mid_run: bool) -> list[Fault]:
        """`mid_run` allows for what a run has not recorded yet, or had not when it was killed."""
        shards = list(self._shard_faults(mid_run))
        return shards + list(self._index_faults({fault.name for fault in shards}, mid_run))

    def _shard_faults(self, mid_run: bool) -> Iterator[Fault]:
        survey = self.survey
        published = {*self.stored.done, *(self.indexes.get(INDEX) or ())}
        for shard in sorted({*published, *survey.files, *survey.receipts} - {*survey.ledger.done}):
            if mid_run and shard not in published:
                continue
            if shard not in survey.files:
                yield Fault(shard, "missing", "it was written, and is no longer there")
            elif shard in survey.receipts:
                yield Fault(shard, "size", "its size is not that of any readable receipt")
            elif shard in published or shard in self.stored.pending:
                yield Fault(shard, "no_receipt", "it has no receipt")
            else:
                yield Fault(shard, "stray", "this output has no record of it; move it elsewhere")

    def _index_faults(self, named: set[str], mid_run: bool) -> Iterator[Fault]:
        rows = index_rows(self.survey.ledger)
        wanted: dict[str, Mapping[str, Any]] = {
            INDEX: {row.url: row for row in rows},
            SIZES: {row.url: row.nsamples for row in rows},
            CARD: {},
        }
        for name, found in self.indexes.items():
            if found is None:
                if not mid_run or self.stored.done:
                    yield Fault(name, "bad_index", "it is missing or cannot be read")
                continue
            shards = {*found} if mid_run else {*found, *wanted[name]}
            if wrong := sorted(s for s in shards - named if found.get(s) != wanted[name].get(s)):
                verb = "is wrong about" if wrong[0] in found else "lacks"
                more = f" and {len(wrong) - 1:,} more" if wrong[1:] else ""
                yield Fault(name, "bad_index", f"it {verb} {wrong[0]}{more}")


def _read_indexes(output: Output) -> dict[str, Mapping[str, Any] | None]:
    found: dict[str, Mapping[str, Any] | None] = dict.fromkeys(INDEXES)
    try:
        rows = read_index(output)
        by_shard = {str(row.url): row for row in rows}
        # A reader would take a shard that is listed twice twice.
        found[INDEX] = by_shard if len(by_shard) == len(rows) else None
    except UsageError:
        pass
    try:
        sizes = json.loads(output.storage.read(output.path(SIZES)))
        found[SIZES] = sizes if isinstance(sizes, dict) else None
    except (NotFoundError, ValueError):
        pass
    if output.storage.stat(output.path(CARD)):
        found[CARD] = {}
    return found

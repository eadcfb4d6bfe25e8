"""Whether files, receipts, ledger and indexes agree. No shard is read for this."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pipeline.errors import NotFoundError, UsageError
from pipeline.output.index import index_rows, read_index
from pipeline.output.kinds import KINDS
from pipeline.output.layout import CARD, INDEX, INDEXES, MANIFEST, SIZES, Output
from pipeline.output.ledger import Ledger
from pipeline.output.manifest import has_sound_manifest, read_manifest
from pipeline.output.records import MALFORMED
from pipeline.output.state import OutputState, read_state
from pipeline.tools.verify.contents import Damage


@dataclass(frozen=True)
class Records:
    state: OutputState
    stored: Ledger
    """As it was saved. The state's ledger has been corrected by the listing."""
    indexes: Mapping[str, Mapping[str, Any] | None]
    """Each index's rows by shard, or None if it cannot be read."""
    has_manifest: bool
    """Otherwise the state's manifest comes from its copy or from the card."""

    @classmethod
    def read(cls, output: Output) -> Records:
        manifest = read_manifest(output)
        # The listing comes last, so that whatever a live run has published is in it.
        indexes = _read_indexes(output) if KINDS[manifest.kind].is_tar else {}
        stored = Ledger.load(output)
        return cls(
            read_state(output, manifest, stored), stored, indexes, has_sound_manifest(output)
        )

    def version_of(self, name: str) -> object:
        """Differs between two readings if a run has touched this shard or index."""
        receipts = sorted(self.state.receipts.get(name, ()))
        return self.state.files.get(name), receipts, self.indexes.get(name)

    def faults(self, mid_run: bool) -> list[Damage]:
        """`mid_run` allows for what a run has not recorded yet, or had not when it was killed."""
        shards = list(self._shard_faults(mid_run))
        faults = shards + list(self._index_faults({fault.name for fault in shards}, mid_run))
        if not self.has_manifest:
            faults.append(Damage(MANIFEST, "bad_manifest", "it is missing or cannot be read"))
        return faults

    def _shard_faults(self, mid_run: bool) -> Iterator[Damage]:
        state = self.state
        published = {*self.stored.done, *(self.indexes.get(INDEX) or ())}
        # A shard that the saved ledger has as pending, and that has no files, awaits its run.
        unnoticed = state.lost.keys() & state.ledger.pending.keys() - self.stored.pending.keys()
        known = {*published, *state.files, *unnoticed} - state.departed.keys()
        for shard in sorted(known - state.ledger.done.keys()):
            if mid_run and shard not in published:
                continue
            if shard not in state.files:
                yield Damage(shard, "missing", "it was written, and is no longer there")
            elif shard in state.lost or shard in state.receipts:
                yield Damage(shard, "size", "its size is not that of any readable receipt")
            elif shard in published or shard in self.stored.pending:
                yield Damage(shard, "no_receipt", "it has no receipt, and no other record")
            else:
                yield Damage(shard, "stray", "this output has no record of it; move it elsewhere")

    def _index_faults(self, named: set[str], mid_run: bool) -> Iterator[Damage]:
        rows = index_rows(self.state.ledger)
        wanted: dict[str, Mapping[str, Any]] = {
            INDEX: {row.url: row for row in rows},
            SIZES: {row.url: row.nsamples for row in rows},
            CARD: {},
        }
        for name, found in self.indexes.items():
            if found is None:
                if not mid_run or self.stored.done:
                    yield Damage(name, "bad_index", "it is missing or cannot be read")
                continue
            # A shard that is being redone is replaced before the indexes are.
            shards = {*found} - {*self.stored.pending} if mid_run else {*found, *wanted[name]}
            if wrong := sorted(s for s in shards - named if found.get(s) != wanted[name].get(s)):
                verb = "is wrong about" if wrong[0] in found else "lacks"
                more = f" and {len(wrong) - 1:,} more" if wrong[1:] else ""
                yield Damage(name, "bad_index", f"it {verb} {wrong[0]}{more}")


def _read_indexes(output: Output) -> dict[str, Mapping[str, Any] | None]:
    found: dict[str, Mapping[str, Any] | None] = dict.fromkeys(INDEXES)
    try:
        rows = read_index(output)
        by_shard = {str(row.url): row for row in rows}
        # A shard that is listed twice would be read twice.
        found[INDEX] = by_shard if len(by_shard) == len(rows) else None
    except UsageError:
        pass
    try:
        sizes = json.loads(output.read(SIZES))
        found[SIZES] = sizes if isinstance(sizes, dict) else None
    except (NotFoundError, *MALFORMED):
        pass
    if output.storage.stat(output.path(CARD)):
        found[CARD] = {}
    return found

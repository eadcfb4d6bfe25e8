"""Takes the samples that an output's removal lists name out of its shards, tables and trash.

A note of the shards to clean is stored before the lists, and deleted when the last is clean. So
whichever command writes to the output after a kill finishes the removal first.
"""

from __future__ import annotations

import json
import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace

from pipeline.errors import NotFoundError, ReplacedError, ShardError
from pipeline.filters.candidate import Candidate
from pipeline.filters.removals import REMOVED, Removals
from pipeline.output.attachments import remove_attachments
from pipeline.output.kinds import KINDS
from pipeline.output.layout import Output, table_path
from pipeline.output.ledger import LedgerEntry
from pipeline.output.manifest import Manifest
from pipeline.output.reader import ShardReader
from pipeline.output.receipt import Receipt
from pipeline.output.records import MALFORMED, to_json
from pipeline.output.samples import StoredSample, Tally, stored_samples
from pipeline.output.spool import Spool
from pipeline.output.state import OutputState, read_state
from pipeline.output.table import SampleRow, SampleTable, listed_rows, read_table
from pipeline.output.trash import trashed_receipt, trashed_table
from pipeline.output.writer import OutputWriter
from pipeline.shards.sample import InputFile
from pipeline.storage import Entry

log = logging.getLogger(__name__)

UNFINISHED = REMOVED + "unfinished.json"
THREADS = 4
"""Shards that are read at once. Each that is rewritten needs room in TMPDIR."""


@dataclass(frozen=True)
class StoredShard:
    """A finished shard, in the output or in its trash."""

    output: Output
    manifest: Manifest
    receipt: Receipt
    tar: Entry | None
    table: SampleTable | None

    @classmethod
    def in_output(cls, state: OutputState, name: str) -> StoredShard:
        if not (receipt := state.receipt(name)):
            raise ShardError("lost_receipt", f"{name} has lost its receipt")
        table = read_table(state.output, name, receipt.table_sha256)
        return cls(
            state.output, state.manifest, receipt, state.files.get(name, {}).get(name), table
        )

    @property
    def has_hashes(self) -> bool:
        return self.table is not None and self.table.has_hashes

    @contextmanager
    def samples(self, with_fields: bool) -> Iterator[Iterable[StoredSample]]:
        """Every sample that the shard has a record of. The tar is read only if it must be."""
        if self.table and not (with_fields and self.tar):
            yield (StoredSample(rows, {}) for rows in self.table.samples)
            return
        listed = [StoredSample([row], {}) for row in listed_rows(self.receipt) if not self.table]
        if not self.tar:
            yield listed
            return
        with (
            InputFile.open(self.output.storage, self.tar) as file,
            ShardReader(file, self.receipt.output_sha256).checked() as samples,
        ):
            parts = stored_samples(self.receipt.shard, samples, self.table, self.manifest), listed
            yield (sample for part in parts for sample in part)

    def candidate(self, sample: StoredSample) -> Candidate:
        return Candidate.stored(self.receipt.shard, sample, with_dropped=True)

    def is_hit(self, sample: StoredSample, removals: Removals) -> bool:
        return sample.status != "removed" and self.candidate(sample) in removals


def unsearchable(state: OutputState) -> set[str]:
    """Unfinished shards that may hold samples: away, damaged, or stored just before a kill."""
    has_files = state.lost.keys() | state.files.keys()
    return (has_files & state.ledger.pending.keys()) - state.ledger.done.keys()


def _is_unfinished(output: Output) -> bool:
    return output.storage.stat(output.path(UNFINISHED)) is not None


def _shards_to_clean(state: OutputState) -> set[str]:
    """Every shard, if the note of them is damaged."""
    try:
        return set(map(str, json.loads(state.output.read(UNFINISHED))["shards"]))
    except NotFoundError:
        return set()
    except MALFORMED:
        return {*state.ledger.done, *state.lost}


def _note_unfinished(writer: OutputWriter, shards: Iterable[str]) -> None:
    note = to_json({"shards": sorted(shards)})
    writer.output.storage.put(writer.output.path(UNFINISHED), note, writer.guard)


def begin_removal(
    state: OutputState, writer: OutputWriter, removals: Removals, shards: Collection[str]
) -> None:
    """`removals` are all of the output's, and `shards` those that may hold any of the new ones."""
    writer.publish(state.in_format(2))
    _note_unfinished(writer, {*shards, *state.lost, *unsearchable(state), *_shards_to_clean(state)})
    removals.store(writer)


def finish_removal(
    writer: OutputWriter, manifest: Manifest, on_progress: Callable[[int, int], None] | None = None
) -> list[str]:
    """Returns the shards that could not be cleaned, because they are away or damaged."""
    output = writer.output
    if not _is_unfinished(output):
        return []
    state, removals = read_state(output, manifest).in_format(2), Removals.read(output)
    names, manifest = sorted(_shards_to_clean(state)), state.manifest

    def clean(name: str) -> LedgerEntry | None:
        try:
            return _clean_shard(state, name, removals, writer)
        except ShardError as error:
            log.warning("%s cannot be cleaned: %s.", name, error.detail)
            return None

    done, left = dict(state.ledger.done), list(unsearchable(state).intersection(names))
    # These are no longer part of the output, but would be again if their files came back.
    given_up = state.lost.keys() & names
    todo = [name for name in names if name in done]
    with ThreadPoolExecutor(THREADS) as pool:
        try:
            for count, (name, entry) in enumerate(zip(todo, pool.map(clean, todo), strict=True), 1):
                done[name] = entry or done[name]
                left += [] if entry else [name]
                if on_progress:
                    on_progress(count, len(todo))
        finally:
            pool.shutdown(cancel_futures=True)
    _clean_trash(state, removals, writer)
    # Damaged copies cannot be searched, and old receipts may have a table in them.
    state = read_state(output, manifest, replace(state.ledger, done=done))
    remove_attachments(writer)
    for file in state.damaged.values():
        writer.guard()
        output.storage.remove(file.url)
    writer.withdraw(state, ())
    if left or given_up:
        _note_unfinished(writer, {*left, *given_up})
    else:
        writer.remove([UNFINISHED])
    return sorted(left)


def _clean_shard(
    state: OutputState, name: str, removals: Removals, writer: OutputWriter
) -> LedgerEntry:
    shard, entry = StoredShard.in_output(state, name), state.ledger.done[name]
    if not shard.table and state.own_table(name):
        writer.remove([table_path(name)])
    with closing(Spool(KINDS["tokens"], name)) as spool:
        if receipt := _write_without(shard, removals, spool):
            fingerprint = state.manifest.fingerprint
            return writer.commit(spool, receipt, fingerprint, replaces=entry.key, keep_old=False)
    return entry


def _clean_trash(state: OutputState, removals: Removals, writer: OutputWriter) -> None:
    """What cannot be read there cannot be restored either, and is deleted."""
    for trashed in state.trash:
        receipt = trashed_receipt(state.output, trashed) if trashed.is_whole else None
        if receipt is None:
            writer.trash.delete(trashed)
            continue
        data = receipt.checked_table(trashed_table(state.output, trashed))
        table = SampleTable.decode(data, receipt.shard) if data else None
        shard = StoredShard(state.output, state.manifest, receipt, trashed.tar, table)
        if "sha256" in removals.digests and shard.tar and not shard.has_hashes:
            log.warning("The trashed %s has no table to search, and is deleted.", receipt.shard)
            writer.trash.delete(trashed)
            continue
        try:
            with shard.samples(removals.needs_fields) as samples:
                is_hit = sum(shard.is_hit(sample, removals) for sample in samples)
            with closing(Spool(KINDS["tokens"], receipt.shard)) as spool:
                if is_hit and (cleaned := _write_without(shard, removals, spool)):
                    writer.trash.replace(trashed, spool, cleaned)
        except ReplacedError:
            continue  # A killed removal had left it beside its original, which was just cleaned.
        except ShardError:
            writer.trash.delete(trashed)


def _write_without(shard: StoredShard, removals: Removals, spool: Spool) -> Receipt | None:
    """Fills the spool, and returns its receipt. None if the shard has nothing to remove."""
    rows: list[Sequence[SampleRow]] = []
    removed = []
    numbers: list[int] = []
    with shard.samples(with_fields=True) as samples, spool.create_tar() as tar:
        for sample in samples:
            if shard.is_hit(sample, removals):
                removed.append(Tally.of(sample, shard.manifest))
                rows.append(sample.left_out("removed", None).rows)
                if sample.status == "written":
                    numbers.append(tar.samples + len(numbers))
                continue
            rows.append(sample.rows)
            if sample.status == "written":
                tar.add(sample.key, sample.fields)
    if shard.table:
        spool.table = replace(shard.table, samples=rows).encode(spool.shard)
    receipt = shard.receipt
    if numbers:
        receipt = replace(receipt, taken_out={**receipt.taken_out, receipt.output_sha256: numbers})
    return _receipt_without(receipt, removed) if removed else None


def _receipt_without(receipt: Receipt, removed: Sequence[Tally]) -> Receipt:
    counts = Counter(receipt.counts)
    histograms = {name: Counter(values) for name, values in receipt.histograms.items()}
    for tally in removed:
        counts.subtract(tally.counts)
        for name in histograms.keys() & tally.histograms.keys():
            histograms[name] -= Counter(tally.histograms[name])
    counts["reused"] += min(0, counts["images"])
    counts["removed"] += len(removed)
    keys = {tally.key for tally in removed}
    return replace(
        receipt,
        counts={"written": 0, "skipped": 0, "filtered": 0, **+counts},
        histograms=histograms,
        skipped=[row for row in receipt.skipped if row["key"] not in keys],
        filtered=[row for row in receipt.filtered if row["key"] not in keys],
        finished_at=time.time(),
    )

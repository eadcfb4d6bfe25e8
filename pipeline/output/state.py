"""What an output holds now, from one listing and the ledger."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field, replace

from pipeline.errors import NotFoundError, ReplacedError, UsageError
from pipeline.output.index import read_index
from pipeline.output.kinds import KINDS
from pipeline.output.layout import DAMAGED, META, Output
from pipeline.output.ledger import Ledger, LedgerEntry, Pending
from pipeline.output.manifest import Manifest
from pipeline.output.receipt import (
    Receipt,
    intent_key,
    output_version,
    parse_receipt_path,
    receipt_key,
    receipt_path,
)
from pipeline.output.trash import TRASH, TrashedShard, trash_id, trash_in
from pipeline.storage import Entry, is_leftover
from pipeline.threads import in_parallel

_INNER_OUTPUT = re.compile(r"(.*?/)_meta/(?:dataset\.json$|leases/|receipts/)", re.DOTALL)


@dataclass(frozen=True)
class OutputState:
    output: Output
    manifest: Manifest
    ledger: Ledger = field(default_factory=Ledger)
    """It agrees with the listing: `done` has the shards whose files a record describes."""
    files: Mapping[str, Mapping[str, Entry]] = field(default_factory=dict)
    """By shard, then by path, with or without a receipt."""
    receipts: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The keys of each shard's receipts, stale ones and intents too."""
    copied: Set[str] = frozenset()
    """Done, as far as sizes tell: no receipt names their files' versions, as after a copy."""
    leftovers: Sequence[str] = ()
    """The temporary files of killed processes."""
    tables: Mapping[str, Entry] = field(default_factory=dict)
    """The sample tables, by shard. A shard that has lost its table is still done."""
    lost: Mapping[str, LedgerEntry] = field(default_factory=dict)
    """Shards that were finished, and whose files are away or damaged."""
    trash: Sequence[TrashedShard] = ()
    returned: Set[str] = frozenset()
    """Done, though the saved ledger does not say so: their files were away, or are new."""
    departed: Mapping[str, LedgerEntry] = field(default_factory=dict)
    """Shards whose tar is in the trash, and whose other files a kill has left behind."""
    damaged: Mapping[str, Entry] = field(default_factory=dict)
    """The files in `_meta/damaged`, by the paths that they had in the output."""
    inner_outputs: tuple[str, ...] = ()
    """The folders of other outputs inside this one. Nothing in them is among the above."""

    @property
    def foreign(self) -> set[str]:
        """Shards with files that no run has recorded. A run lists a shard before it uploads it."""
        return self.files.keys() - self.ledger.done.keys() - self.ledger.pending.keys()

    @property
    def unreceipted(self) -> set[str]:
        """Finished shards, here or away, that only the ledger or the index still knows."""
        records = {**self.lost, **self.ledger.done}
        return {s for s, e in records.items() if e.key not in self.receipts.get(s, ())}

    @property
    def holds_work(self) -> bool:
        """Whether anything here, or away for a while, was made by the stored recipe."""
        if self.manifest.is_derived:
            return bool(self.ledger.done)
        away = self.lost.keys() & self.ledger.pending.keys()
        return bool(self.ledger.done or self.files or away or self.trash)

    def in_format(self, least: int) -> OutputState:
        manifest = replace(self.manifest, format=max(self.manifest.format, least))
        return replace(self, manifest=manifest)

    def record(self, shard: str) -> LedgerEntry | None:
        """Of a shard that was finished, whether or not its files are here."""
        return self.ledger.done.get(shard) or self.lost.get(shard) or self.departed.get(shard)

    def receipt(self, shard: str) -> Receipt | None:
        entry = self.record(shard)
        return read_receipt(self.output, shard, entry.key) if entry else None

    def own_table(self, shard: str) -> Entry | None:
        """A Parquet file beside a shard that was written without a table is someone else's."""
        entry = self.record(shard)
        return self.tables.get(shard) if entry and entry.table_sha256 else None

    def with_pending(self, pending: Mapping[str, Pending]) -> OutputState:
        return replace(self, ledger=replace(self.ledger, pending=pending))

    def with_receipts(self, entries: Mapping[str, LedgerEntry]) -> OutputState:
        """The state once these receipts of finished shards have been stored."""
        keys = {s: sorted({*self.receipts.get(s, ()), e.key}) for s, e in entries.items()}
        return replace(
            self,
            ledger=replace(self.ledger, done={**self.ledger.done, **entries}),
            receipts={**self.receipts, **keys},
            copied=self.copied - entries.keys(),
        )


def read_state(output: Output, manifest: Manifest, cached: Ledger | None = None) -> OutputState:
    """Writes nothing. It reads only the receipts that `cached`, or the stored ledger, lacks."""
    cached = cached or Ledger.load(output)
    state = _list_files(output, manifest)
    records = _read_records(state, cached)
    done, pending, copied, lost, departed = {}, dict(cached.pending), set(), {}, {}
    trashed = {each.id for each in state.trash if each.is_whole}
    for shard, known in sorted(records.items()):
        own, before = state.files.get(shard, {}), cached.done.get(shard)
        if entry := _record_of(own, known, state):
            done[shard] = entry
            if not _is_exact(entry, output_version(own), manifest):
                copied.add(shard)
            if before is None or before.key != entry.key:
                pending.pop(shard, None)
        elif finished := [each for each in known if not _is_intent(each, manifest)]:
            if not own and trash_id(shard, finished[0].key) in trashed:
                departed[shard] = finished[0]
                continue
            lost[shard] = finished[0]
            # A ledger that names it nowhere has given it up. Its receipt waits for the files.
            if own or before or not (cached.done or cached.pending or state.trash):
                found = Pending(finished[0].source, "damaged" if own else "missing")
                pending[shard] = found if before else pending.get(shard, found)
    ledger = Ledger(done, pending, cached.input_gone)
    state = replace(state, ledger=ledger, copied=copied, lost=lost, departed=departed)
    return replace(state, returned=done.keys() - cached.done.keys())


def read_receipt(output: Output, shard: str, key: str) -> Receipt | None:
    try:
        return Receipt.parse(output.read(receipt_path(shard, key)))
    except NotFoundError:
        return None


def _list_files(output: Output, manifest: Manifest) -> OutputState:
    files: dict[str, dict[str, Entry]] = defaultdict(dict)
    receipts: dict[str, list[str]] = defaultdict(list)
    leftovers, tables, trash, damaged = [], {}, {}, {}
    listing = output.storage.list(output.url)
    marks = (_INNER_OUTPUT.match(p) for p in listing if "/_meta/" in p and not p.startswith(META))
    inner = tuple(sorted({match[1] for match in marks if match}))
    for path, entry in listing.items():
        if path.startswith(inner):
            continue
        if is_leftover(path):
            leftovers.append(path)
        elif parsed := parse_receipt_path(path):
            receipts[parsed[0]].append(parsed[1])
        elif path.startswith(TRASH):
            trash[path.removeprefix(TRASH)] = entry
        elif path.startswith(DAMAGED) and path.endswith(".damaged"):
            damaged[path.removeprefix(DAMAGED).removesuffix(".damaged")] = entry
        elif shard := KINDS[manifest.kind].shard_of(path):
            files[shard][path] = entry
        elif KINDS[manifest.kind].is_table(path):
            tables[path.removesuffix(".parquet") + ".tar"] = entry
    return OutputState(
        output,
        manifest,
        files=dict(files),
        receipts=dict(receipts),
        leftovers=leftovers,
        tables=tables,
        trash=trash_in(trash),
        damaged=damaged,
        inner_outputs=inner,
    )


def _read_records(state: OutputState, cached: Ledger) -> dict[str, list[LedgerEntry]]:
    """By shard: its receipts, the newest first, then what the ledger or else the index says."""
    entries = {(shard, entry.key): entry for shard, entry in cached.done.items()}
    listed = [(shard, key) for shard, keys in state.receipts.items() for key in keys]
    unread = [pair for pair in listed if pair not in entries]
    read = in_parallel(lambda pair: read_receipt(state.output, *pair), unread)
    for (shard, key), receipt in zip(unread, read, strict=True):
        # A receipt whose content does not give its own name is left out.
        if receipt and (entry := LedgerEntry.of(receipt, state.manifest.fingerprint)).key == key:
            entries[shard, key] = entry
    records: dict[str, list[LedgerEntry]] = defaultdict(list)
    for (shard, _), entry in entries.items():
        records[shard].append(entry)
    for shard, known in records.items():
        keys = state.receipts.get(shard, ())
        known.sort(key=lambda entry: (entry.key in keys, entry.finished_at), reverse=True)
    if (unknown := state.files.keys() - records.keys()) and KINDS[state.manifest.kind].is_tar:
        with suppress(UsageError):
            for row in read_index(state.output):
                if row.url in unknown:
                    source = cached.pending.get(row.url, Pending(row.url, "")).source
                    records[row.url] = [
                        LedgerEntry.indexed(source, row.nsamples, row.filesize, row.sha256)
                    ]
    return records


def _record_of(
    files: Mapping[str, Entry], known: Sequence[LedgerEntry], state: OutputState
) -> LedgerEntry | None:
    """The record that describes these files. They are read only where a commit was cut short."""
    manifest, version = state.manifest, output_version(files)
    if exact := next((each for each in known if _is_exact(each, version, manifest)), None):
        # Where the new bytes equal the old, their version may too. The table is still to be stored.
        newest = known[0]
        is_redone = _is_intent(newest, manifest) and newest.output_sha256 == exact.output_sha256
        return newest if is_redone and newest.finished_at > exact.finished_at else exact
    size = sum(file.size for file in files.values())
    sized = [each for each in known if each.output_size == size]
    if len(sized) == 1 and not _is_intent(sized[0], manifest):
        return sized[0]
    if sized:
        with suppress(NotFoundError, ReplacedError):
            sha256 = state.output.storage.sha256(*(files[path] for path in sorted(files)))
            return next((each for each in sized if each.output_sha256 == sha256), None)
    return None


def _is_exact(entry: LedgerEntry, version: str, manifest: Manifest) -> bool:
    return entry.key == receipt_key(manifest.fingerprint, entry.input_version, version)


def _is_intent(entry: LedgerEntry, manifest: Manifest) -> bool:
    return entry.key == intent_key(manifest.fingerprint, entry.input_version)

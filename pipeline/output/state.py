"""What an output holds now, from one listing and the ledger."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

from pipeline.errors import NotFoundError
from pipeline.output.kinds import KINDS
from pipeline.output.layout import MANIFEST, META, Output
from pipeline.output.ledger import Ledger, LedgerEntry, Pending
from pipeline.output.manifest import Manifest
from pipeline.output.receipt import (
    Receipt,
    output_version,
    parse_receipt_path,
    receipt_key,
    receipt_path,
)
from pipeline.storage import Entry, is_leftover
from pipeline.threads import in_parallel


@dataclass(frozen=True)
class OutputState:
    output: Output
    manifest: Manifest
    ledger: Ledger = field(default_factory=Ledger)
    """It agrees with the listing: `done` has the shards with a receipt and its files."""
    files: Mapping[str, Mapping[str, Entry]] = field(default_factory=dict)
    """By shard, then by path, with or without a receipt."""
    receipts: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The keys of each shard's receipts, stale ones too."""
    copied: Set[str] = frozenset()
    """Done, as far as sizes tell: their files have new versions, as after a copy."""
    leftovers: Sequence[str] = ()
    """The temporary files of killed processes."""
    tables: Mapping[str, Entry] = field(default_factory=dict)
    """The sample tables, by shard. A shard that has lost its table is still done."""

    @property
    def foreign(self) -> set[str]:
        """Shards with files that no run has recorded. A run lists a shard before it uploads it."""
        return self.files.keys() - self.ledger.done.keys() - self.ledger.pending.keys()

    def in_format(self, least: int) -> OutputState:
        manifest = replace(self.manifest, format=max(self.manifest.format, least))
        return replace(self, manifest=manifest)

    def receipt(self, shard: str) -> Receipt | None:
        return _read_receipt(self.output, shard, self.ledger.done[shard].key)


def read_state(output: Output, manifest: Manifest, cached: Ledger | None = None) -> OutputState:
    """Writes nothing. It reads only the receipts that `cached`, or the stored ledger, lacks."""
    cached = cached or Ledger.load(output)
    files, receipts, leftovers, tables = _list_files(output, manifest)
    entries = _read_entries(output, manifest, receipts, cached)
    done, pending, copied = {}, dict(cached.pending), set()
    for shard in sorted(receipts.keys() | cached.done.keys()):
        known = [entries[shard, key] for key in receipts.get(shard, ()) if (shard, key) in entries]
        known.sort(key=lambda entry: entry.finished_at, reverse=True)
        own = files.get(shard, {})
        version, size = output_version(own), sum(file.size for file in own.values())
        exact = [
            e for e in known if e.key == receipt_key(manifest.fingerprint, e.input_version, version)
        ]
        if found := exact or [entry for entry in known if entry.output_size == size]:
            done[shard] = found[0]
            if not exact:
                copied.add(shard)
            if shard not in cached.done or cached.done[shard].key != found[0].key:
                pending.pop(shard, None)
        elif lost := (known[0] if known else cached.done.get(shard)):
            pending.setdefault(shard, Pending(lost.source, "damaged" if own else "missing"))
    ledger = Ledger(done, pending, cached.input_gone)
    return OutputState(output, manifest, ledger, files, receipts, copied, leftovers, tables)


def _list_files(
    output: Output, manifest: Manifest
) -> tuple[dict[str, dict[str, Entry]], dict[str, list[str]], list[str], dict[str, Entry]]:
    """The listing, sorted into `files`, `receipts`, `leftovers` and `tables`."""
    files: dict[str, dict[str, Entry]] = defaultdict(dict)
    receipts: dict[str, list[str]] = defaultdict(list)
    leftovers, tables = [], {}
    listing = output.storage.list(output.url)
    inner = tuple(path.removesuffix(MANIFEST) for path in listing if path.endswith("/" + MANIFEST))
    for path, entry in listing.items():
        if is_leftover(path):
            leftovers += [] if path.startswith(inner) else [path]
        elif parsed := parse_receipt_path(path):
            receipts[parsed[0]].append(parsed[1])
        elif shard := KINDS[manifest.kind].shard_of(path):
            files[shard][path] = entry
        elif manifest.kind == "tokens" and path.endswith(".parquet") and not path.startswith(META):
            tables[path.removesuffix(".parquet") + ".tar"] = entry
    return dict(files), dict(receipts), leftovers, tables


def _read_entries(
    output: Output, manifest: Manifest, receipts: Mapping[str, Sequence[str]], cached: Ledger
) -> dict[tuple[str, str], LedgerEntry]:
    """By shard and key. A receipt whose content does not give its own name is left out."""
    entries = {(shard, entry.key): entry for shard, entry in cached.done.items()}
    unread = [(s, key) for s, keys in receipts.items() for key in keys if (s, key) not in entries]
    read = in_parallel(lambda pair: _read_receipt(output, *pair), unread)
    for (shard, key), receipt in zip(unread, read, strict=True):
        if receipt and (entry := LedgerEntry.of(receipt, manifest.fingerprint)).key == key:
            entries[shard, key] = entry
    return entries


def _read_receipt(output: Output, shard: str, key: str) -> Receipt | None:
    try:
        return Receipt.parse(output.read(receipt_path(shard, key)))
    except NotFoundError:
        return None

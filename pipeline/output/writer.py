"""Every change to an output, apart from its lease, in the order that keeps it readable."""

from __future__ import annotations

import base64
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from pipeline.errors import NotFoundError
from pipeline.output.card import updated_card
from pipeline.output.index import index_files
from pipeline.output.layout import CARD, MANIFEST, MANIFEST_COPY, Output, damaged_path, table_path
from pipeline.output.ledger import LEDGER, LedgerEntry
from pipeline.output.receipt import Receipt, intent_key, output_version, receipt_path
from pipeline.output.records import as_mapping, to_json
from pipeline.output.runs import RunRecord, run_path
from pipeline.output.spool import Spool
from pipeline.output.state import OutputState, read_receipt
from pipeline.output.table import SampleTable
from pipeline.output.trash import Trash, TrashedShard, trashed_table
from pipeline.storage import Entry, join
from pipeline.threads import REQUEST_THREADS, in_parallel


@dataclass(frozen=True)
class OutputWriter:
    output: Output
    guard: Callable[[], None]
    """Called just before each change becomes visible. It raises if the lease has been lost."""

    @property
    def trash(self) -> Trash:
        return Trash(self.output, self.guard)

    def commit(
        self,
        spool: Spool,
        receipt: Receipt,
        fingerprint: str,
        replaces: str | None = None,
        keep_old: bool = True,
        on_uploaded: Callable[[Receipt], Receipt] = lambda receipt: receipt,
    ) -> LedgerEntry:
        """Stores a shard, over the finished one whose receipt has the key `replaces`, if any.

        Wherever this stops, the old shard or the new one is there and done. With `keep_old`, the
        trash gets a copy of the old one. The receipt's sizes and checksums of the output are taken
        from the spool. `on_uploaded` may add the upload's time to it.
        """
        receipt = receipt.of_spool(spool)
        old = read_receipt(self.output, receipt.shard, replaces) if replaces else None
        if replaces and old and keep_old:
            self._copy_to_trash(old, replaces, receipt)
        if old and spool.table is None and self._table_of(old):
            self._remove(table_path(old.shard))

        def put(path: str) -> Entry:
            return self.output.storage.put(self.output.path(path), spool.open(path), self.guard)

        def upload() -> dict[str, Entry]:
            # Leaving the block waits for every upload, which must not outlive the spool.
            with ThreadPoolExecutor(REQUEST_THREADS) as pool:
                return dict(zip(spool.paths, pool.map(put, spool.paths), strict=True))

        return self._commit(receipt, spool.table, upload, fingerprint, replaces, on_uploaded)

    def restore(
        self, trashed: TrashedShard, was: Receipt, now: Receipt, fingerprint: str
    ) -> LedgerEntry:
        """Takes a shard out of the trash. `now` is its receipt with its new name and input."""
        table = was.checked_table(trashed_table(self.output, trashed))
        if table is not None and now.shard != was.shard:
            table = SampleTable.decode(table, was.shard).encode(now.shard)

        def move() -> dict[str, Entry]:
            url, tar = self.output.path(now.shard), trashed.tar
            return {now.shard: self.output.storage.move(tar, url, self.guard)} if tar else {}

        entry = self._commit(now.with_table(table), table, move, fingerprint)
        self.trash.delete(trashed)
        return entry

    def put_receipt(self, receipt: Receipt, fingerprint: str) -> LedgerEntry:
        entry = LedgerEntry.of(receipt, fingerprint)
        self._put(receipt_path(receipt.shard, entry.key), to_json(receipt))
        return entry

    def put_table(self, shard: str, table: bytes) -> None:
        self._put(table_path(shard), table)

    def put_run_record(self, record: RunRecord) -> None:
        self._put(run_path(record.run), to_json(record, indent=2))

    def publish(self, state: OutputState) -> None:
        """Saves the manifest, the indexes and the ledger, where they are out of date."""
        self._update(_manifests(state) | index_files(state.manifest, state.ledger))
        self._update({LEDGER: state.ledger.encode()})

    def withdraw(self, state: OutputState, shards: Collection[str]) -> OutputState:
        """Deletes these shards: from the indexes, then their receipts, then their files.

        It is for those that cost no encoder to make. Stale receipts and the temporary files of
        killed processes go with them.
        """
        shards = set(shards)
        after = _without(state, shards)
        done = after.ledger.done
        # The receipts of a shard that is not done wait for its files, which may only be away.
        current = {s: [e.key] for s, e in done.items() if e.key in state.receipts.get(s, ())}
        after = replace(after, receipts={**after.receipts, **current}, leftovers=())
        self.publish(after)
        self.remove(
            receipt_path(name, key)
            for name, keys in state.receipts.items()
            for key in keys
            if key not in after.receipts.get(name, ())
        )
        self.remove([*(path for name in shards for path in _paths(state, name)), *state.leftovers])
        return after

    def move_to_trash(
        self, state: OutputState, receipts: Mapping[str, Receipt], moving: bool = False
    ) -> OutputState:
        """`receipts` are those of the finished shards to move, by name."""
        if not receipts:
            return state
        after = _without(state, receipts.keys()).in_format(2)
        # The ledger keeps them until they have left, as it is their record if a receipt is lost.
        self._update(_manifests(after) | index_files(after.manifest, after.ledger))

        def move(name: str) -> TrashedShard:
            receipt, key = receipts[name], state.ledger.done[name].key
            if moving:
                receipt = replace(receipt, source=join(state.manifest.input_root, receipt.source))
            tar, table = state.files.get(name, {}).get(name), self._table_of(receipt)
            trashed = self.trash.add(receipt, key, tar, table, moving=moving)
            if table:
                self._remove(table_path(name))
            elif altered := state.own_table(name):
                self.keep_damaged(table_path(name), altered)
            for each in state.receipts.get(name, ()):
                self._remove(receipt_path(name, each))
            return trashed

        # What a killed run put there within the same second has the same paths, and is replaced.
        trash = {each.path(""): each for each in (*state.trash, *in_parallel(move, receipts))}
        after = replace(after, trash=list(trash.values()))
        self.publish(after)
        return after

    def set_aside(
        self, state: OutputState, shards: Collection[str], keep: Collection[str]
    ) -> OutputState:
        """Takes damaged files out. Those of the shards in `keep` go to `_meta/damaged`.

        Receipts and tables stay, so that a sound copy of such a shard counts as done again.
        """
        lost = {**state.lost, **{s: state.ledger.done[s] for s in shards if s in state.ledger.done}}
        after = replace(_without(state, shards), receipts=state.receipts, tables=state.tables)
        self.publish(after)
        files = (item for name in keep for item in state.files.get(name, {}).items())
        damaged = {path: self.keep_damaged(path, entry) for path, entry in files}
        self.remove(path for name in {*shards} - {*keep} for path in state.files.get(name, ()))
        return replace(after, lost=lost, damaged={**state.damaged, **damaged})

    def keep_damaged(self, path: str, file: Entry) -> Entry:
        return self.output.storage.move(file, self.output.path(damaged_path(path)), self.guard)

    def remove(self, paths: Iterable[str]) -> None:
        list(in_parallel(self._remove, paths))

    def _commit(
        self,
        receipt: Receipt,
        table: bytes | None,
        put_files: Callable[[], dict[str, Entry]],
        fingerprint: str,
        replaces: str | None = None,
        on_uploaded: Callable[[Receipt], Receipt] = lambda receipt: receipt,
    ) -> LedgerEntry:
        """The intent comes first: with it, the next run knows the files by their checksum."""
        shard, key = receipt.shard, intent_key(fingerprint, receipt.input_version)
        intent = as_mapping(replace(receipt, output_version=""))
        encoded = None if table is None else base64.b64encode(table).decode()
        self._put(receipt_path(shard, key), to_json({**intent, "table": encoded}))
        files = put_files()
        if not files:
            self._remove(shard)
        if table is not None:
            self.put_table(shard, table)
        receipt = on_uploaded(replace(receipt, output_version=output_version(files)))
        entry = self.put_receipt(receipt, fingerprint)
        for stale in (replaces, key):
            if stale and stale != entry.key:
                self._remove(receipt_path(shard, stale))
        return entry

    def _copy_to_trash(self, old: Receipt, key: str, new: Receipt) -> None:
        tar = self.output.storage.stat(self.output.path(new.shard))
        # An earlier attempt of this run may have replaced it already, after making the copy.
        if output_version({new.shard: tar} if tar else {}) != old.output_version:
            return
        path = table_path(old.shard)
        table = self._read(path) if old.table_sha256 else None
        if table and not old.checked_table(table):
            self._put(damaged_path(path), table)
        if old.input_sha256 not in (new.input_sha256, "") or old.output_sha256 != new.output_sha256:
            self.trash.add(old, key, tar, old.checked_table(table), copy=True)

    def _update(self, files: Mapping[str, bytes]) -> None:
        for path, data in files.items():
            stored = self._read(path)
            if path == CARD and stored is not None:
                data = updated_card(stored, data)
            if data != stored:
                self._put(path, data)

    def _table_of(self, receipt: Receipt) -> bytes | None:
        path = table_path(receipt.shard)
        return receipt.checked_table(self._read(path)) if receipt.table_sha256 else None

    def _read(self, path: str) -> bytes | None:
        try:
            return self.output.read(path)
        except NotFoundError:
            return None

    def _put(self, path: str, data: bytes) -> None:
        self.output.storage.write(self.output.path(path), data, self.guard)

    def _remove(self, path: str) -> None:
        self.guard()
        self.output.storage.remove(self.output.path(path))


def _manifests(state: OutputState) -> dict[str, bytes]:
    return dict.fromkeys((MANIFEST, MANIFEST_COPY), to_json(state.manifest, indent=2))


def _paths(state: OutputState, shard: str) -> dict[str, Entry]:
    table = state.own_table(shard)
    return {**state.files.get(shard, {}), **({table_path(shard): table} if table else {})}


def _without(state: OutputState, shards: Collection[str]) -> OutputState:
    gone = set(shards)

    def others(by_shard: Mapping) -> dict:
        return {name: value for name, value in by_shard.items() if name not in gone}

    return replace(
        state,
        ledger=replace(state.ledger, done=others(state.ledger.done)),
        files=others(state.files),
        tables={s: t for s, t in state.tables.items() if s not in gone or not state.own_table(s)},
        receipts=others(state.receipts),
        copied=state.copied - gone,
        lost=others(state.lost),
        departed=others(state.departed),
    )

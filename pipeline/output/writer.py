"""Every change to an output, apart from its lease, in the order that keeps it readable."""

from __future__ import annotations

from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace

from pipeline.errors import NotFoundError
from pipeline.output.index import index_files
from pipeline.output.layout import MANIFEST, META, Output, table_path
from pipeline.output.ledger import LEDGER, LedgerEntry
from pipeline.output.receipt import Receipt, output_version, receipt_path
from pipeline.output.records import to_json
from pipeline.output.runs import RunRecord, run_path
from pipeline.output.spool import Spool
from pipeline.output.state import OutputState
from pipeline.storage import Entry
from pipeline.threads import REQUEST_THREADS, in_parallel

DAMAGED = META + "damaged/"


@dataclass(frozen=True)
class OutputWriter:
    output: Output
    guard: Callable[[], None]
    """Called just before each change becomes visible. It raises if the lease has been lost."""

    def put_shard(self, spool: Spool) -> str:
        """Returns the version of its files. The shard is done only once it has its receipt."""

        def put(path: str) -> Entry:
            return self.output.storage.put(self.output.path(path), spool.open(path), self.guard)

        if spool.table is not None:
            self._put(table_path(spool.shard), spool.table)
        # Leaving the block waits for every upload, which must not outlive the spool.
        with ThreadPoolExecutor(REQUEST_THREADS) as pool:
            return output_version(dict(zip(spool.paths, pool.map(put, spool.paths), strict=True)))

    def put_receipt(self, receipt: Receipt, fingerprint: str) -> LedgerEntry:
        entry = LedgerEntry.of(receipt, fingerprint)
        self._put(receipt_path(receipt.shard, entry.key), to_json(receipt))
        return entry

    def put_run_record(self, record: RunRecord) -> None:
        self._put(run_path(record.run), to_json(record, indent=2))

    def publish(self, state: OutputState) -> None:
        """Saves the manifest, the ledger and the indexes, where they are out of date."""
        self._put_if_changed(MANIFEST, to_json(state.manifest, indent=2))
        self._put_if_changed(LEDGER, state.ledger.encode())
        for path, data in index_files(state.manifest, state.ledger).items():
            self._put_if_changed(path, data)

    def withdraw(self, state: OutputState, shards: Collection[str]) -> OutputState:
        """Removes these shards: from the indexes, then their receipts, then their files.

        Stale receipts and the temporary files of killed processes go with them.
        """
        shards = set(shards)
        done = {name: entry for name, entry in state.ledger.done.items() if name not in shards}
        after = replace(
            state,
            ledger=replace(state.ledger, done=done),
            files={name: files for name, files in state.files.items() if name not in shards},
            tables={name: table for name, table in state.tables.items() if name not in shards},
            receipts={name: [entry.key] for name, entry in done.items()},
            leftovers=(),
        )
        self.publish(after)
        receipts = [
            receipt_path(name, key)
            for name, keys in state.receipts.items()
            for key in keys
            if name not in done or key != done[name].key
        ]
        files = [path for name in shards for path in state.files.get(name, ())]
        files += [table_path(name) for name in shards & state.tables.keys()]
        for paths in (receipts, [*files, *state.leftovers]):
            list(in_parallel(self._remove, paths))
        return after

    def keep_damaged(self, state: OutputState, shard: str) -> None:
        for path, entry in state.files[shard].items():
            with self.output.storage.open(entry) as file:
                # Only a finished shard's name may end in .tar.
                copy = self.output.path(f"{DAMAGED}{path}.damaged")
                self.output.storage.put(copy, file, self.guard)

    def _put(self, path: str, data: bytes) -> None:
        self.output.storage.put(self.output.path(path), data, self.guard)

    def _put_if_changed(self, path: str, data: bytes) -> None:
        with suppress(NotFoundError):
            if self.output.read(path) == data:
                return
        self._put(path, data)

    def _remove(self, path: str) -> None:
        self.guard()
        self.output.storage.remove(self.output.path(path))

"""What an output holds now, from one listing and the ledger."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

from pipeline.errors import NotFoundError
from pipeline.output.layout import DATASET, KINDS, Dataset, Output
from pipeline.output.ledger import Ledger, Pending, Tally
from pipeline.output.receipt import (
    Receipt,
    output_version,
    parse_receipt_path,
    receipt_key,
    receipt_path,
)
from pipeline.storage import Entry, is_leftover

REQUEST_THREADS = 16

T = TypeVar("T")
R = TypeVar("R")


def in_parallel(request: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Like `map`, with several requests under way and few results held."""
    pool, items = ThreadPoolExecutor(REQUEST_THREADS), iter(items)
    try:
        while batch := list(islice(items, 16 * REQUEST_THREADS)):
            yield from pool.map(request, batch)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


@dataclass(frozen=True)
class Survey:
    output: Output
    dataset: Dataset
    ledger: Ledger
    """Brought into line with the listing: `done` has the shards with a receipt and its files."""
    files: dict[str, dict[str, Entry]]
    """By shard, then by path, with or without a receipt."""
    receipts: dict[str, list[str]]
    """The keys of each shard's receipts, stale ones too."""
    copied: set[str]
    """Done, as far as sizes tell: their files have new versions, as after a copy."""
    leftovers: list[str]

    def receipt(self, shard: str) -> Receipt | None:
        return _read_receipt(self.output, shard, self.ledger.done[shard].key)

    def example(self, counter: str) -> tuple[str, Receipt] | None:
        """A shard in which this count is not zero, and its receipt."""
        shard = next((s for s, t in self.ledger.done.items() if t.counts.get(counter)), None)
        receipt = self.receipt(shard) if shard else None
        return (shard, receipt) if shard and receipt else None


def take_survey(output: Output, dataset: Dataset, ledger: Ledger | None = None) -> Survey:
    """Writes nothing. Only receipts that the ledger lacks are read."""
    cached = ledger or Ledger.load(output)
    files: dict[str, dict[str, Entry]] = defaultdict(dict)
    receipts: dict[str, list[str]] = defaultdict(list)
    leftovers = []
    listing = output.storage.list(output.url)
    others = tuple(path.removesuffix(DATASET) for path in listing if path.endswith("/" + DATASET))
    for path, entry in listing.items():
        if is_leftover(path):
            leftovers += [] if path.startswith(others) else [path]
        elif parsed := parse_receipt_path(path):
            receipts[parsed[0]].append(parsed[1])
        elif owner := KINDS[dataset.kind].owner(path):
            files[owner][path] = entry

    tallies = {(shard, tally.key): tally for shard, tally in cached.done.items()}
    unread = [(s, key) for s, keys in receipts.items() for key in keys if (s, key) not in tallies]
    read = in_parallel(lambda pair: _read_receipt(output, *pair), unread)
    for (shard, key), receipt in zip(unread, read, strict=True):
        if receipt and (tally := Tally.of(receipt, dataset.fingerprint)).key == key:
            tallies[shard, key] = tally

    now, copied = Ledger(pending=dict(cached.pending), input_gone=set(cached.input_gone)), set()
    for shard in sorted(receipts.keys() | cached.done.keys()):
        known = [tallies[shard, key] for key in receipts.get(shard, ()) if (shard, key) in tallies]
        known.sort(key=lambda tally: tally.finished_at, reverse=True)
        own = files.get(shard, {})
        version, size = output_version(own), sum(entry.size for entry in own.values())
        exact = [
            t for t in known if t.key == receipt_key(dataset.fingerprint, t.input_version, version)
        ]
        if found := exact or [tally for tally in known if tally.output_size == size]:
            now.done[shard] = found[0]
            if not exact:
                copied.add(shard)
            if shard not in cached.done or cached.done[shard].key != found[0].key:
                now.pending.pop(shard, None)
        elif lost := (known[0] if known else cached.done.get(shard)):
            now.pending.setdefault(shard, Pending(lost.source, "damaged" if own else "missing"))
    return Survey(output, dataset, now, dict(files), dict(receipts), copied, leftovers)


def _read_receipt(output: Output, shard: str, key: str) -> Receipt | None:
    try:
        return Receipt.parse(output.storage.read(output.path(receipt_path(shard, key))))
    except NotFoundError:
        return None

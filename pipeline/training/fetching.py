"""Fetches spans of an output's shards, and little more than those, checking what it fetches."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import islice

from pipeline.errors import NotFoundError, RefusedError, ReplacedError, ShardError
from pipeline.output.blocks import BLOCK_SAMPLES, Blocks, read_blocks
from pipeline.output.index import IndexedShard
from pipeline.output.layout import Output
from pipeline.output.ledger import Ledger
from pipeline.output.reader import changed_shard, indexed_shards, read_indexed
from pipeline.output.receipt import Receipt, receipt_path
from pipeline.output.records import from_mapping
from pipeline.shards.sample import Sample
from pipeline.storage import Entry
from pipeline.training.ranks import agree

REQUESTS_AHEAD = 8
REQUEST_BYTES = 8 << 20
SHARDS_REMEMBERED = 1024

Part = tuple[str, int, int]
"""A shard's name, and the numbers of the samples at which to start and to stop."""
Location = tuple[Entry, Blocks]


@dataclass(frozen=True)
class TokenShards:
    """An output's shards, as its index listed them at one moment."""

    output: Output
    indexed: Mapping[str, IndexedShard]
    receipt_keys: Mapping[str, str]

    @classmethod
    def list(cls, output: Output, rank: int, world_size: int) -> TokenShards:
        shards, keys = indexed_shards(output), {}
        # A trainer may be allowed to read no more than the manifest, the index and the tars.
        with suppress(RefusedError):
            keys = {name: entry.key for name, entry in Ledger.load(output).done.items()}
        rows = [(s.url, s.nsamples, s.filesize, s.sha256, keys.get(s.url, "")) for s in shards]
        rows = agree(output.url, rows, rank, world_size)
        indexed = {row[0]: IndexedShard(*row[:-1]) for row in rows}
        return cls(output, indexed, {row[0]: row[-1] for row in rows})

    def receipt(self, name: str) -> Receipt | None:
        """None unless it describes the shard that was listed."""
        if key := self.receipt_keys[name]:
            with suppress(NotFoundError, RefusedError):
                receipt = Receipt.parse(self.output.read(receipt_path(name, key)))
                if receipt and receipt.output_sha256 == self.indexed[name].sha256:
                    return receipt
        return None

    def read_long(self, parts: Iterable[Part]) -> Iterator[Sample]:
        """For parts that each lie in another shard. A shard without blocks is read to its end."""
        for name, start, stop in parts:
            shard = self.indexed[name]
            blocks = None if stop - start == shard.nsamples else self._stored_blocks(name)
            if blocks is None:
                yield from islice(read_indexed(self.output, shard, stop), start, None)
            else:
                locate = partial(self._locate, blocks=blocks)
                yield from self._read_ahead(_requests((name, start, stop), blocks.offsets), locate)

    def read_short(self, parts: Iterable[Part]) -> Iterator[Sample]:
        """For parts of about a block. A shard without blocks is first read once to find them."""
        return self._read_ahead(parts, lambda name: self._locate(name, self._stored_blocks(name)))

    def _read_ahead(
        self, parts: Iterable[Part], locate: Callable[[str], Location]
    ) -> Iterator[Sample]:
        pool = ThreadPoolExecutor(REQUESTS_AHEAD, "shardtok-loader")
        # The pool works in order, so a shard is being located before any fetch waits for that.
        located = lru_cache(SHARDS_REMEMBERED)(lambda name: pool.submit(locate, name))
        requests = ((part, pool.submit(self._fetch, part, located(part[0]))) for part in parts)
        try:
            ahead = deque(islice(requests, REQUESTS_AHEAD))
            while ahead:
                (name, start, stop), data = ahead.popleft()
                ahead.extend(islice(requests, 1))
                skip = start % BLOCK_SAMPLES
                samples = list(islice(read_blocks(name, data.result()), skip, skip + stop - start))
                if len(samples) != stop - start:
                    raise changed_shard(self.output.path(name), "redone or damaged")
                yield from samples
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _fetch(self, part: Part, location: Future[Location]) -> bytes:
        (_, start, stop), (entry, blocks) = part, location.result()
        first, last = start // BLOCK_SAMPLES, -(-stop // BLOCK_SAMPLES)
        with suppress(NotFoundError, ReplacedError, IndexError):
            offset, end = blocks.offsets[first], blocks.offsets[last]
            data = self.output.storage.read_range(entry, offset, end - offset)
            if blocks.match(first, last, data):
                return data
        raise changed_shard(entry.url, "redone or damaged")

    def _stored_blocks(self, name: str) -> Blocks | None:
        shard = self.indexed[name]
        receipt = self.receipt(name) if shard.nsamples > BLOCK_SAMPLES else None
        if receipt and receipt.blocks and receipt.blocks.get("sha256") == shard.sha256:
            with suppress(TypeError):
                return from_mapping(Blocks, receipt.blocks)
        return None

    def _locate(self, name: str, blocks: Blocks | None) -> Location:
        url, shard = self.output.path(name), self.indexed[name]
        entry = self.output.storage.stat(url)
        if entry and entry.size == shard.filesize:
            with suppress(NotFoundError, ReplacedError, ShardError, EOFError):
                if blocks is None:
                    with self.output.storage.open(entry) as file:
                        blocks = Blocks.scan(file)
                if blocks.sha256 == shard.sha256:
                    return entry, blocks
        raise changed_shard(url, "redone or damaged" if entry else "removed")


def _requests(part: Part, offsets: Sequence[int]) -> Iterator[Part]:
    """Cuts a part between blocks, wherever it has reached `REQUEST_BYTES`."""
    name, start, stop = part
    for block in range(start // BLOCK_SAMPLES + 1, -(-stop // BLOCK_SAMPLES)):
        if offsets[block] - offsets[start // BLOCK_SAMPLES] >= REQUEST_BYTES:
            yield name, start, block * BLOCK_SAMPLES
            start = block * BLOCK_SAMPLES
    yield name, start, stop

"""Reads an output's samples for training."""

from __future__ import annotations

import os
import random
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from pipeline.errors import UsageError
from pipeline.output.codec import SEQUENCE_ARRAYS, find_view, grid_names, pick_view, read_array
from pipeline.output.index import IndexedShard
from pipeline.output.layout import Output
from pipeline.output.manifest import read_manifest
from pipeline.output.reader import changed_shard, indexed_shards, read_indexed
from pipeline.shards.fields import decode_field
from pipeline.shards.sample import Sample
from pipeline.training.batching import Decoded, collate
from pipeline.training.epochs import EpochDataset, Turn, make_order
from pipeline.training.ranks import agree
from pipeline.training.schedule import Span, cut
from pipeline.training.shuffling import shuffle_windows


class TokenDataset(EpochDataset):
    """The samples of an output of `shardtok run` or `shardtok pack`, each once an epoch.

    It divides them among ranks and loader workers itself. With `batch_size` it yields padded
    batches, as many on one rank as on another; give the loader `batch_size=None`.
    """

    def __init__(
        self,
        output: str | os.PathLike[str],
        shuffle: bool = False,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        view: str | None = None,
        *,
        batch_size: int | None = None,
        drop_last: bool = False,
        shuffle_buffer: int = 2000,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        order = make_order(
            shuffle=shuffle,
            seed=seed,
            rank=rank,
            world_size=world_size,
            batch_size=batch_size,
            drop_last=drop_last,
            shuffle_buffer=shuffle_buffer,
        )
        self._output = Output.at(os.fspath(output), storage_options)
        manifest = read_manifest(self._output, "tokens", "packed")
        shards = indexed_shards(self._output)
        self.codebook_size = manifest.codebook_size
        packed = manifest.kind == "packed"
        if packed and view is not None:
            raise UsageError(f"{self._output} is packed, and so has one view. Leave view out.")
        self._view = (
            None if packed else find_view(manifest.recipe["views"], view, str(self._output))
        )
        self._arrays = SEQUENCE_ARRAYS if packed else ()
        rows = [(shard.url, shard.nsamples, shard.filesize, shard.sha256) for shard in shards]
        rows = agree(self._output.url, rows, order.rank, order.world_size)
        self._shards = [IndexedShard(*row) for row in rows]
        super().__init__(order, {shard.url: shard.sha256[:16] for shard in self._shards})
        len(self)  # refuses a division that cannot keep the ranks in step

    def __len__(self) -> int:
        """What this rank yields in an epoch: batches with `batch_size`, else samples."""
        return self._order.share(self._total(self._listed_shards())).batches

    def _total(self, shards: list[int]) -> int:
        return sum(self._shards[index].nsamples for index in shards)

    def _read(self, turn: Turn) -> Iterator[dict[str, Any]]:
        share = self._order.share(self._total(turn.shards)).of_worker(turn.worker, turn.workers)
        cursor, window = turn.cursor, self._order.window
        start = share.start + cursor.done // window * window
        samples = self._read_spans(cut(self._spans(turn), start, share.start + share.samples))
        shuffled = shuffle_windows(samples, window, turn.own_seed, cursor.done)
        for size in share.sizes_after(cursor.done):
            decoded = [self._decode(*item) for _, item in islice(shuffled, size)]
            cursor.done += size
            yield decoded[0].single() if self._order.batch_size is None else collate(decoded)

    def _spans(self, turn: Turn) -> list[Span]:
        """The whole epoch, which is the same on every rank."""
        spans = [Span(index, 0, self._shards[index].nsamples) for index in turn.shards]
        if not self._order.shuffle:
            return spans
        generator = random.Random(turn.epoch_seed)
        generator.shuffle(spans)
        # Starting inside a shard moves the ranks' borders, and with them what drop_last drops,
        # even when there is a single shard.
        first, start = spans[0], generator.randrange(spans[0].stop)
        return [Span(first.shard, start, first.stop), *spans[1:], Span(first.shard, 0, start)]

    def _read_spans(self, spans: Iterator[Span]) -> Iterator[tuple[str, Sample]]:
        for span in spans:
            shard = self._shards[span.shard]
            samples = read_indexed(self._output, shard, span.stop)
            for sample in islice(samples, span.start, None):
                yield shard.url, sample

    def _decode(self, shard: str, sample: Sample) -> Decoded:
        fields = pick_view(sample.fields, self._view)
        try:
            grids = {name: read_array(fields, name) for name in grid_names(fields)}
            values = {name: read_array(fields, name) for name in self._arrays}
        except ValueError:  # The shard's checksum is known only at its end.
            raise changed_shard(self._output.path(shard), "damaged") from None
        arrays = {f"{name}.npy" for name in (*grids, *values)}
        values |= {n: decode_field(n, data) for n, data in fields.items() if n not in arrays}
        return Decoded(grids, values | {"__key__": sample.key, "__shard__": shard})

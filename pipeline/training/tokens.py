"""Reads an output's samples for training."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import count, islice
from typing import Any

from pipeline.errors import UsageError
from pipeline.output.layout import Output
from pipeline.output.manifest import read_manifest
from pipeline.output.packed import PackedVocabulary
from pipeline.threads import in_parallel
from pipeline.training.batching import Decoded, collate
from pipeline.training.decoding import SampleDecoder
from pipeline.training.epochs import EpochDataset, ReaderPart, make_order
from pipeline.training.fetching import TokenShards
from pipeline.training.places import MARK_DIGITS, Place, Places
from pipeline.training.schedule import (
    Share,
    Span,
    cut,
    mixed_blocks,
    rank_share,
    shuffled_shards,
    whole_shards,
)
from pipeline.training.shapes import (
    ShapeBatcher,
    Waiting,
    fewest_full_batches,
    most_batches,
    stored_shapes,
)
from pipeline.training.shuffling import derive_seed, shuffle_windows
from pipeline.training.states import Listed


class TokenDataset(EpochDataset):
    """The samples of an output of `shardtok run`, `select` or `pack`, each once an epoch.

    It divides them among ranks and loader workers itself. With `batch_size` it yields padded
    batches, as many on one rank as on another; give the loader `batch_size=None`. For training,
    pass `shuffle=True, mix_shards=16`.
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
        mix_shards: int | None = None,
        by_shape: bool = False,
        allow_changed_shards: bool = False,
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
            mix_shards=mix_shards,
            by_shape=by_shape,
        )
        if mix_shards and not shuffle:
            raise UsageError("mix_shards is a way of shuffling. Pass shuffle=True too.")
        if by_shape and batch_size is None:
            raise UsageError("by_shape is a way of batching. Pass batch_size too.")
        place = Output.at(os.fspath(output), storage_options)
        manifest = read_manifest(place, "tokens", "packed")
        vocabulary = PackedVocabulary.of(manifest) if manifest.kind == "packed" else None
        if vocabulary and by_shape:
            raise UsageError(f"{place} is packed, and so has one shape. Leave by_shape out.")
        self.codebook_size = manifest.codebook_size
        self.vocab_size = vocabulary.vocab_size if vocabulary else None
        self.image_token_offset = vocabulary.image_token_offset if vocabulary else None
        self.pad_token_id = vocabulary.pad_token_id if vocabulary else None
        self._decoder = SampleDecoder(place, manifest, view)
        self._allow_changed_shards = allow_changed_shards
        self._shards = TokenShards.list(place, order.rank, order.world_size)
        indexed = self._shards.indexed
        listed = {n: Listed(s.sha256[:MARK_DIGITS], s.nsamples) for n, s in indexed.items()}
        super().__init__(order, listed)
        self._shapes: dict[str, frozenset[str]] = {}
        if not by_shape:
            len(self)  # refuses a division that cannot keep the ranks in step
        elif order.world_size > 1:
            distinct: dict[frozenset[str], frozenset[str]] = {}
            found = in_parallel(partial(stored_shapes, self._shards, self._decoder.kind), indexed)
            self._shapes = {
                n: distinct.setdefault(s, s) for n, s in zip(indexed, found, strict=True)
            }

    def __len__(self) -> int:
        """What this rank yields in an epoch: batches with `batch_size`, else samples."""
        if self._order.by_shape:
            raise TypeError("With by_shape, the number of batches is not known in advance.")
        total = sum(listed.samples or 0 for listed in self._listed_shards().values())
        return self._order.share(total).batches

    def _accept_changes(self, changed: Sequence[str]) -> None:
        if any(self._state.shards[name].samples is None for name in changed):
            raise self._refusal(changed, "Release 0.1.0 did not save their counts, so restore them")
        if not self._allow_changed_shards:
            raise self._refusal(changed, "Pass allow_changed_shards=True to finish the epoch")

    def _read(self, turn: ReaderPart) -> Iterator[dict[str, Any]]:
        places = Places(self._shards, turn.shards)
        if not self._order.by_shape:
            return self._in_order(turn, places)
        # At once, so that it is in the state of a worker that has yet to yield.
        if self._order.world_size > 1 and turn.cursor.batches_left is None:
            turn.cursor.batches_left = self._batches_on_every_rank(turn, sum(places.counts))
        return map(collate, self._by_shape(turn, places))

    def _in_order(self, turn: ReaderPart, places: Places) -> Iterator[dict[str, Any]]:
        order, cursor = self._order, turn.cursor
        share = order.share(sum(places.counts)).of_worker(turn.worker, turn.workers)
        coming, spare = self._shuffled(turn, places, share, cursor.done), self._spare(turn)
        for size in share.sizes_after(cursor.done):
            batch = [each.sample for each in self._decode(turn, places, islice(coming, size))]
            least = size if order.drop_last else int(order.world_size > 1)
            batch += islice(spare, max(0, least - len(batch)))
            cursor.done += size
            if batch:
                yield batch[0].single() if order.batch_size is None else collate(batch)

    def _by_shape(self, turn: ReaderPart, places: Places) -> Iterator[list[Decoded]]:
        order, cursor = self._order, turn.cursor
        share = self._even_share(turn, sum(places.counts), order.rank)
        spans = (Span(shard, number, number + 1) for shard, number in cursor.held)
        held = self._decode(turn, places, places.read(spans, self._shards.read_short))
        batcher = ShapeBatcher(order.batch_size or 1, cursor, held)

        def counted() -> Iterator[Place]:
            for place in self._shuffled(turn, places, share, cursor.taken):
                cursor.taken += 1
                yield place

        coming = self._decode(turn, places, counted())
        if order.drop_last:
            yield from batcher.full_batches(coming, self._spare(turn))
        else:
            yield from batcher.all_batches(coming, share.samples, self._spare(turn))

    def _even_share(self, turn: ReaderPart, total: int, rank: int) -> Share:
        share = rank_share(total, rank, self._order.world_size, batch_size=None, drop_last=False)
        return share.of_worker(turn.worker, turn.workers)

    def _batches_on_every_rank(self, turn: ReaderPart, total: int) -> int:
        order, size = self._order, self._order.batch_size or 1
        # One more, for samples without an image.
        shapes = len(frozenset().union(*{self._shapes[name] for name in turn.shards})) + 1
        if not order.drop_last:
            return most_batches(self._even_share(turn, total, 0).samples, shapes, size)
        samples = self._even_share(turn, total, order.world_size - 1).samples
        if (batches := fewest_full_batches(samples, shapes, size)) or turn.worker:
            return batches
        raise UsageError(
            f"A loader worker has {samples} samples of up to {shapes} shapes, which may not fill "
            f"a batch of {size}. Use smaller batches or fewer workers, or leave drop_last out."
        )

    def _shuffled(
        self, turn: ReaderPart, places: Places, share: Share, taken: int
    ) -> Iterator[Place]:
        """A worker's share in its final order, after the first `taken`."""
        order, counts, seed = self._order, places.counts, turn.epoch_seed
        if taken >= share.samples:
            return
        start = share.start + taken // order.window * order.window
        stop = share.start + share.samples
        if order.mix_shards:
            spans = mixed_blocks(counts, seed, order.mix_shards, start, stop)
            read = places.read(spans, self._shards.read_short)
        else:
            epoch = shuffled_shards(counts, seed) if order.shuffle else whole_shards(counts)
            read = places.read(cut(epoch, start, stop), self._shards.read_long)
        for _, place in shuffle_windows(read, order.window, turn.own_seed, taken):
            yield place

    def _spare(self, turn: ReaderPart) -> Iterator[Decoded]:
        """Random samples, which keep ranks in step where removed ones have left a batch empty."""
        places = Places(self._shards, self._listed_shards())
        for number in count(turn.cursor.done):
            seed = derive_seed(turn.own_seed, number)
            spans = mixed_blocks(places.counts, seed, 1, 0, sum(places.counts))
            for each in self._decode(turn, places, places.read(spans, self._shards.read_short)):
                yield each.sample

    def _decode(self, turn: ReaderPart, places: Places, read: Iterator[Place]) -> Iterator[Waiting]:
        for shard, number, sample in read:
            if sample is not None:
                decoded = self._decoder.decode(places.names[shard], sample, turn.epoch_seed)
                yield Waiting((shard, number), decoded)

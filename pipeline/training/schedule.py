"""The arithmetic that divides an epoch among ranks and loader workers.

An epoch is one line of samples. Each rank takes a stretch of it, and each loader worker takes whole
batches of its rank's stretch. So only a rank's last batch can be short, and nothing has to be
passed between processes.
"""

from __future__ import annotations

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, repeat

from pipeline.errors import UsageError
from pipeline.output.blocks import BLOCK_SAMPLES
from pipeline.training.shuffling import derive_seed


@dataclass(frozen=True)
class Share:
    """A stretch of the epoch: `full` batches of `batch_size`, then the batches of `tail`."""

    start: int
    batch_size: int
    full: int
    tail: tuple[int, ...] = ()

    @property
    def batches(self) -> int:
        return self.full + len(self.tail)

    @property
    def samples(self) -> int:
        return self.full * self.batch_size + sum(self.tail)

    def of_worker(self, worker: int, workers: int) -> Share:
        # The first workers take the spare batches, so the loader's turns end on the tail.
        each, spare = divmod(self.full, workers)
        before = worker * each + min(worker, spare)
        return Share(
            start=self.start + before * self.batch_size,
            batch_size=self.batch_size,
            full=each + (worker < spare),
            tail=self.tail if worker == workers - 1 else (),
        )

    def sizes_after(self, done: int) -> Iterator[int]:
        """The sizes of the batches that remain once `done` samples have been yielded."""
        yield from repeat(self.batch_size, self.full - done // self.batch_size)
        position = self.full * self.batch_size
        for size in self.tail:
            if position >= done:
                yield size
            position += size


def rank_share(
    total: int, rank: int, world_size: int, batch_size: int | None, drop_last: bool
) -> Share:
    fewest, spare = divmod(total, world_size)
    start = rank * fewest + min(rank, spare)
    own = fewest + (rank < spare)
    size = batch_size or 1
    full, left = divmod(fewest, size)
    if drop_last:
        return Share(start, size, full)
    if batch_size is None:
        return Share(start, 1, own)
    if left:
        return Share(start, size, full, (own - full * size,))
    if not spare:
        return Share(start, size, full)
    # A spare sample would give some ranks one more batch, and the others would hang in its
    # all-reduce. So every rank makes two batches of its last one.
    if size == 1 or full == 0:
        raise UsageError(
            f"{total} samples in batches of {size} cannot give each of {world_size} ranks the "
            "same number of batches. Pass drop_last=True, or batch_size=None for single samples."
        )
    last = own - (full - 1) * size
    return Share(start, size, full - 1, (last - last // 2, last // 2))


@dataclass(frozen=True)
class Span:
    """Samples `start` to `stop` of one shard, which is known by its place in a list."""

    shard: int
    start: int
    stop: int


def cut(spans: Iterable[Span], start: int, stop: int) -> Iterator[Span]:
    """The parts of `spans` that lie between two positions when they are laid end to end."""
    position = 0
    for span in spans:
        if position >= stop:
            return
        length = span.stop - span.start
        first, last = max(start - position, 0), min(stop - position, length)
        if first < last:
            yield Span(span.shard, span.start + first, span.start + last)
        position += length


def whole_shards(counts: Sequence[int]) -> list[Span]:
    return [Span(shard, 0, count) for shard, count in enumerate(counts)]


def shuffled_shards(counts: Sequence[int], seed: int) -> list[Span]:
    """An epoch that takes one shard after another, in random order."""
    spans, generator = whole_shards(counts), random.Random(seed)
    generator.shuffle(spans)
    # Starting inside a shard moves the ranks' borders, and with them what drop_last drops,
    # even when there is a single shard.
    first, start = spans[0], generator.randrange(spans[0].stop)
    return [Span(first.shard, start, first.stop), *spans[1:], Span(first.shard, 0, start)]


def mixed_blocks(
    counts: Sequence[int], seed: int, mix: int, start: int, stop: int
) -> Iterator[Span]:
    """A stretch of an epoch that takes groups of at least `mix` shards, a block at a time."""
    shards = whole_shards(counts)
    random.Random(seed).shuffle(shards)
    groups = max(1, len(shards) // mix)
    borders = (len(shards) * number // groups for number in range(groups + 1))
    position = 0
    for first, last in pairwise(borders):
        size = sum(shard.stop for shard in shards[first:last])
        if start < position + size and position < stop:
            blocks = _interleave(shards[first:last], random.Random(derive_seed(seed, first)))
            yield from cut(blocks, start - position, stop - position)
        position += size


def _interleave(shards: Sequence[Span], generator: random.Random) -> list[Span]:
    """Each shard's blocks come in random order, and are spread evenly over the whole group."""
    placed = []
    for shard in shards:
        starts = list(range(0, shard.stop, BLOCK_SAMPLES))
        generator.shuffle(starts)
        for turn, start in enumerate(starts):
            block = Span(shard.shard, start, min(start + BLOCK_SAMPLES, shard.stop))
            placed.append(((turn + generator.random()) / len(starts), block))
    return [block for _, block in sorted(placed, key=lambda pair: pair[0])]

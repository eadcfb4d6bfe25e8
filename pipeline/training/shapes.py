"""Batches whose grids have one shape.

A sample waits with the others of its shape until they fill a batch. How many batches that makes
depends on the data, so ranks agree on a number that is possible however the shapes fall.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from pipeline.errors import UsageError
from pipeline.output.codec import grid_names, read_array
from pipeline.training.batching import Decoded
from pipeline.training.fetching import TokenShards
from pipeline.training.states import Cursor

Shape = tuple[int, ...]


class Waiting(NamedTuple):
    place: tuple[int, int] | None  # None for a sample that is repeated to fill a gap
    sample: Decoded


def stored_shapes(shards: TokenShards, kind: str, name: str) -> frozenset[str]:
    """Of all the grids in a shard, as ROWSxCOLUMNS. It is read only if its receipt does not say."""
    receipt = shards.receipt(name)
    if receipt and (shapes := receipt.histograms.get("grids")):
        return frozenset(shapes)
    samples = shards.read_long([(name, 0, shards.indexed[name].nsamples)])
    grids = (read_array(s.fields, grid) for s in samples for grid in grid_names(s.fields, kind))
    return frozenset("{}x{}".format(*grid.shape[-2:]) for grid in grids)


def most_batches(samples: int, shapes: int, size: int) -> int:
    """When each shape is left with a last batch of one sample."""
    return (samples + min(shapes, samples) * (size - 1)) // size


def fewest_full_batches(samples: int, shapes: int, size: int) -> int:
    """When each shape is left one sample short of another batch."""
    return max(0, samples - (shapes - 1) * (size - 1)) // size


class ShapeBatcher:
    """Moves the cursor, which also lists the samples that wait. `held` has those at the start."""

    def __init__(self, size: int, cursor: Cursor, held: Iterable[Waiting]) -> None:
        self._size, self._cursor = size, cursor
        self._waiting: dict[Shape, list[Waiting]] = {}
        for each in held:
            self._add(each)

    def full_batches(
        self, coming: Iterator[Waiting], spare: Iterator[Decoded]
    ) -> Iterator[list[Decoded]]:
        """Drops what is left. `spare` is needed only where removed samples have left gaps."""
        if self._cursor.batches_left is not None:
            coming = chain(coming, (Waiting(None, sample) for sample in spare))
        while self._cursor.batches_left != 0 and (each := next(coming, None)):
            if len(group := self._add(each)) >= self._size:
                yield self._take(group, self._size)

    def all_batches(
        self, coming: Iterator[Waiting], total: int, spare: Iterator[Decoded]
    ) -> Iterator[list[Decoded]]:
        """Gives each of `total` samples. Where the number of batches is set, it splits the last."""
        cursor = self._cursor
        for each in coming:
            group = self._add(each)
            can_spare = total - cursor.done - self._size >= (cursor.batches_left or 0) - 1
            if len(group) >= self._size and can_spare:
                yield self._take(group, self._size)
        while self._waiting or cursor.batches_left:
            if not self._waiting:
                self._add(Waiting(None, next(spare)))
            _, group = max(self._waiting.items(), key=lambda item: (len(item[1]), item[0]))
            yield self._take(group, self._next_size(len(group)))

    def _next_size(self, largest: int) -> int:
        left, sizes = self._cursor.batches_left, [len(group) for group in self._waiting.values()]
        needed = sum(-(-size // self._size) for size in sizes)
        if left is None or left == needed:
            return min(largest, self._size)
        if left < needed:
            raise UsageError(
                "The shards hold grids of more shapes than their receipts list, so the ranks "
                "cannot stay in step. Run `shardtok verify` on the output, or leave by_shape out."
            )
        return max(1, min(self._size, -(-largest // 2), sum(sizes) - left + 1))

    def _add(self, each: Waiting) -> list[Waiting]:
        group = self._waiting.setdefault(each.sample.shape, [])
        group.append(each)
        return group

    def _take(self, group: list[Waiting], size: int) -> list[Decoded]:
        batch = [each.sample for each in islice(group, size)]
        del group[:size]
        if not group:
            del self._waiting[batch[0].shape]
        cursor = self._cursor
        cursor.done += size
        cursor.held = [e.place for group in self._waiting.values() for e in group if e.place]
        if cursor.batches_left is not None:
            cursor.batches_left -= 1
        return batch

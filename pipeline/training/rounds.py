"""Divides input shards, which carry no counts, among readers.

There is a partition for each loader worker of each rank, and together they hold every sample once.
Reading one partition is a round. A worker that needs more pairs moves on to the next partition.
"""

from __future__ import annotations

import logging
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice
from typing import NamedTuple

from pipeline.errors import ShardError, UsageError
from pipeline.shards.discover import find_inputs
from pipeline.shards.formats import read_samples
from pipeline.shards.naming import is_excluded, source_of
from pipeline.shards.sample import InputFile, ReadOptions
from pipeline.storage import Storage, redact
from pipeline.training.epochs import Order, ReaderPart
from pipeline.training.pairing import Pairing, RawPair
from pipeline.training.shuffling import derive_seed, shuffle_windows

log = logging.getLogger(__name__)


class InputShard(NamedTuple):
    name: str
    url: str
    size: int


def list_inputs(storage: Storage, specs: Sequence[str], exclude: Sequence[str]) -> list[InputShard]:
    if not specs:
        raise UsageError("No input is given. Pass a folder of shards, or synthetic=True.")
    inputs = find_inputs(specs, storage)
    named = [
        InputShard(source_of(file.url, inputs.root) or redact(file.url), file.url, file.size)
        for file in inputs.files
    ]
    if missing := inputs.missing:
        log.warning("%d named shard(s) are absent, such as %s.", len(missing), redact(missing[0]))
    if shards := [shard for shard in named if not is_excluded(shard.name, exclude)]:
        return shards
    raise UsageError(f"Every shard of {redact(specs[0])} is unfinished or excluded.")


class RoundPosition(NamedTuple):
    """Where a pair lies in its round."""

    before: int = 0  # pairs before it in the round
    place: int = 0  # of its shard in the partition
    pair: int = 0  # pairs before it in that shard


@dataclass(frozen=True)
class Partition:
    """Every `step`-th sample of some shards, from `first` on."""

    shards: list[InputShard]
    first: int = 0
    step: int = 1


def find_partition(shards: list[InputShard], partition: int, partitions: int) -> Partition:
    if len(shards) >= partitions:
        return Partition(shards[partition::partitions])
    first, place = divmod(partition, len(shards))
    return Partition([shards[place]], first, step=len(range(place, partitions, len(shards))))


@dataclass(frozen=True)
class Rounds:
    storage: Storage
    shards: list[InputShard]
    pairing: Pairing
    order: Order

    def read(self, turn: ReaderPart) -> Iterator[Iterator[RawPair]]:
        """Round after round, from the turn's cursor on, which it moves."""
        shards = [shard for shard in self.shards if shard.name in turn.shards]
        if self.order.shuffle:
            random.Random(turn.epoch_seed).shuffle(shards)
        partitions = turn.workers * self.order.world_size
        own = turn.worker * self.order.world_size + self.order.rank
        cursor = turn.cursor
        while True:
            yield self._round(
                find_partition(shards, (own + cursor.round) % partitions, partitions), turn
            )
            cursor.round, cursor.taken, cursor.mark = cursor.round + 1, 0, ()

    def _round(self, partition: Partition, turn: ReaderPart) -> Iterator[RawPair]:
        cursor, window = turn.cursor, self.order.window
        mark = RoundPosition(*cursor.mark)
        # The mark is one window behind if the last pair taken ended its window.
        behind = cursor.taken // window * window - mark.before
        pairs = islice(self._read_partition(partition, mark), behind, None)
        seed = derive_seed(turn.own_seed, cursor.round)
        for (first, _), (_, pair) in shuffle_windows(pairs, window, seed, cursor.taken):
            cursor.taken, cursor.mark = cursor.taken + 1, tuple(first)
            yield pair

    def _read_partition(
        self, partition: Partition, start: RoundPosition
    ) -> Iterator[tuple[RoundPosition, RawPair]]:
        before = count(start.before)
        for place in range(start.place, len(partition.shards)):
            pairs = enumerate(self._read_shard(partition.shards[place], partition))
            for index, pair in islice(pairs, start.pair if place == start.place else 0, None):
                yield RoundPosition(next(before), place, index), pair

    def _read_shard(self, shard: InputShard, partition: Partition) -> Iterator[RawPair]:
        try:
            stream, entry = self.storage.open_current(shard.url)
            with stream:
                samples = read_samples(InputFile(shard.name, entry.size, stream), ReadOptions())
                for sample in islice(samples, partition.first, None, partition.step):
                    yield from self.pairing.pairs(shard.name, sample)
        except ShardError as error:
            cause = error.detail.rpartition(";")[0] or error.detail
            raise ShardError(
                error.reason, f"{shard.name}: {cause}. Mend the shard, or pass it to exclude="
            ) from None

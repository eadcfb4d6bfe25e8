"""Divides input shards, which carry no counts, among readers.

Each loader worker of each rank has a seat, and the seats together hold every sample once. Reading
one seat is a round. A worker that needs more pairs than that moves on to the next seat.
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
from pipeline.shards.naming import is_excluded, source_of
from pipeline.shards.read import read_samples
from pipeline.storage import Storage, redact
from pipeline.training.epochs import Order, Turn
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


class Mark(NamedTuple):
    """Where a pair lies in its round."""

    before: int = 0  # pairs before it in the round
    place: int = 0  # of its shard in the seat
    pair: int = 0  # pairs before it in that shard


@dataclass(frozen=True)
class Seat:
    """Every `step`-th sample of some shards, from `first` on."""

    shards: list[InputShard]
    first: int = 0
    step: int = 1


def find_seat(shards: list[InputShard], seat: int, seats: int) -> Seat:
    if len(shards) >= seats:
        return Seat(shards[seat::seats])
    first, place = divmod(seat, len(shards))
    return Seat([shards[place]], first, step=len(range(place, seats, len(shards))))


@dataclass(frozen=True)
class Rounds:
    storage: Storage
    shards: list[InputShard]
    pairing: Pairing
    order: Order

    def read(self, turn: Turn) -> Iterator[Iterator[RawPair]]:
        """Round after round, from the turn's cursor on, which it moves."""
        shards = [self.shards[index] for index in turn.shards]
        if self.order.shuffle:
            random.Random(turn.epoch_seed).shuffle(shards)
        seats = turn.workers * self.order.world_size
        own = turn.worker * self.order.world_size + self.order.rank
        cursor = turn.cursor
        while True:
            yield self._round(find_seat(shards, (own + cursor.round) % seats, seats), turn)
            cursor.round, cursor.taken, cursor.mark = cursor.round + 1, 0, ()

    def _round(self, seat: Seat, turn: Turn) -> Iterator[RawPair]:
        cursor, window = turn.cursor, self.order.window
        mark = Mark(*cursor.mark)
        # The mark is one window behind if the last pair taken ended its window.
        behind = cursor.taken // window * window - mark.before
        pairs = islice(self._read_seat(seat, mark), behind, None)
        seed = derive_seed(turn.own_seed, cursor.round)
        for (first, _), (_, pair) in shuffle_windows(pairs, window, seed, cursor.taken):
            cursor.taken, cursor.mark = cursor.taken + 1, tuple(first)
            yield pair

    def _read_seat(self, seat: Seat, start: Mark) -> Iterator[tuple[Mark, RawPair]]:
        before = count(start.before)
        for place in range(start.place, len(seat.shards)):
            pairs = enumerate(self._read_shard(seat.shards[place], seat))
            for index, pair in islice(pairs, start.pair if place == start.place else 0, None):
                yield Mark(next(before), place, index), pair

    def _read_shard(self, shard: InputShard, seat: Seat) -> Iterator[RawPair]:
        try:
            with self.storage.open(shard.url) as stream:
                for sample in islice(read_samples(stream), seat.first, None, seat.step):
                    yield from self.pairing.pairs(shard.name, sample)
        except ShardError as error:
            cause = error.detail.rpartition(";")[0] or error.detail
            raise ShardError(
                error.reason, f"{shard.name}: {cause}. Mend the shard, or pass it to exclude="
            ) from None

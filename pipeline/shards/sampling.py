"""Picks the few shards that stand for all, for trial runs, estimates and checks."""

from __future__ import annotations

import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, islice
from typing import TypeVar

from pipeline.shards.naming import Shard
from pipeline.storage import Entry

LEAST_FROM_A_SHARD = 8
"""Opening a shard costs more than reading a few of its samples."""
ENOUGH_SHARDS = 32
"""A sample is reached by reading its shard from the start, so drawn samples share few shards."""

T = TypeVar("T")


def spread(shards: Sequence[T], most: int, chance: random.Random | None = None) -> list[T]:
    """One from each of `most` equal parts of the list: its middle one, or a random one."""
    size, count = len(shards), min(most, len(shards))
    if chance is None:
        return [shards[(2 * n + 1) * size // (2 * count)] for n in range(count)]
    parts = (range(n * size // count, (n + 1) * size // count) for n in range(count))
    return [shards[chance.choice(part)] for part in parts]


def draw_weighted(shards: Sequence[Shard], most: int) -> dict[Shard, float]:
    """For estimating a sum: each drawn shard, with the number of shards that it stands for."""
    if len(shards) <= most:
        return dict.fromkeys(shards, 1.0)
    # Shards of like size and name are alike, and one is drawn from each stretch of this order.
    ordered = sorted(
        shards, key=lambda shard: (int(math.log(shard.file.size + 1, 1.05)), shard.name)
    )
    all_bytes = sum(shard.file.size + 1 for shard in shards)
    chance = random.Random(0)
    weights: dict[Shard, float] = {}
    stretch, point, end = 0, chance.random(), 0.0
    for shard in ordered:
        # Tokens follow the count of shards in one corpus, and their bytes in another.
        share = most * (1 / len(shards) + (shard.file.size + 1) / all_bytes) / 2
        end += share
        while point < end and stretch < most:
            weights[shard] = weights.get(shard, 0) + 1 / share
            stretch += 1
            point = stretch + chance.random()
    return weights


def take_from_shards(
    files: Sequence[Entry], count: int, read: Callable[[Entry], Iterable[T]], seed: int
) -> Iterator[T]:
    """Up to `count` items from shards of unknown length: the first few of each, shuffled."""
    chosen = random.Random(seed).sample(files, len(files))
    enough = math.ceil(count / LEAST_FROM_A_SHARD)
    # The largest come last, so that they make up for what small ones lack.
    chosen[:enough] = sorted(chosen[:enough], key=lambda file: file.size)
    for place, file in enumerate(chosen):
        if not count:
            return
        share = math.ceil(count / max(1, min(enough, len(chosen)) - place))
        for item in islice(read(file), share):
            count -= 1
            yield item


def draw_samples(sizes: Mapping[str, int], count: int) -> dict[str, set[int]]:
    """The positions of `count` random samples, in shards whose `sizes` in samples are known."""
    shards = random.sample(list(sizes), len(sizes))
    ends = list(accumulate(sizes[shard] for shard in shards))
    total = next((end for end in ends[ENOUGH_SHARDS - 1 :] if end >= count), sum(sizes.values()))
    drawn, number = defaultdict(set), 0
    for place in sorted(random.sample(range(total), min(count, total))):
        while place >= ends[number]:
            number += 1
        drawn[shards[number]].add(ends[number] - 1 - place)
    return drawn

"""Estimates a sum over all samples of a corpus from a bounded number of them.

Shards differ from each other, and a shard's beginning from its end. So shards are drawn from every
size and folder, and in each shard windows of bytes from every part. What lies in a window is
multiplied by the inverse of its chance to be drawn, which is right on average for any order.
"""

from __future__ import annotations

import math
import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

from pipeline.errors import NotFoundError, RefusedError, ReplacedError, ShardError
from pipeline.shards.formats import read_samples
from pipeline.shards.naming import Shard
from pipeline.shards.sample import InputFile, ReadOptions
from pipeline.shards.sampling import draw_weighted
from pipeline.storage import Storage, is_web
from pipeline.threads import in_parallel
from pipeline.tools.plan.headers import (
    BLOCK,
    FieldHead,
    RangeReader,
    find_header,
    is_plain_tar,
    sample_heads,
)

CostOf = Callable[[str, Mapping[str, FieldHead]], Mapping[str, float]]
CostInShard = Callable[[Shard, str, Mapping[str, FieldHead]], Mapping[str, float]]


@dataclass(frozen=True)
class Effort:
    """All but `shards` are shared out among the shards that are drawn."""

    shards: int = 256
    leading_samples: int = 4096
    windows: int = 512
    streamed_samples: int = 16384
    streamed_bytes: int = 512 << 20


WHOLE_IMAGES = Effort(shards=64, leading_samples=2048, windows=128)
"""For an estimate that reads more than the headers of its samples."""
SAMPLES_IN_A_WINDOW = 16
LEAST_WINDOW = 1 << 19
"""For a shard whose first samples are far smaller than its later ones."""
MOST_READ_AHEAD = 4096
"""Samples that a decompressor is believed to hold at most."""
UNREADABLE = ShardError, NotFoundError, RefusedError, ReplacedError


@dataclass
class Totals:
    sums: Counter[str] = field(default_factory=Counter)
    samples_read: int = 0
    shards_read: int = 0
    from_beginnings: int = 0
    """Shards that can only be read from the start, and were too long to be read to the end."""
    unreadable: dict[str, str] = field(default_factory=dict)

    def add(self, sums: Mapping[str, float], weight: float = 1) -> None:
        self.sums.update({name: weight * value for name, value in sums.items()})


def estimate_totals(
    shards: Sequence[Shard], storage: Storage, cost_in: CostInShard, effort: Effort
) -> Totals:
    """The same shards give the same estimate."""
    weights = draw_weighted(shards, effort.shards)
    seekable = list(in_parallel(lambda shard: _is_seekable(shard, storage), weights))
    alike = Counter(seekable)

    def measure(shard: Shard, can_seek: bool) -> Totals:
        totals, sharers, cost_of = Totals(), alike[can_seek], partial(cost_in, shard)
        try:
            with InputFile.open(storage, shard.file) as file:
                if can_seek:
                    ranges = RangeReader(file.stream, file.size)
                    seed = shard.name.encode(errors="surrogatepass")
                    walk = _Walk(ranges, cost_of, random.Random(seed))
                    leading, windows = effort.leading_samples // sharers, effort.windows // sharers
                    totals.add(walk.shard(file.size, max(leading, 1), max(windows, 1)))
                    totals.samples_read = walk.samples_read
                else:
                    most = effort.streamed_samples // sharers, effort.streamed_bytes // sharers
                    _read_beginning(file, cost_of, *most, totals)
        except UNREADABLE as error:
            return Totals(unreadable={shard.name: str(error).rstrip(".")})
        return totals

    whole = Totals(shards_read=len(weights))
    parts = in_parallel(lambda pair: measure(*pair), zip(weights, seekable, strict=True))
    for part, weight in zip(parts, weights.values(), strict=True):
        whole.add(part.sums, weight)
        whole.samples_read += part.samples_read
        whole.from_beginnings += part.from_beginnings
        whole.unreadable |= part.unreadable
    return whole


def _is_seekable(shard: Shard, storage: Storage) -> bool:
    if is_web(shard.file.url):
        return False
    try:
        with storage.open(shard.file) as stream:
            return is_plain_tar(RangeReader(stream, min(shard.file.size, BLOCK)).read(BLOCK))
    except UNREADABLE:
        return False


@dataclass
class _Walk:
    """A sample counts for the window that holds the last header of the sample before it."""

    file: RangeReader
    cost_of: CostOf
    chance: random.Random
    samples_read: int = 0

    def shard(self, size: int, leading: int, windows: int) -> Counter[str]:
        sums, stop = self._count(0, size, leading, from_first=True)
        if stop is not None:
            width = max(LEAST_WINDOW, SAMPLES_IN_A_WINDOW * stop / leading)
            # Finer towards the ends, and more so at the start: in a shard that is sorted by size,
            # many samples lie in few bytes there.
            shares = [(1 - math.cos(math.pi * n / windows)) / 2 for n in range(windows + 1)]
            edges = [stop + round(share * (size - stop)) for share in shares]
            edges.insert(1, math.isqrt(stop * edges[1]))
            for start, end in pairwise(edges):
                sums.update(self._stretch(start, end, width))
        return sums

    def _stretch(self, start: int, end: int, width: float) -> dict[str, float]:
        """Cuts it into windows, and lets one stand for all."""
        windows = max(1, round((end - start) / width))
        drawn = self.chance.randrange(windows)
        start, end = (start + (end - start) * n // windows for n in (drawn, drawn + 1))
        sums, stop = self._count(start, end, 2 * SAMPLES_IN_A_WINDOW)
        if stop is not None:
            sums.update(self._stretch(stop, end, max(BLOCK, stop - start) / 2))
        return {name: value * windows for name, value in sums.items()}

    def _count(
        self, start: int, end: int, most: int, from_first: bool = False
    ) -> tuple[Counter[str], int | None]:
        """Also gives the place where it stopped, if there are more than `most` samples."""
        sums: Counter[str] = Counter()
        if (header := find_header(self.file, start, end)) is None:
            return sums, None
        for counted, sample in enumerate(sample_heads(self.file, header), from_first):
            if counted:
                sums.update(self.cost_of(sample.key, sample.fields))
                self.samples_read += 1
            if sample.last_header >= end:
                break
            if counted == most:
                return sums, sample.last_header
        return sums, None


def _read_beginning(
    file: InputFile, cost_of: CostOf, most_samples: int, most_bytes: int, totals: Totals
) -> None:
    """Stops when the decompressor asks for more, as only then do samples and bytes read match."""
    stream, size, used = file.stream, file.size, 0
    for sample in read_samples(file, ReadOptions(allow_truncated=True)):
        count = totals.samples_read
        is_spent = count >= most_samples or used >= most_bytes * (1 if count >= 8 else 4)
        if is_spent and (stream.tell() > used or count >= most_samples + MOST_READ_AHEAD):
            totals.sums = Counter({name: n * size // used for name, n in totals.sums.items()})
            totals.from_beginnings = 1
            return
        used = stream.tell()
        totals.add(
            cost_of(sample.key, {name: FieldHead.of(d) for name, d in sample.fields.items()})
        )
        totals.samples_read += 1

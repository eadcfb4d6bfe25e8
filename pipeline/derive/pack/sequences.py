"""Decides which samples share a sequence, and joins them."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.output.codec import PackedSequence


@dataclass(frozen=True)
class LaidOutSample:
    """One sample, as the ids of each of its parts."""

    shard: str
    key: str
    parts: list[np.ndarray]

    @property
    def length(self) -> int:
        return sum(len(ids) for ids in self.parts)


def pack_sequences(
    segments: Sequence[LaidOutSample], length: int, pad_id: int
) -> Iterator[PackedSequence]:
    for indexes in fill_bins([segment.length for segment in segments], length):
        yield _join([segments[index] for index in indexes], length, pad_id)


def fill_bins(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Best fit, longest first. Returns each bin's indexes into `lengths`, none of them too long."""
    bins: list[list[int]] = []
    rooms: list[tuple[int, int]] = []  # (free positions, bin), sorted
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        tightest = bisect_left(rooms, (lengths[index], 0))
        if tightest < len(rooms):
            room, number = rooms.pop(tightest)
        else:
            room, number = capacity, len(bins)
            bins.append([])
        bins[number].append(index)
        insort(rooms, (room - lengths[index], number))
    # Back to the shard's order, or a reader would meet all the large images first.
    return sorted(sorted(indexes) for indexes in bins)


def _join(segments: Sequence[LaidOutSample], length: int, pad_id: int) -> PackedSequence:
    input_ids = np.full(length, pad_id, "<u4")
    segment_of = np.zeros(length, "<u2" if length < 2**16 else "<u4")
    part_of = np.zeros(length, "u1")
    sources, position = [], 0
    for number, segment in enumerate(segments, 1):
        place = {"start": position, "length": segment.length}
        sources.append({"shard": segment.shard, "key": segment.key, **place})
        for part, ids in enumerate(segment.parts, 1):
            stretch = slice(position, position + len(ids))
            input_ids[stretch], segment_of[stretch], part_of[stretch] = ids, number, part
            position += len(ids)
    return PackedSequence(input_ids, segment_of, part_of, sources)

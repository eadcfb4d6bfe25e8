"""Decides which samples share a sequence."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Sequence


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

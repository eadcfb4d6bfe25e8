"""Joins laid-out samples into the members of packed sequences."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.shards.write import npy_bytes
from pipeline.training.packing.bins import fill_bins


@dataclass(frozen=True)
class Segment:
    """One sample, as the ids of each of its parts."""

    shard: str
    key: str
    parts: list[np.ndarray]

    @property
    def length(self) -> int:
        return sum(len(ids) for ids in self.parts)


def pack_sequences(
    segments: Sequence[Segment], length: int, pad_id: int
) -> Iterator[dict[str, bytes]]:
    for indexes in fill_bins([segment.length for segment in segments], length):
        yield _members([segments[index] for index in indexes], length, pad_id)


def _members(segments: Sequence[Segment], length: int, pad_id: int) -> dict[str, bytes]:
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
    return {
        "input_ids.npy": npy_bytes(input_ids),
        "segments.npy": npy_bytes(segment_of),
        "parts.npy": npy_bytes(part_of),
        "sources.json": json.dumps(sources).encode(),
    }

"""Decides which samples share a sequence, and joins them."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pipeline.output.codec import PackedSequence

TEXT, IMAGE = 1, 2
"""The numbers of the parts in a conversation or a document."""


@dataclass(frozen=True)
class IdRun:
    """Consecutive ids that belong to one part."""

    ids: np.ndarray
    part: int
    loss: bool = False
    grid: str | None = None
    """For an image, the name of its grid."""


@dataclass(frozen=True)
class LaidOutSample:
    shard: str
    key: str
    spans: Sequence[IdRun]
    piece: int | None = None
    """For a document that was split: this piece's number, from 0."""

    @property
    def length(self) -> int:
        return sum(len(span.ids) for span in self.spans)


def group_samples(samples: Sequence[LaidOutSample], length: int) -> list[list[LaidOutSample]]:
    """The samples of each sequence. Those longer than a sequence are split, and stay in order."""
    segments: list[LaidOutSample] = []
    begun: list[list[int]] = []
    room = 0
    for sample in samples:
        if sample.length <= length:
            segments.append(sample)
            continue
        for number, spans in enumerate(_split(sample.spans, room, length)):
            piece = replace(sample, spans=spans, piece=number)
            if number or piece.length > room:
                begun.append([])
                room = length
            begun[-1].append(len(segments))
            segments.append(piece)
            room -= piece.length
    bins = fill_bins([segment.length for segment in segments], length, begun)
    return [[segments[index] for index in indexes] for indexes in bins]


def _split(spans: Sequence[IdRun], room: int, length: int) -> Iterator[list[IdRun]]:
    """The first piece may fill `room`. Only a text that no sequence could hold is cut inside."""
    piece: list[IdRun] = []
    for span in spans:
        is_cut = len(span.ids) > length
        while len(span.ids) > room:
            if is_cut and room:
                piece.append(replace(span, ids=span.ids[:room]))
                span = replace(span, ids=span.ids[room:])
            if piece:
                yield piece
            piece, room = [], length
        if len(span.ids):
            piece.append(span)
            room -= len(span.ids)
    yield piece


def fill_bins(
    lengths: Sequence[int], capacity: int, begun: Sequence[Sequence[int]] = ()
) -> list[list[int]]:
    """Best fit, longest first. Returns each bin's indexes into `lengths`, none of them too long.

    The bins in `begun` are filled up, and keep their order.
    """
    bins = [list(indexes) for indexes in begun]
    placed = {index for indexes in begun for index in indexes}
    # (free positions, bin), sorted
    rooms = sorted((capacity - sum(lengths[i] for i in own), n) for n, own in enumerate(bins))
    rest = (index for index in range(len(lengths)) if index not in placed)
    for index in sorted(rest, key=lambda index: -lengths[index]):
        tightest = bisect_left(rooms, (lengths[index], 0))
        if tightest < len(rooms):
            room, number = rooms.pop(tightest)
        else:
            room, number = capacity, len(bins)
            bins.append([])
        bins[number].append(index)
        insort(rooms, (room - lengths[index], number))
    # Back to the shard's order, or a reader would meet all the large images first.
    bins.sort(key=lambda own: own[0] if own[0] in placed else min(own))
    return [sorted(indexes) for indexes in bins]


def join_samples(
    segments: Sequence[LaidOutSample], length: int, pad_id: int, with_loss_mask: bool
) -> PackedSequence:
    input_ids = np.full(length, pad_id, "<u4")
    segment_of = np.zeros(length, "<u2" if length < 2**16 else "<u4")
    part_of, loss = np.zeros(length, "u1"), np.zeros(length, bool)
    sources, position = [], 0
    for number, segment in enumerate(segments, 1):
        place = {"start": position, "length": segment.length}
        piece = {} if segment.piece is None else {"piece": segment.piece}
        sources.append({"shard": segment.shard, "key": segment.key, **place, **piece})
        for span in segment.spans:
            stretch = slice(position, position + len(span.ids))
            input_ids[stretch], segment_of[stretch] = span.ids, number
            part_of[stretch], loss[stretch] = span.part, span.loss
            position += len(span.ids)
    mask = loss if with_loss_mask else None
    return PackedSequence(input_ids, segment_of, part_of, sources, loss_mask=mask)

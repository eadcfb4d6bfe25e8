"""Where each run of a few samples lies in a tar, so that a reader can fetch and check a part."""

from __future__ import annotations

import io
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import BinaryIO, Self, cast

from pipeline.shards.checksum import ChecksumStream
from pipeline.shards.sample import InputFile, ReadOptions, Sample
from pipeline.shards.tar import BLOCK, END_MARKER, TarReader
from pipeline.shards.webdataset import read_samples, split_name

BLOCK_SAMPLES = 32
"""Part of the stored format, and of the order that `mix_shards` gives."""


@dataclass(frozen=True)
class Blocks:
    """Block n holds `BLOCK_SAMPLES` samples, from `offsets[n]` to `offsets[n + 1]`."""

    sha256: str
    """Of the tar that they describe."""
    offsets: Sequence[int]
    """The last one is the size of the file."""
    crc32: Sequence[int]

    @classmethod
    def measure(cls, file: BinaryIO, starts: Sequence[int], size: int, sha256: str) -> Self:
        """For a tar that was just written, with its samples beginning at `starts`."""
        offsets = [*starts[::BLOCK_SAMPLES], size]
        return cls(sha256, offsets, [zlib.crc32(file.read(b - a)) for a, b in pairwise(offsets)])

    @classmethod
    def scan(cls, file: BinaryIO) -> Self:
        """For a tar whose receipt has no blocks. EOFError or ShardError if it is damaged."""
        stream = _KeepingStream(file)
        offsets, crc32 = [0], []
        for number, start in enumerate(_sample_starts(cast(BinaryIO, stream))):
            if number and number % BLOCK_SAMPLES == 0:
                crc32.append(zlib.crc32(stream.kept[: start - offsets[-1]]))
                del stream.kept[: start - offsets[-1]]
                offsets.append(start)
        sha256 = stream.sha256()
        return cls(sha256, [*offsets, stream.tell()], [*crc32, zlib.crc32(stream.kept)])

    def match(self, first: int, last: int, data: bytes) -> bool:
        """Whether `data` is the blocks from `first` up to `last`."""
        view, base = memoryview(data), self.offsets[first]
        bounds = pairwise(self.offsets[first : last + 1])
        found = [zlib.crc32(view[start - base : end - base]) for start, end in bounds]
        return found == list(self.crc32[first:last])


def read_blocks(name: str, data: bytes) -> Iterator[Sample]:
    """The samples of consecutive blocks."""
    file = InputFile(name, len(data), io.BytesIO(data + END_MARKER))
    return read_samples(file, ReadOptions(max_member_bytes=len(data)))


def _sample_starts(stream: BinaryIO) -> Iterator[int]:
    tar, key, end = TarReader(stream), None, 0
    for member in tar:
        if (parts := split_name(member.name)) and parts[0] != key:
            key = parts[0]
            yield end
        end = tar.position + member.size + -member.size % BLOCK


class _KeepingStream(ChecksumStream):
    def __init__(self, stream: BinaryIO) -> None:
        super().__init__(stream)
        self.kept = bytearray()

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        self.kept += data
        return data

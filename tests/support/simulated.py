"""Corpora of any size, whose tars exist only as they are read: true headers, and zeros between."""

import io
import struct
import tarfile
from bisect import bisect_right
from functools import cache

import numpy as np

from pipeline.model.config import TokenizerConfig
from pipeline.model.llada.spec import LladaSpec
from pipeline.model.source import ModelSource
from pipeline.shards.naming import Shard
from pipeline.storage import Entry
from tests.support.corpus import image_bytes

PUBLISHED = LladaSpec(ModelSource("published", TokenizerConfig(), "", None, ()))
"""The published model's shapes, without its files."""
JPEG = image_bytes(size=(8, 8))
SIZE_AT = JPEG.index(b"\xff\xc0") + 5


def photos(generator, count, side=600, spread=0.4):
    """Rows of width, height and bytes."""
    sides = np.clip(side * generator.lognormal(0, spread, count), 48, 8000)
    aspects = generator.choice([0.87, 1, 1.15, 1.33], count)
    sizes = 700 + sides**2 * 0.2 * generator.lognormal(0, 0.4, count)
    return np.stack([sides * aspects, sides / aspects, sizes], 1).astype(int)


def from_sources(generator, number):
    count, side = [(1000, 256), (300, 2500), (4000, 100), (1000, 700)][generator.integers(4)]
    return photos(generator, count, side)


def with_rare_giants(generator, number):
    rows = np.concatenate([photos(generator, 900, 200), photos(generator, 100, 3500)])
    return generator.permutation(rows)


def sorted_by_size(generator, number):
    rows = photos(generator, 1000, 600, 0.6)
    return rows[rows[:, 2].argsort()]


MIXES = {
    "web images": lambda generator, number: photos(generator, 1000, 500, 0.6),
    "four sources": from_sources,
    "rare giants": with_rare_giants,
    "sorted by size": sorted_by_size,
}


class Corpus:
    """Stands in for `Storage`. Behind an http:// root its shards can only be streamed."""

    def __init__(self, mix, shards, seed=0, root="s3://simulated"):
        generator = np.random.default_rng(seed)
        self.rows = {f"{root}/{seed}/{n:05d}.tar": mix(generator, n) for n in range(shards)}
        self.shards = [
            Shard(url, url, Entry(url, int(_starts(rows)[-1]) + 1024, ""))
            for url, rows in self.rows.items()
        ]
        self.reads = []

    def open(self, entry):
        return io.BufferedReader(_Tar(self.rows[entry.url], self.reads), 1 << 20)

    def tokens(self, view):
        rows = np.concatenate(list(self.rows.values()))
        pairs, counts = np.unique(rows[:, 0] << 16 | rows[:, 1], return_counts=True)
        return sum(
            _tokens(view, *divmod(int(p), 1 << 16)) * n for p, n in zip(pairs, counts, strict=True)
        )


@cache
def _tokens(view, width, height):
    across, down = view.geometry((width, height), 16).processed_size
    return across * down // 256


def _starts(rows):
    return np.r_[0, np.cumsum(3 * 512 + rows[:, 2] + -rows[:, 2] % 512)]


def _header(name, size):
    member = tarfile.TarInfo(name)
    member.size = size
    return member.tobuf(tarfile.USTAR_FORMAT)


class _Tar(io.RawIOBase):
    def __init__(self, rows, reads):
        self._rows, self._starts, self._reads = rows.tolist(), _starts(rows).tolist(), reads
        self._offset, self._size = 0, self._starts[-1] + 1024

    def readable(self):
        return True

    def seekable(self):
        return True

    def seek(self, offset, whence=io.SEEK_SET):
        self._offset = offset + (0, self._offset, self._size)[whence]
        return self._offset

    def readinto(self, buffer):
        start, end = self._offset, min(self._offset + len(buffer), self._size)
        data = bytearray(end - start)
        for number in range(bisect_right(self._starts, start) - 1, len(self._rows)):
            if self._starts[number] >= end:
                break
            for at, part in self._parts(number):
                visible = part[max(0, start - at) : max(0, end - at)]
                data[max(0, at - start) : max(0, at - start) + len(visible)] = visible
        buffer[: len(data)] = data
        self._offset = end
        self._reads.append(len(data))
        return len(data)

    def _parts(self, number):
        width, height, size = self._rows[number]
        image = JPEG[:SIZE_AT] + struct.pack(">HH", height, width) + JPEG[SIZE_AT + 4 :]
        yield self._starts[number], _header(f"{number}.jpg", size) + image
        yield self._starts[number + 1] - 1024, _header(f"{number}.txt", 9) + b"a caption"

"""Reads the headers of a plain tar from any place in it, and skips the data between them.

`tarfile` accepts some damage that a run refuses, which does no harm in an estimate.
"""

from __future__ import annotations

import io
import tarfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import IO, BinaryIO, cast

from pipeline.images.decode import is_image_field
from pipeline.shards.webdataset import split_name

BLOCK = tarfile.BLOCKSIZE
MAGIC, MAGIC_AT = b"ustar", 257
HEAD_BYTES = 4 << 10
LEAST_READ, MOST_READ_AHEAD, MOST_READ = 16 << 10, 256 << 10, 16 << 20


@dataclass(frozen=True)
class FieldHead:
    size: int
    head: bytes
    """Of an image, at least its first bytes."""
    read: Callable[[int], bytes]
    """Gives up to this many bytes from the start, where `head` is too short."""

    @classmethod
    def of(cls, data: bytes) -> FieldHead:
        return cls(len(data), data, lambda count: data[:count])


@dataclass(frozen=True)
class SampleHead:
    key: str
    fields: dict[str, FieldHead]
    last_header: int


class RangeReader:
    """A file whose read-ahead grows while reads are sequential, and shrinks after a jump."""

    def __init__(self, stream: BinaryIO, size: int) -> None:
        self._stream, self._size = cast(io.BufferedReader, stream), size
        self._offset = self._start = 0
        self._held, self._ahead = b"", LEAST_READ

    def seek(self, offset: int) -> None:
        self._offset = offset

    def tell(self) -> int:
        return self._offset

    def read(self, count: int) -> bytes:
        data = self.at(self._offset, count)
        self._offset += len(data)
        return data

    def at(self, offset: int, count: int) -> bytes:
        count = max(0, min(count, MOST_READ, self._size - offset))
        beyond = offset - self._start - len(self._held)
        if count and (offset < self._start or beyond + count > 0):
            is_near = offset >= self._start and beyond < 2 * LEAST_READ
            self._ahead = min(2 * self._ahead, MOST_READ_AHEAD) if is_near else LEAST_READ
            kept = self._held[offset - self._start :] if offset >= self._start else b""
            more = self._fetch(offset + len(kept), max(count - len(kept), self._ahead))
            self._start, self._held = offset, kept + more
        return self._held[offset - self._start : offset - self._start + count]

    def _fetch(self, offset: int, count: int) -> bytes:
        self._stream.seek(offset)
        parts, count = [], min(count, self._size - offset)
        # Unlike `read`, `read1` does not fill the stream's own buffer, which holds megabytes.
        while count and (part := self._stream.read1(count)):
            parts.append(part)
            count -= len(part)
        return b"".join(parts)


def is_plain_tar(start: bytes) -> bool:
    return start[MAGIC_AT : MAGIC_AT + len(MAGIC)] == MAGIC


def find_header(file: RangeReader, start: int, end: int) -> int | None:
    """The first header that begins in this stretch."""
    offset = start + -start % BLOCK
    while offset < end and (data := file.at(offset, LEAST_READ)):
        for at in range(0, min(len(data), end - offset), BLOCK):
            if data.startswith(MAGIC, at + MAGIC_AT):
                with suppress(tarfile.HeaderError):
                    tarfile.TarInfo.frombuf(data[at : at + BLOCK], "utf-8", "surrogateescape")
                    return offset + at
        offset += len(data)
    return None


def sample_heads(file: RangeReader, header: int) -> Iterator[SampleHead]:
    """The samples from this header on. The first may lack its earlier members."""
    key, fields, last_header = "", dict[str, FieldHead](), header
    for member in _members(file, header):
        if not member.isfile() or not (parts := split_name(member.name)):
            continue
        if fields and parts[0] != key:
            yield SampleHead(key, fields, last_header)
            fields = {}
        key, last_header = parts[0], member.offset_data - BLOCK
        read = partial(_read_start, file, member)
        head = read(HEAD_BYTES) if is_image_field(parts[1], codecs=True) else b""
        fields[parts[1]] = FieldHead(member.size, head, read)
    if fields:
        yield SampleHead(key, fields, last_header)


def _members(file: RangeReader, header: int) -> Iterator[tarfile.TarInfo]:
    file.seek(header)
    with suppress(tarfile.TarError, ValueError):
        tar = tarfile.TarFile(fileobj=cast(IO[bytes], file), encoding="utf-8")
        # A negative size would lead back to an earlier header, without end.
        while (member := tar.next()) and member.size >= 0:
            yield member


def _read_start(file: RangeReader, member: tarfile.TarInfo, count: int) -> bytes:
    return file.at(member.offset_data, min(count, member.size))

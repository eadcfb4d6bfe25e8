"""Writes shards whose bytes depend on their samples alone."""

from __future__ import annotations

import tarfile
from collections.abc import Iterable, Mapping
from typing import IO, Self


class ShardWriter:
    """A pax tar with no times or owners. Only a block that succeeds writes the end marker."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._size = 0
        self.samples = 0
        self.starts: list[int] = []
        """The offset of each sample."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self._file.write(bytes(_with_end_marker(self._size) - self._size))

    @property
    def size(self) -> int:
        """Of what has been added, and so the offset of the next sample."""
        return self._size

    def add(self, key: str, fields: Mapping[str, bytes]) -> None:
        self.starts.append(self._size)
        for field, data in fields.items():
            header = _header(f"{key}.{field}", len(data))
            for part in (header, data, bytes(-len(data) % tarfile.BLOCKSIZE)):
                self._file.write(part)
                self._size += len(part)
        self.samples += 1


def fits_plain_header(name: str) -> bool:
    """Whether `wids`, which reads no pax headers, sees this name."""
    try:
        return len(name.encode()) <= tarfile.LENGTH_NAME
    except UnicodeEncodeError:
        return False


def _header(name: str, size: int) -> bytes:
    member = tarfile.TarInfo(name)
    member.size = size
    header = member.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")
    if name.isascii() or not fits_plain_header(name):
        return header
    # tarfile leaves question marks in the plain header, which follows the pax one.
    return header[: -tarfile.BLOCKSIZE] + member.tobuf(tarfile.USTAR_FORMAT, "utf-8")


def shard_bytes(member_sizes: Iterable[int]) -> int:
    """The size of a shard whose names are short ASCII, so that each member has one header."""
    block = tarfile.BLOCKSIZE
    return _with_end_marker(sum(block + size + -size % block for size in member_sizes))


def _with_end_marker(size: int) -> int:
    size += 2 * tarfile.BLOCKSIZE
    return size + -size % tarfile.RECORDSIZE

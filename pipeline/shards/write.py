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
        for field, data in fields.items():
            member = tarfile.TarInfo(f"{key}.{field}")
            member.size = len(data)
            header = member.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")
            for part in (header, data, bytes(-len(data) % tarfile.BLOCKSIZE)):
                self._file.write(part)
                self._size += len(part)
        self.samples += 1


def shard_bytes(member_sizes: Iterable[int]) -> int:
    """The size of a shard whose names are short ASCII, so that each member has one header."""
    block = tarfile.BLOCKSIZE
    return _with_end_marker(sum(block + size + -size % block for size in member_sizes))


def _with_end_marker(size: int) -> int:
    size += 2 * tarfile.BLOCKSIZE
    return size + -size % tarfile.RECORDSIZE

"""A shard's output files on the worker's disk, until they are uploaded."""

from __future__ import annotations

import hashlib
import io
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, cast

from pipeline.errors import RefusedError, ShardError
from pipeline.output.blocks import BLOCK_SAMPLES, Blocks
from pipeline.output.kinds import Kind
from pipeline.output.records import as_mapping
from pipeline.shards.write import ShardWriter


class SpoolError(RefusedError):
    """The worker's own disk is full."""


class Spool:
    """Holds a shard's files in one temporary file without a name, so a kill leaves nothing."""

    def __init__(self, kind: Kind, shard: str) -> None:
        self._kind, self.shard = kind, shard
        self.table: bytes | None = None
        """The sample table. It is none of `paths`, and no part of `size` and `sha256`."""
        self._spans: dict[str, tuple[int, int]] = {}
        self._sample_starts: list[int] = []
        with _explain_full_disk():
            self._file = tempfile.TemporaryFile(prefix="shardtok-", buffering=0)  # noqa: SIM115

    def close(self) -> None:
        self._file.close()

    @contextmanager
    def create(self, path: str) -> Iterator[BinaryIO]:
        """A file of the shard, by its path in the output. One is open at a time."""
        if (
            path in self._spans
            or ".." in path.split("/")
            or self._kind.shard_of(path) != self.shard
        ):
            raise ShardError("bad_name", f"{path!r} is no new file of {self.shard}")
        start = self._file.tell()
        writer = io.BufferedWriter(cast(io.RawIOBase, _Appender(self._file)), 1 << 16)
        yield cast(BinaryIO, writer)
        writer.flush()
        self._spans[path] = start, self._file.tell()

    @contextmanager
    def create_tar(self) -> Iterator[ShardWriter]:
        """The shard's own tar. One that gets no sample is not stored."""
        with self.create(self.shard) as file, ShardWriter(file) as tar:
            yield tar
        self._sample_starts = tar.starts
        if not tar.samples:
            del self._spans[self.shard]

    @property
    def paths(self) -> list[str]:
        return list(self._spans)

    @property
    def size(self) -> int:
        return sum(end - start for start, end in self._spans.values())

    def sha256(self) -> str:
        digest = hashlib.sha256()
        for path in sorted(self._spans):
            file = self.open(path)
            while block := file.read(1 << 20):
                digest.update(block)
        return digest.hexdigest()

    def blocks(self, sha256: str) -> dict[str, Any] | None:
        """For the receipt. A tar of one block needs none."""
        if len(self._sample_starts) <= BLOCK_SAMPLES or self.paths != [self.shard]:
            return None
        tar = self.open(self.shard)
        return as_mapping(Blocks.measure(tar, self._sample_starts, self.size, sha256))

    def table_sha256(self) -> str | None:
        return None if self.table is None else hashlib.sha256(self.table).hexdigest()

    def open(self, path: str) -> BinaryIO:
        return cast(BinaryIO, io.BufferedReader(_Slice(self._file.fileno(), *self._spans[path])))


@contextmanager
def _explain_full_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SpoolError(
            f"cannot spool a shard in {tempfile.tempdir or 'the temporary folder'}: "
            f"{error.strerror}. Make room there, or set TMPDIR to a larger disk."
        ) from None


class _Appender(io.RawIOBase):
    def __init__(self, file: io.RawIOBase) -> None:
        self._file = file

    def writable(self) -> bool:
        return True

    def write(self, data: bytes) -> int:  # type: ignore[override]
        # A writer that an error left behind is flushed when it is collected, after the spool.
        if self._file.closed:
            return len(data)
        with _explain_full_disk():
            return self._file.write(data) or 0


class _Slice(io.RawIOBase):
    def __init__(self, descriptor: int, start: int, end: int) -> None:
        self._descriptor, self._start, self._size, self._offset = descriptor, start, end - start, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._offset = offset + (0, self._offset, self._size)[whence]
        return self._offset

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        count = max(0, min(len(buffer), self._size - self._offset))
        data = os.pread(self._descriptor, count, self._start + self._offset)
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)

"""A file's checksum, taken while it is read, so that it is fetched only once."""

from __future__ import annotations

import hashlib
import io
import time
from collections.abc import Callable
from typing import BinaryIO


class ChecksumStream(io.BufferedIOBase):
    """`on_read` gets the bytes and the seconds of each read.

    A reader may seek. Whatever follows the first part that it skipped is fetched again by `sha256`.
    """

    def __init__(
        self, stream: BinaryIO, on_read: Callable[[int, float], None] = lambda size, seconds: None
    ) -> None:
        self._stream, self._on_read = stream, on_read
        self._digest = hashlib.sha256()
        self._offset = self._hashed = 0

    def read(self, size: int | None = -1) -> bytes:
        start = time.perf_counter()
        data = self._stream.read(-1 if size is None else size)
        self._on_read(len(data), time.perf_counter() - start)
        if 0 <= (seen := self._hashed - self._offset) < len(data):
            self._digest.update(data[seen:])
            self._hashed = self._offset + len(data)
        self._offset += len(data)
        return data

    def sha256(self) -> str:
        """Reads to the end of the file."""
        if self._offset != self._hashed:
            self.seek(self._hashed)
        while self.read(1 << 20):
            pass
        return self._digest.hexdigest()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._offset = self._stream.seek(offset, whence)
        return self._offset

    def tell(self) -> int:
        return self._offset

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

"""A checksum taken on the way, so that a file is read only once."""

from __future__ import annotations

import hashlib
from typing import BinaryIO


class HashingReader:
    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self._digest = stream, hashlib.sha256()

    def read(self, size: int = -1) -> bytes:
        data = self._stream.read(size)
        self._digest.update(data)
        return data

    def finish(self) -> str:
        """Reads what is left, and returns the sha256."""
        while self.read(1 << 20):
            pass
        return self._digest.hexdigest()

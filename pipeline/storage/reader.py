"""A read that outlives its connection, and stays on one version of its file."""

from __future__ import annotations

import contextlib
import io
from typing import Any, BinaryIO

from pipeline.errors import ReplacedError
from pipeline.storage.entry import Entry, Retry, Store
from pipeline.storage.urls import redact

SMALLEST_REQUEST = 1 << 14
FIRST_REQUEST = 1 << 20
LARGEST_REQUEST = 16 << 20


class ResumingReader(io.RawIOBase):
    """Requests grow while they succeed, so the first bytes come soon and the rest come fast.

    They shrink after a fault, so that a link that always breaks early still makes progress.
    """

    def __init__(self, store: Store, url: str, pinned: Entry | None, retry: Retry) -> None:
        self._store, self._url, self._retry, self._pinned = store, url, retry, pinned
        self._file: BinaryIO | None = None
        self._offset = 0
        self._request = FIRST_REQUEST
        self.entry = retry(self._connect)[1]

    def _connect(self) -> tuple[BinaryIO, Entry]:
        self._file, entry = self._store.open(self._url, self._offset)
        self._pinned = self._pinned or entry
        if entry.version != self._pinned.version:
            self._disconnect()
            raise ReplacedError(f"{redact(self._url)} was replaced while it was being read.")
        return self._file, entry

    def _disconnect(self) -> None:
        if self._file is not None:
            with contextlib.suppress(Exception):
                self._file.close()
        self._file = None

    def _fetch(self, most: int) -> bytes:
        try:
            file = self._file or self._connect()[0]
            data = file.read(min(most, self._request))
            if not data and self._offset < self.entry.size:
                raise ConnectionError("the reply ended early")
        except Exception:
            self._disconnect()
            self._request = max(SMALLEST_REQUEST, self._request // 4)
            raise
        self._request = min(LARGEST_REQUEST, self._request * 4)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self._retry(lambda: self._fetch(len(buffer)))
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        target = offset + (0, self._offset, self.entry.size)[whence]
        if target < 0:
            raise OSError("cannot seek before the start of a file")
        if target != self._offset:
            self._offset, self._request = target, FIRST_REQUEST
            try:
                if self._file is not None:
                    self._file.seek(target)
            except (OSError, ValueError):
                self._disconnect()
        return target

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        self._disconnect()
        super().close()

"""A file at one version, what each kind of store does with files, and reads that resume."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO, Protocol

from pipeline.errors import RefusedError, ReplacedError
from pipeline.storage.retry import Retry
from pipeline.storage.urls import redact

SMALLEST_REQUEST = 1 << 14
FIRST_REQUEST = 1 << 20
LARGEST_REQUEST = 16 << 20

Guard = Callable[[], None]
"""Called just before a write becomes visible, which it may stop by raising."""


@dataclass(frozen=True, slots=True)
class Entry:
    url: str
    size: int
    version: str
    """Size and ETag, or size and modification time."""


class Connection(Protocol):
    """An open file of a store. After a fault it is closed, and another one is opened."""

    def read(self, count: int, /) -> bytes: ...

    def seek(self, offset: int, /) -> object: ...

    def close(self) -> None: ...


class Store(Protocol):
    """Methods that make many requests take `retry`, so that a fault repeats only one of them."""

    def list(self, folder: str, deep: bool, retry: Retry) -> Iterator[Entry]: ...

    def stat(self, url: str) -> Entry | None: ...

    def open(self, url: str, offset: int) -> tuple[Connection, Entry]: ...

    def open_pinned(self, entry: Entry, offset: int) -> tuple[Connection, Entry]:
        """A store whose replies name their version checks those, and saves a request here."""
        return self.open(entry.url, offset)

    def read(self, url: str) -> bytes: ...

    def put(self, url: str, data: BinaryIO, guard: Guard, retry: Retry) -> None: ...

    def create(self, url: str, data: bytes) -> None: ...

    def move(self, source: Entry, url: str, guard: Guard, retry: Retry) -> None: ...

    def remove(self, url: str) -> None: ...


def replaced(url: str, action: str = "read") -> ReplacedError:
    return ReplacedError(f"{redact(url)} was replaced while it was being {action}.")


class RangeFile:
    """A connection whose every read is a request, `read_range(start, end)`."""

    def __init__(self, read_range: Callable[[int, int], bytes], entry: Entry, offset: int) -> None:
        self._read_range, self._entry, self._offset = read_range, entry, offset

    def read(self, count: int) -> bytes:
        if (count := min(count, self._entry.size - self._offset)) <= 0:
            return b""
        data = self._read_range(self._offset, self._offset + count)
        if len(data) > count:
            raise RefusedError(
                f"the server of {redact(self._entry.url)} sends the whole file when it is asked "
                "for a part. Copy the file to a disk or to S3."
            )
        self._offset += len(data)
        return data

    def seek(self, offset: int) -> None:
        self._offset = offset

    def close(self) -> None:
        """Nothing stays open between two requests."""


class ResumingReader(io.RawIOBase):
    """A read that outlives its connection, and stays on one version of its file.

    Requests grow while they succeed, so the first bytes come soon and the rest come fast. They
    shrink after a fault, so that a link that always breaks early still makes progress.
    """

    def __init__(
        self,
        connect: Callable[[int], tuple[Connection, Entry]],
        pinned: Entry | None,
        retry: Retry,
        first_request: int = FIRST_REQUEST,
    ) -> None:
        self._open_at, self._retry, self._pinned = connect, retry, pinned
        self._file: Connection | None = None
        self._offset = 0
        self._request = self._first_request = first_request
        self.entry = retry(self._connect)[1]

    def _connect(self) -> tuple[Connection, Entry]:
        self._file, entry = self._open_at(self._offset)
        self._pinned = self._pinned or entry
        if entry.version != self._pinned.version:
            self._disconnect()
            raise replaced(entry.url)
        return self._file, entry

    def _disconnect(self) -> None:
        if self._file is not None:
            with contextlib.suppress(Exception):
                self._file.close()
        self._file = None

    def _fetch(self, most: int) -> bytes:
        count = min(most, self._request)
        try:
            data = (self._file or self._connect()[0]).read(count)
            if not data and self._offset < self.entry.size:
                raise ConnectionError("the reply ended early")
        except Exception:
            self._disconnect()
            self._request = max(SMALLEST_REQUEST, self._request // 4)
            raise
        self._request = min(LARGEST_REQUEST, self._request * 4)
        return data

    def _next(self, most: int) -> bytes:
        data = self._retry(lambda: self._fetch(most))
        self._offset += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self._next(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        # The inherited one would make a request for every 8 kB.
        return b"".join(iter(lambda: self._next(LARGEST_REQUEST), b""))

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        target = offset + (0, self._offset, self.entry.size)[whence]
        if target < 0:
            raise OSError("cannot seek before the start of a file")
        if target != self._offset:
            self._offset, self._request = target, self._first_request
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

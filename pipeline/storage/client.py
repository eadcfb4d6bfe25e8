"""The storage operations that the rest of the code uses, with back-off and plain errors."""

from __future__ import annotations

import hashlib
import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, BinaryIO, cast

from pipeline.errors import NotFoundError, UsageError
from pipeline.storage.disk import Disk
from pipeline.storage.files import (
    FIRST_REQUEST,
    LARGEST_REQUEST,
    Entry,
    Guard,
    ResumingReader,
    Store,
    replaced,
)
from pipeline.storage.hub import Hub
from pipeline.storage.remote import Remote
from pipeline.storage.retry import Retry
from pipeline.storage.s3 import S3
from pipeline.storage.urls import is_local, is_web, join, normalize, protocol, redact
from pipeline.storage.web import Web


@dataclass(frozen=True)
class Storage:
    options: Mapping[str, Any] | None = field(default=None, repr=False)
    patience: float | None = None
    """Seconds for which a request is repeated, in place of the defaults in `retry`."""
    on_activity: Callable[[float], None] | None = None
    """Called with 0 after each answer, and with the seconds of each back-off before it begins."""

    def list(self, folder: str, deep: bool = True) -> dict[str, Entry]:
        """The files in `folder`, and below it if `deep`, by their paths below it, in order."""
        folder = normalize(folder)
        head = len(join(folder))
        entries = self._store(folder).list(folder, deep, self._retry("list", folder))
        return dict(sorted((entry.url[head:], entry) for entry in entries))

    def stat(self, url: str) -> Entry | None:
        url = normalize(url)
        return self._retry("read", url)(partial(self._store(url).stat, url))

    def open(self, file: str | Entry) -> BinaryIO:
        """A stream of one version: the entry's, or the one that is there now. It reads ahead."""
        if isinstance(file, str):
            return self.open_current(file)[0]
        return self._open(file.url, file)[0]

    def open_current(self, url: str) -> tuple[BinaryIO, Entry]:
        return self._open(normalize(url), None)

    def _open(self, url: str, pinned: Entry | None) -> tuple[BinaryIO, Entry]:
        raw = ResumingReader(partial(self._store(url).open, url), pinned, self._retry("read", url))
        most = FIRST_REQUEST if is_local(url) else LARGEST_REQUEST
        stream = io.BufferedReader(raw, min(most, max(raw.entry.size, 1 << 16)))
        return cast(BinaryIO, stream), raw.entry

    def open_seekable(self, entry: Entry) -> BinaryIO:
        """The entry's version, for a reader that jumps about, as pyarrow's `ParquetFile` does.

        A read fetches what it asks for and no more, in one request for every 16 MB.
        """
        connect = partial(self._store(entry.url).open_pinned, entry)
        raw = ResumingReader(connect, entry, self._retry("read", entry.url), LARGEST_REQUEST)
        # With a buffer of one byte, this only repeats short reads until it has enough.
        return cast(BinaryIO, io.BufferedReader(raw, 1))

    def read_range(self, entry: Entry, offset: int, count: int) -> bytes:
        """`count` bytes of the entry's version, or fewer if the file ends first."""
        with self.open_seekable(entry) as file:
            file.seek(offset)
            # A size of 0 is also that of a file whose web server names none.
            return file.read(max(0, min(count, entry.size - offset) if entry.size else count))

    def read(self, url: str) -> bytes:
        url = normalize(url)
        return self._retry("read", url)(partial(self._store(url).read, url))

    def sha256(self, *entries: Entry) -> str:
        """The checksum of these files, end to end."""
        digest = hashlib.sha256()
        for entry in entries:
            with self.open(entry) as stream:
                while block := stream.read(1 << 20):
                    digest.update(block)
        return digest.hexdigest()

    def write(self, url: str, data: bytes | BinaryIO, guard: Guard = lambda: None) -> None:
        """Writes all of the file or none. `guard` may raise just before it becomes visible."""
        url = normalize(url)
        source = io.BytesIO(data) if isinstance(data, bytes) else data
        self._store(url).put(url, source, guard, self._retry("write", url))

    def put(self, url: str, data: bytes | BinaryIO, guard: Guard = lambda: None) -> Entry:
        """As `write`, and asks for the file's version, which costs another request."""
        self.write(url, data, guard)
        return self._written(normalize(url))

    def create(self, url: str, data: bytes) -> bool:
        """Writes the file unless it exists. `data` must be unique to the caller."""
        if self._create(url, data):
            return True
        # It may be our own first try, whose reply was lost.
        try:
            return self.read(url) == data
        except NotFoundError:
            return False

    def honours_exclusive_create(self, url: str, data: bytes) -> bool:
        """Whether the store refuses to create `url` again, which `create` has just given `data`.

        Some S3-compatible stores ignore `If-None-Match`, and then every creator wins.
        """
        return not self._create(url, data)

    def _create(self, url: str, data: bytes) -> bool:
        url = normalize(url)
        try:
            self._retry("write", url)(partial(self._store(url).create, url, data))
        except FileExistsError:
            return False
        return True

    def move(self, source: Entry, url: str, guard: Guard = lambda: None) -> Entry:
        """Moves the entry's version within its store, over any file at `url`.

        The store copies the bytes itself. Wherever this stops, the file is whole in one place or
        in both. The version stays on a disk. On S3 it may change, as under KMS or for a large
        object on SeaweedFS, so name a receipt by the entry that is returned.
        """
        url = normalize(url)
        if protocol(url) != protocol(source.url):
            raise UsageError(f"cannot move {redact(source.url)} to another store: {redact(url)}.")
        if (now := self.stat(source.url)) is None:
            raise NotFoundError(f"cannot move {redact(source.url)}: it does not exist.")
        if now.version != source.version:
            raise replaced(source.url, "moved")
        if url != source.url:
            self._store(url).move(source, url, guard, self._retry("move", source.url))
        return self._written(url)

    def remove(self, url: str) -> None:
        url = normalize(url)
        self._retry("remove", url)(partial(self._store(url).remove, url))

    def _written(self, url: str) -> Entry:
        if (entry := self.stat(url)) is None:
            raise NotFoundError(f"{redact(url)} vanished just after it was written.")
        return entry

    def _store(self, url: str) -> Store:
        if is_local(url):
            return Disk()
        kind = Web if is_web(url) else {"s3": S3, "hf": Hub}.get(protocol(url), Remote)
        if url.startswith("hf://buckets/"):  # These have no commits.
            kind = Remote
        return kind(self.options or {})

    def _retry(self, verb: str, url: str) -> Retry:
        return Retry(verb, url, self.options or {}, self.patience, self.on_activity)

"""Any store that fsspec knows."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from functools import partial
from typing import Any, BinaryIO

from pipeline.errors import NotFoundError, UsageError
from pipeline.storage.entry import Entry, Retry
from pipeline.storage.faults import lasting_kind
from pipeline.storage.urls import join, protocol, redact

_WEB = "http", "https"
_STAMPS = (
    "ETag",
    "etag",
    "generation",
    "blob_id",
    "mtime",
    "LastModified",
    "Last-Modified",
    "created",
)


def filesystem(url: str, options: Mapping[str, Any]) -> tuple[Any, str]:
    """The filesystem and the path in it. fsspec keeps one instance for each set of options."""
    try:
        import fsspec

        # Cached listings go stale, and a stale one would redo or miss shards.
        fs, path = fsspec.core.url_to_fs(url, **{**options, "use_listings_cache": False})
    except (ImportError, TypeError, ValueError) as error:
        raise UsageError(redact(f"cannot open {url}: {error}")) from None
    return fs, path


def entry_of(url: str, info: Mapping[str, Any]) -> Entry:
    stamp = next((info[key] for key in _STAMPS if info.get(key)), "")
    stamp = str(stamp.timestamp() if isinstance(stamp, datetime) else stamp).strip('"')
    size = int(info.get("size") or 0)
    return Entry(url, size, f"{size}-{stamp}")


class Remote:
    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = options

    def locate(self, url: str) -> tuple[Any, str]:
        return filesystem(url, self.options)

    def list(self, folder: str, deep: bool, retry: Retry) -> Iterator[Entry]:
        fs, path = self.locate(folder)
        head = path.rstrip("/") + "/"
        for name, info in retry(partial(fs.find, path, None if deep else 1, detail=True)).items():
            if not name.startswith(head) or info["type"] != "file":
                continue
            url = join(folder, name[len(head) :])
            # A web server's index page has names only.
            if info.get("size") is None:
                info = retry(partial(fs.info, name))
            yield entry_of(url, info)

    def stat(self, url: str) -> Entry | None:
        fs, path = self.locate(url)
        try:
            info = fs.info(path)
        except FileNotFoundError as error:
            # fsspec reports every failure of a web server as a missing file.
            cause = error.__cause__ if protocol(url) in _WEB else None
            if cause and lasting_kind(cause) is not NotFoundError:
                raise cause from None
            return None
        return entry_of(url, info) if info["type"] == "file" else None

    def open(self, url: str, offset: int) -> tuple[BinaryIO, Entry]:
        fs, path = self.locate(url)
        entry = self.stat(url)
        if entry is None:
            raise FileNotFoundError(url)
        if protocol(url) not in _WEB:
            file = fs.open(path, "rb")
            file.seek(offset)
            return file, entry
        # Not every web server serves ranges, but each can send the file again.
        file = fs.open(path, "rb", block_size=0)
        while offset:
            if not (skipped := len(file.read(min(offset, 1 << 20)))):
                raise ConnectionError("the reply ended early")
            offset -= skipped
        return file, entry

    def read(self, url: str) -> bytes:
        fs, path = self.locate(url)
        return bytes(fs.cat_file(path))

    def put(self, url: str, data: BinaryIO, guard: Callable[[], None], retry: Retry) -> None:
        fs, path = self.locate(url)

        def upload() -> None:
            # Some stores ignore `autocommit`, so ask before the first byte as well.
            guard()
            fs.makedirs(os.path.dirname(path), exist_ok=True)
            # With autocommit, a file that is closed by an exception becomes a partial object.
            file = fs.open(path, "wb", autocommit=False)
            try:
                data.seek(0)
                shutil.copyfileobj(data, file, 1 << 20)
                file.close()
                guard()
                file.commit()
            except BaseException:
                with contextlib.suppress(Exception):
                    file.discard()
                raise

        retry(upload)

    def create(self, url: str, data: bytes) -> None:
        fs, path = self.locate(url)
        fs.makedirs(os.path.dirname(path), exist_ok=True)
        fs.pipe_file(path, data, mode="create")

    def remove(self, url: str) -> None:
        fs, path = self.locate(url)
        with contextlib.suppress(FileNotFoundError):
            fs.rm_file(path)

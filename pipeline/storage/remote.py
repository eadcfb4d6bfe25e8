"""Any store that fsspec knows."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator, Mapping
from datetime import datetime
from functools import partial
from typing import Any, BinaryIO

from pipeline.errors import StorageError, UsageError
from pipeline.storage.files import Connection, Entry, Guard, Store, replaced
from pipeline.storage.retry import Retry, describe
from pipeline.storage.urls import join, protocol, redact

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
        raise UsageError(f"cannot open {redact(url)}: {describe(error, url, options)}") from None
    return fs, path


def entry_of(url: str, info: Mapping[str, Any]) -> Entry:
    stamp = next((info[key] for key in _STAMPS if info.get(key)), "")
    stamp = str(stamp.timestamp() if isinstance(stamp, datetime) else stamp).strip('"')
    size = int(info.get("size") or 0)
    return Entry(url, size, f"{size}-{stamp}")


class Remote(Store):
    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = options

    def locate(self, url: str) -> tuple[Any, str]:
        return filesystem(url, self.options)

    def configured(self, url: str, key: str) -> dict[str, Any]:
        """An option that is a mapping, from fsspec's configuration and from the job's options."""
        from fsspec.config import conf

        return {**conf.get(protocol(url), {}).get(key, {}), **self.options.get(key, {})}

    def list(self, folder: str, deep: bool, retry: Retry) -> Iterator[Entry]:
        fs, path = self.locate(folder)
        head = path.rstrip("/") + "/"
        # By keyword, as gcsfs and adlfs have another order. adlfs also ignores the depth.
        found = retry(partial(fs.find, path, maxdepth=None if deep else 1, detail=True))
        for name in found:
            if not name.startswith(head) or (not deep and "/" in name[len(head) :]):
                continue
            if (info := found[name])["type"] != "file":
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
        except FileNotFoundError:
            return None
        return entry_of(url, info) if info["type"] == "file" else None

    def require(self, url: str) -> Entry:
        if (entry := self.stat(url)) is None:
            raise FileNotFoundError(url)
        return entry

    def open(self, url: str, offset: int) -> tuple[Connection, Entry]:
        fs, path = self.locate(url)
        entry = self.require(url)
        file = fs.open(path, "rb")
        file.seek(offset)
        return file, entry

    def read(self, url: str) -> bytes:
        fs, path = self.locate(url)
        return bytes(fs.cat_file(path))

    def put(self, url: str, data: BinaryIO, guard: Guard, retry: Retry) -> None:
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

    def move(self, source: Entry, url: str, guard: Guard, retry: Retry) -> None:
        def check_source() -> None:
            guard()
            if self.stat(source.url) != source:
                raise replaced(source.url, "moved")

        self.copy(source, url, check_source, retry)
        # Only the version that was copied may go, and only if its copy is whole.
        copy = retry(partial(self.require, url))
        retry(check_source)
        if copy.size != source.size:
            raise StorageError(f"the copy of {redact(source.url)} at {redact(url)} is not whole.")
        retry(partial(self.remove, source.url))

    def copy(self, source: Entry, url: str, guard: Guard, retry: Retry) -> None:
        fs, path = self.locate(url)

        def request() -> None:
            guard()
            fs.makedirs(os.path.dirname(path), exist_ok=True)
            fs.cp_file(self.locate(source.url)[1], path)

        retry(request)

    def remove(self, url: str) -> None:
        fs, path = self.locate(url)
        with contextlib.suppress(FileNotFoundError):
            fs.rm_file(path)

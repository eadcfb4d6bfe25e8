"""Web servers, which may or may not serve ranges, name a size, or be quick."""

from __future__ import annotations

import re
from typing import Any

from pipeline.errors import NotFoundError
from pipeline.storage.files import Connection, Entry, replaced
from pipeline.storage.remote import Remote, entry_of, filesystem
from pipeline.storage.retry import lasting_kind

CONNECT_SECONDS = 30.0
SILENCE_SECONDS = 60.0


class Web(Remote):
    def locate(self, url: str) -> tuple[Any, str]:
        from aiohttp import ClientTimeout

        # By default aiohttp cuts every reply after five minutes, however well it is going.
        timeout = ClientTimeout(total=None, sock_connect=CONNECT_SECONDS, sock_read=SILENCE_SECONDS)
        client = {"timeout": timeout, **self.configured(url, "client_kwargs")}
        return filesystem(url, {**self.options, "client_kwargs": client})

    def stat(self, url: str) -> Entry | None:
        fs, path = self.locate(url)
        try:
            return entry_of(url, fs.info(path))
        except FileNotFoundError as error:
            # fsspec reports every failure of a web server as a missing file.
            if error.__cause__ and lasting_kind(error.__cause__) is not NotFoundError:
                raise error.__cause__ from None
            return None

    def open(self, url: str, offset: int) -> tuple[Connection, Entry]:
        return self.open_pinned(self.require(url), offset)

    def open_pinned(self, entry: Entry, offset: int) -> tuple[Connection, Entry]:
        return _WebFile(self, entry, offset), entry


class _WebFile:
    """The first read at an offset asks for its own range, and the next for the rest of the file.

    So a jump costs little, and a long read needs no new request after its signature has expired.
    """

    def __init__(self, web: Web, entry: Entry, offset: int) -> None:
        self._web, self._entry = web, entry
        self._fs, self._url = web.locate(entry.url)
        self._offset, self._has_jumped = offset, True
        self._reply: Any = None
        self._reply_offset = 0
        self._range_end: int | None = None
        """None for a reply with the whole file."""

    def read(self, count: int) -> bytes:
        if not count or self._offset >= self._entry.size > 0:
            return b""
        if self._reply is None:
            self._request(count if self._has_jumped else None)
        # A server that ignores ranges sends the file from its start.
        while (gap := self._offset - self._reply_offset) and self._receive(min(gap, 1 << 20)):
            pass
        data = b"" if gap else self._receive(count)
        self._offset, self._has_jumped = self._offset + len(data), False
        if self._offset == self._range_end:
            self.close()
        return data

    def seek(self, offset: int) -> None:
        if offset < self._reply_offset or self._range_end is not None:
            self.close()
        self._offset, self._has_jumped = offset, True

    def close(self) -> None:
        if self._reply is not None:
            # This keeps the connection for the next request only if the reply is complete.
            self._fs.loop.call_soon_threadsafe(self._reply.release)
        self._reply = None

    def _request(self, count: int | None) -> None:
        size, headers = self._entry.size, {"Accept-Encoding": "identity"}
        if size:
            end = min(size, self._offset + (count or size))
            headers["Range"] = f"bytes={self._offset}-{end - 1}"
        reply = self._reply = self._wait(self._get, headers)
        if reply.status != 416:  # That means a file that has become shorter.
            reply.raise_for_status()
        span = re.fullmatch(r"bytes (\d+)-(\d+)/(.+)", reply.headers.get("Content-Range", ""))
        span = span if reply.status == 206 else None
        self._reply_offset, self._range_end = (
            (int(span[1]), int(span[2]) + 1) if span else (0, None)
        )
        total = span[3] if span else reply.headers.get("Content-Length", "")
        stamps = {name: reply.headers.get(name) for name in ("ETag", "Last-Modified")}
        found = entry_of(self._entry.url, {**stamps, "size": total if total.isdecimal() else 0})
        # Some servers describe a file differently to HEAD and to GET, so HEAD has the last word.
        if found != self._entry and self._web.require(self._entry.url) != self._entry:
            raise replaced(self._entry.url)
        if self._reply_offset > self._offset or (reply.status in (206, 416) and not span):
            raise ConnectionError("the reply holds another part of the file")

    async def _get(self, headers: dict[str, str]) -> Any:
        session, options = await self._fs.set_session(), self._fs.kwargs
        options = {**options, "headers": {**options.get("headers", {}), **headers}}
        return await session.get(self._fs.encode_url(self._url), **options)

    def _receive(self, count: int) -> bytes:
        data: bytes = self._wait(self._reply.content.read, count)
        self._reply_offset += len(data)
        return data

    def _wait(self, coroutine: Any, *arguments: Any) -> Any:
        from fsspec.asyn import sync

        return sync(self._fs.loop, coroutine, *arguments)

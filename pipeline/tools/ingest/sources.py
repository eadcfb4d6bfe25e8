"""The files of a folder or a zip, local or remote, read ahead on threads."""

from __future__ import annotations

import io
import lzma
import struct
import threading
import zipfile
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from pipeline.errors import ReplacedError, UsageError
from pipeline.storage import Entry, Storage, is_local, redact

REMOTE_THREADS, LOCAL_THREADS = 16, 4
FILES_AHEAD = 64
BYTES_AHEAD = 64 << 20

ZIP_ENCRYPTED, ZIP_UTF8 = 0x1, 0x800
ZIP_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, struct.error, EOFError, OSError)


@dataclass(frozen=True)
class Source:
    url: str
    files: dict[str, Entry]  # by path below the folder or inside the zip, in order
    read: Callable[[str], bytes]
    broken_links: tuple[str, ...] = ()

    def read_ahead(self, names: Iterable[str]) -> Iterator[bytes]:
        """The files' bytes in order, with several requests in flight and bounded memory."""
        waiting: deque[tuple[Future[bytes], int]] = deque()
        held = 0
        pool = ThreadPoolExecutor(LOCAL_THREADS if is_local(self.url) else REMOTE_THREADS)
        try:
            for name in names:
                size = self.files[name].size
                while waiting and (len(waiting) >= FILES_AHEAD or held + size > BYTES_AHEAD):
                    held -= waiting[0][1]
                    yield waiting.popleft()[0].result()
                waiting.append((pool.submit(self.read, name), size))
                held += size
            while waiting:
                yield waiting.popleft()[0].result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


@contextmanager
def open_source(storage: Storage, url: str) -> Iterator[Source]:
    with ExitStack() as streams:
        entry = storage.stat(url)
        yield _open_zip(storage, entry, streams) if entry else _open_folder(storage, url)


def _open_folder(storage: Storage, url: str) -> Source:
    listed = storage.list(url)
    if not listed:
        raise UsageError(f"{redact(url)} is empty or absent. Give a folder or a zip of images.")
    # A broken link is listed as an empty file.
    files = {name: entry for name, entry in listed.items() if entry.size or storage.stat(entry.url)}

    def read(name: str) -> bytes:
        data = storage.read(files[name].url)
        if len(data) != files[name].size:
            raise ReplacedError(
                f"{redact(files[name].url)} changed while it was being ingested. "
                "Run again with --overwrite once the folder is complete."
            )
        return data

    return Source(url, files, read, tuple(name for name in listed if name not in files))


def _open_zip(storage: Storage, entry: Entry, streams: ExitStack) -> Source:
    """`ZipFile` reads through one stream, so members are fetched by range, one request each."""
    members = _list_zip(storage, entry)
    offsets = sorted(member.header_offset for member in members.values())
    ends = dict(pairwise([*offsets, entry.size]))
    thread = threading.local()

    def read(name: str) -> bytes:
        if not hasattr(thread, "stream"):
            thread.stream = streams.enter_context(storage.open(entry))
        member = members[name]
        start = member.header_offset
        longest = ZIP_LOCAL_HEADER.size + 2 * 0xFFFF + member.compress_size
        stored = _read_range(thread.stream.raw, start, min(longest, ends[start] - start))
        try:
            stored.seek(sum(ZIP_LOCAL_HEADER.unpack(stored.read(ZIP_LOCAL_HEADER.size))), 1)
            return zipfile.ZipExtFile(stored, "r", member).read(member.file_size + 1)
        except (*ZIP_ERRORS, NotImplementedError) as error:
            raise UsageError(
                f"Cannot read {name} in {redact(entry.url)}: {error or 'it is cut short'}. "
                "Copy the zip again, or unpack it and ingest the folder."
            ) from None

    files = {
        name: Entry(f"{entry.url}/{name}", member.file_size, str(member.CRC))
        for name, member in sorted(members.items())
    }
    return Source(entry.url, files, read)


def _list_zip(storage: Storage, entry: Entry) -> dict[str, zipfile.ZipInfo]:
    url = redact(entry.url)
    try:
        with storage.open(entry) as stream, zipfile.ZipFile(stream) as archive:
            listed = archive.infolist()
    except (*ZIP_ERRORS, NotImplementedError, UnicodeError):
        raise UsageError(
            f"{url} is not a folder, and not a whole zip. Give a folder or a zip of images; "
            "unpack any other archive first."
        ) from None
    members: dict[str, zipfile.ZipInfo] = {}
    for member in listed:
        name = _zip_name(member)
        if name.endswith("/"):
            continue
        if member.flag_bits & ZIP_ENCRYPTED:
            raise UsageError(f"{url} is encrypted. Unpack it, and ingest the folder.")
        if members.setdefault(name, member).CRC != member.CRC:
            raise UsageError(f"{url} holds two files named {name}. Unpack it, and keep one.")
    return members


def _zip_name(member: zipfile.ZipInfo) -> str:
    name = member.filename
    if not member.flag_bits & ZIP_UTF8:
        # macOS and Linux write UTF-8 without saying so.
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return name.replace("\\", "/").removeprefix("./")


def _read_range(unbuffered: Any, start: int, size: int) -> io.BytesIO:
    unbuffered.seek(start)
    parts = []
    while size > 0 and (part := unbuffered.read(size)):
        parts.append(part)
        size -= len(part)
    return io.BytesIO(b"".join(parts))

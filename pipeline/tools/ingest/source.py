"""The files of a folder or a zip, local or remote, read ahead on threads."""

from __future__ import annotations

import io
import lzma
import threading
import zipfile
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import BinaryIO

from pipeline.errors import ReplacedError, UsageError
from pipeline.storage import Entry, Storage, is_local, redact

REMOTE_THREADS, LOCAL_THREADS = 16, 4
FILES_AHEAD = 64
BYTES_AHEAD = 64 << 20

ZIP_ENCRYPTED, ZIP_UTF8 = 0x1, 0x800
ZIP_LONGEST_HEADER = 30 + 2 * 0xFFFF  # with a name and an extra field
ZIP_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError),
    *(EOFError, NotImplementedError, OSError, RuntimeError, ValueError),
)


@dataclass(frozen=True)
class ImageSource:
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
def open_source(storage: Storage, url: str) -> Iterator[ImageSource]:
    with ExitStack() as streams:
        entry = storage.stat(url)
        yield _open_zip(storage, entry, streams) if entry else _open_folder(storage, url)


def _open_folder(storage: Storage, url: str) -> ImageSource:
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

    return ImageSource(url, files, read, tuple(name for name in listed if name not in files))


class _ZipWindow:
    """The zip as `ZipFile` sees it: at first the whole file, and then one member at a time."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.start = file, 0

    def read(self, count: int = -1) -> bytes:
        return self.file.read(count)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self.start + self.file.seek(offset - self.start * (whence == io.SEEK_SET), whence)

    def tell(self) -> int:
        return self.start + self.file.tell()

    def seekable(self) -> bool:
        return True


def _open_zip(storage: Storage, entry: Entry, streams: ExitStack) -> ImageSource:
    """`ZipFile` reads one member at a time, so threads fetch them for it, one request each."""
    url = redact(entry.url)
    window = _ZipWindow(streams.enter_context(storage.open_seekable(entry)))
    try:
        archive = streams.enter_context(zipfile.ZipFile(window))
    except ZIP_ERRORS:
        raise UsageError(
            f"{url} is not a folder, and not a whole zip. Give a folder or a zip of images; "
            "unpack any other archive first."
        ) from None
    members = _zip_members(archive, url)
    offsets = sorted(member.header_offset for member in members.values())
    ends = dict(pairwise([*offsets, entry.size]))
    thread, lock = threading.local(), threading.Lock()

    def read(name: str) -> bytes:
        if not hasattr(thread, "file"):
            thread.file = streams.enter_context(storage.open_seekable(entry))
        member = members[name]
        start = member.header_offset
        # No compressor doubles a file, so a member that claims more is damaged.
        longest = ZIP_LONGEST_HEADER + min(member.compress_size, 2 * member.file_size + 4096)
        try:
            thread.file.seek(start)
            stored = io.BytesIO(thread.file.read(min(longest, ends[start] - start)))
            with lock:
                window.file, window.start = stored, start
                with archive.open(member) as content:
                    return content.read(member.file_size + 1)
        except ZIP_ERRORS as error:
            raise UsageError(
                f"Cannot read {name} in {url}: {str(error) or 'it is cut short'}. "
                "Copy the zip again, or unpack it and ingest the folder."
            ) from None

    files = {
        name: Entry(f"{url}/{name}", member.file_size, str(member.CRC))
        for name, member in sorted(members.items())
    }
    return ImageSource(entry.url, files, read)


def _zip_members(archive: zipfile.ZipFile, url: str) -> dict[str, zipfile.ZipInfo]:
    members: dict[str, zipfile.ZipInfo] = {}
    for member in archive.infolist():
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

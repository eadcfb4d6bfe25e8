"""Local and mounted disks."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import secrets
import shutil
import stat
from collections.abc import Iterator
from typing import BinaryIO

from pipeline.storage.files import Entry, Guard, Store, replaced
from pipeline.storage.retry import Retry
from pipeline.storage.urls import below

BROKEN_LINK = "broken-link"
"""The version of a link that leads nowhere, as when its disk is not mounted."""

_LEFTOVER = re.compile(r"(^|/)\.shardtok-[0-9a-f]{16}\.part$")


def is_leftover(path: str) -> bool:
    """Whether this is the temporary file of a put, as a killed process leaves it."""
    return bool(_LEFTOVER.search(path))


class Disk(Store):
    def list(self, folder: str, deep: bool, retry: Retry) -> Iterator[Entry]:
        return iter(retry(lambda: [*_walk(folder, deep, os.path.realpath(folder), set())]))

    def stat(self, url: str) -> Entry | None:
        try:
            status = os.stat(url)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return None if stat.S_ISDIR(status.st_mode) else _entry(url, status)

    def open(self, url: str, offset: int) -> tuple[BinaryIO, Entry]:
        file = open(url, "rb", buffering=0)  # noqa: SIM115
        if offset:
            file.seek(offset)
        return file, _entry(url, os.fstat(file.fileno()))

    def read(self, url: str) -> bytes:
        with open(url, "rb") as file:
            return file.read()

    def put(self, url: str, data: BinaryIO, guard: Guard, retry: Retry) -> None:
        retry(lambda: _put(url, data, guard))

    def create(self, url: str, data: bytes) -> None:
        _make_folder(os.path.dirname(url))
        with open(url, "xb", buffering=0) as file:
            try:
                file.write(data)
                os.fsync(file.fileno())
            except OSError:
                os.unlink(url)
                raise

    def move(self, source: Entry, url: str, guard: Guard, retry: Retry) -> None:
        def request() -> None:
            # A network disk may fail a rename that it has carried out.
            moved = Entry(url, source.size, source.version)
            if self.stat(source.url) is not None or self.stat(url) != moved:
                _move(source, url, guard)

        retry(request)

    def remove(self, url: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(url)


def _entry(path: str, status: os.stat_result) -> Entry:
    return Entry(path, status.st_size, f"{status.st_size}-{status.st_mtime_ns}")


def _walk(folder: str, deep: bool, top: str, seen: set[tuple[int, int]]) -> Iterator[Entry]:
    """Follows links to folders, as corpora are often put together from them.

    Each folder is listed once, and under its real name if that is below `top`: `latest -> week9`
    must not double a corpus.
    """
    try:
        status = os.stat(folder)
        children = sorted(os.scandir(folder), key=lambda child: child.name)
    except (FileNotFoundError, NotADirectoryError):
        return
    identity = status.st_dev, status.st_ino
    if identity in seen:
        return
    seen.add(identity)
    for child in children:
        if child.is_dir():
            target = os.path.realpath(child.path) if child.is_symlink() else None
            is_twin = target and (below(top, target) or below(target, top))
            if deep and child.name != "lost+found" and not is_twin:
                yield from _walk(child.path, deep, top, seen)
            continue
        try:
            yield _entry(child.path, child.stat())
        except FileNotFoundError:
            # A broken link is listed, so that it fails by name and is not left out in silence.
            if child.is_symlink():
                yield Entry(child.path, 0, BROKEN_LINK)


def _make_folder(folder: str) -> None:
    try:
        os.makedirs(folder, exist_ok=True)
    except FileExistsError:
        raise NotADirectoryError(errno.ENOTDIR, f"{folder} is a file, not a folder") from None


def _put(path: str, data: BinaryIO, guard: Guard, mtime_ns: int | None = None) -> None:
    folder = os.path.dirname(path)
    _make_folder(folder)
    temporary = os.path.join(folder, f".shardtok-{secrets.token_hex(8)}.part")
    try:
        with open(temporary, "xb") as file:
            data.seek(0)
            shutil.copyfileobj(data, file, 1 << 20)
            file.flush()
            if mtime_ns is not None:
                os.utime(temporary, ns=(mtime_ns, mtime_ns))
            os.fsync(file.fileno())
        guard()
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise
    _sync_folder(folder)


def _move(source: Entry, path: str, guard: Guard) -> None:
    folder = os.path.dirname(path)
    _make_folder(folder)
    guard()
    if os.path.realpath(source.url) == os.path.realpath(path):
        raise OSError(errno.EINVAL, f"{path} is a link's name for the same file")
    # A relative link would lead nowhere from its new folder.
    if not os.path.islink(source.url):
        try:
            os.replace(source.url, path)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
        else:
            _sync_folder(folder)
            return
    with open(source.url, "rb") as file:
        status = os.fstat(file.fileno())
        if _entry(source.url, status) != source:
            raise replaced(source.url, "moved")
        _put(path, file, guard, status.st_mtime_ns)
    os.unlink(source.url)


def _sync_folder(folder: str) -> None:
    # The rename must outlast a power cut before a receipt does. Some mounts cannot sync a folder.
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

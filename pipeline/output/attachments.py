"""Files that the driver builds for its workers, such as the index of a list.

Workers on other nodes fetch them from the output, where they lie only while the run goes.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pipeline.errors import ShardtokError
from pipeline.output.layout import META, Output
from pipeline.output.writer import OutputWriter
from pipeline.storage.cache import cached_file, download

ATTACHMENTS = META + "attachments/"


@dataclass(frozen=True)
class Attachment:
    path: Path
    """On the driver's disk."""
    version: tuple[int, int]
    digest: str
    output: Output

    @classmethod
    def of(cls, path: Path, digest: str, output: Output) -> Attachment:
        return cls(path, _version(path), digest, output)

    @property
    def url(self) -> str:
        return self.output.path(ATTACHMENTS + self.digest)

    def fetch(self) -> Path:
        """The driver's own file where this node sees it, and else a copy in the node's cache."""
        if self.path.is_file() and _version(self.path) == self.version:
            return self.path
        return cached_file(f"lists/{self.digest}", partial(download, self.output.storage, self.url))


@contextmanager
def attached(attachments: Iterable[Attachment], writer: OutputWriter) -> Iterator[None]:
    """Keeps the files in the output while the block runs."""
    for attachment in attachments:
        with open(attachment.path, "rb") as file:
            writer.output.storage.put(attachment.url, file, writer.guard)
    try:
        yield
    finally:
        with suppress(ShardtokError):  # The next run on a cluster, or a removal, deletes them.
            remove_attachments(writer)


def remove_attachments(writer: OutputWriter) -> None:
    names = writer.output.storage.list(writer.output.path(ATTACHMENTS))
    writer.remove(ATTACHMENTS + name for name in names)


def _version(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns

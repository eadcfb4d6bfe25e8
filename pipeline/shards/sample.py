"""What the reader of an input format takes, and the samples that it gives."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import BinaryIO, Self

from pipeline.errors import SampleError
from pipeline.storage import Entry, Storage, redact


@dataclass(frozen=True)
class Sample:
    """With a `problem` the sample must be skipped, and `fields` may lack some of its members."""

    key: str
    fields: dict[str, bytes]
    problem: SampleError | None = None


@dataclass(frozen=True)
class InputFile:
    """One version of a shard, open for reading. The stream can seek."""

    name: str
    """Its path or URL, without secrets. The suffix gives the format."""
    size: int
    stream: BinaryIO

    @classmethod
    @contextmanager
    def open(cls, storage: Storage, entry: Entry) -> Iterator[Self]:
        with storage.open(entry) as stream:
            yield cls(redact(entry.url), entry.size, stream)


@dataclass(frozen=True)
class ReadOptions:
    max_member_bytes: int = 256_000_000
    allow_truncated: bool = False
    on_cut: Callable[[str], None] = lambda detail: None
    """Called when `allow_truncated` has accepted a shard that is cut short."""

"""What the reader of an input format takes, and the samples that it gives."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import BinaryIO, Self

from pipeline.errors import SampleError
from pipeline.storage import Entry, Storage, redact

MAX_KEY_BYTES = 4096
MAX_FIELD_NAME_BYTES = 255
MAX_FIELDS = 4096
SAMPLE_LIMIT_IN_MEMBERS = 4
"""A compressed shard could otherwise fill memory with many members under one key."""


@dataclass(frozen=True)
class Sample:
    """With a `problem` the sample is not whole, and `fields` may lack some of its members."""

    key: str
    fields: dict[str, bytes]
    problem: SampleError | None = None
    unread: Mapping[str, SampleError] = field(default_factory=dict)
    """Why each absent field is absent. Empty if the problem concerns the whole sample."""
    columns: Mapping[str, str] = field(default_factory=dict)
    """For a row of a table, the column of each image field."""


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
    format: str | None = None
    """In place of the one that the file's suffix gives."""
    key_column: str | None = None
    caption_column: str | None = None
    images: Collection[str] = ()
    drop: Collection[str] = ()
    """Like `images`, the job's names of fields or columns, in lower case."""
    limit_names: bool = False
    """Applies the limits on keys and fields. An output has longer names and more fields."""
    on_columns: Callable[[Collection[str], Collection[str]], None] = lambda names, captions: None
    """Called with a table's columns, and with those that could each have been its caption."""


def name_bytes(name: str) -> int:
    return len(name.encode("utf-8", "surrogateescape"))


def shortened(name: str) -> str:
    """For a name that is over its limit, and would bloat the receipt."""
    return name[:100] + "…"

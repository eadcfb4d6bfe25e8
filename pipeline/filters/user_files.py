"""The lists and tables that users name, and what their entries call a sample."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pipeline.errors import StorageError, UsageError
from pipeline.filters import user_tables
from pipeline.filters.candidate import as_text
from pipeline.filters.user_tables import Row, TableError
from pipeline.output.layout import Output
from pipeline.output.records import digest
from pipeline.storage import Entry, Storage, basename, is_local, redact
from pipeline.storage.cache import cached_file, download
from pipeline.text import NotTextError

_TABLE = re.compile(r"\.(parquet|csv|tsv|jsonl|ndjson|json)(\.gz|\.zst)?$", re.IGNORECASE)


@dataclass(frozen=True)
class UserFile:
    flag: str
    entry: Entry
    storage: Storage

    @classmethod
    def find(cls, flag: str, url: str, output: Output) -> UserFile:
        storage = output.beside(url).storage
        try:
            entry = storage.stat(url)
        except StorageError as error:
            raise UsageError(f"bad {flag}: {error}") from None
        if entry is None:
            raise UsageError(f"{flag} {redact(url)} is not a file. Check the path.")
        return cls(flag, entry, storage)

    def __str__(self) -> str:
        return f"{self.flag} {redact(self.entry.url)}"

    @property
    def name(self) -> str:
        return basename(self.entry.url)

    @property
    def is_datacomp(self) -> bool:
        return self.name.lower().endswith(".npy")

    @property
    def default_by(self) -> str:
        return "json.uid" if self.is_datacomp else "key"

    @property
    def version(self) -> str:
        return digest([redact(self.entry.url), self.entry.size, self.entry.version])

    def fetch(self) -> Path:
        if is_local(self.entry.url):
            return Path(self.entry.url)
        fetch = partial(download, self.storage, self.entry)
        return cached_file(f"lists/{self.version}/{self.name}", fetch)

    def entries(self, by: str) -> Iterator[str]:
        """Of a list: its lines, or its only column, or the column that is named like `by`."""
        if _TABLE.search(self.name):
            return (entry for entry, _ in self.rows(by, is_list=True))
        return filter(None, (_entry(line, by) for line in self._lines()))

    def rows(self, by: str, is_list: bool = False) -> Iterator[tuple[str, Row]]:
        """Of a table: the entry that names each row's sample, and the row's other columns."""
        names = by.rpartition(".")[2].lower(), by.lower()
        column = None
        with self._blaming_the_file():
            for row in self._read(names, is_list):
                if column not in row:
                    column = next((name for name in row if name.lower() in names), None)
                if column is None and not (is_list and len(row) == 1):
                    raise user_tables.no_column(names, [name or str(row[name]) for name in row])
                entry = _entry(row.popitem()[1] if column is None else row.pop(column), by)
                # As in a query on the sample tables. Without its shard, a key would name others.
                if entry and by == "key" and "shard" in row and str(row["shard"]).endswith(".tar"):
                    entry = f"{row.pop('shard')}:{entry}"
                if entry:
                    yield entry, row

    def _lines(self) -> Iterator[str]:
        with self._blaming_the_file():
            yield from user_tables.read_lines(self.fetch())

    def _read(self, names: tuple[str, ...], is_list: bool) -> Iterator[Row]:
        if not (match := _TABLE.search(self.name)):
            raise UsageError(f"{self} must be a .parquet, .csv, .tsv or .jsonl file.")
        if match[1].lower() == "parquet":
            return user_tables.read_parquet(self.fetch(), {*names, "shard"} if is_list else None)
        if match[1].lower() in ("csv", "tsv"):
            return user_tables.read_csv(self.fetch(), names, typed=not is_list)
        return user_tables.read_json(self.fetch())

    @contextmanager
    def _blaming_the_file(self) -> Iterator[None]:
        import pyarrow as pa

        try:
            yield
        except NotTextError as error:
            raise UsageError(f"{self} {error}. Save it as UTF-8.") from None
        except TableError as error:
            raise UsageError(f"{self} {error}.") from None
        except (OSError, RecursionError, csv.Error, pa.ArrowException) as error:
            raise UsageError(f"{self} cannot be read: {str(error).rstrip('.')}.") from None


def _entry(value: Any, by: str) -> str:
    if by != "sha256":
        return as_text(value)
    if isinstance(value, bytes) and len(value) == 32:
        return value.hex()
    return as_text(value).lower().partition(" ")[0]  # sha256sum adds the file's name.

"""The lists and tables that users name, as streams of rows. Any size fits in memory."""

from __future__ import annotations

import glob
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.errors import StorageError, UsageError
from pipeline.filters.candidate import as_text
from pipeline.output.layout import Output
from pipeline.output.records import digest
from pipeline.storage import Entry, Storage, basename, is_local, redact
from pipeline.storage.cache import cached_file, download
from pipeline.text import NotTextError, decode_lines
from pipeline.wording import some

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection, DuckDBPyRelation

DUCKDB_MEMORY = "700MB"
_TABLE = re.compile(r"\.(parquet|csv|tsv|jsonl|ndjson|json)(\.gz|\.zst)?$", re.IGNORECASE)


@contextmanager
def open_duckdb() -> Iterator[DuckDBPyConnection]:
    """It spills to TMPDIR, and downloads no extension."""
    import duckdb

    with tempfile.TemporaryDirectory(prefix="shardtok-") as folder:
        config: dict[str, Any] = {
            "memory_limit": DUCKDB_MEMORY,
            "temp_directory": folder,
            "threads": 2,
            "autoinstall_known_extensions": False,
        }
        with duckdb.connect(config=config) as connection:
            connection.execute("SET enable_progress_bar = false")
            yield connection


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
        texts = self._column(by) if _TABLE.search(self.name) else self._lines()
        return (text.lower() if by == "sha256" else text for text in texts if text)

    def _lines(self) -> Iterator[str]:
        try:
            with open(self.fetch(), "rb") as file:
                yield from (line.strip() for line in decode_lines(file))
        except NotTextError as error:
            raise UsageError(f"{self} {error}. Save it as UTF-8.") from None

    def _column(self, by: str) -> Iterator[str]:
        with self.table(as_text=True) as table:
            name = table.columns[0] if len(table.columns) == 1 else self.key_column(table, by)
            is_csv = self._format in ("csv", "tsv")
            if is_csv and len(table.columns) == 1 and name.lower() != _last_part(by):
                yield name  # The file may have no header, and a takedown must not lose an entry.
            yield from (as_text(value) for (value,) in rows_of(table.select(quoted(name))))

    def key_column(self, table: DuckDBPyRelation, by: str) -> str:
        wanted = _last_part(by), by.lower()
        if name := next((name for name in table.columns if name.lower() in wanted), None):
            return name
        raise UsageError(
            f"{self} has no column {wanted[0]}, but {some(table.columns, 12)}. "
            "Name the field with --by, so that its last part is the column's name."
        )

    @contextmanager
    def table(
        self, as_text: bool = False, text_columns: Sequence[str] = ()
    ) -> Iterator[DuckDBPyRelation]:
        """A CSV column that looks like numbers is read as numbers, unless it is wanted as text."""
        import duckdb

        path = glob.escape(str(self.fetch()))
        try:
            with open_duckdb() as connection:
                if self._format == "parquet":
                    yield connection.read_parquet(path)
                elif self._format in ("csv", "tsv"):
                    read = partial(connection.read_csv, path, header=True, comment="")
                    table = read(all_varchar=True)
                    if not as_text:
                        types = {n: "VARCHAR" for n in table.columns if n.lower() in text_columns}
                        kinds = ["BOOLEAN", "BIGINT", "DOUBLE", "VARCHAR"]
                        table = read(dtype=types, auto_type_candidates=kinds, sample_size=-1)
                    yield table
                else:
                    yield connection.read_json(path, sample_size=-1)
        except duckdb.Error as error:
            cause = " ".join(str(error).split("\n")[:3])[:300]
            raise UsageError(f"{self} cannot be read as {self._format}: {cause}") from None

    @property
    def _format(self) -> str:
        if not (match := _TABLE.search(self.name)):
            raise UsageError(f"{self} must be a .parquet, .csv, .tsv or .jsonl file.")
        return match[1].lower()


def rows_of(table: DuckDBPyRelation) -> Iterator[tuple[Any, ...]]:
    for batch in table.to_arrow_reader(10_000):
        yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)


def quoted(column: str) -> str:
    return '"' + column.replace('"', '""') + '"'


def _last_part(by: str) -> str:
    return by.rpartition(".")[2].lower()

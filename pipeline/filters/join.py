"""`--join`: new captions and values for samples, from a table that is indexed once in SQLite."""

from __future__ import annotations

import hashlib
import json
import math
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.errors import SampleError, UsageError
from pipeline.filters.candidate import Candidate
from pipeline.filters.user_files import UserFile
from pipeline.output.attachments import Attachment
from pipeline.output.layout import Output
from pipeline.output.records import digest
from pipeline.shards.fields import decode_field
from pipeline.storage.cache import cached_file

_reading = threading.Lock()


@dataclass(frozen=True)
class Join:
    """Picklable. Each process opens the index when it first needs it."""

    file: UserFile
    by: str
    attachment: Attachment
    size: int

    @classmethod
    def open(cls, file: UserFile, by: str, output: Output) -> Join:
        name = f"lists/{digest([file.version, by])}.sqlite"
        path = cached_file(name, partial(_write_index, file, by))
        with closing(_connect(path)) as index:
            checksum, size = index.execute("SELECT checksum, size FROM facts").fetchone()
        return cls(file, by, Attachment.of(path, checksum, output), size)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "index"}

    @cached_property
    def index(self) -> sqlite3.Connection:
        return _connect(self.attachment.fetch())

    @property
    def places(self) -> int:
        return self.size

    def apply(self, sample: Candidate) -> bool:
        """Changes the sample's fields if the table has a row for it, and says whether it had."""
        for name in sample.names(self.by):
            with _reading:
                query = "SELECT number, content FROM rows WHERE name = ?"
                row = self.index.execute(query, [_key(name)]).fetchone()
            if row:
                sample.matched["join"] = [row[0]]
                sample.fields = _joined(sample.fields, json.loads(row[1]))
                return True
        return False

    def unmatched(self, is_matched: np.ndarray) -> Iterator[str]:
        for number, name in self.index.execute("SELECT number, name FROM rows ORDER BY number"):
            if not is_matched[number]:
                yield name.decode()


def _joined(fields: dict[str, bytes], values: dict[str, Any]) -> dict[str, bytes]:
    fields, names = dict(fields), {name.lower(): name for name in fields}
    if (caption := values.pop("txt", None)) is not None:
        fields[names.get("txt", "txt")] = caption.encode()
    if values:
        name = names.get("json", "json")
        if not isinstance(old := decode_field(name, fields.get(name, b"{}")), dict):
            raise SampleError(
                "bad_json", "its json is not an object, so nothing can be added", name
            )
        fields[name] = json.dumps(old | values).encode()
    return fields


def _write_index(file: UserFile, by: str, path: Path) -> None:
    checksum = hashlib.sha256()

    def numbered() -> Iterator[tuple[int, bytes, str]]:
        for number, (name, content) in enumerate(_read_rows(file, by)):
            checksum.update(f"{name}\0{content}\0".encode())
            yield number, _key(name), content

    with closing(sqlite3.connect(path)) as index:
        index.execute("PRAGMA journal_mode = OFF")
        index.execute("CREATE TABLE rows (number INTEGER PRIMARY KEY, name BLOB, content TEXT)")
        size = index.executemany("INSERT INTO rows VALUES (?, ?, ?)", numbered()).rowcount
        index.execute("CREATE INDEX names ON rows (name)")
        twice = "SELECT name FROM rows GROUP BY name HAVING count(*) > 1 LIMIT 1"
        if found := index.execute(twice).fetchone():
            raise UsageError(
                f"{file} has several rows for {found[0].decode()!r}. Keep one of them."
            )
        if size < 1:
            raise UsageError(f"{file} has no rows.")
        index.execute(
            "CREATE TABLE facts AS SELECT ? checksum, ? size", [checksum.hexdigest(), size]
        )
        index.commit()


def _read_rows(file: UserFile, by: str) -> Iterator[tuple[str, str]]:
    """Each row's name, and its other columns as a JSON object."""
    from pipeline.shards.parquet.values import json_bytes

    has_values = has_rows = False
    for name, row in file.rows(by):
        has_rows, has_values = True, has_values or bool(row)
        try:
            for column in list(row):
                if column.lower() == "txt":
                    row["txt"] = _caption(row.pop(column))
            content = json_bytes(row).decode()
        except UnicodeError:
            raise UsageError(f"{file} has text that is not Unicode, for {name!r}.") from None
        yield name, content
    if has_rows and not has_values:
        raise UsageError(f"{file} has only one column. Add txt or other columns.")


def _caption(value: Any) -> str | None:
    """Several captions get a line each, as those of a Parquet input do."""
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return "\n".join(filter(None, map(_caption, value))) or None
    if isinstance(value, bytes):
        return value.decode()
    is_nan = isinstance(value, float) and math.isnan(value)
    return None if value is None or is_nan else str(value)


def _key(name: str) -> bytes:
    return name.encode(errors="surrogatepass")


def _connect(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True, check_same_thread=False)

"""A Parquet file's rows as samples, with the fields that a tar of them would have."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

import pyarrow as pa

from pipeline.errors import SampleError
from pipeline.images.containers import SIGNATURES
from pipeline.shards.parquet.columns import assign_roles, is_list, is_text
from pipeline.shards.parquet.file import ParquetFile
from pipeline.shards.parquet.values import cells_of, json_bytes
from pipeline.shards.sample import (
    MAX_FIELDS,
    MAX_KEY_BYTES,
    SAMPLE_LIMIT_IN_MEMBERS,
    InputFile,
    ReadOptions,
    Sample,
    name_bytes,
)
from pipeline.storage import redact

# A dot would end the key, and a slash at either end would make it a path or a folder.
_NOT_IN_A_KEY = re.compile(r"[.\0]|^/|/\Z")
_NOT_IN_A_FIELD = re.compile(r"[/\0]")


def read_samples(file: InputFile, options: ReadOptions) -> Iterator[Sample]:
    parquet = ParquetFile(file, options.max_member_bytes)
    if any(parquet.group_rows):  # A whole file without rows is an empty partition, and no fault.
        rows = Rows(parquet, options)
        for group in range(len(parquet.group_rows)):
            yield from rows.of_group(group)


class Rows:
    def __init__(self, file: ParquetFile, options: ReadOptions) -> None:
        self.file = file
        for group, count in enumerate(self.file.group_rows):
            if count:  # A refusal should come before any image is encoded.
                self.file.span(group)
        self._roles, self._options = assign_roles(self.file, options), options
        self._first_rows = [0, *accumulate(self.file.group_rows)]
        self._keys: set[str] = set()
        kinds = {name: self.file.schema.field(name).type for name in self._roles.others}
        self._text_lists = [
            n for n, kind in kinds.items() if is_list(kind) and is_text(kind.value_type)
        ]

    def of_group(self, group: int) -> Iterator[Sample]:
        names, number = self._roles.names, self._first_rows[group]
        for batch in self.file.batches(group, names):
            columns = [self._cells(batch.column(name), name) for name in names]
            for cells in zip(*columns, strict=True):
                yield self._sample(number, dict(zip(names, cells, strict=True)))
                number += 1

    def _cells(self, array: pa.Array, name: str) -> list[Any]:
        roles = self._roles
        if (
            name in roles.captions
            and name not in (*roles.others, roles.key)
            and is_text(array.type)
        ):
            array = array.cast(pa.large_binary())  # As in a tar, a caption's bytes are only copied.
        return cells_of(array, name)

    def _sample(self, number: int, row: Mapping[str, Any]) -> Sample:
        key = f"{number:09d}"
        try:
            if self._roles.key:
                key = _key_of(row[self._roles.key], self._roles.key)
                if key in self._keys:
                    raise SampleError("duplicate_key", "an earlier row of the file has this key")
                self._keys.add(key)
            return self._fields_of(key, row)
        except SampleError as error:
            return Sample(key, {}, SampleError(error.reason, error.detail, error.field))

    def _fields_of(self, key: str, row: Mapping[str, Any]) -> Sample:
        if error := next((cell for cell in row.values() if isinstance(cell, SampleError)), None):
            raise error
        found: dict[str, bytes | SampleError] = {}
        columns: dict[str, str] = {}
        values = {name: row[name] for name in self._roles.others}
        for column in self._roles.images:
            places = []
            for prefix, cell in self._places(column, row[column]):
                field, data = _image(prefix, cell)
                places.append(None if data is None else field)
                if field in found and data is not None:
                    raise SampleError("duplicate_key", f"two columns give the field {field}", field)
                if data is not None:
                    found[field], columns[field] = data, column
            if isinstance(row[column], list) and self._is_document(places, row):
                values[column] = places
        if lines := [line for name in self._roles.captions for line in _lines(row[name])]:
            found["txt"] = b"\n".join(lines)
        if values:
            found["json"] = json_bytes(values)
        return self._within_limits(key, found, columns)

    def _places(self, column: str, cell: Any) -> list[tuple[str, Any]]:
        """Each image of a cell, after the prefix of its fields."""
        prefix = _NOT_IN_A_FIELD.sub("_", column) + "." if len(self._roles.images) > 1 else ""
        if not isinstance(cell, list):
            return [(prefix, cell)]
        if len(cell) > MAX_FIELDS:
            raise SampleError("too_large", f"the list has over {MAX_FIELDS:,} images", column)
        return [(f"{prefix}{place}.", each) for place, each in enumerate(cell)]

    def _is_document(self, places: list[str | None], row: Mapping[str, Any]) -> bool:
        """As in OBELICS, a list of texts is null just where the images are."""
        gaps = [place is None for place in places]
        lists = (row[name] or [] for name in self._text_lists)
        return bool(gaps) and any([text is not None for text in texts] == gaps for texts in lists)

    def _within_limits(
        self, key: str, found: Mapping[str, bytes | SampleError], columns: Mapping[str, str]
    ) -> Sample:
        limit = self._options.max_member_bytes
        fields, unread = {}, {}
        for field, data in found.items():
            if isinstance(data, SampleError):
                unread[field] = data
            elif len(data) > limit:
                detail = f"the cell has {len(data):,} bytes; see --max-member-mb"
                unread[field] = SampleError("too_large", detail, field)
            else:
                fields[field] = data
        if sum(map(len, fields.values())) > SAMPLE_LIMIT_IN_MEMBERS * limit:
            detail = f"the sample is over {SAMPLE_LIMIT_IN_MEMBERS} × --max-member-mb"
            raise SampleError("too_large", detail)
        return Sample(key, fields, next(iter(unread.values()), None), unread, columns)


def _key_of(cell: str | int | SampleError | None, column: str) -> str:
    if isinstance(cell, SampleError):
        raise cell
    if cell is None or cell == "":
        raise SampleError("no_key", f"the row has no value in the column {column}", column)
    if name_bytes(key := str(cell)) > MAX_KEY_BYTES:
        raise SampleError("too_large", f"the key is over {MAX_KEY_BYTES:,} bytes", column)
    return _NOT_IN_A_KEY.sub("_", key)


def _image(prefix: str, cell: Any) -> tuple[str, bytes | SampleError | None]:
    """The field is named for the format of its bytes, as the file would be in a tar."""
    data, path = (cell["bytes"], cell.get("path")) if isinstance(cell, dict) else (cell, None)
    match = SIGNATURES.match(data or b"")
    field = prefix + (str(match.lastgroup).lower().replace("jpeg", "jpg") if match else "jpg")
    if not data and path:
        detail = (
            f"the cell has only the path or URL {redact(str(path))[:200]}, and not the image's "
            "bytes; write the file again with the images embedded"
        )
        return field, SampleError("path_only", detail, field)
    return field, data


def _lines(cell: Any) -> list[bytes]:
    texts = cell if isinstance(cell, list) else [cell]
    return [text.encode() if isinstance(text, str) else text for text in texts if text is not None]

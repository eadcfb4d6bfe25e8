"""Arrow's cells as Python's values, and those as JSON."""

from __future__ import annotations

import base64
import datetime
import decimal
import json
import uuid
from contextlib import suppress
from typing import Any

import pyarrow as pa

from pipeline.errors import SampleError
from pipeline.shards.fields import read_json
from pipeline.shards.parquet.columns import is_list

_JSON_TYPE = "arrow.json"
_UNCONVERTIBLE = ValueError, OverflowError, KeyError, pa.ArrowNotImplementedError


def cells_of(array: pa.Array, column: str) -> list[Any]:
    """A cell that cannot be converted is a SampleError, and costs only its own row."""
    try:
        cells = list(array.to_pylist())
    except _UNCONVERTIBLE:
        cells = [_cell(cell, column) for cell in array]
    if _JSON_TYPE in str(array.type):
        return [_with_json_parsed(cell, array.type) for cell in cells]
    return cells


def json_bytes(values: dict[str, Any]) -> bytes:
    """NaN and the infinities stay numbers, spelled as Python and DuckDB read them."""
    text = json.dumps(values, ensure_ascii=False, default=_as_json)
    return text.encode(errors="backslashreplace")  # Half a surrogate pair keeps its JSON escape.


def _with_json_parsed(value: Any, kind: pa.DataType) -> Any:
    """`datasets` stores a field of mixed types, such as a message's content, as JSON text."""
    if isinstance(value, str) and getattr(kind, "extension_name", None) == _JSON_TYPE:
        with suppress(ValueError):
            return read_json(value.encode())
    if isinstance(value, list) and is_list(kind):
        return [_with_json_parsed(each, kind.value_type) for each in value]
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {each.name: _with_json_parsed(value[each.name], each.type) for each in kind}
    return value


def _cell(cell: pa.Scalar, column: str) -> Any:
    try:
        return cell.as_py()
    except UnicodeDecodeError:
        detail = f"the column {column} is not valid UTF-8; fix it, or leave it out with --drop"
        return SampleError("not_text", detail, column)
    except _UNCONVERTIBLE as error:
        with suppress(*_UNCONVERTIBLE):  # Arrow can write a date that lies outside Python's years.
            return cell.cast(pa.string()).as_py()
        detail = f"the column {column} cannot be read ({error}); leave it out with --drop"
        return SampleError("unreadable_member", detail, column)


def _as_json(value: Any) -> Any:
    match value:
        case bytes():
            return base64.b64encode(value).decode()
        case datetime.date() | datetime.time():
            return value.isoformat()
        case datetime.timedelta():
            return value.total_seconds()
        case decimal.Decimal():
            return format(value, "f")
        case uuid.UUID():
            return str(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)

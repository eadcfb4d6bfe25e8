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

_UNCONVERTIBLE = ValueError, OverflowError, KeyError, pa.ArrowNotImplementedError


def cells_of(array: pa.Array, column: str) -> list[Any]:
    """A cell that cannot be converted is a SampleError, and costs only its own row."""
    try:
        return list(array.to_pylist())
    except _UNCONVERTIBLE:
        return [_cell(cell, column) for cell in array]


def json_bytes(values: dict[str, Any]) -> bytes:
    """NaN and the infinities stay numbers, spelled as Python and DuckDB read them."""
    return json.dumps(values, ensure_ascii=False, default=_as_json).encode()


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

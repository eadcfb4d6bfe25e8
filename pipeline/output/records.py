"""Records as JSON. Readers ignore keys that they do not know, so later releases can add some."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, TypeVar

T = TypeVar("T")


def to_json(value: Any, indent: int | None = None) -> bytes:
    # ASCII, because a key from a tar need not be valid Unicode.
    return json.dumps(value, indent=indent, default=as_mapping).encode() + b"\n"


def as_mapping(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in fields(record)}


def from_mapping(kind: type[T], values: Mapping[str, Any]) -> T:
    known = kind.__dataclass_fields__  # type: ignore[attr-defined]
    return kind(**{key: value for key, value in values.items() if key in known})


def digest(value: Any) -> str:
    text = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:16]

"""Records as JSON. Readers ignore keys that they do not know, so later releases can add some."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from functools import cache
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

T = TypeVar("T")

MALFORMED = (ValueError, TypeError, KeyError, AttributeError, RecursionError)
"""What reading a record raises if it is not JSON, or is JSON of another shape."""

Check = Callable[[Any], bool]


def to_json(value: Any, indent: int | None = None) -> bytes:
    # ASCII, because a key from a tar need not be valid Unicode.
    return json.dumps(value, indent=indent, default=as_mapping).encode() + b"\n"


def as_mapping(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in fields(record)}


def from_mapping(kind: type[T], values: Mapping[str, Any]) -> T:
    """TypeError if a value is absent, or is not of the type that its field declares."""
    checks = _checks(kind)  # type: ignore[arg-type]
    known = {key: value for key, value in values.items() if key in checks}
    for key, value in known.items():
        if not checks[key](value):
            raise TypeError(f"{key} has the wrong type")
    return kind(**known)


def digest(value: Any) -> str:
    text = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@cache
def _checks(kind: type) -> dict[str, Check]:
    return {name: _check(hint) for name, hint in get_type_hints(kind).items()}


def _check(hint: Any) -> Check:
    origin, inner = get_origin(hint), [_check(each) for each in get_args(hint)]
    if origin is UnionType:
        return lambda value: any(check(value) for check in inner)
    if origin in (Mapping, dict):
        return lambda value: isinstance(value, Mapping) and all(map(inner[1], value.values()))
    if origin in (Sequence, list):
        return lambda value: isinstance(value, list | tuple) and all(map(inner[0], value))
    types = {float: (int, float), int: int, str: str, bool: bool, type(None): type(None)}
    allowed: Any = types.get(hint, object)
    return lambda value: isinstance(value, allowed)

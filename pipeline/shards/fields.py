"""A sample's fields as values, by WebDataset's conventions. Nothing is ever unpickled."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np
from numpy.lib import format as npy

from pipeline.errors import SampleError
from pipeline.text import NotTextError, decode_text

CAPTION_PATHS = ("txt", "text", "caption", "json.caption")
MAX_JSON_DEPTH = 100
"""A DataLoader's worker cannot pickle a value of a few hundred levels, and the loader hangs."""
_HALF_A_PAIR = re.compile(r"[\ud800-\udfff]")


def npy_bytes(array: np.ndarray) -> bytes:
    """The array as a .npy file, in row order whatever its layout in memory."""
    file = io.BytesIO()
    np.save(file, np.asarray(array, order="C"), allow_pickle=False)
    return file.getvalue()


@lru_cache(maxsize=4096)
def _npy_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    return npy.read_array_header_1_0(io.BytesIO(header))


def read_npy(data: bytes) -> np.ndarray:
    """A read-only view. Parsing a header costs more than the rest, and few headers differ."""
    if not data.startswith(b"\x93NUMPY\x01\x00"):
        return npy.read_array(io.BytesIO(data), allow_pickle=False)
    end = 10 + int.from_bytes(data[8:10], "little")
    shape, fortran, dtype = _npy_header(data[8:end])
    # frombuffer refuses arrays of objects, which are the ones that hold pickles.
    flat = np.frombuffer(data, dtype, count=prod(shape), offset=end)
    return flat.reshape(shape, order="F" if fortran else "C")


def read_text(data: bytes, field: str = "txt") -> str:
    """No byte is replaced or dropped. What is not Unicode raises SampleError (`not_text`)."""
    try:
        return decode_text(data)
    except NotTextError as error:
        raise SampleError("not_text", f"{field} {error}; save it as UTF-8", field) from None


def as_text(value: str | bytes, field: str) -> str:
    """A value that `look_up` gave, as text that every tokenizer takes; or SampleError."""
    if isinstance(value, bytes):
        return read_text(value, field)
    if _HALF_A_PAIR.search(value):
        detail = f"{field} has half of a surrogate pair, which is no character; remove it"
        raise SampleError("not_text", detail, field)
    return value


def read_json(data: bytes) -> Any:
    """ValueError if it is malformed, or nested more deeply than `MAX_JSON_DEPTH`."""
    too_deep = ValueError(f"it is nested more than {MAX_JSON_DEPTH} levels deep")
    text = decode_text(data)
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep from None
    if text.count("[") + text.count("{") > MAX_JSON_DEPTH and _depth(value) > MAX_JSON_DEPTH:
        raise too_deep
    return value


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [each for each in level if isinstance(each, dict | list)]:
        depth += 1
        level = [x for each in level for x in (each.values() if isinstance(each, dict) else each)]
    return depth


_DECODERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(("txt", "text", "transcript", "caption"), read_text),
    **dict.fromkeys(("cls", "cls2", "class", "count", "index", "inx", "id"), int),
    **dict.fromkeys(("json", "jsn"), read_json),
    "npy": read_npy,
}


def decode_field(name: str, data: bytes) -> Any:
    """By the last extension. What is unknown or malformed stays bytes, so no sample is lost."""
    decode = _DECODERS.get(name.rpartition(".")[2].lower())
    if decode is None:
        return data
    try:
        return decode(data)
    except Exception:  # the parsers raise many types on bad input, TokenError among them
        return data


def look_up(fields: Mapping[str, bytes], path: str) -> Any:
    """A field (`txt`) or a value inside a JSON one (`json.captions.0`); None if there is none."""
    steps = path.split(".")
    for length in range(len(steps), 0, -1):
        if (name := _find_field(fields, ".".join(steps[:length]))) is not None:
            value = decode_field(name, fields[name])
            for step in steps[length:]:
                value = _step_into(value, step)
            return value
    return None


def _find_field(fields: Mapping[str, bytes], name: str) -> str | None:
    """In any case, as WebDataset's reader compares names."""
    if name in fields:
        return name
    return next((each for each in fields if each.lower() == name.lower()), None)


def _step_into(value: Any, step: str) -> Any:
    if isinstance(value, dict):
        return value.get(step)
    if isinstance(value, list) and step.isdecimal() and int(step) < len(value):
        return value[int(step)]
    return None


def find_captions(
    fields: Mapping[str, bytes], paths: Sequence[str], split_lines: bool = False
) -> list[str]:
    """The texts at the first of `paths` that has any. Blanks and what is not text do not count."""
    for path in paths:
        value = look_up(fields, path)
        if isinstance(value, str):
            value = value.split("\n") if split_lines and _find_field(fields, path) else [value]
        texts = [each for each in value if isinstance(each, str)] if isinstance(value, list) else []
        if captions := [text for text in texts if text.strip() and not _HALF_A_PAIR.search(text)]:
            return captions
    return []


def find_caption(fields: Mapping[str, bytes]) -> str | None:
    """The caption that CLIP scores: the first of `CAPTION_PATHS` that exists.

    Raises SampleError (`not_text`) if that one is not Unicode.
    """
    for path in CAPTION_PATHS:
        if (value := look_up(fields, path)) is not None:
            return as_text(value, path).strip() or None if isinstance(value, str | bytes) else None
    return None

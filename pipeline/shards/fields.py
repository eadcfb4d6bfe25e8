"""A sample's fields as values, by WebDataset's conventions. Nothing is ever unpickled."""

from __future__ import annotations

import io
import json
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np
from numpy.lib import format as npy

from pipeline.text import NotTextError, decode_text

CAPTION_PATHS = ("txt", "text", "caption", "json.caption")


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


def read_text(data: bytes) -> str:
    """Bytes that are not valid Unicode become U+FFFD."""
    try:
        return decode_text(data)
    except NotTextError:
        return data.decode("utf-8-sig", "replace")


_DECODERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(("txt", "text", "transcript", "caption"), read_text),
    **dict.fromkeys(("cls", "cls2", "class", "count", "index", "inx", "id"), int),
    **dict.fromkeys(("json", "jsn"), json.loads),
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
        name = ".".join(steps[:length])
        if name in fields:
            value = decode_field(name, fields[name])
            for step in steps[length:]:
                value = _step_into(value, step)
            return value
    return None


def _step_into(value: Any, step: str) -> Any:
    if isinstance(value, dict):
        return value.get(step)
    if isinstance(value, list) and step.isdecimal() and int(step) < len(value):
        return value[int(step)]
    return None


def find_captions(
    fields: Mapping[str, bytes], paths: Sequence[str], split_lines: bool = False
) -> list[str]:
    """The texts that are not blank at the first of `paths` that has any."""
    for path in paths:
        value = look_up(fields, path)
        if isinstance(value, str):
            value = value.split("\n") if split_lines and path in fields else [value]
        texts = value if isinstance(value, list) else []
        if captions := [text for text in texts if isinstance(text, str) and text.strip()]:
            return captions
    return []


def find_caption(fields: Mapping[str, bytes]) -> str | None:
    """The caption that CLIP scores: the first of `CAPTION_PATHS` that exists, in any case."""
    lowered = {name.lower(): data for name, data in fields.items()}
    values = (look_up(lowered, path) for path in CAPTION_PATHS)
    caption = next((value for value in values if value is not None), None)
    if not isinstance(caption, str):
        return None
    # The round trip replaces half a surrogate pair, which JSON allows.
    return caption.encode(errors="replace").decode().strip() or None

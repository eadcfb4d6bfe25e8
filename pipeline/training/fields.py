"""Turns a sample's fields into values. Nothing is ever unpickled."""

from __future__ import annotations

import io
import json
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np
from numpy.lib import format as npy

from pipeline.errors import UsageError
from pipeline.images.views import parse_views

GRID = "tokens"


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


_DECODERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(("txt", "text", "transcript", "caption"), lambda b: b.decode(errors="replace")),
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


def grid_names(fields: Mapping[str, bytes]) -> list[str]:
    """`tokens`, `left.tokens` and so on. A copied `text.tokens.npy` has no geometry beside it."""
    stems = (name[:-4] for name in fields if f".{name}".endswith(f".{GRID}.npy"))
    return [stem for stem in stems if f"{stem}.json" in fields]


def find_view(views: Sequence[str], wanted: str | None, output: str) -> str | None:
    """The name of the view that is wanted, or of the only one; None if there are several."""
    parsed = parse_views(views)
    if wanted is None:
        return parsed[0].name if len(parsed) == 1 else None
    for view in parsed:
        if wanted in (view.name, str(view), str(view).rpartition("=")[2]):
            return view.name
    raise UsageError(f"{output} has no view {wanted!r}. Choose one of: {', '.join(views)}.")


def pick_view(fields: dict[str, bytes], view: str | None) -> dict[str, bytes]:
    """The sample as if `view` were the only one and had no name."""
    if not view:
        return fields
    picked, suffix = dict(fields), f"{view}.{GRID}"
    grids = {
        (grid, kind): picked.pop(f"{grid}.{kind}")
        for grid in grid_names(fields)
        for kind in ("npy", "json")
    }
    for (grid, kind), data in grids.items():
        if f".{grid}".endswith(f".{suffix}"):
            picked[f"{grid.removesuffix(suffix)}{GRID}.{kind}"] = data
    return picked

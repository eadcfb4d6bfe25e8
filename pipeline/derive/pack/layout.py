"""A layout, such as `{txt}{image}`, says which parts of a sample go into a sequence."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from string import Formatter

import numpy as np

from pipeline.derive.pack.vocabulary import Vocabulary
from pipeline.errors import SampleError, UsageError
from pipeline.output.codec import GRID, grid_name, grid_names, read_array
from pipeline.shards.fields import look_up
from pipeline.text import NotTextError, decode_text

MAX_PARTS = 255  # a position's part is stored in a byte, and 0 is padding


@dataclass(frozen=True)
class Part:
    text: str
    literal: bool  # the layout's own text; otherwise a name that stood in braces


def parse_layout(layout: str) -> tuple[Part, ...]:
    advice = "Put field names in braces, as in '{txt}{image}'; '{{' and '}}' are plain braces."
    try:
        pieces = list(Formatter().parse(layout))
    except ValueError as error:
        raise UsageError(f"--layout {layout!r} cannot be read: {error}. {advice}") from None
    parts: list[Part] = []
    for literal, name, spec, conversion in pieces:
        if literal and parts and parts[-1].literal:
            literal = parts.pop().text + literal
        if literal:
            parts.append(Part(literal, literal=True))
        if name == "" or spec or conversion:
            raise UsageError(f"--layout {layout!r} has braces that hold no plain name. {advice}")
        if name:
            parts.append(Part(name, literal=False))
    if all(part.literal for part in parts):
        raise UsageError(f"--layout {layout!r} names no field. {advice}")
    if len(parts) > MAX_PARTS:
        raise UsageError(f"--layout has {len(parts)} parts. Use at most {MAX_PARTS}.")
    return tuple(parts)


def lay_out(
    fields: Mapping[str, bytes], parts: tuple[Part, ...], vocabulary: Vocabulary
) -> list[np.ndarray]:
    """The ids of each part of one sample."""
    return [
        vocabulary.markup(part.text) if part.literal else _fill(fields, part.text, vocabulary)
        for part in parts
    ]


def _fill(fields: Mapping[str, bytes], name: str, vocabulary: Vocabulary) -> np.ndarray:
    if grid := _find_grid(fields, name):
        return vocabulary.image(read_array(fields, grid))
    value = look_up(fields, name)
    if value is None:
        detail = f"the layout needs {{{name}}}, but the sample has {', '.join(_names(fields))}"
        raise SampleError("missing_field", detail, name)
    if isinstance(value, bytes):
        try:
            value = decode_text(value, "utf-8")
        except NotTextError:
            raise SampleError("not_text", f"{{{name}}} is binary", name) from None
    if not isinstance(value, str | int | float):
        raise SampleError("not_text", f"{{{name}}} holds a {type(value).__name__}, not text", name)
    return vocabulary.text(str(value))


def _find_grid(fields: Mapping[str, bytes], name: str) -> str | None:
    grids = grid_names(fields)
    if (named := grid_name(f"{name}.")) in grids:
        return named
    if name == "image" and GRID in grids:
        return GRID
    return grids[0] if name == "image" and len(grids) == 1 else None


def _names(fields: Mapping[str, bytes]) -> list[str]:
    """The sample's fields as a layout would spell them."""
    grids = grid_names(fields)
    images = [grid.removesuffix(GRID).removesuffix(".") or "image" for grid in grids]
    others = [name for name in fields if name.rpartition(".")[0] not in grids]
    return [f"{{{name}}}" for name in images + others]

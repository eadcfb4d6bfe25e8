"""A layout, such as `{txt}{image}`, says which parts of a sample go into a sequence."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from string import Formatter
from typing import Any

from pipeline.derive.pack.sequences import IdRun
from pipeline.derive.pack.vocabulary import Vocabulary
from pipeline.errors import SampleError, UsageError
from pipeline.output.codec import GRID, grid_name, grid_names, read_array
from pipeline.shards.fields import as_text, look_up, read_json
from pipeline.wording import some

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


@dataclass(frozen=True)
class Layout:
    parts: tuple[Part, ...]
    vocabulary: Vocabulary
    length: int

    def spans(self, fields: Mapping[str, bytes]) -> list[IdRun]:
        return [self._span(fields, part, number) for number, part in enumerate(self.parts, 1)]

    def _span(self, fields: Mapping[str, bytes], part: Part, number: int) -> IdRun:
        if part.literal:
            return IdRun(self.vocabulary.markup(part.text), number)
        if grid := _find_grid(fields, part.text):
            return IdRun(self.vocabulary.image(read_array(fields, grid)), number, grid=grid)
        text = _text(fields, part.text)
        self.vocabulary.refuse_long_text(text, self.length)
        return IdRun(self.vocabulary.text(text), number)


def _text(fields: Mapping[str, bytes], name: str) -> str:
    value = find_value(fields, name)
    if isinstance(value, str | bytes):
        return as_text(value, name)
    if not isinstance(value, int | float):
        raise SampleError("not_text", f"{{{name}}} holds a {type(value).__name__}, not text", name)
    return str(value)


def find_value(fields: Mapping[str, bytes], path: str) -> Any:
    """As `look_up`, but what is absent raises SampleError, which says why."""
    if (value := look_up(fields, path)) is not None:
        return value
    for name, data in fields.items():
        if name.lower().endswith("json") and path.lower().startswith(f"{name.lower()}."):
            try:
                content = read_json(data)
            except ValueError as error:
                raise SampleError("bad_json", f"{name} cannot be read: {error}", name) from None
            if isinstance(content, dict) and content:
                keys = some([key[:40] for key in content], 12)
                detail = f"{{{path}}} is absent or null, and {name} has the keys {keys}"
                raise SampleError("missing_field", detail, path)
    detail = f"packing needs {{{path}}}, but the sample has {some(_names(fields), 12)}"
    raise SampleError("missing_field", detail, path)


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
    # A Parquet file's columns are keys of `json`, and users know them by their bare names.
    with suppress(ValueError):
        if isinstance(content := read_json(fields.get("json", b"")), dict):
            others += [f"json.{key[:40]}" for key in content]
    return [f"{{{name}}}" for name in images + others]

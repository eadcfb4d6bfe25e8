"""Which column of a caption file names the image, and which holds the caption."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pipeline.images.decode import is_image_field

# Within each, a later pattern counts only where the earlier ones match nothing.
IMAGE_HEADINGS = (
    r"(image|img|photo|picture)?(file|path|filename|filepath)|(image|img|photo|picture)(name)?",
    r"name|(image|img|photo)id",
    r"id|key",
)
CAPTION_HEADINGS = (
    r"(image|img)?(caption|text|txt|title|comment|description|sentence|prompt|alt|alttext)s?\d*",
)
FLICKR8K_NUMBER = re.compile(r"(?<=\w)#\d+$")


class CaptionError(Exception):
    """A fault in a caption file. The text continues a sentence that starts with the file's name."""


class NoCaptionsError(CaptionError):
    """The file has nothing that looks like captions."""


@dataclass(frozen=True)
class CaptionOptions:
    image_column: str | None = None
    caption_column: str | None = None
    encoding: str | None = None
    caption_per_line: bool = False


@dataclass(frozen=True)
class Columns:
    image: int
    captions: tuple[int, ...]  # several for caption_1, caption_2 and so on


def fold_heading(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.casefold())


def image_name(cell: str) -> str:
    """The name without Flickr8k's caption number."""
    name = cell.strip()
    return FLICKR8K_NUMBER.sub("", name) if "." in name and "#" in name else name


def names_an_image(cell: str) -> bool:
    return "." in cell and is_image_field(image_name(cell))


def count_known(headings: Sequence[str], options: CaptionOptions) -> int:
    """How many of the two columns these headings have: 0, 1 or 2."""
    images = _matching(headings, options.image_column, IMAGE_HEADINGS)
    captions = _matching(headings, options.caption_column, CAPTION_HEADINGS)
    return bool(images) + bool(captions)


def choose_columns(headings: Sequence[str], options: CaptionOptions) -> Columns:
    images = _matching(headings, options.image_column, IMAGE_HEADINGS)
    captions = _matching(headings, options.caption_column, CAPTION_HEADINGS)
    images = images or _numbered(options.image_column, len(headings))
    captions = captions or _numbered(options.caption_column, len(headings))
    if not captions and not options.caption_column:
        raise NoCaptionsError(_unclear("caption", headings, [], None))
    if not options.image_column:
        images = [index for index in images if index not in captions]
    if len(images) != 1:
        raise CaptionError(_unclear("image", headings, images, options.image_column))
    folded = [fold_heading(headings[index]) for index in captions]
    is_series = len({name.rstrip("0123456789") for name in folded}) == 1
    if not is_series or len(set(folded)) < len(folded):
        raise CaptionError(_unclear("caption", headings, captions, options.caption_column))
    return Columns(images[0], tuple(captions))


def _matching(headings: Sequence[str], asked: str | None, patterns: Iterable[str]) -> list[int]:
    if asked is not None:
        if headings.count(asked) == 1 and not asked.isdecimal():
            return [headings.index(asked)]
        patterns = [] if asked.isdecimal() else [re.escape(fold_heading(asked))]
    folded = [fold_heading(heading) for heading in headings]
    for pattern in patterns:
        if found := [index for index, name in enumerate(folded) if re.fullmatch(pattern, name)]:
            return found
    return []


def _numbered(asked: str | None, width: int) -> list[int]:
    return [int(asked) - 1] if asked and asked.isdecimal() and 1 <= int(asked) <= width else []


def _unclear(role: str, headings: Sequence[str], found: list[int], asked: str | None) -> str:
    def listed(names: Iterable[str]) -> str:
        return ", ".join(repr(name[:40]) for name in names)

    advice = f"Give its name or its number with --{role}-column"
    if found:
        candidates = listed(headings[index] for index in found)
        return f"has several columns that may hold the {role}: {candidates}. {advice}"
    wanted = f"column {asked!r}" if asked else f"column that is known to hold the {role}"
    return f"has no {wanted}; its columns are {listed(headings)}. {advice}"

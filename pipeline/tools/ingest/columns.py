"""What all formats of caption files share: their columns, their limits and their errors."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pipeline.images.decode import is_image_field
from pipeline.shards.headings import CAPTION_HEADINGS, is_series, matching
from pipeline.tools.ingest.options import IngestOptions
from pipeline.wording import size, some

MAX_TEXT_BYTES = 16_000_000
"""Of one caption, one .txt file or one conversation."""
MAX_FILE_BYTES = 4_000_000_000
"""Of one caption file, and of all .txt files together. They are held in memory."""

# Within each, a later pattern counts only where the earlier ones match nothing.
IMAGE_HEADINGS = (
    r"(image|img|photo|picture)?(file|path|filename|filepath)|(image|img|photo|picture)(name)?",
    r"name|(image|img|photo)id",
    r"id|key",
)
FLICKR8K_NUMBER = re.compile(r"(?<=\w)#\d+$")


class CaptionError(Exception):
    """A fault in a caption file. The text continues a sentence that starts with the file's name."""


class NoCaptionsError(CaptionError):
    """The file has nothing that looks like captions."""


@dataclass(frozen=True)
class Columns:
    image: int
    captions: tuple[int, ...]  # several for caption_1, caption_2 and so on


def check_text_size(count: int, what: str) -> None:
    if count > MAX_TEXT_BYTES:
        raise CaptionError(
            f"has {size(count)} in {what}, and the limit is {size(MAX_TEXT_BYTES)}. "
            "Shorten or remove it"
        )


def check_file_size(count: int) -> None:
    if count > MAX_FILE_BYTES:
        raise CaptionError(
            f"has over {size(MAX_FILE_BYTES)} of captions, which is the limit. "
            "Split it, and ingest each part into a folder of its own"
        )


def image_name(cell: str) -> str:
    """The name without Flickr8k's caption number."""
    name = cell.strip()
    return FLICKR8K_NUMBER.sub("", name) if "." in name and "#" in name else name


def names_an_image(cell: str) -> bool:
    return "." in cell and is_image_field(image_name(cell), codecs=True)


def count_known(headings: Sequence[str], options: IngestOptions) -> int:
    """How many of the two columns these headings have: 0, 1 or 2."""
    images = matching(headings, options.image_column, IMAGE_HEADINGS)
    captions = matching(headings, options.caption_column, CAPTION_HEADINGS)
    return bool(images) + bool(captions)


def choose_columns(headings: Sequence[str], options: IngestOptions) -> Columns:
    captions = _find_captions(headings, options)
    images = matching(headings, options.image_column, IMAGE_HEADINGS)
    images = images or _numbered(options.image_column, len(headings))
    if not options.image_column:
        images = [index for index in images if index not in captions]
    if len(images) != 1:
        raise CaptionError(_unclear("image", headings, images, options.image_column))
    return Columns(images[0], choose_captions(headings, options))


def choose_captions(headings: Sequence[str], options: IngestOptions) -> tuple[int, ...]:
    captions = _find_captions(headings, options)
    if not is_series([headings[index] for index in captions]):
        raise CaptionError(_unclear("caption", headings, captions, options.caption_column))
    return tuple(captions)


def _find_captions(headings: Sequence[str], options: IngestOptions) -> list[int]:
    captions = matching(headings, options.caption_column, CAPTION_HEADINGS)
    if not captions and not options.caption_column:
        raise NoCaptionsError(_unclear("caption", headings, [], None))
    return captions or _numbered(options.caption_column, len(headings))


def _numbered(asked: str | None, width: int) -> list[int]:
    return [int(asked) - 1] if asked and asked.isdecimal() and 1 <= int(asked) <= width else []


def _unclear(role: str, headings: Sequence[str], found: list[int], asked: str | None) -> str:
    def listed(names: Iterable[str]) -> str:
        return some([repr(name[:40]) for name in names], 50)

    advice = f"Give its name or its number with --{role}-column"
    if found:
        candidates = listed(headings[index] for index in found)
        return f"has several columns that may hold the {role}: {candidates}. {advice}"
    wanted = f"column {asked!r}" if asked else f"column that is known to hold the {role}"
    return f"has no {wanted}; its columns are {listed(headings)}. {advice}"

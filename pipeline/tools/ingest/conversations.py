"""LLaVA's JSON, in which a record is a conversation about any number of images."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pipeline.shards.headings import fold_heading
from pipeline.tools.ingest.columns import CaptionError, check_text_size
from pipeline.tools.ingest.options import IngestOptions

TURN_KEYS = ("conversations", "messages")
IMAGE_KEYS = ("image", "images", "imagepath", "imagefile", "imagename", "filename", "img")
OTHER_MEDIA = ("video", "videos", "audio", "audios")
MAX_IMAGES = 1000
MAX_DEPTH = 32


@dataclass(frozen=True, slots=True)
class Conversation:
    number: int
    """Its place in the file, from 1."""
    images: dict[str, str]
    """Their names, by the start of their fields: nothing for one image, `0.` and on for a list."""
    record: bytes
    has_other_media: bool


def find_turns(records: list[Any]) -> str | None:
    """The key under which these records have their turns, if they are conversations."""
    for record in records:
        for key in TURN_KEYS if isinstance(record, dict) else ():
            turns = record.get(key)
            if isinstance(turns, list) and turns and isinstance(turns[0], dict):
                return key
    return None


def read_conversations(records: list[Any], options: IngestOptions) -> Iterator[Conversation]:
    asked = options.image_column
    wanted = (fold_heading(asked),) if asked else IMAGE_KEYS
    spellings = {key for record in records if isinstance(record, dict) for key in record}
    keys = sorted(key for key in spellings if fold_heading(key) in wanted)
    if not keys:
        raise CaptionError(
            f"has conversations, but no record with the key {asked or 'image'!r}. "
            "Give the key that names their images with --image-column"
        )
    for number, record in enumerate(records, 1):
        if not isinstance(record, dict):
            raise CaptionError(f"has no JSON object as its record {number}. Mend or remove it")
        if _depth(record) > MAX_DEPTH:
            raise CaptionError(f"nests record {number} more than {MAX_DEPTH} deep. Mend it")
        # Half of a surrogate pair, which UTF-8 cannot hold, stays the JSON escape that it was.
        encoded = json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace")
        check_text_size(len(encoded), f"record {number}")
        other_media = any(record.get(key) for key in OTHER_MEDIA)
        yield Conversation(number, _images(record, keys, number), encoded, other_media)


def _images(record: dict[str, Any], keys: list[str], number: int) -> dict[str, str]:
    # pandas writes NaN for the image of a record that has none.
    values = {key: value for key in keys if (value := record.get(key)) and value == value}
    if len(values) > 1:
        raise CaptionError(
            f"has both {' and '.join(map(repr, values))} in record {number}. "
            "Give the key that names the images with --image-column"
        )
    value = next(iter(values.values()), None)
    places = {f"{n}.": each for n, each in enumerate(value)} if type(value) is list else {"": value}
    if len(places) > MAX_IMAGES:
        raise CaptionError(f"has over {MAX_IMAGES:,} images in record {number}. Split or remove it")
    if not all(name is None or isinstance(name, str) for name in places.values()):
        raise CaptionError(
            f"names no image in record {number}: {str(value)[:60]} is no path or list of paths. "
            "Mend it, or pass another --image-column"
        )
    return {prefix: name.strip() for prefix, name in places.items() if name}


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [each for each in level if isinstance(each, dict | list)]:
        depth += 1
        level = [x for each in level for x in (each.values() if isinstance(each, dict) else each)]
    return depth

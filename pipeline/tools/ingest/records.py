"""Captions from JSON, JSON Lines, COCO's annotations and Parquet."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, BinaryIO

from pipeline.tools.ingest.columns import (
    CaptionError,
    CaptionOptions,
    NoCaptionsError,
    choose_columns,
    fold_heading,
    image_name,
    names_an_image,
)

Captioned = Iterator[tuple[str, list[str]]]

BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")


def parse_json_values(text: str) -> list[Any]:
    """One value for JSON, and many for JSON Lines, whose strings may hold any line separator."""
    decoder = json.JSONDecoder(strict=False)
    values = []
    end = 0
    while (gap := BETWEEN_VALUES.match(text, end)) and gap.end() < len(text):
        value, end = decoder.raw_decode(text, gap.end())
        values.append(value)
    return values


def read_json(values: list[Any], options: CaptionOptions) -> Captioned:
    only = values[0] if len(values) == 1 else None
    if isinstance(only, dict):
        if "annotations" in only and "images" in only:
            return _read_coco(only, options)
        if any(map(names_an_image, only)):
            return ((image_name(name), _texts(value, name)) for name, value in only.items())
    return _read_records(only if isinstance(only, list) else values, options)


def read_parquet(file: BinaryIO, options: CaptionOptions) -> Captioned:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(file)
        headings = table.schema_arrow.names
        columns = choose_columns(headings, options)
        image, *captions = (headings[index] for index in (columns.image, *columns.captions))
        for batch in table.iter_batches(columns=[image, *captions], use_threads=False):
            for record in batch.to_pylist():
                name = _name(record[image], f"the column {image!r}")
                yield name, [text for column in captions for text in _texts(record[column], name)]
    except (pyarrow.ArrowException, OSError) as error:
        raise CaptionError(f"is damaged Parquet ({error}). Copy or write it again") from None


def _read_records(records: list[Any], options: CaptionOptions) -> Captioned:
    spellings: dict[str, str] = {}
    for number, record in enumerate(records, 1):
        if not isinstance(record, dict):
            raise CaptionError(
                f"has no JSON object as its record {number}. Write records such as "
                '{"file_name": "a.jpg", "text": "a caption"}'
            )
        spellings.update((key, key) for key in record if key not in spellings)
    if not records:
        return
    folded = {key: fold_heading(key) for key in spellings}
    headings = list({folded[key]: key for key in reversed(spellings)}.values())[::-1]
    columns = choose_columns(headings, options)
    image, *captions = (folded[headings[index]] for index in (columns.image, *columns.captions))
    for number, record in enumerate(records, 1):
        values = {folded[key]: value for key, value in record.items()}
        name = _name(values.get(image), f"record {number}")
        yield name, [text for column in captions for text in _texts(values.get(column), name)]


def _read_coco(coco: dict[str, Any], options: CaptionOptions) -> Captioned:
    key = options.caption_column or "caption"
    captions: dict[str, list[str]] = defaultdict(list)
    try:
        names = {str(each["id"]): each["file_name"] for each in coco["images"]}
        for annotation in coco["annotations"]:
            image_id = str(annotation["image_id"])
            captions[image_id] += _texts(annotation.get(key), f"image {image_id}")
    except (KeyError, TypeError) as error:
        raise CaptionError(
            f"is not in COCO's layout ({type(error).__name__}: {error}). Each image needs id and "
            "file_name, and each annotation image_id and caption"
        ) from None
    if len(names) < len({(str(each["id"]), str(each["file_name"])) for each in coco["images"]}):
        raise CaptionError("gives one id to several images. Make the ids unique")
    if not any(captions.values()):
        raise NoCaptionsError(
            f"has no annotation with a {key!r}. COCO's captions are in captions_*.json"
        )
    for image_id, name in names.items():
        yield _name(name, f"image {image_id}"), captions.pop(image_id, [])
    for image_id, texts in captions.items():
        yield f"image_id {image_id}", texts


def _name(value: Any, place: str) -> str:
    if isinstance(value, dict):
        value = value.get("path")  # Hugging Face's image column
    if type(value) not in (str, int) or not str(value).strip():
        raise CaptionError(f"names no image in {place}. Mend it, or pass another --image-column")
    return image_name(str(value))


def _texts(value: Any, name: str) -> list[str]:
    if isinstance(value, list):
        return [text for each in value for text in _texts(each, name)]
    if value is None or value != value:  # pandas writes NaN for an empty cell
        return []
    if type(value) not in (str, int, float):
        raise CaptionError(
            f"has a caption for {name} that is not text: {str(value)[:60]}. "
            "Mend it, or pass another --caption-column"
        )
    return [str(value)]

"""Reads a caption file of any format, which is found from its bytes."""

from __future__ import annotations

import json
import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, BinaryIO

from pipeline.shards.headings import fold_heading
from pipeline.text import NotTextError, decode_text
from pipeline.tools.ingest.columns import (
    CaptionError,
    NoCaptionsError,
    check_file_size,
    check_text_size,
    choose_captions,
    choose_columns,
    image_name,
    names_an_image,
)
from pipeline.tools.ingest.conversations import Conversation, find_turns, read_conversations
from pipeline.tools.ingest.options import IngestOptions
from pipeline.tools.ingest.tables import read_table

log = logging.getLogger(__name__)

Captions = dict[str, list[str]]
"""The captions for each name, in the file's order. A name may have none."""
Captioned = Iterator[tuple[str, list[str]]]

# A name such as "[1] a.jpg" may start a table. JSON under a comment is JSON with an error in it.
JSON_START = re.compile(r"""\s*(?:(?:#|//|```).*\s*)?(?:\{\s*["'}]|\[\s*[{\[\]"])""")
NOT_TEXT = {
    b"PK\3\4": "a spreadsheet or a zip. Save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "a spreadsheet. Save it as CSV",
    b"\x1f\x8b": "compressed. Unpack it",
}
BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")


def read_caption_file(
    file: BinaryIO, size: int, options: IngestOptions
) -> Captions | list[Conversation]:
    start = file.read(5)
    file.seek(0)
    if start == b"PAR1\x15":
        return _collect(_read_parquet(file, options))
    for signature, advice in NOT_TEXT.items():
        if start.startswith(signature):
            raise CaptionError(f"is {advice}")
    check_file_size(size)
    text = _decode(file.read(), options.encoding)
    if not JSON_START.match(text):
        return _collect(read_table(text, options) if text.strip() else ())
    try:
        values = _parse_json_values(text)
        del text
        return _read_json(values, options)
    except RecursionError:
        raise CaptionError("nests its JSON hundreds of levels deep. Mend it") from None


def read_sidecar(data: bytes, options: IngestOptions) -> list[str]:
    text = _decode(data, options.encoding)
    return _tidy(text.split("\n") if options.caption_per_line else [text])


def _decode(data: bytes, encoding: str | None) -> str:
    try:
        text = decode_text(data, encoding)
    except NotTextError as error:
        advice = "Save it as UTF-8, or name its encoding, as in --encoding cp1252"
        raise CaptionError(f"{error}. {'Check --encoding' if encoding else advice}") from None
    # Files that were joined with cat have a byte-order mark at each joint.
    return re.sub(r"(?:\r\n?|\n(?=\ufeff))\ufeff?", "\n", text)


def _tidy(texts: list[str]) -> list[str]:
    # JSON can hold half of a surrogate pair, which UTF-8 cannot.
    stripped = (text.rstrip("\0").strip() for text in texts)
    return [text.encode(errors="replace").decode() for text in stripped if text]


def _collect(rows: Iterable[tuple[str, list[str]]]) -> Captions:
    captions: Captions = {}
    held = 0
    for name, texts in rows:
        for text in (tidied := _tidy(texts)):
            check_text_size(count := len(text.encode()), f"a caption of {name[:200]}")
            check_file_size(held := held + count)
        captions.setdefault(name, []).extend(tidied)
    if not captions:
        raise CaptionError("has no captions. Pass another file, or leave --captions out")
    return captions


def _parse_json_values(text: str) -> list[Any]:
    """One value for JSON, and many for JSON Lines, whose strings may hold any line separator."""
    decoder = json.JSONDecoder(strict=False)
    values = []
    end = 0
    try:
        while (gap := BETWEEN_VALUES.match(text, end)) and gap.end() < len(text):
            value, end = decoder.raw_decode(text, gap.end())
            values.append(value)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise CaptionError(f"is not valid JSON at {place}: {error.msg}. Mend it there") from None
    except ValueError:
        raise CaptionError("has a number with thousands of digits. Put it in quotes") from None
    return values


def _read_json(values: list[Any], options: IngestOptions) -> Captions | list[Conversation]:
    only = values[0] if len(values) == 1 else None
    if isinstance(only, dict):
        if "annotations" in only and "images" in only:
            return _collect(_read_coco(only, options))
        if any(map(names_an_image, only)) or all(type(each) is dict for each in only.values()):
            return _collect(_read_mapping(only, options))
    records = only if isinstance(only, list) else values
    turns = find_turns(records)
    if not turns or options.caption_column not in (None, turns):
        return _collect(_read_records(records, options))
    if not options.caption_column:
        with suppress(CaptionError):
            captions = _collect(_read_records(records, options))
            log.warning(
                "The records have captions, which are taken, and conversations, which are not. "
                "To keep each record whole, pass its file as --captions with --caption-column %s.",
                turns,
            )
            return captions
    return list(read_conversations(records, options))


def _read_parquet(file: BinaryIO, options: IngestOptions) -> Captioned:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(file)
        headings = table.schema_arrow.names
        columns = choose_columns(headings, options)
        image, *captions = (headings[index] for index in (columns.image, *columns.captions))
        # Of Hugging Face's image column only the path is read, and not the images' bytes.
        leaves = [leaf.path for leaf in table.schema]
        wanted = [f"{image}.path" if f"{image}.path" in leaves else image, *captions]
        heads = tuple(f"{name}." for name in wanted)
        check_file_size(
            sum(
                table.metadata.row_group(group).column(index).total_uncompressed_size
                for group in range(table.num_row_groups)
                for index, leaf in enumerate(leaves)
                if f"{leaf}.".startswith(heads)
            )
        )
        # As dictionaries, a caption that many rows share is not repeated before it is checked.
        table = pyarrow.parquet.ParquetFile(file, metadata=table.metadata, read_dictionary=leaves)
        for batch in table.iter_batches(columns=wanted, use_threads=False):
            for first, *others in zip(*(batch[each] for each in (image, *captions)), strict=True):
                name = _name(first.as_py(), f"the column {image!r}")
                yield name, _texts([cell.as_py() for cell in others], name)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise CaptionError(f"is damaged Parquet ({error}). Copy or write it again") from None


def _read_mapping(mapping: dict[str, Any], options: IngestOptions) -> Captioned:
    """From names to captions, or to objects that hold them, as kohya's scripts write."""
    folded, headings = _headings(each for each in mapping.values() if isinstance(each, dict))
    chosen = choose_captions(headings, options) if headings else ()
    for name, value in mapping.items():
        if isinstance(value, dict):
            values = {folded[key]: each for key, each in value.items()}
            value = [values.get(folded[headings[index]]) for index in chosen]
        yield image_name(name), _texts(value, name)


def _read_records(records: list[Any], options: IngestOptions) -> Captioned:
    for number, record in enumerate(records, 1):
        if not isinstance(record, dict):
            raise CaptionError(
                f"has no JSON object as its record {number}. Write records such as "
                '{"file_name": "a.jpg", "text": "a caption"}'
            )
    if not records:
        return
    folded, headings = _headings(records)
    columns = choose_columns(headings, options)
    image, *captions = (folded[headings[index]] for index in (columns.image, *columns.captions))
    for number, record in enumerate(records, 1):
        values = {folded[key]: value for key, value in record.items()}
        name = _name(values.get(image), f"record {number}")
        yield name, [text for column in captions for text in _texts(values.get(column), name)]


def _headings(records: Iterable[dict[str, Any]]) -> tuple[dict[str, str], list[str]]:
    """The folded form of each key, and the first spelling of each form."""
    keys = dict.fromkeys(key for record in records for key in record)
    folded = {key: fold_heading(key) for key in keys}
    return folded, list({folded[key]: key for key in reversed(keys)}.values())[::-1]


def _read_coco(coco: dict[str, Any], options: IngestOptions) -> Captioned:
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

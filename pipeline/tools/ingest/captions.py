"""Reads a caption file of any format, which is found from its bytes."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from pipeline.errors import UsageError
from pipeline.tools.ingest import records, tables
from pipeline.tools.ingest.columns import CaptionError, CaptionOptions

# A name such as "[1] a.jpg" may start a table. JSON under a comment is JSON with an error in it.
JSON_START = re.compile(r"""\s*(?:(?:#|//|```).*\s*)?(?:\{\s*["'}]|\[\s*[{\[\]"])""")
NOT_TEXT = {
    b"PK\3\4": "a spreadsheet or a zip. Save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "a spreadsheet. Save it as CSV",
    b"\x1f\x8b": "compressed. Unpack it",
}


def read_caption_file(file: BinaryIO, options: CaptionOptions) -> dict[str, list[str]]:
    """The captions for each name, in the file's order. A name may have none."""
    captions: dict[str, list[str]] = {}
    for name, texts in _read_rows(file, options):
        captions.setdefault(name, []).extend(_tidy(texts))
    if not captions:
        raise CaptionError("has no captions. Pass another file, or leave --captions out")
    return captions


def read_sidecar(data: bytes, options: CaptionOptions) -> list[str]:
    text = _decode(data, options.encoding)
    return _tidy(text.split("\n") if options.caption_per_line else [text])


@contextmanager
def naming(url: str) -> Iterator[None]:
    try:
        yield
    except CaptionError as error:
        raise UsageError(f"{url} {error}.") from None


def _read_rows(file: BinaryIO, options: CaptionOptions) -> Iterator[tuple[str, list[str]]]:
    start = file.read(5)
    file.seek(0)
    if start == b"PAR1\x15":
        return records.read_parquet(file, options)
    for signature, advice in NOT_TEXT.items():
        if start.startswith(signature):
            raise CaptionError(f"is {advice}")
    text = _decode(file.read(), options.encoding)
    if not text.strip():
        return iter(())
    if not JSON_START.match(text):
        return tables.read_table(text, options)
    try:
        return records.read_json(records.parse_json_values(text), options)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise CaptionError(f"is not valid JSON at {place}: {error.msg}. Mend it there") from None


def _decode(data: bytes, fallback: str | None) -> str:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        try:
            text = data.decode(fallback or "utf-8")
        except UnicodeDecodeError:
            line = data.count(b"\n", 0, error.start) + 1
            raise CaptionError(
                f"is not valid {fallback or error.encoding} on line {line}. Save it as UTF-8, or "
                "name its encoding, as in --encoding cp1252"
            ) from None
    # Files that were joined with cat have a byte-order mark at each joint.
    return re.sub(r"(?:\r\n?|\n(?=\ufeff))\ufeff?", "\n", text)


def _tidy(texts: list[str]) -> list[str]:
    # JSON can hold half of a surrogate pair, which UTF-8 cannot.
    stripped = (text.rstrip("\0").strip() for text in texts)
    return [text.encode(errors="replace").decode() for text in stripped if text]

"""The one place where users' bytes become text."""

from __future__ import annotations

import io
import json
from collections.abc import Iterator

_WITH_BYTE_ORDER_MARK = ("utf-8-sig", "utf-16", "utf-32")


class NotTextError(ValueError):
    """The message continues a sentence that starts with the name of the file or the field."""


def decode_text(data: bytes, encoding: str | None = None) -> str:
    """The text without its byte-order mark, or `NotTextError`. No byte is replaced or dropped.

    Without `encoding` it is UTF-8, UTF-16 or UTF-32, told apart as `json.loads` does. As on the
    web, only a byte-order mark outranks a given encoding.
    """
    unicode = json.detect_encoding(data)
    codec = unicode if not encoding or unicode in _WITH_BYTE_ORDER_MARK else encoding
    try:
        return data.decode(codec)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(codec, "ignore").count("\n") + 1
        raise NotTextError(f"is not valid {_name(codec)} on line {line}") from None


def decode_lines(file: io.BufferedReader) -> Iterator[str]:
    """The same for a file that need not fit in memory."""
    codec = json.detect_encoding(file.peek(4))
    try:
        yield from io.TextIOWrapper(file, codec)
    except UnicodeDecodeError:
        raise NotTextError(f"is not valid {_name(codec)}") from None


def _name(codec: str) -> str:
    return codec.removesuffix("-sig").replace("utf", "UTF")

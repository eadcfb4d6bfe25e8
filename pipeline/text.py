"""The one place where users' bytes become text."""

from __future__ import annotations

import json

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
        name = codec.removesuffix("-sig").replace("utf", "UTF")
        raise NotTextError(f"is not valid {name} on line {line}") from None

"""A WebP's first frame."""

from __future__ import annotations

import io
import struct

from PIL import Image, WebPImagePlugin

from pipeline.images import colour, settings, tags
from pipeline.images.containers import MAX_PARTS, ends_in_text, webp_size
from pipeline.images.formats.reader import CheckSize, Reader, truncated

# The most that an encoder writes beyond what the decoder reads.
SLACK = 8


class WebP(Reader):
    def __init__(self, data: bytes, check_size: CheckSize) -> None:
        check_size(webp_size(data))
        self._data, self._file = data, _open(data)
        self.size, info = self._file.size, self._file.info
        self.orientation = tags.orientation(info.get("exif"), info.get("xmp"))

    def load(self) -> Image.Image:
        kind, coded = _first_bitstream(self._data)
        if ends_in_text(coded) or _ends_in_filling(kind, coded):
            raise truncated("the WebP has other bytes in place of its last pixel data")
        self._file.load()
        return colour.to_rgb(self._file)

    @staticmethod
    def is_cut(data: bytes) -> bool:
        return len(data) < int.from_bytes(data[4:8], "little") + 8


def _open(data: bytes) -> WebPImagePlugin.WebPImageFile:
    with settings.allowing(webp_size(data)):
        return WebPImagePlugin.WebPImageFile(io.BytesIO(data))


def _first_bitstream(data: bytes) -> tuple[bytes, memoryview]:
    position = 12
    for _ in range(MAX_PARTS):
        kind, length = struct.unpack_from("<4sI", data, position)
        if kind in (b"VP8 ", b"VP8L"):
            return kind, memoryview(data)[position + 8 :][:length]
        # An animation's frame holds its chunks after 16 bytes of its own.
        position += 8 + (16 if kind == b"ANMF" else length + length % 2)
    raise ValueError("it has no pixel data")


def _ends_in_filling(kind: bytes, coded: memoryview) -> bool:
    """Whether the decoder takes some of the closing zeros for pixel data, and leaves others.

    A flat image's own data may end in many zeros, but the decoder then needs them all.
    """

    def decodes(length: int) -> bool:
        chunk = struct.pack("<4sI", kind, length) + coded[:length] + bytes(length % 2)
        try:
            _open(struct.pack("<4sI4s", b"RIFF", len(chunk) + 4, b"WEBP") + chunk).load()
        except (OSError, EOFError):
            return False
        return True

    if coded[-2 * SLACK :] != bytes(2 * SLACK):
        return False
    return decodes(len(coded) - SLACK) and not decodes(len(bytes(coded).rstrip(b"\0")) + SLACK)

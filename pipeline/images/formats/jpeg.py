"""JPEG, by simplejpeg: the same libjpeg-turbo as Pillow's, but one that passes its warnings on.

libjpeg makes up whatever pixel data is missing, and takes zeros or a web page for pixel data. Only
its first warning shows that. Pillow decodes the rare files that simplejpeg refuses.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import simplejpeg
from PIL import Image

from pipeline.errors import SampleError
from pipeline.images import colour, tags
from pipeline.images.arrays import ArrayImage, empty_pixels
from pipeline.images.containers import MAX_PARTS
from pipeline.images.formats.reader import CheckSize, Reader, truncated, unsupported

SOI, EOI, SOS, DHT, COM = 0xD8, 0xD9, 0xDA, 0xC4, 0xFE
APP0, APP1, APP14 = 0xE0, 0xE1, 0xEE
END = b"\xff\xd9"
# The kinds of frame.
SEQUENTIAL, PROGRESSIVE, LOSSLESS = (0xC0, 0xC1, 0xC9), (0xC2, 0xCA), (0xC3,)
ARITHMETIC, UNSUPPORTED = (0xC9, 0xCA), (0xC5, 0xC6, 0xC7, 0xCB, 0xCD, 0xCE, 0xCF)
FRAMES = {*SEQUENTIAL, *PROGRESSIVE, *LOSSLESS, *UNSUPPORTED}
MODES = {1: "L", 3: "RGB", 4: "CMYK"}

# Pixel data cannot hold one of these. It has only restart markers.
MARKER = re.compile(rb"\xff[\xc0-\xcf\xd8-\xfe]")
RESTART = re.compile(rb"\xff[\xd0-\xd7]")  # They count from 0 to 7, over and over.
XMP = b"http://ns.adobe.com/xap/1.0/\0"
LACKS_DATA = re.compile("premature end|instead of RST", re.IGNORECASE)
BAD_CODE = re.compile("bad (Huffman|arithmetic) code")
HOLE = bytes(256)
READ_AHEAD = 8
"""Pillow wants this many bytes after the last that it decodes."""


class Segment(NamedTuple):
    marker: int
    start: int
    end: int
    body: bytes

    def to_bytes(self) -> bytes:
        return struct.pack(">BBH", 0xFF, self.marker, len(self.body) + 2) + self.body


class Jpeg(Reader):
    def __init__(self, data: bytes, check_size: CheckSize) -> None:
        self._data, self._header = data, []
        for segment in _segments(data, 2):
            self._header.append(segment)
            if segment.marker == SOS:
                break
        else:
            raise ValueError("it has no pixel data")
        self._scan = self._header[-1]
        frame = next((each for each in self._header if each.marker in FRAMES), None)
        if frame is None:
            raise ValueError("it has no frame header")
        bits, height, width, components = struct.unpack_from(">BHHB", frame.body)
        if frame.marker in UNSUPPORTED or bits != 8 or components not in MODES or not height:
            variant = f"SOF{frame.marker & 15}, {components} components of {bits} bits"
            raise unsupported(f"the JPEG is a rare variant ({variant}, height {height})")
        self.size, self._mode = (width, height), MODES[components]
        check_size(self.size)
        self._kind, self._components = frame.marker, frame.body[6::3][:components]
        self._has_one_scan = self._kind not in PROGRESSIVE and self._scan.body[0] == components

        metadata = [each.body for each in self._header if each.marker == APP1]
        exif = b"".join(body[6:] for body in metadata if body.startswith(b"Exif\0\0"))
        xmp = next((body for body in reversed(metadata) if body.startswith(XMP)), None)
        self.orientation = tags.orientation(exif, xmp)

    def load(self) -> Image.Image:
        scans = memoryview(self._data)[self._scan.end :]
        image, warning = self._decode(scans)
        if image is None:
            return self._load_odd_file(warning)
        if not self._has_one_scan:
            self._follow_scans()
        return image

    def load_partly(self) -> Image.Image:
        return self._decode_with_pillow(self._data + END)

    @staticmethod
    def is_cut(data: bytes) -> bool:
        # Pixel data cannot hold a marker, so an end after the last scan is the real one.
        return data.rfind(END) <= data.rfind(b"\xff\xda")

    def _load_odd_file(self, warning: str) -> Image.Image:
        """Tells stray bytes and a lost end marker from missing pixels."""
        end, has_end_marker = self._follow_scans()
        scans = with_zeros = self._data[self._scan.end : end]
        if not has_end_marker:
            if scans.endswith(b"\xff"):
                raise _cut("ends in the middle of a marker")
            if self._kind in ARITHMETIC:
                raise _cut("has no end marker, and only that shows where arithmetic coding ends")
            # Here the pixel data itself may end in many zeros.
            if self._zeros_are_flat() and (image := self._decode(scans + END)[0]):
                return image
        # Zeros are a download's filling. If the decoder needs them, pixels are missing.
        length = len(scans.rstrip(b"\0"))
        scans = scans[: length + 1]
        length += scans.endswith(b"\xff\0")  # That is how pixel data writes a byte of 255.
        image, warning = self._decode(scans[:length] + END)
        if LACKS_DATA.search(warning) and length < len(scans):
            image = self._decode_to_a_last_zero(scans)
        if image:
            return image
        if LACKS_DATA.search(warning):
            raise _cut("lacks pixel data")
        # Without an end marker after them, other bytes may have been taken for pixel data.
        if not has_end_marker:
            raise _cut("has other bytes in place of its end")
        if BAD_CODE.search(warning):
            raise SampleError("corrupt_image", f"the JPEG's pixel data is damaged: {warning}")
        restarts = RESTART.findall(scans) if self._has_one_scan else []
        if any(marker[1] % 8 != index % 8 for index, marker in enumerate(restarts)):
            raise _cut("lacks pixel data")
        if HOLE in scans and self._kind in SEQUENTIAL and not self._zeros_are_flat():
            raise _cut("has zeros in place of pixel data")
        # A flat image's own zeros are all needed. Of a filling, some are needed and others not.
        fewer = with_zeros[: -2 * READ_AHEAD]
        is_filled = (
            len(fewer) > len(scans)
            and not self._decode_if_enough(scans)
            and self._decode_if_enough(fewer)
        )
        if is_filled or not (image := self._decode_if_enough(with_zeros)):
            raise _cut("lacks pixel data")
        return image

    def _decode_if_enough(self, scans: bytes) -> Image.Image | None:
        """By Pillow, which has no warning for missing data."""

        def decode(ending: bytes) -> Image.Image:
            return self._decode_with_pillow(self._stream(scans + ending))

        if self._kind in ARITHMETIC:
            return decode(END)
        if not self._has_one_scan:
            # If the last scan is whole, further bytes change nothing.
            image = decode(END)
            return image if image.tobytes() == decode(bytes(range(255)) + END).tobytes() else None
        try:
            return decode(b"\xff\0" * READ_AHEAD)  # It makes up data only after an end marker.
        except ValueError as error:
            if "not enough" in str(error):
                return None
            raise

    def _decode_to_a_last_zero(self, scans: bytes) -> Image.Image | None:
        """Pixel data is padded with ones. So if its own last byte is zero, each bit counts."""
        image, _ = self._decode(scans + END)
        changed, _ = self._decode(scans[:-1] + b"\1" + END)
        return None if image and changed and image.tobytes() == changed.tobytes() else image

    def _follow_scans(self) -> tuple[int, bool]:
        """Where the last scan ends, and whether an end marker follows. No scan may be missing."""
        lacking = {(component, index) for component in self._components for index in range(64)}
        for segment in _segments(self._data, self._scan.start):
            if segment.marker in (EOI, SOI) or (not lacking and self._has_one_scan):
                end, has_end_marker = segment.start, END in self._data[segment.start :]
                break
            if segment.marker == SOS:
                first, last, low_bit = 0, 63, 0
                if self._kind in PROGRESSIVE:
                    first, last, low_bit = *segment.body[-3:-1], segment.body[-1] & 15
                for component in () if low_bit else segment.body[1:-3:2]:
                    lacking -= {(component, index) for index in range(first, last + 1)}
                if self._has_one_scan:
                    lacking.clear()
        else:
            end, has_end_marker = len(self._data), False
        if lacking:
            raise _cut("lacks its last scans")
        return end, has_end_marker

    def _zeros_are_flat(self) -> bool:
        """Whether zero bits stand for empty blocks. Otherwise no picture has a long run of them."""
        for segment in self._header:
            tables = segment.body if segment.marker == DHT else b""
            while len(tables) > 17:
                if tables[0] == 0x10:  # Brightness's AC table. Its first code is all zeros.
                    return tables[17] == 0
                tables = tables[17 + sum(tables[1:17]) :]
        return False

    def _stream(self, scans: bytes | memoryview) -> bytes:
        """The file without the harmless oddities whose warnings would hide a later one."""
        parts = [b"\xff\xd8"]
        for segment in self._header:
            marker, body = segment.marker, segment.body
            if marker == APP0 and body.startswith(b"JFIF\0"):
                segment = segment._replace(body=b"JFIF\0\1" + body[6:])
            elif marker == SOS and self._kind in SEQUENTIAL:
                segment = segment._replace(body=body[:-3] + b"\0\x3f\0")
            elif APP0 <= marker <= COM and marker != APP14:
                continue
            parts.append(segment.to_bytes())
        return b"".join([*parts, scans])

    def _decode(self, scans: bytes | memoryview) -> tuple[Image.Image | None, str]:
        """The image, or the decoder's first warning."""
        is_cmyk = self._mode == "CMYK"
        pixels = empty_pixels(self.size, 4 if is_cmyk else 3)
        try:
            stream, space = self._stream(scans), "CMYK" if is_cmyk else "RGB"
            simplejpeg.decode_jpeg(stream, space, buffer=pixels, strict=True)
        except ValueError as error:
            return None, str(error)
        if is_cmyk:
            inks = np.invert(pixels, out=pixels)
            return Image.frombuffer("CMYK", self.size, inks, "raw", "CMYK", 0, 1).convert("RGB"), ""
        return ArrayImage(pixels), ""

    def _decode_with_pillow(self, stream: bytes) -> Image.Image:
        layout = "CMYK;I" if self._mode == "CMYK" else self._mode
        return colour.to_rgb(Image.frombytes(self._mode, self.size, stream, "jpeg", layout, ""))


def _segments(data: bytes, position: int) -> Iterator[Segment]:
    """Passes over pixel data and stray bytes, and stops at a segment that is cut."""
    for _ in range(MAX_PARTS):
        if not (match := MARKER.search(data, position)):
            return
        start, position = match.span()
        marker, body = data[start + 1], b""
        if marker not in (SOI, EOI):
            length = max(2, int.from_bytes(data[position : position + 2]))
            body, position = data[position + 2 : position + length], position + length
        if position > len(data):
            return
        yield Segment(marker, start, position, body)
    raise SampleError("corrupt_image", f"the JPEG has over {MAX_PARTS:,} segments")


def _cut(what: str) -> SampleError:
    return truncated(f"the JPEG file {what}")

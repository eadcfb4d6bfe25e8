"""The directories of tags that make up a TIFF, and the EXIF block of every other format.

Pillow's parser warns of odd metadata, which costs the image where warnings are errors, and it
parses every tag with the GIL held. This one reads only the tags that it is asked for.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from PIL.ExifTags import Base as Tag

# By TIFF's number for a type. Of a fraction, 5, only the numerator is read.
INTEGER_CODES = {1: "B", 3: "H", 4: "I", 5: "I", 6: "b", 7: "B", 8: "h", 9: "i", 13: "I"}
INTEGER_CODES |= {16: "Q", 17: "q", 18: "Q"}  # BigTIFF's
MAX_ENTRIES, MAX_VALUES = 4096, 1 << 20
XMP_ORIENTATION = re.compile(rb'tiff:Orientation(?:="|>)([0-9])')


@dataclass(frozen=True)
class NumberLayout:
    """How a file writes numbers. BigTIFF has wider ones."""

    order: str
    count: struct.Struct
    pointer: struct.Struct
    entry: struct.Struct  # tag, type, count, and the value or a pointer to it

    @classmethod
    def of(cls, data: bytes) -> NumberLayout:
        return _LAYOUTS["<" if data.startswith(b"II") else ">", b"+" in data[2:4]]


_LAYOUTS = {
    (order, is_big): NumberLayout(order, *(struct.Struct(order + code) for code in codes))
    for order in "<>"
    for is_big, codes in ((False, ("H", "I", "HHI4s")), (True, ("Q", "Q", "HHQ8s")))
}


class Directory:
    """Raises `struct.error` for a place outside the file. Entries past its end are left out."""

    def __init__(self, data: bytes, offset: int) -> None:
        self.data, self.offset, self.layout = data, offset, NumberLayout.of(data)
        (count,) = self.layout.count.unpack_from(data, min(offset, len(data)))
        self._start, size = offset + self.layout.count.size, self.layout.entry.size
        self.end = self._start + count * size
        self._count = min(count, (len(data) - self._start) // size, MAX_ENTRIES)

    def entries(self) -> Iterator[tuple[int, int, int, bytes]]:
        table = memoryview(self.data)[self._start :][: self._count * self.layout.entry.size]
        return self.layout.entry.iter_unpack(table)

    def integers(self, tag: int, *default: int) -> tuple[int, ...]:
        for found, type, count, value in self.entries():
            if found == tag and count and (code := INTEGER_CODES.get(type)):
                numbers = struct.Struct(f"{self.layout.order}{min(count, MAX_VALUES)}{code}")
                if numbers.size <= len(value) and type != 5:
                    return numbers.unpack_from(value)
                (offset,) = self.layout.pointer.unpack(value)
                return numbers.unpack_from(self.data, min(offset, len(self.data)))
        return default

    def integer(self, tag: int, default: int) -> int:
        return self.integers(tag, default)[0]


def orientation(exif: bytes | None, xmp: bytes | None = None) -> int:
    """EXIF's number for how the image is turned, or else XMP's. What is broken is ignored."""
    exif = (exif or b"").removeprefix(b"Exif\0\0").removeprefix(b"Exif\0\0")
    with suppress(struct.error):
        pointer = NumberLayout.of(exif).pointer
        directory = Directory(exif, pointer.unpack_from(exif, pointer.size)[0])
        if exif[:2] in (b"II", b"MM") and (found := directory.integers(Tag.Orientation)):
            return found[0]
    return int(match[1]) if (match := XMP_ORIENTATION.search(xmp or b"")) else 1

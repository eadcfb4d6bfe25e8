"""What the bytes of an image file say before a decoder sees them."""

from __future__ import annotations

import re
import struct
import zlib
from dataclasses import dataclass
from typing import Any

from pipeline.errors import SampleError

SIGNATURES = re.compile(
    rb"(?P<JPEG>\xff\xd8\xff)|(?P<PNG>\x89PNG\r\n\x1a\n)|(?P<WEBP>RIFF....WEBP)|(?P<GIF>GIF8[79]a)"
    rb"|(?P<AVIF>....ftyp(?:....){0,12}avi[fs])|(?P<BMP>BM)|(?P<TIFF>II[*+]\0|MM\0[*+])",
    re.DOTALL,
)

PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT")
PNG_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
PNG_ORIENTATION_KEYWORDS = ("Raw profile type exif", "XML:com.adobe.xmp")
MAX_ORIENTATION_TEXT = 1 << 20
# Chunks or pages. Only a hostile file has more, and each costs memory.
MAX_PARTS = 250_000


def find_format(data: bytes) -> str:
    match = SIGNATURES.match(data)
    if match and match.lastgroup:
        return match.lastgroup
    found = f"starts with {data[:16]!r}" if data else "is empty"
    raise SampleError(
        "corrupt_image", f"the file {found}: it is no JPEG, PNG, WebP, AVIF, GIF, BMP or TIFF"
    )


@dataclass(frozen=True)
class Png:
    """A PNG less its text, profile and later frames, which may be broken or inflate without end."""

    chunks: list[memoryview]
    orientation_info: dict[str, Any]  # under the keys of Pillow's `Image.info`

    def to_bytes(self) -> bytes:
        return b"".join([b"\x89PNG\r\n\x1a\n", *self.chunks])

    def check_sums(self) -> None:
        """Pillow skips the checksums of pixel data, and would decode a flipped bit as noise."""
        for chunk in self.chunks:
            is_whole = len(chunk) == int.from_bytes(chunk[:4]) + 12
            if is_whole and zlib.crc32(chunk[4:-4]) != int.from_bytes(chunk[-4:]):
                raise SampleError("corrupt_image", "the PNG's pixel data fails its checksum")


def split_png(data: bytes) -> Png:
    chunks = []
    info: dict[str, Any] = {}
    whole, start = memoryview(data), 8
    while start + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, start)
        chunk = whole[start : start + length + 12]
        if kind == b"IEND":
            break
        if kind in PNG_PIXEL_CHUNKS:
            chunks.append(chunk)
        elif kind == b"eXIf":
            info["exif"] = bytes(chunk[8:-4])
        elif kind in PNG_TEXT_CHUNKS:
            keyword = bytes(chunk[8:40]).partition(b"\0")[0].decode("latin-1")
            if keyword in PNG_ORIENTATION_KEYWORDS and keyword not in info:
                info[keyword] = _png_text(kind, bytes(chunk[9 + len(keyword) : -4]))
        if len(chunks) > MAX_PARTS:
            raise SampleError("corrupt_image", f"the PNG has over {MAX_PARTS:,} chunks")
        start += length + 12
    return Png(chunks, info)


def _png_text(kind: bytes, body: bytes) -> str:
    compressed = kind == b"zTXt" or (kind == b"iTXt" and body.startswith(b"\1"))
    if kind == b"zTXt":
        body = body[1:]
    elif kind == b"iTXt":
        body = body[2:].split(b"\0", 2)[-1]
    try:
        text = zlib.decompressobj().decompress(body, MAX_ORIENTATION_TEXT) if compressed else body
    except zlib.error:
        return ""
    return text.decode("latin-1")


def count_tiff_pages(data: bytes) -> int:
    """Pillow would parse each page for this, and fail on an odd one."""
    return max(1, _follow_tiff_directories(data)[0])


def _follow_tiff_directories(data: bytes) -> tuple[int, bool]:
    """How many directories are whole, and whether their chain leaves the file."""
    order = "<" if data.startswith(b"II") else ">"
    is_big = b"+" in data[2:4]
    count, pointer = (struct.Struct(order + code) for code in ("QQ" if is_big else "HI"))
    entry_size = 20 if is_big else 12
    pages: set[int] = set()
    try:
        (page,) = pointer.unpack_from(data, pointer.size)
        while page and page not in pages and len(pages) < MAX_PARTS:
            (entries,) = count.unpack_from(data, page)
            (following,) = pointer.unpack_from(data, page + count.size + entries * entry_size)
            pages.add(page)
            page = following
    except (struct.error, OverflowError):
        return len(pages), True
    return len(pages), False


def webp_size(data: bytes) -> tuple[int, int]:
    """libwebp allocates its canvas as it opens a file, so the size is needed before that."""

    def number(start: int, end: int) -> int:
        return int.from_bytes(data[start:end], "little")

    match data[12:16]:
        case b"VP8X":
            return number(24, 27) + 1, number(27, 30) + 1
        case b"VP8L":
            return (number(21, 25) & 0x3FFF) + 1, (number(21, 25) >> 14 & 0x3FFF) + 1
    return number(26, 28) & 0x3FFF, number(28, 30) & 0x3FFF


def without_avif_exif(data: bytes) -> bytes:
    """Gives the EXIF item an unknown type. An AVIF's orientation is kept outside it."""
    return re.sub(rb"(?s)(infe\x02.{7}|infe\x03.{9})Exif", rb"\1none", data)


def is_cut_short(format: str, data: bytes) -> bool:
    """Whether a file that failed to decode ends before its own structure does."""
    match format:
        case "JPEG":
            # Pixel data cannot hold a marker, so an end after the last scan is the real one.
            return data.rfind(b"\xff\xd9") <= data.rfind(b"\xff\xda")
        case "PNG":
            return b"IEND\xaeB`\x82" not in data
        case "GIF":
            return not data.endswith(b"\0;")
        case "WEBP":
            return len(data) < int.from_bytes(data[4:8], "little") + 8
        case "BMP":
            return len(data) < int.from_bytes(data[2:6], "little")
        case "AVIF":
            end = 0
            while end < len(data) and (box := int.from_bytes(data[end : end + 4])) >= 8:
                end += box
            return end > len(data)
    return _follow_tiff_directories(data)[1]

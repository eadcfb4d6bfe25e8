"""What the bytes of an image file say before a decoder sees them."""

from __future__ import annotations

import re

from pipeline.errors import SampleError

SIGNATURES = re.compile(
    rb"(?P<JPEG>\xff\xd8\xff)|(?P<PNG>\x89PNG\r\n\x1a\n)|(?P<WEBP>RIFF....WEBP)|(?P<GIF>GIF8[79]a)"
    rb"|(?P<AVIF>....ftyp(?:....){0,12}avi[fs])|(?P<BMP>BM)|(?P<TIFF>II[*+]\0|MM\0[*+])"
    rb"|(?P<HEIC>....ftyp(?:....){0,12}he(?:i[cxms]|v[cx]))|(?P<JXL>\xff\x0a|\0\0\0\x0cJXL )",
    re.DOTALL,
)
# JPEG 2000, Photoshop, icons, Netpbm, OpenEXR, QOI, DirectDraw, PDF, PostScript and SVG.
OTHER_PICTURES = re.compile(
    rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51|8BPS|\0\0\x01\0[^\0]|P[1-7]\s|v/1\x01|qoif|DDS |%PDF|%!PS"
    rb"|(?:<\?xml[^>]{0,200}>\s{0,9})?<svg"
)
# Chunks, segments, boxes or pages. Only a hostile file has more, and each costs time.
MAX_PARTS = 250_000
TEXT = re.compile(rb"[\t\n\r -~]+")


def find_format(data: bytes) -> str:
    match = SIGNATURES.match(data)
    if match and match.lastgroup:
        return match.lastgroup
    found = f"starts with {data[:16]!r}" if data else "is empty"
    raise SampleError(
        "unsupported_image" if OTHER_PICTURES.match(data) else "corrupt_image",
        f"the file {found}: it is no JPEG, PNG, WebP, AVIF, HEIC, JPEG XL, GIF, BMP or TIFF",
    )


def is_tiff(data: bytes) -> bool:
    return bool((match := SIGNATURES.match(data)) and match.lastgroup == "TIFF")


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


def ends_in_text(coded: bytes | memoryview) -> bool:
    """Whether compressed data ends in a server's error page. A flat image repeats a few bytes."""
    tail = bytes(coded[-32:])
    return len(tail) == 32 and bool(TEXT.fullmatch(tail)) and len(set(tail)) > 9

"""JPEG XL. Its plug-in decodes a file as it opens it, so the header is parsed here."""

from __future__ import annotations

from PIL import Image

from pipeline.images import colour, tags
from pipeline.images.arrays import SIDEWAYS, Size, upright
from pipeline.images.formats import boxes
from pipeline.images.formats.jpeg import Jpeg
from pipeline.images.formats.reader import CheckSize, Reader, import_codec, truncated, unsupported

SIGNATURE = b"\xff\x0a"
HEADER_BYTES = 32
PIXEL_BYTES = {"L": 1, "LA": 2, "I;16": 2, "RGB": 3, "RGBA": 4, "F": 4}
# Width to height, by the header's number.
RATIOS = {1: (1, 1), 2: (12, 10), 3: (4, 3), 4: (3, 2), 5: (16, 9), 6: (5, 4), 7: (2, 1)}


class JpegXl(Reader):
    def __init__(self, data: bytes, check_size: CheckSize) -> None:
        self._data, self._check_size = data, check_size
        self._codec = import_codec("pillow_jxl", "JPEG XL")
        (width, height), self._own_orientation, is_animated = _parse_header(_codestream(data))
        if is_animated:
            raise unsupported("the JPEG XL is an animation, and its decoder gives the last frame")
        # libjxl applies the header's orientation. Some writers leave that out, and keep EXIF's.
        self.size = (height, width) if self._own_orientation in SIDEWAYS else (width, height)
        if self._own_orientation == 1 and not data.startswith(SIGNATURE):
            exif = bytes(boxes.child(data, b"Exif"))
            # The box starts with an offset, which the plug-in leaves out when it writes one.
            start = 0 if exif[:2] in (b"II", b"MM") else 4 + int.from_bytes(exif[:4])
            self.orientation = tags.orientation(exif[start:])

    def load(self) -> Image.Image:
        try:
            is_jpeg, info, decoded, *_ = self._codec.Decoder(num_threads=0)(self._data)
        except NotImplementedError as error:
            raise unsupported(f"the JPEG XL is a rare variant ({error})") from error
        if is_jpeg:  # A recompressed JPEG comes back byte for byte, and so keeps its ids.
            return upright(Jpeg(bytes(decoded), self._check_size).load(), self._own_orientation)
        mode = "F" if info.mode == "F;16" else info.mode  # widened already
        if len(decoded) != info.width * info.height * PIXEL_BYTES.get(mode, 0):
            raise unsupported("the JPEG XL has grey and alpha of more than 8 bits")
        return colour.to_rgb(Image.frombytes(mode, (info.width, info.height), decoded))

    @staticmethod
    def is_cut(data: bytes) -> bool:
        return not data.startswith(SIGNATURE) and boxes.is_cut(data)


def _codestream(data: bytes) -> bytes:
    """Its first bytes. In a container it is one box, or numbered parts."""
    if data.startswith(SIGNATURE):
        return data[: len(SIGNATURE) + HEADER_BYTES]
    start = b""
    for kind, body, _ in boxes.boxes(data):
        if kind in (b"jxlc", b"jxlp") and len(start) < len(SIGNATURE) + HEADER_BYTES:
            start += body[4 if kind == b"jxlp" else 0 :][: len(SIGNATURE) + HEADER_BYTES]
    return start


def _parse_header(codestream: bytes) -> tuple[Size, int, bool]:
    """The stored size, the orientation, and whether the image is an animation."""
    bits = int.from_bytes(codestream[len(SIGNATURE) :], "little")
    left = 8 * (len(codestream) - len(SIGNATURE))

    def read(count: int) -> int:
        nonlocal bits, left
        if (left := left - count) < 0:
            raise truncated("the JPEG XL file ends within its header")
        bits, number = divmod(bits, 1 << count)
        return number

    def read_size() -> Size:
        def side() -> int:
            return 8 * (1 + read(5)) if in_eighths else 1 + read((9, 13, 18, 30)[read(2)])

        in_eighths = read(1)
        height, ratio = side(), RATIOS.get(read(3))
        return height * ratio[0] // ratio[1] if ratio else side(), height

    size = read_size()
    if read(1) or not read(1):  # all defaults, or no extra fields
        return size, 1, False
    orientation = 1 + read(3)
    if read(1):  # a size to show it at
        read_size()
    if read(1):  # a preview's size
        widths = (0, 0, 5, 9) if read(1) else (6, 8, 10, 12)
        read(widths[read(2)])
        if not read(3):
            read(widths[read(2)])
    return size, orientation, bool(read(1))

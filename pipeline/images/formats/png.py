"""PNG, less its text, profile and later frames, which may be broken or inflate without end."""

from __future__ import annotations

import io
import struct
import zlib
from contextlib import suppress

from PIL import Image, PngImagePlugin

from pipeline.errors import SampleError
from pipeline.images import colour, tags
from pipeline.images.containers import MAX_PARTS
from pipeline.images.formats import pillow
from pipeline.images.formats.reader import CheckSize, Reader, truncated

PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT")
TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
EXIF_KEYWORD, XMP_KEYWORD = b"Raw profile type exif", b"XML:com.adobe.xmp"
MAX_ORIENTATION_TEXT = 1 << 20
CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # by colour type
# An interlaced image's passes: the first column and row, and the steps between them.
ADAM7 = [(0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4)]
ADAM7 += [(0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2)]
# Pillow scales grey of 2 and 4 bits up to 8, but not its colour key.
COLOUR_KEY_SCALES = {"L;2": 85, "L;4": 17}


class Png(Reader):
    def __init__(self, data: bytes, check_size: CheckSize) -> None:
        self._data = data
        self._chunks, metadata = _split(data)
        first = [bytes(chunk[4:8]) for chunk in self._chunks].index(b"IDAT")
        header = b"".join([data[:8], *self._chunks[:first], self._chunks[first][:8]])
        self._file = PngImagePlugin.PngImageFile(io.BytesIO(header))
        self.size = self._file.size
        self._is_interlaced = bool(self._file.info.get("interlace"))
        exif = metadata.get(b"eXIf")
        if exif is None and EXIF_KEYWORD in metadata:
            with suppress(ValueError):
                exif = bytes.fromhex(b"".join(metadata[EXIF_KEYWORD].split(b"\n")[3:]).decode())
        self.orientation = tags.orientation(exif, metadata.get(XMP_KEYWORD))

    def load(self) -> Image.Image:
        coded = self._coded()
        image = pillow.decode(self._file, coded, self._is_interlaced)
        # Pillow leaves the rows black that the data does not reach, and says nothing. A cut chunk
        # has no checksum, so other bytes may stand in for its end.
        is_cut = not _is_whole(self._chunks[-1])
        if is_cut or self._is_interlaced or _last_row_is_zero(image):
            found, needed = _inflated_length(coded, self._needed_bytes()), self._needed_bytes()
            if found < needed or (is_cut and found > needed):
                raise truncated("the PNG's rows end early")
        return self._to_rgb(image, coded)

    def load_partly(self) -> Image.Image:
        coded = self._coded()
        return self._to_rgb(
            pillow.decode(self._file, coded, self._is_interlaced, partly=True), coded
        )

    @staticmethod
    def is_cut(data: bytes) -> bool:
        return b"IEND\xaeB`\x82" not in data

    def _coded(self) -> bytes:
        """Pillow skips the checksums of pixel data, and would decode a flipped bit as noise."""
        for chunk in filter(_is_whole, self._chunks):
            if zlib.crc32(chunk[4:-4]) != int.from_bytes(chunk[-4:]):
                raise SampleError("corrupt_image", "the PNG's pixel data fails its checksum")
        pixel_data = (chunk for chunk in self._chunks if chunk[4:8] == b"IDAT")
        return b"".join(chunk[8 : 8 + int.from_bytes(chunk[:4])] for chunk in pixel_data)

    def _needed_bytes(self) -> int:
        header = next(chunk for chunk in self._chunks if chunk[4:8] == b"IHDR")
        width, height, depth, colour_type = struct.unpack_from(">IIBB", header, 8)
        needed = 0
        for left, top, across, down in ADAM7 if self._is_interlaced else [(0, 0, 1, 1)]:
            if bits := len(range(left, width, across)) * depth * CHANNELS[colour_type]:
                needed += len(range(top, height, down)) * (1 + (bits + 7) // 8)
        return needed

    def _to_rgb(self, image: Image.Image, coded: bytes) -> Image.Image:
        key, (tile,) = self._file.info.get("transparency"), self._file.tile
        if key is not None and tile.args == "RGB;16B":
            self._file.tile = [tile._replace(args="RGB;16L")]
            low_bytes = pillow.decode(self._file, coded, self._is_interlaced, partly=True)
            self._file.tile = [tile]
            return colour.whiten_16_bit_key(image, low_bytes, key)
        if key is not None:
            scale = COLOUR_KEY_SCALES.get(str(tile.args))
            image.info["transparency"] = key * scale if scale and key * scale <= 255 else key
        return colour.to_rgb(image)


def _split(data: bytes) -> tuple[list[memoryview], dict[bytes, bytes]]:
    """The chunks that decide the pixels, and the metadata that may hold an orientation."""
    chunks, metadata = [], {}
    whole, start = memoryview(data), 8
    while start + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, start)
        chunk = whole[start : start + length + 12]
        if kind in (b"IEND", bytes(4)):
            break
        if kind in PIXEL_CHUNKS:
            chunks.append(chunk)
        elif kind == b"eXIf":
            metadata[kind] = bytes(chunk[8:-4])
        elif kind in TEXT_CHUNKS:
            keyword = bytes(chunk[8:40]).partition(b"\0")[0]
            if keyword in (EXIF_KEYWORD, XMP_KEYWORD) and keyword not in metadata:
                metadata[keyword] = _text(kind, bytes(chunk[9 + len(keyword) : -4]))
        if len(chunks) > MAX_PARTS:
            raise SampleError("corrupt_image", f"the PNG has over {MAX_PARTS:,} chunks")
        start += length + 12
    if not any(chunk[4:8] == b"IDAT" for chunk in chunks):
        raise ValueError("it has no pixel data")
    return chunks, metadata


def _text(kind: bytes, body: bytes) -> bytes:
    compressed = kind == b"zTXt" or (kind == b"iTXt" and body.startswith(b"\1"))
    if kind == b"zTXt":
        body = body[1:]
    elif kind == b"iTXt":
        body = body[2:].split(b"\0", 2)[-1]
    try:
        return zlib.decompressobj().decompress(body, MAX_ORIENTATION_TEXT) if compressed else body
    except zlib.error:
        return b""


def _is_whole(chunk: memoryview) -> bool:
    return len(chunk) == int.from_bytes(chunk[:4]) + 12


def _last_row_is_zero(image: Image.Image) -> bool:
    row = Image.new(image.mode, (image.width, 1))
    row.paste(image, (0, 1 - image.height))
    return not row.tobytes().strip(b"\0")


def _inflated_length(coded: bytes, enough: int) -> int:
    """Stops soon after `enough`, and holds little memory."""
    inflater, length = zlib.decompressobj(), 0
    for start in range(0, len(coded), 1 << 14):
        length += len(inflater.decompress(coded[start : start + (1 << 14)]))
        if length > enough or inflater.eof:
            break
    return length

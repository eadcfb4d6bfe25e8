"""AVIF and HEIC: one container, with AV1 or HEVC inside. Its boxes turn the image, not its EXIF."""

from __future__ import annotations

import io
import re
import struct

from PIL import AvifImagePlugin, Image

from pipeline.images import colour, settings, tags
from pipeline.images.arrays import Size
from pipeline.images.containers import ends_in_text
from pipeline.images.formats import boxes
from pipeline.images.formats.reader import CheckSize, Reader, import_codec, truncated, unsupported

EXIF_ITEM = re.compile(rb"(infe\x02.{7}|infe\x03.{9})Exif", re.DOTALL)
# AV1 closes its data with a bit that is set, and HEVC never holds such a run at all.
FILLING = bytes(8)


class Avif(Reader):
    is_cut = staticmethod(boxes.is_cut)

    def __init__(self, data: bytes, check_size: CheckSize) -> None:
        self._items = boxes.Items(data)
        # Pillow would fail on broken EXIF. Without any, it writes the boxes' orientation as EXIF.
        data, has_exif = EXIF_ITEM.subn(rb"\1none", data)
        # Images are decoded side by side already.
        with settings.overriding(
            AvifImagePlugin, DEFAULT_MAX_THREADS=1, DECODE_CODEC_CHOICE="auto"
        ):
            self._file = AvifImagePlugin.AvifImageFile(io.BytesIO(data))
        check_size(self._file.size)
        info = self._file.info
        self.orientation = tags.orientation(info.get("exif"), None if has_exif else info.get("xmp"))
        self._corner, self.size = _crop_box(self._items, self._file.size)

    def load(self) -> Image.Image:
        _check_for_filling(self._items, "AVIF")
        self._file.load()
        image = colour.to_rgb(self._file)
        if image.size == self.size:
            return image
        # Unlike `crop`, pasting does not depend on the program's MAX_IMAGE_PIXELS.
        cropped = Image.new("RGB", self.size)
        cropped.paste(image, (-self._corner[0], -self._corner[1]))
        return cropped


class Heic(Reader):
    """libheif crops and turns the image itself."""

    is_cut = staticmethod(boxes.is_cut)

    def __init__(self, data: bytes, check_size: CheckSize) -> None:
        self._items = boxes.Items(data)
        self._file = import_codec("pillow_heif", "HEIC").open_heif(io.BytesIO(data))
        self.size = self._file.size
        if before_cropping := self._items.primary_property(b"ispe"):
            check_size(struct.unpack_from(">II", before_cropping, boxes.VERSION_AND_FLAGS))

    def load(self) -> Image.Image:
        _check_for_filling(self._items, "HEIC")
        try:
            data, mode = self._file.data, self._file.mode
        except SyntaxError as error:  # pillow_heif's type for a feature that it lacks
            raise unsupported(f"the HEIC is a rare variant ({str(error).strip()})") from error
        image = Image.frombytes(mode, self._file.size, data, "raw", mode, self._file.stride)
        return colour.to_rgb(image)


def _check_for_filling(items: boxes.Items, format: str) -> None:
    """Both decoders take any bytes for pixel data."""
    for coded in items.coded_pictures():
        suspect = coded if format == "HEIC" else coded[-len(FILLING) :]
        if FILLING in bytes(suspect) or ends_in_text(coded):
            raise truncated(f"the {format} has other bytes in place of pixel data")


def _crop_box(items: boxes.Items, size: Size) -> tuple[tuple[int, int], Size]:
    """The corner and size of the clean aperture, which Pillow ignores. A broken one is no crop."""
    box = items.primary_property(b"clap")
    if box is None or len(box) < 32:
        return (0, 0), size
    numbers = struct.unpack_from(">IIIIiIiI", box)
    if not all(numbers[1::2]):
        return (0, 0), size
    width, height, across, down = (a / b for a, b in zip(numbers[::2], numbers[1::2], strict=True))
    left, top = int(across + (size[0] - width) / 2), int(down + (size[1] - height) / 2)
    width, height = round(width), round(height)
    fits = 0 <= left < left + width <= size[0] and 0 <= top < top + height <= size[1]
    return ((left, top), (width, height)) if fits else ((0, 0), size)

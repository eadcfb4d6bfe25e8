"""A GIF's first frame."""

from __future__ import annotations

import io
import re
import struct

from PIL import GifImagePlugin, Image

from pipeline.images import colour, settings
from pipeline.images.arrays import Size
from pipeline.images.containers import ends_in_text
from pipeline.images.formats import pillow
from pipeline.images.formats.reader import CheckSize, Reader, truncated

BLOCK = re.compile(rb"[!,;]")  # an extension, a frame, or the end


class Gif(Reader):
    def __init__(self, data: bytes, check_size: CheckSize) -> None:
        self._data, canvas = data, _canvas_size(data)
        check_size(canvas)
        strategy = GifImagePlugin.LoadingStrategy.RGB_AFTER_FIRST
        with (
            settings.allowing(canvas),
            settings.overriding(GifImagePlugin, LOADING_STRATEGY=strategy),
        ):
            self._file = GifImagePlugin.GifImageFile(io.BytesIO(data))
        self.size = self._file.size

    def load(self) -> Image.Image:
        # Zeros or text after a cut can pass for pixel data.
        data, end = self._data, _chain_end(self._data, self._file.tile[0].offset)
        if end > len(data) or data[end - 2 : end + 2] == bytes(4) or ends_in_text(data[:end]):
            raise truncated("the GIF's pixel data breaks off")
        return self._load(partly=False)

    def load_partly(self) -> Image.Image:
        return self._load(partly=True)

    @staticmethod
    def is_cut(data: bytes) -> bool:
        return not data.endswith(b"\0;")

    def _load(self, *, partly: bool) -> Image.Image:
        (tile,), key = self._file.tile, self._file.info.get("transparency")
        image = frame = pillow.decode(self._file, self._data[tile.offset :], partly=partly)
        if tile.extents and frame.size != self.size:
            image = Image.new(frame.mode, self.size, key or 0)
            if frame.mode == "P" and self._file.palette:
                image.putpalette(self._file.palette)
            image.paste(frame, tile.extents)
        if key is not None:
            image.info["transparency"] = key
        return colour.to_rgb(image)


def _canvas_size(data: bytes) -> Size:
    """The first frame may be larger than its screen, and Pillow allocates for it as it opens."""
    width, height, flags = struct.unpack_from("<HHB", data, 6)
    position = 13 + (6 << (flags & 7) if flags & 0x80 else 0)
    while (block := BLOCK.search(data, position)) and block[0] == b"!":
        position = _chain_end(data, block.end() + 1) + 1
    if not block or block[0] == b";":
        raise ValueError("it has no frame")
    left, top, across, down = struct.unpack_from("<4H", data, block.end())
    return max(width, left + across), max(height, top + down)


def _chain_end(data: bytes, position: int) -> int:
    """Data comes in pieces that each start with their length. A length of 0 ends them."""
    last = len(data) - data.endswith(b";")  # Some writers go straight to the file's end.
    while position < last and data[position]:
        position += data[position] + 1
    return position

"""BMP."""

from __future__ import annotations

import io

from PIL import BmpImagePlugin, Image

from pipeline.images import colour, settings
from pipeline.images.formats import pillow
from pipeline.images.formats.reader import CheckSize, Reader, unsupported

HEADER_SIZES = (12, 16, 40, 52, 56, 64, 108, 124)


class Bmp(Reader):
    def __init__(self, data: bytes, check_size: CheckSize) -> None:
        self._data = data
        self.size = self._open().size

    def load(self) -> Image.Image:
        return colour.to_rgb(pillow.load(self._open(), self._data))

    def load_partly(self) -> Image.Image:
        return colour.to_rgb(pillow.load(self._open(), self._data, partly=True))

    @staticmethod
    def is_cut(data: bytes) -> bool:
        return len(data) < int.from_bytes(data[2:6], "little")

    def _open(self) -> BmpImagePlugin.BmpImageFile:
        try:
            with settings.overriding(BmpImagePlugin, USE_RAW_ALPHA=False):
                return BmpImagePlugin.BmpImageFile(io.BytesIO(self._data))
        except OSError as error:
            has_header = int.from_bytes(self._data[14:18], "little") in HEADER_SIZES
            if has_header and str(error).startswith("Unsupported") and not self.is_cut(self._data):
                raise unsupported(f"the BMP is a rare variant ({error})") from error
            raise

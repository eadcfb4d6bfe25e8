"""Decoded pixels in NumPy's memory, where the kernels read them without a copy.

Every array here is uint8 [height, width, 3], and its memory goes on for some bytes after its last
pixel. So the kernels can read whole words and vectors, however the array is sliced or turned.
"""

from __future__ import annotations

import weakref
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image

from pipeline.images.settings import in_one_piece

Size = tuple[int, int]

# malloc recycles smaller blocks itself, and a larger one is not worth keeping.
RECYCLED_BYTES = range(16 << 20, 100 << 20)
SPARE_BYTES = 32
BAND_PIXELS = 1 << 19

# By EXIF's number for the orientation.
UPRIGHTING = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
SIDEWAYS, UPWARDS, LEFTWARDS = (5, 6, 7, 8), (3, 4, 7, 8), (2, 3, 6, 7)

_spare: deque[np.ndarray] = deque(maxlen=2)


def empty_pixels(size: Size, channels: int = 3) -> np.ndarray:
    """A large array takes over the memory of one that was freed, and so faults in no pages."""
    width, height = size
    needed = channels * width * height + SPARE_BYTES
    if needed in RECYCLED_BYTES:
        memory = None
        with suppress(IndexError):
            memory = _spare.pop()
        if memory is None or len(memory) < needed:
            memory = np.empty(needed, np.uint8)
        # Behind a memoryview, `flat` is the base of all its views, and so outlives them.
        flat = np.frombuffer(memory.data, np.uint8, needed)
        weakref.finalize(flat, _spare.append, memory)
    else:
        flat = np.empty(needed, np.uint8)
    return flat[:-SPARE_BYTES].reshape(height, width, channels)


def pixels_of(image: Image.Image) -> np.ndarray:
    """An RGB image as an array. Unlike `np.asarray`, this copies without the GIL, if at all."""
    if isinstance(image, ArrayImage) and image.stored is not None:
        return _turned(image.stored, image.orientation)
    pixels = empty_pixels(image.size, channels=4)
    target = Image.frombuffer("RGBX", image.size, pixels, "raw", "RGBX", 0, 1)
    target.readonly = 0
    # In bands, because pasting converts the whole of what it is given.
    band = Image.new("RGB", (image.width, min(image.height, BAND_PIXELS // image.width + 1)))
    for top in range(0, image.height, band.height):
        band.paste(image, (0, -top))
        target.paste(band, (0, top))
    return pixels[..., :3]


def upright(image: Image.Image, orientation: int) -> Image.Image:
    """An array is not copied for this, since the resize reads in any direction."""
    if orientation not in UPRIGHTING:
        return image
    if isinstance(image, ArrayImage) and image.stored is not None:
        return ArrayImage(pixels_of(image), orientation)
    return image.transpose(UPRIGHTING[orientation])


def plain_image(image: Image.Image) -> Image.Image:
    """The image in Pillow's own class and memory."""
    if isinstance(image, ArrayImage) and image.stored is not None:
        with in_one_piece(image.size):
            return upright(Image.fromarray(image.stored), image.orientation)
    return image if type(image) is Image.Image else image.copy()


class ArrayImage(Image.Image):
    """An RGB image whose pixels stay in an array until one of Pillow's methods needs them."""

    stored: np.ndarray | None = None

    def __init__(self, stored: np.ndarray, orientation: int = 1) -> None:
        super().__init__()
        self.stored, self.orientation = stored, orientation
        height, width, _ = _turned(stored, orientation).shape
        # Pillow's documentation has subclasses set these two.
        self._mode, self._size = "RGB", (width, height)

    def load(self) -> Any:
        if self.stored is not None:
            self.im, self.stored = plain_image(self).im, None
        return super().load()


def _turned(stored: np.ndarray, orientation: int) -> np.ndarray:
    pixels = stored.swapaxes(0, 1) if orientation in SIDEWAYS else stored
    return pixels[:: -1 if orientation in UPWARDS else 1, :: -1 if orientation in LEFTWARDS else 1]

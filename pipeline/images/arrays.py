"""Decoded pixels in NumPy's memory, where the resize reads them without a copy.

Every array here is uint8 [height, width, 3], and its memory goes on for a byte after each pixel.
So the resize can read a pixel as one 32-bit word, however the array is sliced or turned.
"""

from __future__ import annotations

import weakref
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image

Size = tuple[int, int]

# malloc recycles smaller blocks itself, and a larger one is not worth keeping.
RECYCLED_BYTES = range(16 << 20, 100 << 20)
BAND_PIXELS = 1 << 19

_spare: deque[np.ndarray] = deque(maxlen=2)


def empty_pixels(size: Size, channels: int = 3) -> np.ndarray:
    """A large array takes over the memory of one that was freed, and so faults in no pages."""
    width, height = size
    needed = channels * width * height + 1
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
    return flat[:-1].reshape(height, width, channels)


def pixels_of(image: Image.Image) -> np.ndarray:
    """An RGB image as an array. Unlike `np.asarray`, this copies without the GIL, if at all."""
    if isinstance(image, ArrayImage) and image.pixels is not None:
        return image.pixels
    pixels = empty_pixels(image.size, channels=4)
    target = Image.frombuffer("RGBX", image.size, pixels, "raw", "RGBX", 0, 1)
    target.readonly = 0
    # In bands, because pasting converts the whole of what it is given.
    band = Image.new("RGB", (image.width, min(image.height, BAND_PIXELS // image.width + 1)))
    for top in range(0, image.height, band.height):
        band.paste(image, (0, -top))
        target.paste(band, (0, top))
    return pixels[..., :3]


class ArrayImage(Image.Image):
    """An RGB image whose pixels stay in an array until one of Pillow's methods needs them."""

    pixels: np.ndarray | None = None

    def __init__(self, pixels: np.ndarray) -> None:
        super().__init__()
        # Pillow's documentation has subclasses set these two.
        self._mode, self._size = "RGB", (pixels.shape[1], pixels.shape[0])
        self.pixels = pixels

    def load(self) -> Any:
        if self.pixels is not None:
            self.im, self.pixels = Image.fromarray(self.pixels).im, None
        return super().load()

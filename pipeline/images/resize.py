"""Pillow's resize with the horizontal pass first, bit for bit, at vector speed.

Ids depend on the order of the passes, and Pillow changes it by version and by the image's shape.
The arithmetic is in resize.ll.
"""

from __future__ import annotations

import math

import numpy as np
from PIL import Image

from pipeline.images.arrays import Size, pixels_of
from pipeline.images.native import Kernels, kernels

Box = tuple[int, int, int, int]
"""Left, top, width and height."""

BICUBIC, BOX = Image.Resampling.BICUBIC, Image.Resampling.BOX
VECTOR_BYTES = 64


def resize(image: Image.Image, size: Size, crop: Box, halvings: int = 0) -> np.ndarray:
    """A part of an RGB image scaled to `size` with the bicubic filter, as uint8 [height, width, 3].

    Before that, the box filter halves the image `halvings` times.
    """
    left, top, width, height = crop
    if not (0 <= left < left + width <= size[0] and 0 <= top < top + height <= size[1]):
        raise ValueError(f"the crop {crop} does not lie within {size}")
    if min(image.size) >> halvings < 1:
        raise ValueError(f"an image of {image.size} has no pixels after {halvings} halvings")
    if not (compiled := kernels()):
        return _resize_with_pillow(image, size, crop, halvings)
    pixels = pixels_of(image)
    for _ in range(halvings):
        half = pixels.shape[1] // 2, pixels.shape[0] // 2
        pixels = _scale(compiled, pixels, half, (0, 0, *half), is_box=True)
    if pixels.shape[1::-1] == size and pixels.strides[1] == 3:
        return pixels[top : top + height, left : left + width].copy()
    return _scale(compiled, pixels, size, crop, is_box=False).copy()


def resize_lanczos(image: Image.Image, size: Size, crop: Box) -> np.ndarray:
    """Like `resize`, with the Lanczos filter and at Pillow's speed."""
    left, top, width, height = crop
    wide = image.resize((size[0], image.height), Image.Resampling.LANCZOS)
    columns = wide.crop((left, 0, left + width, image.height))
    scaled = columns.resize((width, size[1]), Image.Resampling.LANCZOS)
    return np.array(scaled.crop((0, top, width, top + height)))


def resize_in_use() -> str:
    """`vector (CPU)`, with LLVM's name for the CPU, or `pillow`, which is slower."""
    return f"vector ({compiled.cpu})" if (compiled := kernels()) else "pillow"


def _scale(
    compiled: Kernels, pixels: np.ndarray, size: Size, crop: Box, *, is_box: bool
) -> np.ndarray:
    left, top, width, height = crop
    # The vertical pass reads no rows but these.
    scale = len(pixels) / size[1]
    reach = 2 * max(1, scale) + 1
    start = max(0, math.floor(top * scale - reach))
    rows = slice(start, math.ceil((top + height) * scale + reach))
    turned = _pass(compiled, pixels, rows, size[0], left, width, is_box)
    return _pass(compiled, turned, slice(0, width), size[1], top, height, is_box)


def _pass(
    compiled: Kernels,
    pixels: np.ndarray,
    rows: slice,
    scaled: int,
    first: int,
    count: int,
    is_box: bool,
) -> np.ndarray:
    """[count, height, 3]: each row scaled, cropped and made a column. Only `rows` are set."""
    height, width, _ = pixels.shape
    source, line = pixels[rows], 3 * height + VECTOR_BYTES
    target = np.empty(count * line, np.uint8)
    most_taps = math.ceil(4 * max(1, width / scaled)) + 2
    tile = np.empty((width + 1) * VECTOR_BYTES, np.uint8)
    windows, weights = np.empty((count, 2), np.int64), np.empty((count, most_taps), np.int64)
    compiled.resize_rows(
        *(source.ctypes.data, *source.shape[:2], *source.strides[:2]),
        *(target.ctypes.data + 3 * rows.start, line),
        # At the same size both filters copy, and the box does so in one tap.
        *(scaled, first, count, is_box or scaled == width),
        -(-tile.ctypes.data // VECTOR_BYTES) * VECTOR_BYTES,  # a column to a cache line
        *(windows.ctypes.data, weights.ctypes.data, most_taps),
    )
    return np.ndarray((count, height, 3), np.uint8, target, strides=(line, 3, 1))


def _resize_with_pillow(image: Image.Image, size: Size, crop: Box, halvings: int) -> np.ndarray:
    def in_two_passes(image: Image.Image, size: Size, filter: Image.Resampling) -> Image.Image:
        return image.resize((size[0], image.height), filter).resize(size, filter)

    for _ in range(halvings):
        image = in_two_passes(image, (image.width // 2, image.height // 2), BOX)
    left, top, width, height = crop
    scaled = np.asarray(in_two_passes(image, size, BICUBIC))
    return scaled[top : top + height, left : left + width].copy()

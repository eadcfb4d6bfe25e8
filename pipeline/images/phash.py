"""A 64-bit perceptual hash, which most recompressed or rescaled copies of an image share.

Its bits say which of the 8×8 lowest cosine waves of the brightness lie above their median. Hashes
are stored, so the arithmetic must not change. Every pixel counts: the noise of a sample of them
would flip the bits near the median.
"""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from PIL import Image

from pipeline.images.arrays import pixels_of
from pipeline.images.native import kernels

CELLS, WAVES = 16, 8
# Rounding to this share of a level makes waves that are absent exactly 0, on every machine.
STEPS_IN_A_LEVEL = 4096
MIRRORED = (-1.0) ** np.arange(WAVES)


class _Axis(NamedTuple):
    edges: np.ndarray
    waves: np.ndarray  # [WAVES, cells]


def perceptual_hash(image: Image.Image) -> int:
    """Of an upright RGB image, before any view. It is unsigned, and 0 for one flat colour."""
    pixels = pixels_of(image)
    # The sums run along the memory, and the waves are turned in place of the pixels.
    is_sideways = abs(pixels.strides[0]) < abs(pixels.strides[1])
    pixels = pixels.swapaxes(0, 1) if is_sideways else pixels
    upwards, leftwards = pixels.strides[0] < 0, pixels.strides[1] < 0
    pixels = pixels[:: -1 if upwards else 1, :: -1 if leftwards else 1]

    down, across = _axis(pixels.shape[0]), _axis(pixels.shape[1])
    waves = down.waves.dot(_sum_cells(pixels, down.edges, across.edges)).dot(across.waves.T)
    waves[0, 0] = 0  # the mean
    waves = waves * MIRRORED[:, None] if upwards else waves
    waves = waves * MIRRORED if leftwards else waves
    steps = np.rint(waves.T if is_sideways else waves).ravel()
    return int.from_bytes(np.packbits(steps > np.sort(steps)[31]).tobytes())


@lru_cache(4096)
def _axis(length: int) -> _Axis:
    cells = min(CELLS, length)
    edges = np.arange(cells + 1, dtype=np.int64) * length // cells
    # Each wave's exact mean over each cell, so that the cells' uneven widths do not show.
    turns = np.pi * np.arange(1, WAVES)[:, None]
    means = np.diff(np.sin(turns * edges / length)) / turns / np.diff(edges)
    return _Axis(edges, np.vstack([np.full(cells, 1 / length), means]) * STEPS_IN_A_LEVEL**0.5)


def _sum_cells(pixels: np.ndarray, tops: np.ndarray, lefts: np.ndarray) -> np.ndarray:
    """A pixel's fourth byte may count too. It is the same everywhere, so it moves only the mean."""
    if not (compiled := kernels()):
        bands = (band.sum(axis=0, dtype=np.uint32) for band in np.split(pixels, tops[1:-1]))
        return np.add.reduceat(np.stack(list(bands)).sum(axis=2), lefts[:-1], axis=1)
    sums = np.empty((len(tops) - 1, len(lefts) - 1))
    compiled.sum_cells(
        *(pixels.ctypes.data, *pixels.strides[:2]),
        *(tops.ctypes.data, len(tops) - 1, lefts.ctypes.data, len(lefts) - 1, sums.ctypes.data),
    )
    return sums

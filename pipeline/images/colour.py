"""Every pixel format becomes 8-bit RGB, with what is transparent on white."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from PIL import Image

from pipeline.errors import SampleError

BITS_PER_SAMPLE, PHOTOMETRIC, WHITE_IS_ZERO = 258, 262, 0


def to_rgb(image: Image.Image, tiff_tags: Mapping[int, object]) -> Image.Image:
    if image.mode.startswith("I;16"):
        image = _scale_integers(image, tiff_tags)
    elif image.mode in ("I", "F"):
        image = _scale_floats(image)
    if image.has_transparency_data:
        rgba = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(rgba, mask=rgba)
    if image.mode != "RGB":
        image = image.convert("RGB")
        image.info.clear()
    return image


def whiten_16_bit_key(high: Image.Image, low: Image.Image, key: tuple[int, ...]) -> Image.Image:
    """Applies a colour key to 16-bit RGB, given as images of its high and its low bytes."""
    keyed = (np.asarray(high) == [value >> 8 for value in key]).all(axis=2)
    keyed &= (np.asarray(low) == [value & 255 for value in key]).all(axis=2)
    high.paste((255, 255, 255), mask=Image.fromarray(keyed))
    return high


def _scale_integers(image: Image.Image, tiff_tags: Mapping[int, object]) -> Image.Image:
    """Keeps the high byte, as Pillow does for 16-bit colour, so grey and colour twins agree."""
    values = np.asarray(image)
    grey = (values >> (4 if tiff_tags.get(BITS_PER_SAMPLE) == (12,) else 8)).astype(np.uint8)
    if tiff_tags.get(PHOTOMETRIC) == WHITE_IS_ZERO:
        grey = ~grey
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _scale_floats(image: Image.Image) -> Image.Image:
    values = np.asarray(image)
    if image.mode == "I" or not (values.min() >= 0 and values.max() <= 1):
        raise SampleError(
            "unsupported_image",
            f"the image holds measurements from {values.min()} to {values.max()}, with no agreed "
            "black and white; convert it to 8 or 16 unsigned bits",
        )
    scaled = values * 255
    return Image.fromarray(scaled.round(out=scaled).astype(np.uint8))

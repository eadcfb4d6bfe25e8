"""Every pixel format becomes 8-bit RGB, with what is transparent on white."""

from __future__ import annotations

import numpy as np
from PIL import Image

from pipeline.errors import SampleError


def to_rgb(image: Image.Image, bits: int = 16, white_is_zero: bool = False) -> Image.Image:
    """The last two describe grey of more than 8 bits, which Pillow leaves as it is stored."""
    if image.mode.startswith("I;16") or image.mode in ("I", "F"):
        values = np.asarray(image)
        # The high byte, as Pillow takes for 16-bit colour, so that grey and colour twins agree.
        is_unsigned = values.dtype.kind == "u"
        grey = (values >> bits - 8).astype(np.uint8) if is_unsigned else _scale_floats(values)
        if white_is_zero:
            grey = ~grey
        if "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255
        image = Image.fromarray(grey)
    if image.mode == "La":
        image = image.convert("LA")
    if image.has_transparency_data:
        rgba = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(rgba, mask=rgba)
    if image.mode != "RGB":
        image = image.convert("RGB")
    image.info = {}
    return image


def whiten_16_bit_key(high: Image.Image, low: Image.Image, key: tuple[int, ...]) -> Image.Image:
    """Applies a colour key to 16-bit RGB, given as images of its high and its low bytes."""
    keyed = (np.asarray(high) == [value >> 8 for value in key]).all(axis=2)
    keyed &= (np.asarray(low) == [value & 255 for value in key]).all(axis=2)
    high.paste((255, 255, 255), mask=Image.fromarray(keyed))
    return high


def _scale_floats(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind != "f" or not (values.min() >= 0 and values.max() <= 1):
        raise SampleError(
            "unsupported_image",
            f"the image holds measurements from {values.min()} to {values.max()}, with no agreed "
            "black and white; convert it to 8 or 16 unsigned bits",
        )
    scaled = values * 255
    return scaled.round(out=scaled).astype(np.uint8)

"""A fixed image that each worker encodes at its start, so that workers can be compared."""

from __future__ import annotations

import numpy as np

from pipeline.model.spec import EncoderSpec, ImageEncoder

GRID_SIDE = 16


def encode_probe(encoder: ImageEncoder, spec: EncoderSpec) -> np.ndarray:
    side = GRID_SIDE * spec.patch_size
    down, across, colour = np.indices((side, side, 3))
    pixels = (down * (colour + 1) + across * across // side * (3 - colour)).astype(np.uint8)
    return encoder.encode_pixels([pixels]).ids[0]

"""Fixed images that each worker encodes at its start, so that workers can be compared."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence

import numpy as np

from pipeline.errors import ShardtokError
from pipeline.images.views import View
from pipeline.model.spec import EncoderSpec, ImageEncoder
from pipeline.output.probe import Probe
from pipeline.output.runs import library_versions

PATTERN = "noise 1"
"""Change this with the images. A stored probe of another name is replaced, and not compared."""
LEAST_TOKENS = 256
MOST_VALUES = 4096
ID_TOLERANCES = {"fp32": 0.02, "fp16": 0.06, "bf16": 0.25}
"""The share of ids that may differ. Rounding changes up to 1% in fp16, and 10% in bf16."""
LATENT_TOLERANCES = {"fp32": 0.01, "fp16": 0.03, "bf16": 0.1}


def encode_probe(encoder: ImageEncoder, spec: EncoderSpec, views: Sequence[View]) -> Probe:
    """The images have a size that the job gives its own, since an encoder may take no other."""
    patch, discrete = spec.patch_size, spec.codebook_size is not None
    side = math.isqrt(LEAST_TOKENS) * patch
    width, height = min(view.geometry((side, side), patch).processed_size for view in views)
    count = math.ceil(LEAST_TOKENS * patch**2 / (width * height))
    images = (probe_image(width, height, number) for number in range(count))
    values = np.concatenate([encoder.encode_pixels([each]).ids[0].ravel() for each in images])
    if not np.isfinite(values).all():
        raise ShardtokError("the encoder's answer to the probe image is not finite.")
    # An odd step does not stay in a few columns of a grid whose side is a power of two.
    values = values[:: math.ceil(values.size / MOST_VALUES) | 1]
    details = {**encoder.details, **library_versions("shardtok", "torch")}
    tolerances = ID_TOLERANCES if discrete else LATENT_TOLERANCES
    return Probe(
        name=f"{PATTERN}, {width}x{height}",
        values=values.tolist(),
        discrete=discrete,
        tolerance=tolerances.get(details.get("precision", ""), tolerances["fp16"]),
        settings={name: str(value) for name, value in details.items()},
    )


def probe_image(width: int, height: int, number: int) -> np.ndarray:
    """Noise at several scales, so that patches differ as a photograph's do.

    It comes from a hash and integer arithmetic, which no library's version changes.
    """
    total = np.zeros((height, width, 3), np.uint16)
    for cell, weight in ((32, 4), (8, 2), (2, 1), (1, 1)):
        shape = math.ceil(height / cell), math.ceil(width / cell), 3
        noise = hashlib.shake_128(f"{number} {cell}".encode()).digest(math.prod(shape))
        cells = np.frombuffer(noise, np.uint8).reshape(shape).astype(np.uint16)
        total += weight * cells.repeat(cell, 0).repeat(cell, 1)[:height, :width]
    return (total // 8).astype(np.uint8)

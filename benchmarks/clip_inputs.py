"""What the CLIP benchmarks run on: SigLIP, and scikit-image's photographs."""

from __future__ import annotations

import io
from importlib.resources import files
from pathlib import Path

import numpy as np
from PIL import Image

from pipeline.clip.openvino.model import OpenVinoClip
from pipeline.images.decode import decode_image
from pipeline.shards.write import ShardWriter

SIGLIP = "google/siglip-base-patch16-224"
EXPORTS_HELP = "keep the model's OpenVINO exports in this folder, for the next run"
# Model-labelled.
CAPTIONS = {
    "astronaut.png": "an astronaut",
    "chelsea.png": "a cat",
    "coffee.png": "a cup of coffee",
    "rocket.jpg": "a rocket",
    "coins.png": "old coins",
    "motorcycle_left.png": "a motorcycle",
    "camera.png": "a man with a camera",
    "hubble_deep_field.jpg": "distant galaxies",
}


def exported(model: str, weights: str, exports: Path) -> Path:
    if not (exports / weights).is_dir():
        OpenVinoClip.load(model, weights=weights).save(exports / weights)
    return exports / weights


def photographs() -> list[tuple[Image.Image, str]]:
    folder = files("skimage.data")
    return [(decode_image((folder / name).read_bytes()), text) for name, text in CAPTIONS.items()]


def write_half_swapped(shard: Path, samples: int, megapixels: float) -> None:
    images, captions = zip(*photographs(), strict=True)
    jpegs = [_as_jpeg(image, megapixels) for image in images]
    with open(shard, "wb") as file, ShardWriter(file) as tar:
        for n in range(samples):
            # Eight in a row have eight captions, so a batch saves no work on repeated ones.
            caption = captions[(n + 2 * (n % 2)) % len(captions)]
            tar.add(f"{n:06d}", {"jpg": jpegs[n % len(jpegs)], "txt": caption.encode()})


def _as_jpeg(image: Image.Image, megapixels: float) -> bytes:
    """With a sensor's grain, since an enlarged image alone would decode too easily."""
    scale = (megapixels * 1e6 / (image.width * image.height)) ** 0.5
    pixels = np.asarray(image.resize((round(image.width * scale), round(image.height * scale))))
    grain = np.random.default_rng(0).integers(-6, 7, (*pixels.shape[:2], 1), np.int16)
    file = io.BytesIO()
    Image.fromarray((pixels + grain).clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=90)
    return file.getvalue()

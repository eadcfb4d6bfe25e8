"""Corpora of real photographs, and processes of their own for what measures memory."""

from __future__ import annotations

import io
import multiprocessing
import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from pipeline.images.views import View
from pipeline.shards.write import ShardWriter

T = TypeVar("T")

ROOT = Path(__file__).parents[2]
H100_TOKEN_BUDGET = 256 * 132


def make_model(folder: Path) -> Path:
    from pipeline.model.generate import generate_checkpoint

    folder.mkdir()
    generate_checkpoint(folder)
    return folder


@cache
def jpegs(size: tuple[int, int]) -> list[bytes]:
    """scikit-image's photographs, tiled and not enlarged, so that they keep their detail."""
    from skimage import data

    files = []
    for pixels in (data.astronaut(), data.coffee(), data.chelsea(), data.rocket()):
        photograph, canvas, file = Image.fromarray(pixels), Image.new("RGB", size), io.BytesIO()
        for top in range(0, size[1], photograph.height):
            for left in range(0, size[0], photograph.width):
                canvas.paste(photograph, (left, top))
        canvas.save(file, "JPEG", quality=90)
        files.append(file.getvalue())
    return files


def sized_by_pillow(image: Image.Image, view: View, patch_size: int = 16) -> np.ndarray:
    """The view's pixels, as a script without shardtok's resize would make them."""
    geometry = view.geometry(image.size, patch_size)
    (left, top), (width, height) = geometry.crop, geometry.processed_size
    scaled = image.resize(geometry.scaled_size, Image.Resampling.BICUBIC)
    return np.asarray(scaled.crop((left, top, left + width, top + height)))


def write_corpus(folder: Path, samples: Sequence[int], size: tuple[int, int]) -> Path:
    """A shard for each number in `samples`. A comment gives each JPEG bytes of its own."""
    images = jpegs(size)
    folder.mkdir(parents=True)
    for shard, count in enumerate(samples):
        with open(folder / f"{shard:05d}.tar", "wb") as file, ShardWriter(file) as tar:
            for index in range(count):
                key, image = f"{shard:05d}{index:05d}", images[index % len(images)]
                image = image[:20] + b"\xff\xfe\x00\x0c" + key.encode() + image[20:]
                tar.add(key, {"jpg": image, "txt": b"a photograph"})
    return folder


def in_new_process(function: Callable[..., T], *arguments: Any) -> T:
    # Ray's workers import the stand-in from here too.
    os.environ["PYTHONPATH"] = str(ROOT)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_megabytes() -> float:
    """This process's highest resident set. Unlike `getrusage`, it leaves its parent's out."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1.024e-3

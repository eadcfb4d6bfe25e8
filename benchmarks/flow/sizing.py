"""Decoding and sizing against plain Pillow, and the cores that it takes to feed one GPU."""

from __future__ import annotations

import hashlib
import io
import math
import resource
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.flow.workload import jpegs, sized_by_pillow
from benchmarks.timing import Spread, print_table
from pipeline import Job
from pipeline.images.decode import OpenImage
from pipeline.images.phash import perceptual_hash
from pipeline.images.resize import resize_in_use
from pipeline.images.views import parse_views
from pipeline.model.config import TokenizerConfig
from pipeline.shards.sample import Sample
from pipeline.tokenize.prepared import Prepared
from pipeline.tokenize.preprocess import Preprocessor

SIZES = [(256, 256), (512, 512), (1024, 768), (2048, 1536), (4000, 3000)]
VIEWS = ["bucket:256", "bucket:512", "native:800"]
ASSUMED_IMAGES_A_SECOND = 225
"""On an H100, at 1,024 tokens. It is a figure on paper."""
LOAD = 0.7
COPIES = {
    "JPEG of quality 90": (1.0, "JPEG", 90),
    "JPEG of quality 50": (1.0, "JPEG", 50),
    "WebP of quality 80": (1.0, "WEBP", 80),
    "half the size": (0.5, "BMP", 0),
    "1.3 times the size": (1.3, "BMP", 0),
    "0.7 times the size, JPEG of quality 85": (0.7, "JPEG", 85),
}


def cores_for_a_gpu(_folder: Path, _model: Path, rounds: int) -> None:
    """Cores at 70% load for a GPU assumed to do 225 images of 1,024 tokens a second (ms a JPEG)."""
    print(f"\nThe resize in use: {resize_in_use()}")
    rows = [
        ["{}×{}".format(*size), *(_cell(size, view, rounds) for view in VIEWS)] for size in SIZES
    ]
    print_table(["JPEG", *VIEWS], rows)
    print("\nUnder bucket:512, as multiples of plain Pillow's speed. All times are CPU times.")
    headings = "resize", "decode and size", "ms", "page faults", "Pillow's page faults"
    print_table(["JPEG", *headings], [_against_pillow(size, rounds) for size in SIZES[2:]])
    print("\nsha256 and the perceptual hash together, as shares of the time of:")
    print_table(["JPEG", "decoding", "decoding and sizing"], [_hashing(s, rounds) for s in SIZES])
    print_table(["a copy of a photograph", "has its perceptual hash"], _copies())


def _hashing(size: tuple[int, int], rounds: int) -> list[str]:
    """Each hash follows its image's decoding, as in a run, and so finds the caches as they are."""
    (view,), patch_size = parse_views(["bucket:512"]), TokenizerConfig().patch_size
    seconds = []
    for data in jpegs(size) * rounds:
        times = [time.thread_time()]
        image = OpenImage(data).decode()
        times.append(time.thread_time())
        hashlib.sha256(data).digest()
        perceptual_hash(image)
        times.append(time.thread_time())
        view.apply(image, patch_size)
        seconds.append(np.diff([*times, time.thread_time()]))
    decoding, hashing, sizing = np.median(seconds, axis=0)
    return ["{}×{}".format(*size), *(f"{hashing / s:.1%}" for s in (decoding, decoding + sizing))]


def _copies() -> list[tuple[str, str]]:
    """On 120 random crops of ten of scikit-image's photographs."""
    from skimage import data

    names = "astronaut coffee chelsea rocket camera hubble_deep_field immunohistochemistry"
    random, originals = np.random.default_rng(0), []
    for name in [*names.split(), "retina", "coins", "moon"] * 12:
        photograph = Image.fromarray(getattr(data, name)()).convert("RGB")
        left, top, right, bottom = random.uniform(0, 0.2, 4) * (photograph.size * 2)
        box = left, top, photograph.width - right, photograph.height - bottom
        originals.append(photograph.crop(box))

    def keeps_hash(image: Image.Image, scale: float, format: str, quality: int) -> bool:
        file = io.BytesIO()
        copy = image.resize((round(image.width * scale), round(image.height * scale)))
        copy.save(file, format, quality=quality)
        return perceptual_hash(OpenImage(file.getvalue()).decode()) == perceptual_hash(image)

    return [
        (name, f"{np.mean([keeps_hash(image, *recipe) for image in originals]):.0%}")
        for name, recipe in COPIES.items()
    ]


def _against_pillow(size: tuple[int, int], rounds: int) -> list[str]:
    (view,), files = parse_views(["bucket:512"]), jpegs(size)
    patch_size = TokenizerConfig().patch_size
    geometry = view.geometry(size, patch_size)

    def our_resize(image: Image.Image) -> np.ndarray:
        return view.apply(image, patch_size)[0]

    def pillows_resize(image: Image.Image) -> Image.Image:
        return image.resize(geometry.scaled_size, Image.Resampling.BICUBIC)

    def ours(data: bytes) -> np.ndarray:
        return our_resize(OpenImage(data).decode())

    def pillows(data: bytes) -> np.ndarray:
        return sized_by_pillow(Image.open(io.BytesIO(data)), view, patch_size)

    if not all(np.array_equal(ours(data), pillows(data)) for data in files):
        raise AssertionError(f"the pixels differ from Pillow's at {size}")
    our_resizing, pillows_resizing = _side_by_side(
        rounds,
        (our_resize, [OpenImage(data).decode() for data in files]),
        (pillows_resize, [Image.open(io.BytesIO(data)).copy() for data in files]),
    )
    our_whole, pillows_whole = _side_by_side(rounds, (ours, files), (pillows, files))
    return [
        "{}×{}".format(*size),
        f"{pillows_resizing / our_resizing:.1f}",
        f"{pillows_whole / our_whole:.2f}",
        f"{our_whole.median * 1000:.1f}",
        *(f"{_page_faults(work, files):,.0f}" for work in (ours, pillows)),
    ]


def _side_by_side(
    rounds: int, *contenders: tuple[Callable[[Any], object], Sequence[Any]]
) -> list[Spread]:
    """Each contender's seconds for an image. They take turns, so that drift cancels out."""
    times = [[_seconds(*contender) for contender in contenders] for _ in range(rounds)]
    return [Spread(column) for column in zip(*times, strict=True)]


def _seconds(work: Callable[[Any], object], items: Sequence[Any]) -> float:
    work(items[0])
    start = time.thread_time()
    for item in items:
        work(item)
    return (time.thread_time() - start) / len(items)


def _page_faults(work: Callable[[bytes], object], files: Sequence[bytes]) -> float:
    work(files[0])
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for data in files:
        work(data)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before) / len(files)


def _cell(size: tuple[int, int], view: str, rounds: int) -> str:
    published = TokenizerConfig()
    rules = Preprocessor(Job(input="-", output="-", view=view), published.patch_size)
    samples = [Sample("", {"jpg": data}) for data in jpegs(size)] * rounds
    warm = rules.prepare(samples[0])
    assert isinstance(warm, Prepared)
    seconds = _seconds(rules.prepare, samples)
    rate = ASSUMED_IMAGES_A_SECOND * published.flops(1024) / published.flops(warm.tokens)
    return f"{math.ceil(rate * seconds / LOAD)} ({1000 * seconds:.1f})"

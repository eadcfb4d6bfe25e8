"""Measures the encoder on this machine: its speed, its ids, and the cores that would feed it."""

from __future__ import annotations

import io
import math
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import cycle

import numpy as np
import torch
from PIL import Image

from pipeline.images.decode import decode_image
from pipeline.images.views import View
from pipeline.model.engine import Engine
from pipeline.model.linear import arrange, linear
from pipeline.model.patches import batches_within, grid_of

Images = Sequence[np.ndarray]
Workload = Callable[[], float]
"""Does its work to the end, and returns the floating-point operations that it took."""

CORE_LOAD = 0.7
_PHOTOGRAPH_SIZES = [(1024, 768), (1200, 800), (768, 1024), (1280, 720), (800, 800), (500, 375)]


@dataclass(frozen=True)
class Benchmark:
    settings: dict[str, str | int]
    images_per_second: float
    tokens_per_second: float
    tflops: float
    matrix_tflops: float
    agreement: float
    """The share of ids that equal float32's, of `compared_tokens`."""
    compared_tokens: int
    decode_ms: float
    cores: int


def measure(engine: Engine, view: View, files: Sequence[bytes]) -> Benchmark:
    size = partial(decode_and_size, view, engine.config.patch_size)
    pixels = [size(data) for data in files]
    start = time.thread_time()
    for data in files:
        size(data)
    decode_seconds = (time.thread_time() - start) / len(files)
    images = fill_batches(engine, pixels)
    flops = _rate(partial(encode_all, engine, images))
    images_per_second = flops * len(images) / count_flops(engine, images)
    compared = pixels[: len(images)]
    ours, exact = (
        np.concatenate(
            [ids.ravel() for batch in _batches(engine, compared) for ids in run(batch).ids]
        )
        for run in (engine.encode_pixels, engine.encode_in_float32)
    )
    return Benchmark(
        settings=engine.details,
        images_per_second=images_per_second,
        tokens_per_second=images_per_second * sum(_tokens(engine, images)) / len(images),
        tflops=flops / 1e12,
        matrix_tflops=max(map(_rate, matrix_workloads(engine).values())) / 1e12,
        agreement=float((ours == exact).mean()),
        compared_tokens=len(exact),
        decode_ms=1000 * decode_seconds,
        cores=math.ceil(images_per_second * decode_seconds / CORE_LOAD),
    )


def generate_jpegs(count: int = 32) -> list[bytes]:
    """Noise at several scales, in the sizes of web photographs and with about as many bytes."""
    generator, files = np.random.default_rng(0), []
    for (width, height), _ in zip(cycle(_PHOTOGRAPH_SIZES), range(count)):
        image, file = Image.new("RGB", (width, height)), io.BytesIO()
        for scale, share in (128, 1.0), (16, 0.3), (3, 0.15):
            noise = generator.integers(0, 256, (height // scale, width // scale, 3), np.uint8)
            image = Image.blend(image, Image.fromarray(noise).resize(image.size), share)
        image.save(file, "JPEG", quality=90)
        files.append(file.getvalue())
    return files


def decode_and_size(view: View, patch_size: int, data: bytes) -> np.ndarray:
    return view.apply(decode_image(data), patch_size)[0]


def fill_batches(engine: Engine, pixels: Images) -> Images:
    """Repeats the images for eight batches on a GPU, and takes two batches' worth on a CPU."""
    wanted = engine.token_budget * (8 if engine.device.type == "cuda" else 2)
    images, source = [], cycle(zip(pixels, _tokens(engine, pixels), strict=True))
    while wanted > 0:
        image, tokens = next(source)
        images.append(image)
        wanted -= tokens
    return images


def encode_all(engine: Engine, images: Iterable[np.ndarray]) -> float:
    """As a worker calls the engine: a second thread copies the next batch meanwhile."""

    def encode(batch: Images) -> float:
        engine.encode_pixels(batch)
        return count_flops(engine, batch)

    with ThreadPoolExecutor(2) as pool:
        return sum(pool.map(encode, _batches(engine, images)))


def matrix_workloads(engine: Engine) -> dict[str, Workload]:
    """A square multiplication and the model's widest, by `torch.mm` and on a CPU by oneDNN."""
    device, config = engine.device, engine.config
    # Long enough for a GPU to reach the clock that its power limit allows.
    side, work = (8192, 5e14) if device.type == "cuda" else (2048, 6e10)
    new = partial(torch.randn, device=device, dtype=engine.encoder.dtype)
    widest = engine.token_budget, config.hidden_size, config.intermediate_size
    workloads = {}
    for shape, (rows, inner, columns) in ("square", (side,) * 3), ("widest", widest):
        x, weight, flops = new(rows, inner), new(columns, inner), 2.0 * rows * inner * columns
        repeats = min(1000, math.ceil(work / flops))
        plain = partial(torch.mm, x, weight.T, out=new(rows, columns))
        workloads[f"torch.mm, {shape}"] = repeated(plain, flops, repeats, device)
        if (arranged := arrange(weight)).is_mkldnn:
            own = partial(linear, x, arranged, None)
            workloads[f"oneDNN, {shape}"] = repeated(own, flops, repeats, device)
    return workloads


def repeated(
    call: Callable[[], object], flops: float, times: int, device: torch.device
) -> Workload:
    def run() -> float:
        for _ in range(times):
            call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return times * flops

    return run


def count_flops(engine: Engine, images: Images) -> float:
    return sum(map(engine.config.flops, _tokens(engine, images)))


def _tokens(engine: Engine, images: Images) -> list[int]:
    return [math.prod(grid_of(image, engine.config.patch_size)) for image in images]


def _batches(engine: Engine, images: Iterable[np.ndarray]) -> Iterable[Images]:
    return batches_within(images, engine.config.patch_size, engine.token_budget)


def _rate(workload: Workload) -> float:
    workload()
    start = time.perf_counter()
    return workload() / (time.perf_counter() - start)

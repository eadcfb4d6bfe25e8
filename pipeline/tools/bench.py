"""Measures the encoder on this machine: its speed, its ids, and the cores that would feed it."""

from __future__ import annotations

import io
import math
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle

import numpy as np
import torch
from PIL import Image

from pipeline.images.decode import decode_image
from pipeline.images.resize import resize_in_use
from pipeline.images.views import View, parse_views
from pipeline.job.tools import BenchOptions
from pipeline.model.config import TokenizerConfig
from pipeline.model.generate import generate_checkpoint
from pipeline.model.hardware import choose_device
from pipeline.model.llada.engine import Engine
from pipeline.model.llada.linear import arrange, linear
from pipeline.model.patches import batches_within, grid_of
from pipeline.model.source import locate_model

Images = Sequence[np.ndarray]
Workload = Callable[[], float]
"""Does its work to the end, and returns the floating-point operations that it took."""

PUBLISHED = TokenizerConfig()
BLOCKS_ON_A_CPU = 2
MATRIX_ON_A_GPU, MATRIX_ON_A_CPU = (8192, 5e14), (2048, 6e10)
"""A side, and the operations to time: enough for a GPU to settle at its power limit."""
CORE_LOAD = 0.7
"""Cores are counted as this busy, which leaves time for reading and writing shards."""
_PHOTOGRAPH_SIZES = [(1024, 768), (1200, 800), (768, 1024), (1280, 720), (800, 800), (500, 375)]


@dataclass(frozen=True)
class Benchmark:
    """The keys of `shardtok bench --json`."""

    model: str | None
    view: str
    settings: dict[str, str | int]
    blocks: int
    blocks_run: int
    """If it is less than `blocks`, images and tokens a second are scaled by their operations."""
    images_per_second: float
    tokens_per_second: float
    tflops: float
    matrix_tflops: float
    matrix_share: float
    agreement: float | None
    """The share of `compared_tokens` whose ids equal float32's. None for a run in float32."""
    compared_tokens: int
    decode_ms: float
    cores: int
    resize: str


def run_benchmark(options: BenchOptions, on_step: Callable[[str], None]) -> Benchmark:
    (view,), device = parse_views([options.view]), choose_device(options.device)
    with ExitStack() as stack:
        if options.model:
            source = locate_model(options.model)
            config = source.config
        else:
            on_step("generating weights")
            config, folder = PUBLISHED, stack.enter_context(tempfile.TemporaryDirectory())
            depth = config.depth if device.type == "cuda" else BLOCKS_ON_A_CPU
            generate_checkpoint(folder, **vars(replace(config, depth=depth)))
            source = locate_model(folder)
        on_step("loading the model")
        engine = Engine(
            source,
            device=device,
            precision=options.precision,
            token_budget=options.token_budget,
            compile=options.compile,
            fused=options.fused,
        )
        on_step("measuring")
        return _measure(engine, config, view, source.name if options.model else None)


def _measure(engine: Engine, whole: TokenizerConfig, view: View, model: str | None) -> Benchmark:
    """`whole` is the model that the rates are for. The engine may have fewer of its blocks."""
    files, size = generate_jpegs(), partial(decode_and_size, view, whole.patch_size)
    pixels = [size(data) for data in files]
    start = time.thread_time()
    for data in files:
        size(data)
    decode_seconds = (time.thread_time() - start) / len(files)
    images = fill_batches(engine, pixels)
    flops, tokens = _rate(partial(encode_all, engine, images)), _tokens(engine, images)
    matrix_flops = max(map(_rate, matrix_workloads(engine).values()))
    passes_per_second = flops / sum(map(whole.flops, tokens))
    equal = _equal_to_float32(engine, pixels[: len(images)]) if engine.precision != "fp32" else []
    return Benchmark(
        model=model,
        view=str(view),
        settings=engine.details,
        blocks=whole.depth,
        blocks_run=engine.config.depth,
        images_per_second=passes_per_second * len(images),
        tokens_per_second=passes_per_second * sum(tokens),
        tflops=flops / 1e12,
        matrix_tflops=matrix_flops / 1e12,
        matrix_share=flops / matrix_flops,
        agreement=sum(equal) / len(equal) if equal else None,
        compared_tokens=len(equal),
        decode_ms=1000 * decode_seconds,
        cores=math.ceil(passes_per_second * len(images) * decode_seconds / CORE_LOAD),
        resize=resize_in_use(),
    )


def _equal_to_float32(engine: Engine, images: Images) -> list[bool]:
    """For each token."""
    ours, exact = (
        np.concatenate(
            [ids.ravel() for batch in _batches(engine, images) for ids in run(batch).ids]
        )
        for run in (engine.encode_pixels, engine.encode_in_float32)
    )
    return (ours == exact).tolist()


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
    side, work = MATRIX_ON_A_GPU if device.type == "cuda" else MATRIX_ON_A_CPU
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

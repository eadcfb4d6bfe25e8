"""The engine's speed, beside the machine's matrix rate and the same network in `transformers`.

The weights are generated in the published shapes, and so are JPEGs in photographs' sizes.
"""

from __future__ import annotations

import argparse
import logging
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path

if not __package__:  # Run as a script, this folder would hide the package `pipeline`.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import numpy as np
import torch

from benchmarks.baseline import Baseline
from benchmarks.kernels import compare_attention, compare_linear
from benchmarks.timing import print_table, rates_side_by_side
from pipeline.errors import UsageError
from pipeline.images.views import View, parse_views
from pipeline.model.config import TokenizerConfig
from pipeline.model.failures import cause_of
from pipeline.model.generate import generate_checkpoint
from pipeline.model.hardware import PRECISIONS, choose_device, is_native
from pipeline.model.llada.engine import Engine
from pipeline.model.source import locate_model
from pipeline.tools.bench import (
    count_flops,
    decode_and_size,
    encode_all,
    fill_batches,
    generate_jpegs,
    matrix_workloads,
)

VIEWS = ("square:512", "bucket:256", "bucket:512", "native:800")
Images = Sequence[np.ndarray]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="default: a GPU if there is one")
    parser.add_argument("--depth", type=int, help="blocks; default: 40 on a GPU, 4 on a CPU")
    parser.add_argument("--precision", default="auto", choices=["auto", *PRECISIONS])
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction)
    parser.add_argument("--fused", action=argparse.BooleanOptionalAction)
    parser.add_argument("--token-budget", type=int)
    parser.add_argument("--views", nargs="+", default=VIEWS, choices=VIEWS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-baseline", action="store_true", help="leave transformers out")
    options = parser.parse_args()
    logging.basicConfig(format="%(levelname)s: %(message)s")
    try:
        device = choose_device(options.device)
    except UsageError as error:
        parser.error(str(error))
    options.depth = options.depth or (40 if device.type == "cuda" else 4)
    shape = vars(TokenizerConfig(depth=options.depth))
    with tempfile.TemporaryDirectory() as folder:
        # In another process, so that it does not count towards this one's peak memory.
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            pool.submit(generate_checkpoint, folder, **shape).result()
        measure(Path(folder), device, options)


def measure(model: Path, device: torch.device, options: argparse.Namespace) -> None:
    load = partial(
        Engine,
        locate_model(model),
        device=device,
        precision=options.precision,
        token_budget=options.token_budget,
        compile=options.compile,
    )
    start = time.perf_counter()
    engine = load(fused=options.fused)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {options.depth} blocks")
    print(", ".join(f"{key} {value}" for key, value in engine.details.items()))
    print(f"start-up {time.perf_counter() - start:.1f} s")
    print(f"median (lowest–highest) of {options.rounds} rounds")
    files, views = generate_jpegs(), [parse_views([spec])[0] for spec in options.views]
    workloads = {
        view: fill_batches(
            engine, [decode_and_size(view, engine.config.patch_size, f) for f in files]
        )
        for view in views
    }
    # A shape that needed new code would end in a warning, and in `compiled` being false.
    with torch.compiler.set_stance("fail_on_recompile"):
        for images in workloads.values():
            encode_all(engine, images)
    print(f"peak memory {peak_bytes(device) / 1e9:.2f} GB")
    for view, images in workloads.items():
        print_table([str(view), ""], compare(engine, {}, images, options.rounds).items())
    view, images = next(iter(workloads.items()))
    if device.type == "cuda":
        with_decoding(engine, view, files, options.rounds)
        compare_attention(engine, options.rounds)
        if engine.precision != "fp32" and torch.cuda.get_device_capability(device)[0] >= 8:
            compare_linear(engine, options.rounds)
            against_other_path(
                engine, load(fused=not engine.details["fused"]), images, options.rounds
            )
    if not options.no_baseline and (baselines := load_baselines(model, engine)):
        figures = compare(engine, baselines, images, options.rounds)
        print_table([f"{view}, beside transformers", ""], figures.items())


def with_decoding(engine: Engine, view: View, files: Sequence[bytes], rounds: int) -> None:
    """Threads of the same process decode, as in a worker, and compete with it for the GIL."""
    size = partial(decode_and_size, view, engine.config.patch_size)
    images = [size(data) for data in files]
    repeats, threads = 2 * len(fill_batches(engine, images)) // len(files), os.cpu_count()
    with ThreadPoolExecutor(threads) as pool:
        contenders: dict[str, Callable[[], float]] = {
            "pixels": partial(encode_all, engine, images * repeats),
            "JPEGs": lambda: encode_all(engine, pool.map(size, [*files] * repeats)),
        }
        rates = rates_side_by_side(contenders, rounds, warm_up=False)
    per_operation = len(images) / count_flops(engine, images)
    rows = [
        (name, f"{rate * per_operation:.0f}", f"{rate / rates['pixels']:.0%}")
        for name, rate in rates.items()
    ]
    print_table([f"{view}, {threads} decoding threads", "images/s", "share"], rows)


def against_other_path(engine: Engine, other: Engine, images: Images, rounds: int) -> None:
    """This decides whether the fused kernels should be the default on a kind of GPU."""
    contenders = {
        next((key for key in ("fused", "compiled") if each.details[key]), "eager"): partial(
            encode_all, each, images
        )
        for each in (engine, other)
    }
    rates = rates_side_by_side(contenders, rounds)
    print_table(["path", "TFLOP/s"], [(name, f"{r * 1e-12:.0f}") for name, r in rates.items()])


def compare(
    engine: Engine, baselines: dict[str, Baseline], images: Images, rounds: int
) -> dict[str, str]:
    products = matrix_workloads(engine)
    for product in products.values():
        product()
    rivals = baseline_contenders(engine, baselines, images)
    contenders = products | {"ours": partial(encode_all, engine, images)} | rivals
    rates = rates_side_by_side(contenders, rounds, warm_up=False)

    def best(names: Iterable[str], word: str = "") -> str:
        return max((name for name in names if word in name), key=lambda name: rates[name].median)

    ours, matrix = rates["ours"], rates[best(products)]
    figures = {
        "images/s": f"{ours * (len(images) / count_flops(engine, images)):.3g}",
        "TFLOP/s": f"{ours * 1e-12:.3g}",
        "best matrix TFLOP/s": f"{matrix * 1e-12:.3g}",
        "share of the best matrix rate": f"{ours / matrix:.0%}",
        "share of torch.mm's rate": f"{ours / rates[best(products, 'torch.mm')]:.0%}",
    }
    if rivals:
        figures["× baseline, one image at a time"] = f"{ours / rates[next(iter(rivals))]:.2f}"
    for precision in dict.fromkeys(name.partition(",")[0] for name in rivals):
        fastest = best(rivals, precision)
        figures[f"× best {precision} baseline"] = f"{ours / rates[fastest]:.2f}"
        figures[f"best {precision} baseline"] = fastest.partition(", ")[2]
    return figures


def load_baselines(model: Path, engine: Engine) -> dict[str, Baseline]:
    """In each type that could be the fastest here. On a GPU the authors' bf16 comes first."""
    if not find_spec("transformers"):
        print("no baseline: transformers is not installed")
        return {}
    device, on_gpu = engine.device, engine.device.type == "cuda"
    halves = [name for name in ("bf16", "fp16") if is_native(name, device)]
    types = halves if on_gpu else dict.fromkeys([engine.precision, *halves])
    kernels = ["sdpa"] + ["flash_attention_2"] * bool(on_gpu and find_spec("flash_attn"))
    baselines = {}
    for name, kernel in ((name, kernel) for name in types for kernel in kernels):
        try:
            baselines[f"{name}, {kernel}"] = Baseline(model, str(device), PRECISIONS[name], kernel)
        except (ImportError, ValueError, torch.OutOfMemoryError) as error:
            print(f"no baseline with {name} and {kernel}: {cause_of(error)}")
    return baselines


def baseline_contenders(
    engine: Engine, baselines: dict[str, Baseline], images: Images
) -> dict[str, Callable[[], float]]:
    """Warmed up, one image at a time first. All are credited with our count of operations."""

    def run(baseline: Baseline, some: Images, size: int) -> float:
        for first in range(0, len(some), size):
            baseline.encode(some[first : first + size])
        return count_flops(engine, some)

    on_gpu = engine.device.type == "cuda"
    # A GPU's images make eight of our batches, so these are a quarter of one, one, and two.
    sizes = [max(2, len(images) // part) for part in ((32, 8, 4) if on_gpu else (1,))]
    contenders: dict[str, Callable[[], float]] = {}
    for name, baseline in baselines.items():
        for size in (1, *sizes):
            some = images[: size * max(2, 32 // size)]
            try:  # A GPU plans its kernels for each shape. A CPU needs only to touch its weights.
                run(baseline, some if on_gpu else [min(some, key=np.size)], size)
            except torch.OutOfMemoryError:
                print(f"the baseline in {name} does not fit at a batch of {size}")
            else:
                contenders[f"{name}, batch {size}"] = partial(run, baseline, some, size)
    return contenders


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


if __name__ == "__main__":
    main()

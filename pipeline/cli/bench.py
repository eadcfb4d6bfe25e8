"""`shardtok bench`."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from pipeline.cli.options import given, with_flags
from pipeline.cli.printing import JsonFlag, Lines, print_json, progress_bar, say_labelled
from pipeline.job.tools import BenchOptions
from pipeline.wording import counted, rounded

if TYPE_CHECKING:
    from pipeline.tools.bench import Benchmark


@with_flags(BenchOptions)
def bench(json: JsonFlag = False, **flags: Any) -> None:
    """Measure the speed of LLaDA2.0-Uni's encoder on this machine, and check its ids.

    It needs no download and no corpus: it generates JPEGs, and weights in the published shapes.
    On a CPU it runs 2 of the 40 blocks, and scales the rate to the whole model.
    """
    options = BenchOptions(**given(flags))
    from pipeline.tools.bench import run_benchmark

    with progress_bar("bench") as progress:
        result = run_benchmark(options, lambda step: progress(0, None, step))
    if json:
        print_json(asdict(result))
    else:
        say_labelled(_lines(result))


def _lines(result: Benchmark) -> Lines:
    settings = dict(result.settings)
    device, precision = settings.pop("device"), settings.pop("precision")
    yield "device", f"{device}, in {precision}"
    yield "settings", ", ".join(f"{key} {str(value).lower()}" for key, value in settings.items())
    yield "model", result.model or "random weights in LLaDA2.0-Uni's shapes"
    images, tokens = rounded(result.images_per_second), rounded(result.tokens_per_second)
    yield "rate", f"{images} images ({tokens} tokens) a second, under {result.view}"
    if result.blocks_run < result.blocks:
        yield "", f"an estimate for {result.blocks} blocks, from timing {result.blocks_run}"
    matrix = f"this device's {rounded(result.matrix_tflops)} for matrix multiplication"
    yield "compute", f"{rounded(result.tflops)} TFLOP/s, {result.matrix_share:.0%} of {matrix}"
    if result.agreement is None:
        yield "ids", "not compared with float32, because this ran in float32"
    else:
        yield "ids", f"{result.agreement:.2%} of {result.compared_tokens:,} equal float32's"
    decoding = f"{rounded(result.decode_ms)} ms to decode and resize a web photograph"
    yield "cores", f"{counted(result.cores, 'core')} to keep up, at {decoding}"
    yield "resize", result.resize
    yield "next", f"shardtok plan --input URL --tflops {result.tflops:.3g}"

"""One pass with a CLIP filter, against a scoring pass followed by a tokenizing pass.

Both ways use the same reader, decoder, encoder and int8 export of SigLIP, on local disk and without
Ray, and only the kept half of the samples reaches the encoder. The scoring pass copies those to a
new shard. Each pass is a process, timed as a whole and from its first sample to its last.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from itertools import islice
from multiprocessing import get_context
from pathlib import Path
from typing import Any

if not __package__:  # Run as a script, this folder would hide the package `pipeline`.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import numpy as np
import torch

from benchmarks.clip_inputs import EXPORTS_HELP, SIGLIP, exported, write_half_swapped
from benchmarks.timing import Spread, print_table
from pipeline.clip.source import locate_clip
from pipeline.clip.stage import ClipStage
from pipeline.execution.loopback import stay_on_loopback
from pipeline.images.decode import decode_image
from pipeline.job.options import Job
from pipeline.model.generate import TINY, generate_checkpoint
from pipeline.model.hardware import device_name
from pipeline.model.spec import Encoded
from pipeline.resources import usable_cores
from pipeline.shards.sample import Sample
from pipeline.shards.write import ShardWriter
from pipeline.tokenize.task import run
from tests.support.corpus import read_samples
from tests.support.standin import simulate

THRESHOLD = 0.06
CLOCKS = "whole processes", "first sample to last"


class SimulatedGpu:
    """Sleeps for each image, and leaves the cores free."""

    device, token_budget, running = torch.device("cuda"), 2048, nullcontext

    def __init__(self, images_per_second: float, *_: object) -> None:
        self.lock, self.details = threading.Lock(), {"device": "simulated"}
        self._rate = images_per_second

    def encode_pixels(self, images: Sequence[np.ndarray]) -> Encoded:
        with self.lock:
            time.sleep(len(images) / self._rate)
        return Encoded([image[:: TINY.patch_size, :: TINY.patch_size, 0] for image in images])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=64)
    parser.add_argument("--megapixels", type=float, default=1)
    parser.add_argument("--gpu-rate", type=float, default=10, help="simulated images a second")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--exports", type=Path, help=EXPORTS_HELP)
    options = parser.parse_args()
    stay_on_loopback()
    encoders = {
        "tiny, on the same cores": None,
        f"a simulated GPU, {options.gpu_rate:g} images/s": options.gpu_rate,
    }
    seconds = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        clip = exported(SIGLIP, "int8", options.exports or folder)
        generate_checkpoint(folder / "model")
        write_half_swapped(folder / "all.tar", options.samples, options.megapixels)
        for _ in range(options.rounds):
            scoring = in_a_process(score, folder, clip)
            for encoder, rate in encoders.items():
                one, second = both_ways(folder, clip, rate)
                for n, clock in enumerate(CLOCKS):
                    seconds[encoder, clock].append((one[n], scoring[n] + second[n]))
        with open(folder / "kept.tar", "rb") as stream:
            kept = sum(1 for _ in read_samples(stream))
    print(
        f"{device_name(torch.device('cpu'))}, {usable_cores()} cores; {options.samples} JPEGs of "
        f"{options.megapixels:g} megapixels, {kept} kept; "
        f"median (lowest–highest) of {options.rounds} rounds"
    )
    rows = []
    for labels, pairs in seconds.items():
        once, twice = (Spread(column) for column in zip(*pairs, strict=True))
        rows.append([*labels, f"{once:.1f}", f"{twice:.1f}", f"{twice / once:.2f}"])
    print_table(["encoder", "timed", "one pass, s", "two passes, s", "speed-up"], rows)


def both_ways(folder: Path, clip: Path, rate: float | None) -> list[tuple[float, float]]:
    """The times of the pass with a filter, and of the pass over the scoring pass's shard."""
    out = Path(tempfile.mkdtemp(dir=folder))
    times = [
        in_a_process(tokenize, folder / "all.tar", out / "one", clip, rate),
        in_a_process(tokenize, folder / "kept.tar", out / "two", None, rate),
    ]
    if tokens_in(out / "one/all.tar") != tokens_in(out / "two/kept.tar"):
        sys.exit("The two ways wrote different samples or ids.")
    return times


def in_a_process(work: Callable[..., float], *arguments: Any) -> tuple[float, float]:
    start = time.perf_counter()
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        working = pool.submit(work, *arguments).result()
    return time.perf_counter() - start, working


def tokenize(shard: Path, output: Path, clip: Path | None, rate: float | None) -> float:
    options: dict[str, Any] = {"input": shard, "output": output, "model": shard.parent / "model"}
    options |= {"clip": clip, "min_clip_score": THRESHOLD} if clip else {}
    options |= {"view": "bucket:256", "executor": "inline", "gpus_per_worker": 0}
    summary = simulate(partial(SimulatedGpu, rate), **options) if rate else run(Job(**options))
    if summary.failed:
        raise RuntimeError(summary.failed[0]["detail"])
    return summary.run_seconds["active"]


def score(folder: Path, clip: Path) -> float:
    """The scoring pass. It decodes ahead on threads, as the job does."""
    stage = ClipStage(locate_clip(clip), threads=usable_cores())

    def prepare(sample: Sample) -> tuple[Sample, np.ndarray]:
        return sample, stage.preprocess(decode_image(sample.fields["jpg"]))

    start = time.perf_counter()
    with (
        open(folder / "all.tar", "rb") as stream,
        open(folder / "kept.tar", "wb") as file,
        ShardWriter(file) as tar,
        ThreadPoolExecutor(usable_cores()) as pool,
    ):
        prepared = pool.map(prepare, read_samples(stream))
        while batch := list(islice(prepared, stage.batch_size)):
            samples, pixels = zip(*batch, strict=True)
            captions = [sample.fields["txt"].decode() for sample in samples]
            for sample, scored in zip(samples, stage.score(pixels, captions), strict=True):
                if scored.score is None or scored.score >= THRESHOLD:
                    tar.add(sample.key, sample.fields | scored.fields)
    return time.perf_counter() - start


def tokens_in(shard: Path) -> dict[str, bytes]:
    with open(shard, "rb") as stream:
        return {sample.key: sample.fields["tokens.npy"] for sample in read_samples(stream)}


if __name__ == "__main__":
    main()

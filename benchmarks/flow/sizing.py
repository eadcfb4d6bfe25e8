"""Decoding time by image size, and the cores that it takes to feed one GPU."""

from __future__ import annotations

import math
import time
from pathlib import Path

from benchmarks.flow.workload import jpegs
from benchmarks.timing import print_table
from pipeline import Job
from pipeline.execution.preparing import Prepared, SampleRules
from pipeline.model.config import TokenizerConfig
from pipeline.shards.read import Sample

SIZES = [(256, 256), (512, 512), (1024, 768), (2048, 1536), (4000, 3000)]
VIEWS = ["bucket:256", "bucket:512", "native:800"]
ASSUMED_IMAGES_A_SECOND = 225
"""On an H100, at 1,024 tokens. It is a figure on paper."""
LOAD = 0.7


def cores_for_a_gpu(_folder: Path, _model: Path, rounds: int) -> None:
    """Cores at 70% load for a GPU assumed to do 225 images of 1,024 tokens a second (ms a JPEG)."""
    rows = [
        ["{}×{}".format(*size), *(_cell(size, view, rounds) for view in VIEWS)] for size in SIZES
    ]
    print_table(["JPEG", *VIEWS], rows)


def _cell(size: tuple[int, int], view: str, rounds: int) -> str:
    published = TokenizerConfig()
    rules = SampleRules(Job(input="-", output="-", view=view), published.patch_size)
    samples = [Sample("", {"jpg": data}) for data in jpegs(size)] * rounds
    warm = rules.prepare(samples[0])
    assert isinstance(warm, Prepared)
    start = time.thread_time()
    for sample in samples:
        rules.prepare(sample)
    seconds = (time.thread_time() - start) / len(samples)
    rate = ASSUMED_IMAGES_A_SECOND * published.flops(1024) / published.flops(warm.tokens)
    return f"{math.ceil(rate * seconds / LOAD)} ({1000 * seconds:.1f})"

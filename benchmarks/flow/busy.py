"""How busy simulated devices are, from the stand-in's own record of its batches."""

from __future__ import annotations

import os
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.flow.workload import H100_TOKEN_BUDGET, jpegs, write_corpus
from benchmarks.timing import Spread, print_table
from pipeline import Job
from pipeline.resources import usable_cores
from pipeline.shards.sample import Sample
from pipeline.tokenize.preprocess import Preprocessor
from tests.support import s3
from tests.support.cluster import ray_cluster
from tests.support.proxy import proxy_to
from tests.support.standin import SimulatedEncoder, simulate

PHOTOGRAPH = (1024, 768)
LATENCY_SECONDS = 0.05
LOAD = 0.7
PROBE_CALLS = {"bucket:512": 1, "square:64": 16}
CORPORA = (12, 200), (6, 1000)
"""Shards, and the images in each."""


def across_shards(folder: Path, model: Path, rounds: int) -> None:
    """One simulated device, S3 with 50 ms of latency, at 70% of the rate the cores can decode."""
    with (
        s3.s3_server() as endpoint,
        mock.patch.dict(os.environ, s3.environment(endpoint)),
        proxy_to(endpoint) as proxy,
        ray_cluster(num_cpus=usable_cores()) as cluster,
    ):
        bucket, proxy.latency = s3.new_bucket(endpoint), LATENCY_SECONDS
        options = {
            "model": model,
            "view": "bucket:512",
            "token_budget": H100_TOKEN_BUDGET,
            "storage_options": proxy.options,
            "address": cluster.address,
        }
        rows = []
        for shards, samples in CORPORA:
            corpus = write_corpus(folder / f"in{samples}", [samples] * shards, PHOTOGRAPH)
            options["input"] = s3.upload(corpus, f"{bucket}/{corpus.name}")
            shares, rates = [], []
            for number in range(rounds):
                tokens_per_second = LOAD * _decoded_tokens_per_second()
                output = f"{bucket}/out{samples}-{number}"
                images, busy, span = _run(1, tokens_per_second, output=output, **options)
                shares.append(busy / span)
                rates.append(images / span)
            figures = f"{Spread(tuple(rates)):.0f}", f"{Spread(tuple(shares)):.1%}"
            rows.append([f"{shards} of {samples:,} images", *figures])
    print_table(["shards", "images a second", "device busy"], rows)


def over_nodes(folder: Path, model: Path, rounds: int) -> None:
    """8 simulated GPUs on 4 Ray nodes against 1, on 96 shards of 10 to 90 small images."""
    sizes = sorted(random.Random(0).choices(range(10, 91), k=96))
    corpora = {8: sizes, 1: sizes[4::8]}
    rates: dict[int, list[float]] = {8: [], 1: []}
    with ray_cluster(num_cpus=0) as cluster:
        for _ in range(4):
            cluster.add_node(num_cpus=2, num_gpus=2)
        for number in range(rounds):
            for workers, samples in corpora.items():
                images, _, span = _run(
                    workers,
                    16 * 30,
                    input=write_corpus(folder / f"in{workers}-{number}", samples, (64, 64)),
                    output=folder / f"out{workers}-{number}",
                    model=model,
                    view="square:64",
                    token_budget=16 * 4,
                    address=cluster.address,
                )
                rates[workers].append(images / span)
    one, eight = (Spread(tuple(rates[workers])) for workers in (1, 8))
    print_table(
        ["images a second on 1", "on 8", "ratio"],
        [[f"{one:.1f}", f"{eight:.1f}", f"{eight / one:.2f}"]],
    )


def _decoded_tokens_per_second() -> float:
    rules = Preprocessor(Job(input="-", output="-", view="bucket:512"), 16)
    samples = [Sample("", {"jpg": data}) for data in jpegs(PHOTOGRAPH)] * 100
    with ThreadPoolExecutor(usable_cores()) as pool:
        start = time.perf_counter()
        tokens = sum(pool.map(lambda sample: getattr(rules.prepare(sample), "tokens", 0), samples))
        return tokens / (time.perf_counter() - start)


def _run(pool: int, tokens_per_second: float, **options: Any) -> tuple[int, float, float]:
    """Images, the devices' busy seconds, and the seconds from the first batch to the last."""
    with tempfile.TemporaryDirectory() as logs:
        engine = partial(_start_together, pool, tokens_per_second, logs)
        summary = simulate(engine, workers=pool, **options)
        workers = [log.read_text().splitlines() for log in Path(logs).iterdir()]
    # A worker's first calls are its probe, which belongs to its start.
    lines = [line for own in workers for line in own[PROBE_CALLS[options["view"]] :]]
    if summary.exit_status:
        raise SystemExit(f"the run failed: {summary.stopped or summary.failed}")
    starts, ends = zip(*(map(float, line.split()) for line in lines), strict=True)
    return summary.counts["images"], sum(ends) - sum(starts), max(ends) - min(starts)


def _start_together(pool: int, rate: float, logs: str, *arguments: Any) -> Any:
    """Keeps the start-up of one worker out of the time of another."""
    Path(logs, str(os.getpid())).touch()
    while len(os.listdir(logs)) < pool:
        time.sleep(0.02)
    return SimulatedEncoder(*arguments, tokens_per_second=rate, busy_log=logs)

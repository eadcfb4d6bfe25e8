"""A worker's memory must not follow the size of its shard."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from benchmarks.flow import workload
from benchmarks.timing import Spread, print_table
from tests.support.standin import SimulatedEncoder, simulate

PHOTOGRAPH = (1600, 1200)


def by_shard_size(folder: Path, model: Path, rounds: int) -> None:
    """Peak resident memory with --keep-images, behind a simulated device slower than decoding."""
    images = workload.jpegs(PHOTOGRAPH)
    peaks = {}
    for megabytes in (100, 1000):
        samples = round(megabytes * 1e6 * len(images) / sum(map(len, images)))
        corpus = workload.write_corpus(folder / f"in{megabytes}", [samples], PHOTOGRAPH)
        outputs = (folder / f"out{megabytes}-{number}" for number in range(rounds))
        peaks[megabytes] = [workload.in_new_process(_peak, corpus, out, model) for out in outputs]
    growth = [large - small for small, large in zip(*peaks.values(), strict=True)]
    print_table(
        ["100 MB shard, MB", "1 GB shard, MB", "difference, MB"],
        [[f"{Spread(tuple(values)):.0f}" for values in (*peaks.values(), growth)]],
    )


def _peak(corpus: Path, output: Path, model: Path) -> float:
    summary = simulate(
        partial(SimulatedEncoder, tokens_per_second=60 * 1024),
        input=corpus,
        output=output,
        model=model,
        view="bucket:512",
        keep_images=True,
        token_budget=workload.H100_TOKEN_BUDGET,
        executor="inline",
    )
    if summary.exit_status:
        raise SystemExit(f"the run failed: {summary.stopped or summary.failed}")
    (output / "00000.tar").unlink()
    return workload.peak_megabytes()

"""The whole job against Ray Data's own operators around `transformers`, with a tiny real model."""

from __future__ import annotations

import contextlib
import io
import json
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from PIL import Image

import pipeline
from benchmarks.flow.workload import in_new_process, sized_by_pillow, write_corpus
from benchmarks.timing import Spread, print_table
from pipeline.execution.loopback import RAY_RESOURCES, quiet_home
from pipeline.images.views import parse_views

VIEW = "bucket:256"
SHARDS, SAMPLES = 16, 150
BATCH = 43
"""Images, as in one of shardtok's batches. The stock job is slower with 16."""

TimedJob = Callable[[Path, Path, Path, int], float]
"""Takes the corpus, the output, the model and the workers, and gives its first batch's time."""


def compare(folder: Path, model: Path, rounds: int) -> None:
    """2,400 JPEGs of 512×384 to bucket:256, from the first batch to the last file written."""
    corpus = write_corpus(folder / "in", [SAMPLES] * SHARDS, (512, 384))
    contenders = {
        "shardtok": (run_ours, 1),
        "shardtok, 2 workers": (run_ours, 2),
        "stock, 1 actor": (_stock, 1),
        "stock, 2 actors": (_stock, 2),
    }
    results: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
    for number in range(rounds):
        for index, (name, (job, workers)) in enumerate(contenders.items()):
            output = folder / f"out{number}-{index}"
            results[name].append(in_new_process(measure, job, corpus, output, model, workers))
    images = SHARDS * SAMPLES
    rates = {name: Spread(tuple(images / s for s, _ in rows)) for name, rows in results.items()}
    memory = {name: Spread(tuple(pss for _, pss in rows)) for name, rows in results.items()}
    best = max((rates[name] for name in rates if "stock" in name), key=lambda rate: rate.median)
    print_table(
        ["job", "images a second", "against the best stock", "peak summed PSS, MB"],
        [[n, f"{rates[n]:.0f}", f"{rates[n] / best:.2f}", f"{memory[n]:.0f}"] for n in contenders],
    )


def measure(
    job: TimedJob, corpus: Path, output: Path, model: Path, pool: int
) -> tuple[float, float]:
    """The seconds from the first batch to the last file, and the peak of memory in MB."""
    sums, done = [0], threading.Event()

    def sample() -> None:
        while not done.wait(1.5):
            total = 0
            for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    total += process.memory_full_info().pss
            sums.append(total)

    threading.Thread(target=sample, daemon=True).start()
    began_at = job(corpus, output, model, pool)
    done.set()
    ended_at = max(
        path.stat().st_mtime for path in output.iterdir() if path.suffix in (".tar", ".parquet")
    )
    return ended_at - began_at, max(sums) / 1e6


def run_ours(corpus: Path, output: Path, model: Path, workers: int) -> float:
    pipeline.run(pipeline.Job(input=corpus, output=output, model=model, view=VIEW, workers=workers))
    receipts = [json.loads(path.read_text()) for path in output.glob("_meta/receipts/*")]
    return float(min(receipt["finished_at"] - receipt["seconds"]["wall"] for receipt in receipts))


@contextlib.contextmanager
def stock_ray(home: Path) -> Iterator[None]:
    os.environ["RAY_DATA_LOG_LEVEL"] = "ERROR"
    os.environ["HOME"] = quiet_home(home)
    import ray.data

    # With Ray's default object store, since here the pixels pass through it.
    with ray.init(
        "local",
        resources=dict(RAY_RESOURCES),
        include_dashboard=False,
        log_to_driver=False,
        _node_ip_address="127.0.0.1",
    ):
        ray.data.DataContext.get_current().enable_progress_bars = False
        yield


def threads_for(actors: int) -> int:
    return max(1, (os.cpu_count() or 1) // actors)


def _stock(corpus: Path, output: Path, model: Path, actors: int) -> float:
    """Half a CPU for each actor leaves Ray room to read and write."""
    mark = output.with_suffix(".began")
    with stock_ray(output.with_suffix(".home")):
        import ray.data

        ray.data.read_webdataset(sorted(map(str, corpus.iterdir()))).map_batches(
            StockTokenizer,
            fn_constructor_args=(model, mark, threads_for(actors)),
            batch_size=BATCH,
            num_cpus=0.5,
            compute=ray.data.ActorPoolStrategy(size=actors),
        ).write_webdataset(str(output))
    return mark.stat().st_mtime


class StockTokenizer:
    def __init__(self, model: Path, mark: Path, threads: int) -> None:
        import torch

        from benchmarks.baseline import Baseline

        torch.set_num_threads(threads)
        self._model, self._mark, (self._view,) = Baseline(model), mark, parse_views([VIEW])

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        files = self.encode(batch["jpg"])
        return {"__key__": batch["__key__"], "txt": batch["txt"], "tokens.bin": files}

    def encode(self, images: Iterable[np.ndarray]) -> list[bytes]:
        if not self._mark.exists():
            self._mark.touch()
        pixels = [sized_by_pillow(Image.fromarray(image), self._view) for image in images]
        files = []
        for ids in self._model.encode(pixels):
            np.save(file := io.BytesIO(), ids.astype(np.uint16))
            files.append(file.getvalue())
        return files

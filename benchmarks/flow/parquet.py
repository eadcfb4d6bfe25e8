"""The whole job on Parquet files, against stock Ray Data and Daft around `transformers`.

    python -m venv /tmp/daft && /tmp/daft/bin/pip install daft
    python benchmarks/pipeline.py --only parquet --daft-python /tmp/daft/bin/python

The model is tiny and real. The other jobs resize with Pillow to the same pixels, and their ids are
checked against shardtok's.
"""

from __future__ import annotations

import io
import os
import subprocess
import sysconfig
import tarfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from benchmarks.flow import stock
from benchmarks.flow.workload import ROOT, in_new_process, jpegs
from benchmarks.timing import Spread, print_table

IMAGES = stock.SHARDS * stock.SAMPLES
SIZE, ROWS_IN_A_GROUP = (512, 384), 100
LEAST_AGREEMENT = 0.9
"""Daft decodes JPEGs without Pillow, so a few of its ids differ."""


def compare(
    folder: Path, model: Path, rounds: int, daft_python: Path | None, images: int = IMAGES
) -> None:
    """JPEGs of 512×384 in Parquet to bucket:256, from the first batch to the last file written."""
    corpus = _write_corpus(folder / "in", stock.SHARDS, images // stock.SHARDS)
    images -= images % stock.SHARDS
    jobs: dict[str, stock.TimedJob] = {"shardtok": stock.run_ours, "Ray Data": _ray_data}
    if daft_python:
        jobs["Daft"] = partial(_daft, daft_python)
    results: dict[tuple[str, int], list[tuple[float, float]]] = {
        (name, pool): [] for name in jobs for pool in (1, 2)
    }
    expected, agreement = None, {}
    for number in range(rounds):
        for index, (name, pool) in enumerate(results):
            output = corpus.with_name(f"out{number}-{index}")
            measured = in_new_process(stock.measure, jobs[name], corpus, output, model, pool)
            results[name, pool].append(measured)
            ids = np.stack([np.load(io.BytesIO(data)) for _, data in sorted(_grids(output))])
            expected = ids if expected is None else expected
            agreement[name] = float((ids == expected).mean())
            if len(ids) != images or agreement[name] < LEAST_AGREEMENT:
                raise SystemExit(f"{name}: {len(ids)} images, {agreement[name]:.1%} of ids equal")
    rates = {key: Spread(tuple(images / s for s, _ in rows)) for key, rows in results.items()}
    best = max((rates[key] for key in rates if key[0] != "shardtok"), key=lambda r: r.median)
    print_table(
        ["job", "workers", "images a second", "against the best other", "peak PSS, MB", "same ids"],
        [
            [
                name,
                str(pool),
                f"{rates[name, pool]:.0f}",
                f"{rates[name, pool] / best:.2f}",
                f"{Spread(tuple(pss for _, pss in rows)):.0f}",
                f"{agreement[name]:.1%}",
            ]
            for (name, pool), rows in results.items()
        ],
    )


def _write_corpus(folder: Path, files: int, rows: int) -> Path:
    """In the layout of `datasets`. Without a dictionary, since the photographs repeat."""
    images = jpegs(SIZE)
    folder.mkdir()
    for file in range(files):
        table = {
            "image": [{"bytes": images[n % len(images)], "path": f"{n}.jpg"} for n in range(rows)],
            "text": [f"photograph {file:05d}{n:05d}" for n in range(rows)],
        }
        path = folder / f"train-{file:05d}.parquet"
        pq.write_table(pa.table(table), path, ROWS_IN_A_GROUP, use_dictionary=False)
    return folder


def _grids(output: Path) -> Iterator[tuple[str, bytes]]:
    """Each sample's caption, and its ids as a .npy file."""
    tars = sorted(output.glob("*.tar"))
    for path in tars:
        with tarfile.open(path) as tar:
            members = {each.name: file.read() for each in tar if (file := tar.extractfile(each))}
        for key in (name.removesuffix(".txt") for name in members if name.endswith(".txt")):
            yield members[f"{key}.txt"].decode(), members[f"{key}.tokens.npy"]
    for path in () if tars else output.glob("*.parquet"):
        yield from ((row["text"], row["tokens"]) for row in pq.read_table(path).to_pylist())


def _ray_data(corpus: Path, output: Path, model: Path, actors: int) -> float:
    mark = output.with_suffix(".began")
    with stock.stock_ray(output.with_suffix(".home")):
        import ray.data

        ray.data.read_parquet(str(corpus)).map(_decode).map_batches(
            _RayTokenizer,
            fn_constructor_args=(model, mark, stock.threads_for(actors)),
            batch_size=stock.BATCH,
            num_cpus=0.5,
            compute=ray.data.ActorPoolStrategy(size=actors),
        ).write_parquet(str(output))
    return mark.stat().st_mtime


def _decode(row: dict[str, Any]) -> dict[str, Any]:
    image = Image.open(io.BytesIO(row["image"]["bytes"])).convert("RGB")
    return {"text": row["text"], "pixels": np.asarray(image)}


class _RayTokenizer(stock.StockTokenizer):
    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        return {"text": batch["text"], "tokens": self.encode(batch["pixels"])}


def _daft(python: Path, corpus: Path, output: Path, model: Path, actors: int) -> float:
    """Daft's environment comes first on the path, and borrows torch and the rest from this one."""
    mark = output.with_suffix(".began")
    ask = "import sysconfig; print(sysconfig.get_path('purelib'))"
    own = subprocess.check_output([python, "-c", ask], text=True).strip()
    environment = {
        "PYTHONPATH": os.pathsep.join([own, str(ROOT), sysconfig.get_path("purelib")]),
        "DO_NOT_TRACK": "1",
        "DAFT_RUNNER": "native",
        "DAFT_PROGRESS_BAR": "0",
    }
    arguments = map(str, (corpus, output, model, mark, actors))
    command = [str(python), "-m", "benchmarks.flow.daft_job", *arguments]
    subprocess.run(command, env=os.environ | environment, check=True)
    return mark.stat().st_mtime

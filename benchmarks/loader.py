"""`TokenDataset` beside plain `webdataset`, on the same shards, making the same samples.

The shards hold random ids in the grids of `bucket:512`, with a caption and a JSON field, and lie in
the page cache. `--output` measures an output of your own on a local disk.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import random
import sys
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

if not __package__:  # Run as a script, this folder would hide the package `pipeline`.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import numpy as np
import torch
import webdataset
from torch.utils.data import DataLoader

from benchmarks.timing import print_table, rates_side_by_side
from pipeline.output.index import IndexedShard, read_index
from pipeline.output.layout import INDEX, MANIFEST, Output
from pipeline.output.manifest import FORMAT, Manifest
from pipeline.output.records import to_json
from pipeline.shards.fields import npy_bytes
from pipeline.shards.write import ShardWriter
from pipeline.training.tokens import TokenDataset

CODES = 16384
GRIDS = [(32, 32), (26, 38), (38, 26), (28, 36), (24, 42)]
BATCH = 64
BUFFER = 2000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", help="an output of `shardtok run` with one image a sample")
    parser.add_argument("--shards", type=int, default=8)
    parser.add_argument("--samples", type=int, default=2000, help="in a shard")
    parser.add_argument("--workers", type=int, default=2, help="loader workers, in the last row")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        output = Output.at(options.output or folder)
        if not options.output:
            write_tokens(output, options.shards, options.samples)
        cases = {
            "samples, in order": (None, 0),
            f"shuffled batches of {BATCH}": (BATCH, 0),
            f"the same, {options.workers} loader workers": (BATCH, options.workers),
        }
        rows = [[name, *compare(output, *case, options.rounds)] for name, case in cases.items()]
    print(f"Samples a second: the median of {options.rounds} epochs, and their range.")
    print_table(["reading", "TokenDataset", "webdataset", "ratio"], rows)


def compare(output: Output, batch: int | None, workers: int, rounds: int) -> list[str]:
    shards = read_index(output)
    datasets = {
        "ours": TokenDataset(output.url, bool(batch), batch_size=batch, shuffle_buffer=BUFFER),
        "plain": plain_dataset([output.path(shard.url) for shard in shards], batch),
    }
    total = sum(shard.nsamples for shard in shards)
    contenders: dict[str, Callable[[], float]] = {}
    for name, dataset in datasets.items():
        loader = DataLoader(dataset, batch_size=None, num_workers=workers) if workers else dataset
        contenders[name] = partial(read_epoch, loader, batch, total)
    ours, plain = rates_side_by_side(contenders, rounds, warm_up=False).values()
    return [f"{ours:,.0f}", f"{plain:,.0f}", f"{ours / plain:.2f}"]


def read_epoch(loader: Iterable[dict[str, Any]], batch: int | None, total: int) -> int:
    count = sum(len(item["tokens"]) if batch else 1 for item in loader)
    if count != total:
        raise SystemExit(f"An epoch gave {count} samples of {total}.")
    return count


def plain_dataset(urls: list[str], batch: int | None) -> Any:
    """What a user would write: webdataset's own reader, shuffle and decoders."""
    if not batch:
        return webdataset.WebDataset(urls, shardshuffle=False).decode().map(_with_tensor)
    dataset = webdataset.WebDataset(urls, shardshuffle=len(urls), empty_check=False)
    return dataset.shuffle(BUFFER).decode().batched(batch, collation_fn=_padded)


def _with_tensor(sample: dict[str, Any]) -> dict[str, Any]:
    sample["tokens"] = torch.from_numpy(sample.pop("tokens.npy").astype(np.int64))
    return sample


def _padded(samples: list[dict[str, Any]]) -> dict[str, Any]:
    grids = [sample.pop("tokens.npy") for sample in samples]
    ids = np.zeros((len(grids), *np.max([grid.shape for grid in grids], axis=0)), np.int64)
    mask = np.zeros(ids.shape, bool)
    for index, grid in enumerate(grids):
        place = index, slice(grid.shape[0]), slice(grid.shape[1])
        ids[place], mask[place] = grid, True
    batch = {name: [sample.get(name) for sample in samples] for name in samples[0]}
    return batch | {"tokens": torch.from_numpy(ids), "tokens.mask": torch.from_numpy(mask)}


def write_tokens(output: Output, shards: int, samples: int) -> None:
    rows = []
    for number in range(shards):
        path = Path(output.path(f"{number:05d}.tar"))
        with path.open("wb") as file, ShardWriter(file) as writer:
            for key in range(number * samples, (number + 1) * samples):
                writer.add(f"{key:09d}", _fields(key))
        data = path.read_bytes()
        rows.append(IndexedShard(path.name, samples, len(data), hashlib.sha256(data).hexdigest()))
    dataset = Manifest(FORMAT, "tokens", "", {"views": ["bucket:512"]}, "", CODES)
    output.storage.put(output.path(MANIFEST), to_json(dataset))
    output.storage.put(output.path(INDEX), to_json({"shardlist": rows}))


def _fields(key: int) -> dict[str, bytes]:
    rows, columns = random.Random(key).choice(GRIDS)
    size = [columns * 16, rows * 16]
    sizes = dict.fromkeys(("original_size", "scaled_size", "processed_size"), size)
    ids = np.random.default_rng(key).integers(0, CODES, (rows, columns), np.uint16)
    return {
        "tokens.npy": npy_bytes(ids),
        "tokens.json": json.dumps({"source": "jpg", "crop": [0, 0], **sizes}).encode(),
        "txt": f"a photograph of the thing with the number {key}, on a table".encode(),
        "json": json.dumps({"key": key, "width": size[0], "height": size[1]}).encode(),
    }


if __name__ == "__main__":
    main()

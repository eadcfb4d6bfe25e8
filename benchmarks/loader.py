"""`TokenDataset` beside plain `webdataset`: its speed, how well it shuffles, and what it fetches.

The shards hold random ids in the grids of `bucket:512`, with a caption and a JSON field, and lie in
the page cache. `--output` measures an output of your own on a local disk, with one image a sample.
"""

from __future__ import annotations

import argparse
import json
import random
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

if not __package__:  # Run as a script, this folder would hide the package `pipeline`.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import numpy as np
import torch
import webdataset
from torch.utils.data import DataLoader

from benchmarks.timing import print_table, rates_side_by_side
from pipeline.output.index import index_files, read_index
from pipeline.output.kinds import KINDS
from pipeline.output.layout import MANIFEST, Output
from pipeline.output.ledger import LEDGER, Ledger
from pipeline.output.manifest import Manifest
from pipeline.output.receipt import Receipt
from pipeline.output.records import to_json
from pipeline.output.spool import Spool
from pipeline.output.writer import OutputWriter
from pipeline.shards.fields import npy_bytes
from pipeline.storage.files import ResumingReader
from pipeline.training.tokens import TokenDataset

CODES = 16384
GRIDS = [(32, 32), (26, 38), (38, 26), (28, 36), (24, 42)]
BATCH = 64
BUFFER = 2000
SHUFFLED: dict[str, Any] = {"shuffle": True, "batch_size": BATCH, "shuffle_buffer": BUFFER}
MIXED: dict[str, Any] = {**SHUFFLED, "mix_shards": 16}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", help="an output of `shardtok run`")
    parser.add_argument("--shards", type=int, default=8)
    parser.add_argument("--samples", type=int, default=5000, help="in a shard")
    parser.add_argument("--workers", type=int, default=2, help="loader workers, in the last row")
    parser.add_argument("--readers", type=int, default=64, help="ranks, for what is fetched")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        output = Output.at(options.output or folder)
        if not options.output:
            write_tokens(output, options.shards, options.samples)
        print_speed(output, options.workers, options.rounds)
        print_mixing(output)
        print_fetching(output, options.readers)


def print_speed(output: Output, workers: int, rounds: int) -> None:
    cases = {
        "samples, in order": ({}, 0),
        f"shuffled batches of {BATCH}": (SHUFFLED, 0),
        "the same, with mix_shards=16": (MIXED, 0),
        f"the same, with {workers} loader workers": (MIXED, workers),
    }
    rows = [[name, *compare(output, *case, rounds)] for name, case in cases.items()]
    print(f"Samples a second: the median of {rounds} epochs, and their range.")
    print_table(["reading", "TokenDataset", "webdataset", "ratio"], rows)


def compare(output: Output, settings: dict[str, Any], workers: int, rounds: int) -> list[str]:
    batch = settings.get("batch_size")
    datasets = {"ours": TokenDataset(output.url, **settings), "plain": plain_dataset(output, batch)}
    total = sum(shard.nsamples for shard in read_index(output))
    contenders: dict[str, Callable[[], float]] = {}
    for name, dataset in datasets.items():
        loader = DataLoader(dataset, batch_size=None, num_workers=workers) if workers else dataset
        contenders[name] = partial(read_epoch, loader, batch, total)
    ours, plain = rates_side_by_side(contenders, rounds, warm_up=False).values()
    return [f"{ours:,.0f}", f"{plain:,.0f}", f"{ours / plain:.2f}"]


def print_mixing(output: Output) -> None:
    datasets = {
        "shuffle=True": TokenDataset(output.url, **SHUFFLED),
        "with mix_shards=16": TokenDataset(output.url, **MIXED),
        "webdataset": plain_dataset(output, BATCH),
    }
    stored = enumerate(TokenDataset(output.url))
    places = {(output.path(each["__shard__"]), each["__key__"]): place for place, each in stored}
    rows = []
    for name, dataset in datasets.items():
        spanned, orders = [], defaultdict(list)
        for batch in dataset:
            urls = batch.get("__url__") or [output.path(shard) for shard in batch["__shard__"]]
            spanned.append(len(set(urls)))
            for url, key in zip(urls, batch["__key__"], strict=True):
                orders[url].append(places[url, key])
        kept = [abs(np.corrcoef(o, range(len(o)))[0, 1]) for o in orders.values() if len(o) > 1]
        alone = spanned.count(1) / len(spanned)
        figures = f"{np.mean(spanned):.2f}", f"{alone:.0%}", f"{np.mean(kept):.2f}"
        rows.append([name, *figures, f"{max(kept):.2f}"])
    print(f"\nBatches of {BATCH}, and the correlation of a shard's order with the order read.")
    headings = ["order", "shards in a batch", "batches of one shard", "mean correlation", "highest"]
    print_table(headings, rows)


def print_fetching(output: Output, readers: int) -> None:
    size, readinto = sum(shard.filesize for shard in read_index(output)), ResumingReader.readinto
    reads: list[int] = []

    def counted(self: ResumingReader, buffer: Any) -> int:
        reads.append(count := readinto(self, buffer))
        return count

    rows = []
    for name, settings in {"shuffle=True": SHUFFLED, "with mix_shards=16": MIXED}.items():
        reads.clear()
        with patch.object(ResumingReader, "readinto", counted):
            for rank in range(readers):
                for _ in TokenDataset(output.url, rank=rank, world_size=readers, **settings):
                    pass
        rows.append([name, f"{sum(reads) / size:.2f}", f"{np.count_nonzero(reads):,}"])
    print(f"\nWhat {readers} readers fetch of the tars in an epoch.")
    print_table(["order", "bytes, over the tars' size", "reads"], rows)


def read_epoch(loader: Iterable[dict[str, Any]], batch: int | None, total: int) -> int:
    count = sum(len(item["tokens"]) if batch else 1 for item in loader)
    if count != total:
        raise SystemExit(f"An epoch gave {count} samples of {total}.")
    return count


def plain_dataset(output: Output, batch: int | None) -> Any:
    """What a user would write: webdataset's own reader, shuffle and decoders."""
    urls = [output.path(shard.url) for shard in read_index(output)]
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
    manifest = Manifest.new("tokens", "", {"views": ["bucket:512"]}, codebook_size=CODES)
    writer, done = OutputWriter(output, guard=lambda: None), {}
    for number in range(shards):
        name = f"{number:05d}.tar"
        with closing(Spool(KINDS["tokens"], name)) as spool:
            with spool.create_tar() as tar:
                for key in range(number * samples, (number + 1) * samples):
                    tar.add(f"{key:09d}", _fields(key))
            receipt = Receipt(name, name, 0, "", "", 0, "", "", {"written": samples})
            done[name] = writer.commit(spool, receipt, manifest.fingerprint)
    ledger = Ledger(done)
    files = {MANIFEST: to_json(manifest), LEDGER: ledger.encode(), **index_files(manifest, ledger)}
    for path, data in files.items():
        output.storage.put(output.path(path), data)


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

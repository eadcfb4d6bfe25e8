"""The bounded part of an output that a report reads: some receipts, and some shards' beginnings."""

from __future__ import annotations

import random
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from pipeline.errors import NotFoundError, ReplacedError, ShardError
from pipeline.output.codec import StoredGrid, grid_kind, own_grids
from pipeline.output.reader import open_shard
from pipeline.output.state import OutputState
from pipeline.shards.sample import Sample
from pipeline.shards.sampling import spread
from pipeline.threads import in_parallel

MOST_RECEIPTS = 256
MOST_SHARDS = 32
MOST_SAMPLES = 4096
MOST_BYTES = 128 << 20


@dataclass
class Beginning:
    shard: str
    counts: np.ndarray
    """Of each id. It is empty for latents."""
    samples: int = 0
    first: list[tuple[Sample, StoredGrid]] = field(default_factory=list)
    """The first few samples, each with its first grid."""
    is_damaged: bool = False


def draw(shards: Iterable[str], most: int) -> list[str]:
    """The same ones each time."""
    return spread(sorted(shards), most, random.Random(0))


def read_histograms(state: OutputState) -> tuple[dict[str, Counter[str]], int]:
    """Also gives the number of receipts that they are from."""
    histograms: dict[str, Counter[str]] = defaultdict(Counter)
    receipts = 0
    for receipt in in_parallel(state.receipt, draw(state.ledger.done, MOST_RECEIPTS)):
        if receipt:
            receipts += 1
            for name, histogram in receipt.histograms.items():
                histograms[name].update(histogram)
    return histograms, receipts


def read_beginnings(state: OutputState, to_keep: int) -> list[Beginning]:
    """`to_keep` samples are kept, spread over the shards."""
    shards = draw([s for s in state.ledger.done if s in state.files], MOST_SHARDS)
    views, codes = state.manifest.recipe["views"], state.manifest.codebook_size or 0
    kind, showing = grid_kind(state.manifest.codebook_size), draw(shards, to_keep)

    def read(shard: str) -> Beginning:
        found = Beginning(shard, np.zeros(codes, np.int64))
        keep = -(-to_keep // len(showing)) if shard in showing else 0
        try:
            with open_shard(state, shard) as reader:
                for sample in reader:
                    grids = own_grids(sample.fields, views, kind)
                    for grid in grids if codes else ():
                        np.add.at(found.counts, grid.ids, 1)
                    if grids and len(found.first) < keep:
                        found.first.append((sample, grids[0]))
                    found.samples += 1
                    spent = max(found.samples / MOST_SAMPLES, reader.bytes_read / MOST_BYTES)
                    if spent * len(shards) >= 1:
                        break
        except (NotFoundError, ReplacedError):
            pass  # a live run is doing it again
        except (ShardError, ValueError, IndexError):
            found.is_damaged = True
        return found

    return list(in_parallel(read, shards))

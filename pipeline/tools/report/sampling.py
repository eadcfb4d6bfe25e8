"""The bounded part of an output that a report reads: some receipts, and some shards' beginnings."""

from __future__ import annotations

import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from pipeline.errors import NotFoundError, ReplacedError, ShardError
from pipeline.images.views import parse_views
from pipeline.output.survey import Survey, in_parallel
from pipeline.shards.read import Sample, read_samples
from pipeline.tools.grids import Grid, own_grids

MOST_RECEIPTS = 256
MOST_SHARDS = 32
MOST_SAMPLES = 4096
MOST_BYTES = 128 << 20


@dataclass
class Beginning:
    shard: str
    counts: np.ndarray
    """Of each id."""
    samples: int = 0
    first: list[tuple[Sample, Grid]] = field(default_factory=list)
    """The first few samples, each with its first grid."""
    is_damaged: bool = False


def draw(shards: Sequence[str], most: int) -> list[str]:
    """One from each stretch of the names, and the same ones each time."""
    ordered, chance = sorted(shards), random.Random(0)
    count = min(most, len(ordered))
    edges = [n * len(ordered) // count for n in range(count)] + [len(ordered)]
    return [ordered[chance.randrange(edges[n], edges[n + 1])] for n in range(count)]


def read_histograms(survey: Survey) -> tuple[dict[str, Counter[str]], int]:
    """Also gives the number of receipts that they are from."""
    histograms: dict[str, Counter[str]] = defaultdict(Counter)
    receipts = 0
    for receipt in in_parallel(survey.receipt, draw(list(survey.ledger.done), MOST_RECEIPTS)):
        if receipt:
            receipts += 1
            for name, histogram in receipt.histograms.items():
                histograms[name].update(histogram)
    return histograms, receipts


def read_beginnings(survey: Survey, to_keep: int) -> list[Beginning]:
    """`to_keep` samples are kept, spread over the shards."""
    shards = draw([s for s in survey.ledger.done if s in survey.files], MOST_SHARDS)
    views, codes = parse_views(survey.dataset.recipe["views"]), survey.dataset.codebook_size or 0
    showing = draw(shards, to_keep)

    def read(shard: str) -> Beginning:
        found, file = Beginning(shard, np.zeros(codes, np.int64)), survey.files[shard][shard]
        keep = -(-to_keep // len(showing)) if shard in showing else 0
        try:
            with survey.output.storage.open(file) as stream:
                for sample in read_samples(stream, max_member_bytes=file.size):
                    grids = own_grids(sample.fields, views)
                    for grid in grids:
                        np.add.at(found.counts, grid.ids, 1)
                    if grids and len(found.first) < keep:
                        found.first.append((sample, grids[0]))
                    found.samples += 1
                    spent = max(found.samples / MOST_SAMPLES, stream.tell() / MOST_BYTES)
                    if spent * len(shards) >= 1:
                        break
        except (NotFoundError, ReplacedError):
            pass  # a live run is doing it again
        except (ShardError, ValueError, IndexError):
            found.is_damaged = True
        return found

    return list(in_parallel(read, shards))

"""What readers open first: the wids index, OpenCLIP's sizes, and the dataset card."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from pipeline.errors import NotFoundError, UsageError
from pipeline.output.layout import CARD, INDEX, KINDS, SIZES, Dataset, Output
from pipeline.output.ledger import Ledger
from pipeline.output.records import from_mapping, to_json

_CARD = """\
---
configs:
- config_name: default
  data_files:
  - split: train
    path: "**/*.tar"
tags:
- webdataset
- shardtok
---

# {title}

WebDataset shards, written by shardtok in format {format}. `index.json` lists the finished ones.

| total | |
|---|---:|
{totals}

## Recipe

Fingerprint `{fingerprint}`.

{recipe}
"""
_TITLES = {"tokens": "Image tokens", "packed": "Packed token sequences"}


@dataclass(frozen=True, slots=True)
class IndexedShard:
    """A row of `index.json`. `url` is the shard's name."""

    url: str
    nsamples: int
    filesize: int
    sha256: str


def read_index(output: Output) -> list[IndexedShard]:
    try:
        rows = json.loads(output.storage.read(output.path(INDEX)))["shardlist"]
        return [from_mapping(IndexedShard, row) for row in rows]
    except (NotFoundError, ValueError, TypeError, KeyError, AttributeError):
        raise UsageError(
            f"{output}/{INDEX} is missing or damaged. `shardtok verify --repair` writes it again."
        ) from None


def index_rows(ledger: Ledger) -> list[IndexedShard]:
    """A shard whose samples were all filtered has no tar, and no row."""
    return [
        IndexedShard(
            shard,
            tally.counts.get("sequences", tally.counts["written"]),
            tally.output_size,
            tally.output_sha256,
        )
        for shard, tally in sorted(ledger.done.items())
        if tally.output_size
    ]


def write_indexes(
    output: Output, dataset: Dataset, ledger: Ledger, guard: Callable[[], None]
) -> None:
    if not KINDS[dataset.kind].is_tar:
        return
    rows = index_rows(ledger)
    index = {"__kind__": "wids-shard-index-v1", "wids_version": 1, "shardlist": rows}
    output.put_if_changed(INDEX, to_json(index), guard)
    output.put_if_changed(SIZES, to_json({row.url: row.nsamples for row in rows}), guard)
    output.put_if_changed(CARD, _card(dataset, ledger, len(rows)).encode(), guard)


def _card(dataset: Dataset, ledger: Ledger, shards: int) -> str:
    counts: Counter[str] = Counter()
    for tally in ledger.done.values():
        counts.update(tally.counts)
    totals = {
        "shards": shards,
        **{f"samples {name}": counts[name] for name in ("written", "skipped", "filtered")},
        **{name: counts[name] for name in ("sequences", "tokens") if name in counts},
    }
    described = {"codebook_size": dataset.codebook_size, **dataset.recipe}
    # An indented block, unlike a fenced one, cannot be closed by a label in the recipe.
    recipe = "\n".join("    " + line for line in json.dumps(described, indent=2).splitlines())
    return _CARD.format(
        title=_TITLES[dataset.kind],
        format=dataset.format,
        totals="\n".join(f"| {name} | {value:,} |" for name, value in totals.items()),
        fingerprint=dataset.fingerprint,
        recipe=recipe,
    )

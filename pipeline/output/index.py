"""What readers open first: the wids index, OpenCLIP's sizes, and the dataset card."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import dataclass

from pipeline.errors import NotFoundError, UsageError
from pipeline.output.kinds import KINDS
from pipeline.output.layout import CARD, INDEX, SIZES, Output
from pipeline.output.ledger import Ledger
from pipeline.output.manifest import Manifest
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


@dataclass(frozen=True, slots=True)
class IndexedShard:
    """A row of `index.json`. `url` is the shard's name."""

    url: str
    nsamples: int
    filesize: int
    sha256: str


def read_index(output: Output) -> list[IndexedShard]:
    try:
        rows = json.loads(output.read(INDEX))["shardlist"]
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
            entry.counts.get("sequences", entry.counts["written"]),
            entry.output_size,
            entry.output_sha256,
        )
        for shard, entry in sorted(ledger.done.items())
        if entry.output_size
    ]


def index_files(manifest: Manifest, ledger: Ledger) -> dict[str, bytes]:
    """By path. An export has only those that its reader needs."""
    kind, rows = KINDS[manifest.kind], index_rows(ledger)
    if not kind.is_tar:
        sizes = {row.url: row.nsamples for row in rows}
        return kind.indexes(manifest.recipe, sizes) if kind.indexes else {}
    return {
        INDEX: to_json({"__kind__": "wids-shard-index-v1", "wids_version": 1, "shardlist": rows}),
        SIZES: to_json({row.url: row.nsamples for row in rows}),
        CARD: _card(manifest, ledger.counts(), len(rows)).encode(),
    }


def _card(manifest: Manifest, counts: Counter[str], shards: int) -> str:
    totals = {
        "shards": shards,
        **{f"samples {name}": counts[name] for name in ("written", "skipped", "filtered")},
        **{name: counts[name] for name in ("sequences", "tokens") if name in counts},
    }
    described = {"codebook_size": manifest.codebook_size, **manifest.recipe}
    # An indented block, unlike a fenced one, cannot be closed by a label in the recipe.
    recipe = "\n".join("    " + line for line in json.dumps(described, indent=2).splitlines())
    return _CARD.format(
        title=KINDS[manifest.kind].title,
        format=manifest.format,
        totals="\n".join(f"| {name} | {value:,} |" for name, value in totals.items()),
        fingerprint=manifest.fingerprint,
        recipe=recipe,
    )

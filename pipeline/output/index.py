"""What readers open first: the wids index, OpenCLIP's sizes, and the dataset card."""

from __future__ import annotations

import json
from dataclasses import dataclass

from pipeline.errors import NotFoundError, UsageError
from pipeline.output.card import new_card
from pipeline.output.kinds import KINDS
from pipeline.output.layout import CARD, INDEX, SIZES, Output
from pipeline.output.ledger import Ledger
from pipeline.output.manifest import Manifest
from pipeline.output.records import MALFORMED, from_mapping, to_json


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
    except (NotFoundError, *MALFORMED):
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
        CARD: new_card(manifest, ledger.counts(), len(rows)),
    }

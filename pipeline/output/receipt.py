"""The record that says a shard is done, and what happened to its samples."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from pipeline.output.layout import META
from pipeline.output.records import MALFORMED, digest, from_mapping
from pipeline.storage import Entry

if TYPE_CHECKING:
    from pipeline.output.spool import Spool

RECEIPTS = META + "receipts/"
_PATH = re.compile(re.escape(RECEIPTS) + r"(.*\.tar)\.([0-9a-f]{16})\.json", re.DOTALL)


@dataclass(frozen=True)
class Receipt:
    shard: str
    source: str
    """The input's path below the input root."""
    input_size: int
    """-1, with no version and no checksum, in a receipt that was rebuilt from the index."""
    input_version: str
    input_sha256: str
    output_size: int
    output_version: str
    """Empty in an intent: the receipt as it is stored before the shard's files."""
    output_sha256: str
    """Of the shard's files in the order of their names, which for a tar is its own checksum."""
    counts: Mapping[str, int]
    """`written`, `skipped` and `filtered` samples, `skipped:REASON`, `tokens`, `images`, ..."""
    skipped: Sequence[Mapping[str, Any]] = ()
    filtered: Sequence[Mapping[str, Any]] = ()
    """Every such sample, unless the shard has a table. Then these are a few for each reason."""
    seconds: Mapping[str, float] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    """What may change halfway: precision, kernels, limits and library versions."""
    histograms: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    """Samples by their `fields`, images by their `grids`, samples by their `clip_scores`."""
    finished_at: float = 0.0
    run: str = ""
    node: str = ""
    table_sha256: str | None = None
    blocks: Mapping[str, Any] | None = None
    """The fields of `Blocks`."""
    revision: str = ""
    """A digest of what the shard depends on besides its input and the recipe, if anything."""
    taken_out: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """For each removal in turn: the tar's checksum before it, and which of its samples went."""

    @classmethod
    def parse(cls, data: bytes) -> Receipt | None:
        """None if it is damaged."""
        try:
            receipt = from_mapping(cls, json.loads(data))
        except MALFORMED:
            return None
        rows = (*receipt.skipped, *receipt.filtered)
        has_rows = all(isinstance(row.get(name), str) for row in rows for name in ("key", "reason"))
        has_details = all("detail" in row for row in receipt.skipped)
        return receipt if "written" in receipt.counts and has_rows and has_details else None

    def of_spool(self, spool: Spool) -> Receipt:
        sha256 = spool.sha256()
        return replace(
            self,
            output_size=spool.size,
            output_sha256=sha256,
            blocks=spool.blocks(sha256),
            table_sha256=spool.table_sha256(),
        )

    def with_table(self, table: bytes | None) -> Receipt:
        return replace(self, table_sha256=hashlib.sha256(table).hexdigest() if table else None)

    def checked_table(self, table: bytes | None) -> bytes | None:
        """None unless this is the table that was committed."""
        return table if table and hashlib.sha256(table).hexdigest() == self.table_sha256 else None


def receipt_key(fingerprint: str, input_version: str, output_version: str) -> str:
    return digest([fingerprint, input_version, output_version])


def intent_key(fingerprint: str, input_version: str) -> str:
    return receipt_key(fingerprint, input_version, "")


def receipt_path(shard: str, key: str) -> str:
    return f"{RECEIPTS}{shard}.{key}.json"


def parse_receipt_path(path: str) -> tuple[str, str] | None:
    """The shard and the key."""
    match = _PATH.fullmatch(path)
    return (match[1], match[2]) if match else None


def output_version(files: Mapping[str, Entry]) -> str:
    return digest(sorted((path, entry.version) for path, entry in files.items()))

"""The ledger: a cache of the receipts, and the shards that are known and not done.

Receipts decide what is done. A lost ledger costs one read of each, and is then written again.
"""

from __future__ import annotations

import gzip
import io
import json
import sys
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from pipeline.errors import NotFoundError
from pipeline.output.layout import META, Output
from pipeline.output.receipt import Receipt, receipt_key
from pipeline.output.records import as_mapping, from_mapping, to_json

LEDGER = META + "ledger.jsonl.gz"
MOST_FIELD_SETS = 3


@dataclass(frozen=True, slots=True)
class Tally:
    """What planning and totals need of a receipt."""

    key: str
    source: str
    input_size: int
    input_version: str
    output_size: int
    output_sha256: str
    counts: Mapping[str, int]
    seconds: Mapping[str, float]
    finished_at: float
    profile: str
    """JSON of the `settings` and the commonest `fields`. Most shards share one such string."""

    @classmethod
    def of(cls, receipt: Receipt, fingerprint: str) -> Tally:
        sets = receipt.histograms.get("fields", {})
        commonest = sorted(sorted(sets, key=sets.__getitem__)[-MOST_FIELD_SETS:])
        return _tally(
            as_mapping(receipt),
            key=receipt_key(fingerprint, receipt.input_version, receipt.output_version),
            profile=json.dumps({"settings": receipt.settings, "fields": commonest}),
        )


def _tally(values: dict, **more: str) -> Tally:
    """Shares the strings that repeat, which halves the memory of a large ledger."""
    values |= more
    for name in ("counts", "seconds"):
        values[name] = {sys.intern(key): value for key, value in values[name].items()}
    values["profile"] = sys.intern(values["profile"])
    return from_mapping(Tally, values)


@dataclass(frozen=True, slots=True)
class Pending:
    """A shard that is not done: `why` is new, changed, missing, damaged or failed."""

    source: str
    why: str
    reason: str = ""
    detail: str = ""


@dataclass
class Ledger:
    done: dict[str, Tally] = field(default_factory=dict)
    pending: dict[str, Pending] = field(default_factory=dict)
    """A shard whose input has changed is in both, until its old output is removed."""
    input_gone: set[str] = field(default_factory=set)

    @classmethod
    def load(cls, output: Output) -> Ledger:
        ledger = cls()
        try:
            for line in gzip.GzipFile(fileobj=io.BytesIO(output.storage.read(output.path(LEDGER)))):
                row = json.loads(line)
                if "done" in row:
                    ledger.done[row["shard"]] = _tally(row["done"])
                elif "pending" in row:
                    ledger.pending[row["shard"]] = from_mapping(Pending, row["pending"])
                elif "input_gone" in row:
                    ledger.input_gone.add(row["shard"])
        except (NotFoundError, OSError, EOFError, zlib.error, ValueError, TypeError, KeyError):
            return cls()
        return ledger

    def save(self, output: Output, guard: Callable[[], None]) -> None:
        gone = dict.fromkeys(self.input_gone & self.done.keys(), True)
        buffer = io.BytesIO()
        with gzip.GzipFile(fileobj=buffer, mode="wb", compresslevel=1, mtime=0) as file:
            for part, rows in (
                ("done", self.done),
                ("pending", self.pending),
                ("input_gone", gone),
            ):
                for shard in sorted(rows):
                    file.write(to_json({"shard": shard, part: rows[shard]}))
        output.put_if_changed(LEDGER, buffer.getvalue(), guard)

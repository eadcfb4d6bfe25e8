"""The ledger: a cache of the receipts, and the shards that are known and not done.

A lost ledger costs one read of each receipt, and a lost receipt is rebuilt from the ledger.
"""

from __future__ import annotations

import gzip
import io
import json
import sys
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from pipeline.errors import NotFoundError
from pipeline.output.layout import META, Output
from pipeline.output.receipt import Receipt, receipt_key
from pipeline.output.records import MALFORMED, as_mapping, from_mapping, to_json

LEDGER = META + "ledger.jsonl.gz"
MOST_FIELD_SETS = 3
LOST = "lost_shard"


@dataclass(frozen=True, slots=True)
class LedgerEntry:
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
    input_sha256: str | None = field(default=None, compare=False)
    """None from release 0.1.0's ledger, where only the receipt has it. Empty if it is lost."""
    table_sha256: str | None = None
    revision: str = ""

    @property
    def settings(self) -> dict[str, Any]:
        return json.loads(self.profile)["settings"]

    @classmethod
    def of(cls, receipt: Receipt, fingerprint: str) -> LedgerEntry:
        sets = receipt.histograms.get("fields", {})
        commonest = sorted(sorted(sets, key=sets.__getitem__)[-MOST_FIELD_SETS:])
        return _entry(
            as_mapping(receipt),
            key=receipt_key(fingerprint, receipt.input_version, receipt.output_version),
            profile=json.dumps({"settings": receipt.settings, "fields": commonest}),
        )

    @classmethod
    def indexed(cls, source: str, samples: int, size: int, sha256: str) -> LedgerEntry:
        """For a shard of which only the index is left. It has no key, and its input is unknown."""
        profile = json.dumps({"settings": {}, "fields": []})
        return cls("", source, -1, "", size, sha256, {"written": samples}, {}, 0.0, profile)


@dataclass(frozen=True)
class _Profile:
    settings: Mapping[str, Any]
    fields: Sequence[str]


@lru_cache(256)
def _checked_profile(text: str) -> str:
    from_mapping(_Profile, json.loads(text))
    return sys.intern(text)


def _entry(values: dict, **more: str) -> LedgerEntry:
    """Shares the strings that repeat, which halves the memory of a large ledger."""
    values |= more
    for name in ("counts", "seconds"):
        values[name] = {sys.intern(key): value for key, value in values[name].items()}
    values["profile"] = _checked_profile(values["profile"])
    if "written" not in values["counts"]:
        raise ValueError("it has no count of samples")
    return from_mapping(LedgerEntry, values)


@dataclass(frozen=True, slots=True)
class Pending:
    """A shard that is not done: `why` is new, changed, missing, damaged or failed."""

    source: str
    why: str
    reason: str = ""
    detail: str = ""

    def without_input(self, url: str) -> Pending:
        """For a shard that was finished and is lost, once its input is found to be gone too."""
        if self.reason == LOST:
            return self
        state = "damaged" if self.why == "damaged" else "missing"
        detail = (
            f"its output is {state}, and its input {url} is gone. "
            "Restore either one, or give the shard up with --prune"
        )
        return Pending(self.source, "failed", LOST, detail)


@dataclass(frozen=True)
class Ledger:
    done: Mapping[str, LedgerEntry] = field(default_factory=dict)
    pending: Mapping[str, Pending] = field(default_factory=dict)
    """A shard whose input has changed is in both, until its new output is committed."""
    input_gone: Set[str] = frozenset()

    @classmethod
    def load(cls, output: Output) -> Ledger:
        """Empty if it is absent or damaged."""
        done, pending, input_gone = {}, {}, set()
        try:
            for line in gzip.GzipFile(fileobj=io.BytesIO(output.read(LEDGER))):
                row = json.loads(line)
                if not isinstance(row["shard"], str):
                    return cls()
                if "done" in row:
                    done[row["shard"]] = _entry(row["done"])
                elif "pending" in row:
                    pending[row["shard"]] = from_mapping(Pending, row["pending"])
                elif "input_gone" in row:
                    input_gone.add(row["shard"])
        except (NotFoundError, OSError, EOFError, zlib.error, *MALFORMED):
            return cls()
        return cls(done, pending, input_gone)

    def encode(self) -> bytes:
        gone = dict.fromkeys(self.input_gone & self.done.keys(), True)
        parts: dict[str, Mapping] = {"done": self.done, "pending": self.pending, "input_gone": gone}
        buffer = io.BytesIO()
        with gzip.GzipFile(fileobj=buffer, mode="wb", compresslevel=1, mtime=0) as file:
            for part, rows in parts.items():
                for shard in sorted(rows):
                    file.write(to_json({"shard": shard, part: rows[shard]}))
        return buffer.getvalue()

    def counts(self) -> Counter[str]:
        """Summed over the finished shards."""
        counts: Counter[str] = Counter()
        for entry in self.done.values():
            counts.update(entry.counts)
        return counts

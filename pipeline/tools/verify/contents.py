"""Reads a finished shard once, and compares it with its receipt."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from pipeline.errors import NotFoundError, ReplacedError, ShardError
from pipeline.output.kinds import KINDS
from pipeline.output.layout import table_path
from pipeline.output.reader import CHANGED, changed_shard, open_shard
from pipeline.output.receipt import Receipt
from pipeline.output.recovery import receipt_of
from pipeline.output.state import OutputState
from pipeline.output.table import read_table, valid_text

BAD_RECEIPT, BAD_TABLE = BAD_RECORDS = "bad_receipt", "bad_table"


@dataclass(frozen=True)
class Damage:
    name: str
    """A shard, or an index."""
    reason: str
    detail: str

    @property
    def costs_the_shard(self) -> bool:
        """Otherwise the shard's own files are sound, or none of ours."""
        return self.reason not in (*BAD_RECORDS, "stray", "bad_index", "bad_manifest")


def check_shard(state: OutputState, shard: str) -> Damage | None:
    """A storage outage raises, since it is not damage and must not be repaired."""
    stored = state.receipt(shard)
    try:
        receipt = stored or receipt_of(state, shard)
        keys = _check_files(state, receipt)
    except (NotFoundError, ReplacedError):
        return Damage(shard, "missing", "it was removed or replaced while it was being read")
    except ShardError as error:
        if error.reason == CHANGED:
            return Damage(shard, "checksum", "its bytes are not those that were written")
        return Damage(shard, error.reason, error.detail)
    # The table of a commit that was cut short is still in its intent.
    if (
        receipt.table_sha256
        and receipt.output_version
        and (why := _check_table(state, receipt, keys))
    ):
        return Damage(shard, BAD_TABLE, f"its tar is sound, but {table_path(shard)} {why}")
    if stored is None:
        return Damage(shard, BAD_RECEIPT, "it is sound, but its receipt is lost or cannot be read")
    return None


def _check_table(state: OutputState, receipt: Receipt, keys: list[str]) -> str | None:
    try:
        table = read_table(state.output, receipt.shard, receipt.table_sha256)
    except ShardError:
        return "cannot be read"
    if table is None:
        return "is not the one that was written" if receipt.shard in state.tables else "is missing"
    if [rows[0].key for rows in table.written] != [valid_text(key) for key in keys]:
        return "does not list the tar's samples"
    return None


def _check_files(state: OutputState, receipt: Receipt) -> list[str]:
    """Returns the keys of a tar's samples."""
    count, files = KINDS[state.manifest.kind].count, state.files.get(receipt.shard, {})
    if count is None or not files:
        sha256 = state.output.storage.sha256(*(files[path] for path in sorted(files)))
        if sha256 != receipt.output_sha256:
            raise changed_shard(receipt.shard, "damaged")
        return []
    found: Counter[str] = Counter()
    keys = []
    with open_shard(state, receipt.shard) as reader, reader.checked() as samples:
        for sample in samples:
            if sample.problem:
                raise ShardError("bad_sample", f"sample {sample.key}: {sample.problem.detail}")
            keys.append(sample.key)
            found.update(count(sample, state.manifest))
    for name, number in found.items():
        if number != (stated := receipt.counts.get(name, 0)):
            what = "samples" if name == "written" else name
            raise ShardError("counts", f"it has {number:,} {what}, and its receipt {stated:,}")
    return keys

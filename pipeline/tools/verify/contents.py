"""Reads a finished shard once, and compares it with its receipt."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from pipeline.errors import NotFoundError, ReplacedError, ShardError
from pipeline.output.kinds import KINDS
from pipeline.output.reader import CHANGED, changed_shard, open_shard
from pipeline.output.receipt import Receipt
from pipeline.output.state import OutputState


@dataclass(frozen=True)
class Damage:
    name: str
    """A shard, or an index."""
    reason: str
    detail: str


def check_shard(state: OutputState, shard: str) -> Damage | None:
    """A storage outage raises, since it is not damage and must not be repaired."""
    receipt = state.receipt(shard)
    if receipt is None:
        return Damage(shard, "bad_receipt", "its receipt cannot be read")
    try:
        _check_files(state, receipt)
    except (NotFoundError, ReplacedError):
        return Damage(shard, "missing", "it was removed or replaced while it was being read")
    except ShardError as error:
        if error.reason == CHANGED:
            return Damage(shard, "checksum", "its bytes are not those that were written")
        return Damage(shard, error.reason, error.detail)
    return None


def _check_files(state: OutputState, receipt: Receipt) -> None:
    count, files = KINDS[state.manifest.kind].count, state.files.get(receipt.shard, {})
    if count is None or not files:
        sha256 = state.output.storage.sha256(*(files[path] for path in sorted(files)))
        if sha256 != receipt.output_sha256:
            raise changed_shard(receipt.shard, "damaged")
        return
    found: Counter[str] = Counter()
    with open_shard(state, receipt.shard) as reader, reader.checked() as samples:
        for sample in samples:
            if sample.problem:
                raise ShardError("bad_sample", f"sample {sample.key}: {sample.problem.detail}")
            found.update(count(sample, state.manifest))
    for name, number in found.items():
        if number != (stated := receipt.counts.get(name, 0)):
            what = "samples" if name == "written" else name
            raise ShardError("counts", f"it has {number:,} {what}, and its receipt {stated:,}")

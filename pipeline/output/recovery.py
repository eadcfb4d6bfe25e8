"""Gives finished shards current receipts again: after a copy, a kill, or a loss in `_meta`."""

from __future__ import annotations

import base64
import json
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pipeline.errors import NotFoundError, ShardError
from pipeline.output.kinds import KINDS
from pipeline.output.ledger import LedgerEntry, Pending
from pipeline.output.reader import open_shard
from pipeline.output.receipt import Receipt, output_version, receipt_path
from pipeline.output.records import MALFORMED
from pipeline.output.state import OutputState
from pipeline.output.table import SampleTable
from pipeline.output.writer import OutputWriter
from pipeline.threads import in_parallel

UNKNOWN_VERSION = "unknown"


def renew_receipts(
    state: OutputState, writer: OutputWriter, unreadable: Collection[str] = ()
) -> OutputState:
    """Call this under the lease, before changing a finished shard.

    Files whose version no receipt names are hashed, and set aside if they are damaged. Each
    receipt is stored at once, so an interrupted run loses none of this work.
    """
    names = sorted({*state.copied, *state.unreceipted, *unreadable})

    def renew(name: str) -> LedgerEntry | None:
        files, receipt = state.files.get(name, {}), receipt_of(state, name)
        in_order = (files[path] for path in sorted(files))
        is_lost = name in state.lost or (
            name in state.copied and state.output.storage.sha256(*in_order) != receipt.output_sha256
        )
        if is_lost and name in state.unreceipted:
            unseen = replace(receipt, output_version=UNKNOWN_VERSION)
            writer.put_receipt(unseen, state.manifest.fingerprint)
        if is_lost:
            return None
        if not receipt.output_version:
            _finish_commit(state, receipt, writer)
        renewed = replace(receipt, output_version=output_version(files))
        return writer.put_receipt(renewed, state.manifest.fingerprint)

    results = dict(zip(names, in_parallel(renew, names), strict=True))
    state = state.with_receipts({name: entry for name, entry in results.items() if entry})
    done = state.ledger.done
    if damaged := [name for name, entry in results.items() if entry is None and name in done]:
        pending = {name: Pending(done[name].source, "damaged") for name in damaged}
        state = state.with_pending({**state.ledger.pending, **pending})
        state = writer.set_aside(state, damaged, () if state.manifest.is_derived else damaged)
    return state


def receipt_of(state: OutputState, shard: str) -> Receipt:
    """A finished shard's receipt. A lost one is rebuilt from the ledger or index, and the table."""
    if receipt := state.receipt(shard):
        return receipt
    entry = state.ledger.done.get(shard) or state.lost[shard]
    fields = json.loads(entry.profile)["fields"]
    receipt = Receipt(
        shard=shard,
        source=entry.source,
        input_size=entry.input_size,
        input_version=entry.input_version,
        input_sha256=entry.input_sha256 or "",
        output_size=entry.output_size,
        output_version=output_version(state.files.get(shard, {})),
        output_sha256=entry.output_sha256,
        counts=entry.counts if entry.key or shard in state.lost else _count(state, shard),
        seconds=entry.seconds,
        settings=entry.settings,
        histograms={"fields": dict.fromkeys(fields, 0)},
        finished_at=entry.finished_at,
        table_sha256=entry.table_sha256,
    )
    with suppress(NotFoundError, ShardError):
        if shard in state.tables and (entry.table_sha256 or not entry.key):
            data = state.output.storage.read(state.tables[shard].url)
            return _with_rows(receipt, data, is_known=bool(entry.key))
    return receipt


def _with_rows(receipt: Receipt, data: bytes, is_known: bool) -> Receipt:
    """Adds the samples that were left out, if this is the shard's own table."""
    table = SampleTable.decode(data, receipt.shard)
    if is_known and receipt.checked_table(data) is None:
        return receipt
    if len(table.written) != receipt.counts["written"]:
        return receipt
    counts = Counter({"skipped": 0, "filtered": 0})
    for first, *_ in table.samples:
        if first.status != "written":
            counts[first.status] += 1
            counts.update([f"{first.status}:{first.reason}"] if first.reason else [])
    return replace(
        receipt.with_table(data),
        counts=receipt.counts if is_known else {**receipt.counts, **counts},
        skipped=left_out(table, "skipped"),
    )


def left_out(table: SampleTable, fate: str) -> list[dict[str, Any]]:
    """The `skipped` or the `filtered` samples, as a receipt lists them."""
    rows: list[dict[str, Any]] = []
    for sample in (sample for sample in table.samples if sample[0].status == fate):
        row = next((each for each in sample if each.detail), sample[0])
        rows.append({"key": row.key, "reason": row.reason or fate})
        if fate == "skipped":
            rows[-1] |= {"field": row.field, "detail": row.detail or ""}
        elif scores := [each.clip_score for each in sample if each.clip_score is not None]:
            rows[-1]["score"] = max(scores)
    return rows


def _count(state: OutputState, shard: str) -> dict[str, int]:
    count, counts = KINDS[state.manifest.kind].count, Counter(written=0, skipped=0, filtered=0)
    assert count, "only tars are known by the index"
    with suppress(ShardError), open_shard(state, shard) as reader:
        for sample in reader:
            counts.update(count(sample, state.manifest))
        return dict(counts)
    return dict(state.ledger.done[shard].counts)


def _finish_commit(state: OutputState, intent: Receipt, writer: OutputWriter) -> None:
    """An intent carries the table, which is stored after the tar."""
    data = state.output.read(receipt_path(intent.shard, state.ledger.done[intent.shard].key))
    with suppress(*MALFORMED):
        if table := intent.checked_table(base64.b64decode(json.loads(data)["table"])):
            writer.put_table(intent.shard, table)

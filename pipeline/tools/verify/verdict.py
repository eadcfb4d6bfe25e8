"""Gathers the damage in an output, and repairs it on request."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import compress

from pipeline.errors import ShardtokError
from pipeline.job.tools import VerifyOptions
from pipeline.output.layout import INDEXES, MANIFEST, Output, table_path
from pipeline.output.lease import current_holder, hold_lease
from pipeline.output.ledger import Pending
from pipeline.output.manifest import read_manifest
from pipeline.output.recovery import receipt_of, renew_receipts
from pipeline.output.state import OutputState
from pipeline.output.writer import OutputWriter
from pipeline.storage import Storage, join
from pipeline.threads import in_parallel
from pipeline.tools import ShowProgress
from pipeline.tools.verify.contents import BAD_RECEIPT, BAD_TABLE, Damage, check_shard
from pipeline.tools.verify.recompute import Agreement, find_encoder, recompute
from pipeline.tools.verify.records import Records


@dataclass(frozen=True)
class Verdict:
    state: OutputState
    checked: int
    faults: list[Damage]
    agreement: Agreement | None
    kept: list[str] = field(default_factory=list)

    @property
    def damaged(self) -> list[str]:
        return sorted(fault.name for fault in self.faults if fault.name not in (*INDEXES, MANIFEST))


def verify_output(
    output: Output,
    inputs: Storage,
    options: VerifyOptions,
    progress: ShowProgress = lambda done, total, note: None,
) -> Verdict:
    """Without `options.repair` it writes nothing, and takes no lease."""
    manifest = read_manifest(output)
    spec = find_encoder(output, manifest, options.model) if options.recompute else None
    mid_run = current_holder(output) is not None
    with hold_lease(output) if options.repair else nullcontext() as lease:
        records = Records.read(output)
        state, done = records.state, records.state.ledger.done
        faults = records.faults(mid_run) + _check_contents(state, progress)
        agreement = None
        if spec:
            unsound = {fault.name for fault in faults if fault.costs_the_shard}
            sizes = {s: done[s].counts.get("written", 0) for s in done if s not in unsound}
            agreement = recompute(state, sizes, options.recompute, spec, inputs, progress)
            faults += agreement.faults
        if lease:
            state, kept = _repair(state, faults, inputs, OutputWriter(output, lease.check))
            return Verdict(state, len(done), faults, agreement, kept)
    return Verdict(state, len(done), _confirm(records, faults, mid_run), agreement)


def _check_contents(state: OutputState, progress: ShowProgress) -> list[Damage]:
    faults, shards = [], sorted(state.ledger.done)
    for number, fault in enumerate(in_parallel(partial(check_shard, state), shards), 1):
        progress(number, len(shards), f"{number:,} of {len(shards):,} shards read")
        if fault:
            faults.append(fault)
    return faults


def _confirm(first: Records, faults: list[Damage], mid_run: bool) -> list[Damage]:
    """Keeps the faults that a second look finds unchanged. The others were a live run's work."""
    if not faults:
        return []
    output = first.state.output
    mid_run = mid_run or current_holder(output) is not None
    second = Records.read(output)
    still = {fault.name for fault in second.faults(mid_run)}
    return [
        fault
        for fault in faults
        if first.version_of(fault.name) == second.version_of(fault.name)
        and (fault.name in still or fault.name in first.state.ledger.done)
    ]


def _repair(
    state: OutputState, faults: list[Damage], inputs: Storage, writer: OutputWriter
) -> tuple[OutputState, list[str]]:
    """Takes damaged shards out, so that the next run redoes them. A stray file may not be ours.

    Also returns the shards of which a copy was kept, because it may be the only sound one.
    """
    shards = [fault.name for fault in faults if fault.costs_the_shard]
    # These have the bytes that were written, and the fault may be this machine's or release's.
    intact = {fault.name for fault in faults if fault.reason not in ("checksum", "size", "missing")}
    pending = dict(state.ledger.pending)
    for shard in shards:
        record = state.record(shard) or pending.get(shard)
        why = "damaged" if shard in state.files else "missing"
        pending[shard] = Pending(record.source if record else shard, why)

    def is_last_copy(shard: str) -> bool:
        if state.manifest.is_derived:
            return False
        if shard in state.files and (shard in intact or not state.record(shard)):
            return True
        source = join(state.manifest.input_root, pending[shard].source)
        try:
            return shard in state.files and inputs.stat(source) is None
        except ShardtokError:
            return shard in state.files

    kept = list(compress(shards, in_parallel(is_last_copy, shards)))
    state = writer.set_aside(state.with_pending(pending), shards, kept)
    unreadable = [fault.name for fault in faults if fault.reason == BAD_RECEIPT]
    state = renew_receipts(state, writer, unreadable)
    for shard in (fault.name for fault in faults if fault.reason == BAD_TABLE):
        if table := state.tables.get(shard):
            writer.keep_damaged(table_path(shard), table)
        receipt = receipt_of(state, shard).with_table(None)
        state = state.with_receipts(
            {shard: writer.put_receipt(receipt, state.manifest.fingerprint)}
        )
    return writer.withdraw(state, state.departed), kept

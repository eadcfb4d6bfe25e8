"""Applies a plan to its output, under the lease, before any worker starts."""

from __future__ import annotations

import logging
import time
from collections.abc import Collection, Sequence
from dataclasses import replace

from pipeline.execution.listings import Listings
from pipeline.execution.plan import Plan
from pipeline.output.layout import damaged_path, table_path
from pipeline.output.ledger import Ledger, LedgerEntry, Pending
from pipeline.output.receipt import Receipt
from pipeline.output.recovery import receipt_of, renew_receipts
from pipeline.output.state import OutputState
from pipeline.output.trash import TRASH, TrashedShard, trash_id, trashed_receipt
from pipeline.output.writer import OutputWriter
from pipeline.shards.naming import name_of, source_of
from pipeline.threads import in_parallel
from pipeline.wording import counted, some

log = logging.getLogger(__name__)

DAY = 86_400

Return = tuple[TrashedShard, Receipt, Receipt]
"""A trashed shard, its receipt, and the receipt that it gets in the output."""


def recover(listings: Listings, writer: OutputWriter) -> bool:
    """Gives every finished shard a current receipt and its name. True if that changed anything."""
    state = before = listings.stored or listings.state
    if state.departed:
        state = writer.withdraw(state, state.departed)
    if state.copied:
        log.info("Hashing %s that no receipt names.", counted(len(state.copied), "output shard"))
    if state.copied or state.unreceipted:
        state = writer.withdraw(renew_receipts(state, writer), ())
    root = listings.state.manifest.input_root
    if before.holds_work and root != state.manifest.input_root and not listings.is_moved:
        state = _widen(state, root, writer)
    if moving := [each for each in state.trash if each.moving]:
        state = _finish_moves(state, moving, writer)
    return state is not before


def apply_plan(plan: Plan, writer: OutputWriter, trash_days: float) -> OutputState:
    """Records the pending shards, moves finished work to its place, and clears what is left."""
    state = plan.state
    if state.manifest.is_derived:
        return _mirror(plan, writer)
    done = state.ledger.done
    renamed = {m.receipt.shard: name for name, m in plan.moves.items() if not m.trashed}
    leaving = {*plan.pruned, *plan.superseded, *plan.moves, *renamed} & done.keys()
    state = _to_trash(state, leaving, writer)
    if given_up := plan.pruned.keys() - done.keys():
        state = _without_pending(writer.set_aside(state, given_up, given_up), given_up)
        for name in given_up:
            if table := state.own_table(name):
                writer.keep_damaged(table_path(name), table)

    returns, by_id = [], {each.id: each for each in state.trash}
    for match in plan.moves.values():
        shard, was = match.shard, match.receipt
        now = replace(was, shard=shard.name, source=shard.source, input_version=shard.file.version)
        returns.append((match.trashed or by_id[trash_id(was.shard, done[was.shard].key)], was, now))
    state = writer.withdraw(_restore(state, returns, writer), ())
    _report(plan, renamed, trash_days)
    return _expire(state, writer, trash_days)


def _mirror(plan: Plan, writer: OutputWriter) -> OutputState:
    # Pending until their files are gone, so that after a kill these are still known to be ours.
    leaving = {name: Pending(source, "missing") for name, source in plan.pruned.items()}
    state = plan.state.with_pending({**plan.state.ledger.pending, **leaving})
    state = writer.withdraw(state, {*plan.withdrawn, *leaving})
    if leaving:
        log.info("Removed, since the source no longer has them: %s.", some(sorted(leaving)))
        state = _without_pending(state, leaving)
        writer.publish(state)
    return state


def _to_trash(
    state: OutputState, shards: Collection[str], writer: OutputWriter, moving: bool = False
) -> OutputState:
    receipts = in_parallel(lambda name: receipt_of(state, name), shards)
    return writer.move_to_trash(state, dict(zip(shards, receipts, strict=True)), moving)


def _restore(state: OutputState, returns: Sequence[Return], writer: OutputWriter) -> OutputState:
    if not returns:
        return state
    pending = {now.shard: Pending(now.source, "new") for _, _, now in returns}
    writer.publish(state.with_pending({**pending, **state.ledger.pending}))

    def restore(each: Return) -> LedgerEntry:
        return writer.restore(*each, state.manifest.fingerprint)

    entries = dict(zip(pending, in_parallel(restore, returns), strict=True))
    taken = {trashed for trashed, _, _ in returns}
    after = replace(state, trash=[each for each in state.trash if each not in taken])
    return _without_pending(after.with_receipts(entries), entries)


def _widen(state: OutputState, root: str, writer: OutputWriter) -> OutputState:
    """Every shard waits in the trash while the root changes, so no receipt has a stale source."""
    folder = f"{source_of(state.manifest.input_root, root)}/"
    log.info("Moving %s into %s.", counted(len(state.ledger.done), "finished shard"), folder)
    state = _to_trash(state, list(state.ledger.done), writer, moving=True)
    state = writer.withdraw(state, list(state.receipts))
    pending = {
        folder + n: replace(p, source=folder + p.source) for n, p in state.ledger.pending.items()
    }
    manifest = replace(state.manifest, input_root=root)
    state = replace(state, manifest=manifest, ledger=Ledger(pending=pending))
    writer.publish(state)
    return state


def _finish_moves(
    state: OutputState, moving: Sequence[TrashedShard], writer: OutputWriter
) -> OutputState:
    """Gives them their names below the stored root, which after a kill may still be the old one."""
    returns: dict[str, Return] = {}
    receipts = list(in_parallel(lambda each: trashed_receipt(state.output, each), moving))
    for trashed, was in zip(moving, receipts, strict=True):
        source = was and source_of(was.source, state.manifest.input_root)
        if was and source and trashed.is_whole and name_of(source) not in state.ledger.done:
            now = replace(was, shard=name_of(source), source=source)
            returns[now.shard] = trashed, was, now
        elif source or not trashed.tar:
            writer.trash.delete(trashed)
    state = _restore(state, list(returns.values()), writer)
    writer.publish(state)
    return replace(state, trash=[each for each in state.trash if not each.moving])


def _expire(state: OutputState, writer: OutputWriter, trash_days: float) -> OutputState:
    limit = time.time() - trash_days * DAY
    expired = {each for each in state.trash if each.trashed_at <= limit}
    list(in_parallel(writer.trash.delete, expired))
    if count := sum(each.is_whole for each in expired):
        log.info("Deleted %s from the trash, by --trash-days.", counted(count, "shard"))
    redone = state.damaged.keys() & state.ledger.done.keys()
    writer.remove(map(damaged_path, redone))
    return replace(
        state,
        trash=[each for each in state.trash if each not in expired],
        damaged={path: file for path, file in state.damaged.items() if path not in redone},
    )


def _report(plan: Plan, renamed: dict[str, str], trash_days: float) -> None:
    if renamed:
        pairs = some([f"{old} is now {new}" for old, new in sorted(renamed.items())], 2)
        log.info("Renamed %s to match the inputs: %s.", counted(len(renamed), "shard"), pairs)
    if back := sorted(plan.moves.keys() - renamed.values()):
        log.info("Took %s back from the trash: %s.", counted(len(back), "shard"), some(back))
    if twins := sorted(plan.superseded):
        log.info("Moved to the trash, as their input now has another name: %s.", some(twins))
    done = plan.state.ledger.done
    if pruned := sorted(plan.pruned.keys() & done.keys()):
        fate = (
            f"They stay in the trash ({TRASH}) for {trash_days:g} days. If this is a mistake, "
            "such as a disk that is not mounted, a run with the inputs in place takes them back."
        )
        log.warning(
            "--prune took %s of %s out of %s, because their input is gone: %s. %s",
            *(f"{len(pruned):,}", counted(len(done), "finished shard"), plan.state.output),
            *(some(pruned), fate if trash_days else "They are deleted, as --trash-days is 0."),
        )
    if lost := sorted(plan.pruned.keys() - done.keys()):
        log.warning("--prune gave up shards that had lost output and input: %s.", some(lost))


def _without_pending(state: OutputState, shards: Collection[str]) -> OutputState:
    return state.with_pending({n: p for n, p in state.ledger.pending.items() if n not in shards})

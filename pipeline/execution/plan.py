"""What a run will do, as a pure function of the listings. Nothing here reads or writes."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

from pipeline.execution.listings import Listings, Match, unlisted_sources
from pipeline.job.execution import Execution
from pipeline.output.kinds import KINDS
from pipeline.output.ledger import LOST, Ledger, Pending
from pipeline.output.state import OutputState
from pipeline.shards.naming import Shard, is_excluded, name_clash, name_of
from pipeline.shards.sampling import spread
from pipeline.storage import BROKEN_LINK, below, join

WHY_AGAIN = {
    "changed": "the input has changed",
    "outdated": "the output lacks its table, or a list, a join or the duplicates have changed",
    "missing": "the output is missing",
    "damaged": "the output is damaged",
    "unrecorded": "the record of the input is lost",
    "failed": "the last attempt failed",
}


@dataclass(frozen=True)
class Plan:
    state: OutputState
    """The output before anything is moved. Its ledger has every unfinished shard as pending."""
    todo: Sequence[Shard]
    """In the order of work, within `--limit`."""
    why: Mapping[str, str]
    """For each shard to do: new, or a key of `WHY_AGAIN`."""
    absent: Collection[str]
    """Asked for, not done, and without an input. They have failed already."""
    withdrawn: Set[str]
    """Shards of a derived output whose files are deleted before the work begins."""
    pruned: Mapping[str, str]
    """The shards that leave because their input is gone, with their sources."""
    moves: Mapping[str, Match] = field(default_factory=dict)
    """By shard: finished work for the same input, from the trash or under another name."""
    superseded: Set[str] = frozenset()
    """Finished shards whose input is gone, and has been done again under another name."""

    @property
    def failed_before(self) -> set[str]:
        return {name for name, why in self.why.items() if why == "failed"}


def make_plan(listings: Listings, options: Execution) -> Plan:
    before, moves = listings.state.ledger, listings.matches
    unlisted = unlisted_sources(before, listings.shards)
    _refuse_name_clashes(listings, unlisted, options.exclude)
    others = {name: source for name, source in unlisted.items() if name not in listings.shards}
    gone = {name: source for name, source in others.items() if source in listings.gone}

    waiting = {n: p for n, shard in listings.shards.items() if (p := _why_undone(shard, listings))}
    absent = _absent_inputs(listings, options.exclude)
    pending = {**absent, **_still_pending(listings, others, options.exclude), **waiting}
    ledger = Ledger(before.done, pending, input_gone=gone.keys() & before.done.keys())
    state = replace(listings.state, ledger=ledger)

    renamed = {match.receipt.shard for match in moves.values() if not match.trashed}
    undone = [listings.shards[name] for name in waiting if name not in moves]
    todo = _order_of_work(undone, waiting, options.limit)
    why = {shard.name: waiting[shard.name].why for shard in todo}
    # Only a tar can take the place of the old one in a single step.
    withdrawn = uncommitted(state, why)
    if not KINDS[state.manifest.kind].is_tar:
        withdrawn |= why.keys() & before.done.keys()
    kept = before.done.keys() - withdrawn - renamed
    todo = [replace(s, replaces=before.done[s.name].key) if s.name in kept else s for s in todo]

    superseded = _superseded(listings, gone.keys() - renamed, waiting.keys())
    left = {name: gone[name] for name in gone.keys() - renamed - superseded}
    pruned = _prunable(listings, left, options.prune)
    absent_names = [name for name in absent if name not in pruned]
    return Plan(state, todo, why, absent_names, withdrawn, pruned, moves, superseded)


def uncommitted(state: OutputState, todo: Collection[str]) -> set[str]:
    """The shards of a derived output whose files no receipt describes, as after a kill.

    The encoder's work is never among them: it stays until its replacement is committed.
    """
    pending = state.ledger.pending
    return {
        name
        for name in (state.files.keys() & pending.keys()) - state.ledger.done.keys()
        if state.manifest.is_derived and (name in todo or pending[name].why != "damaged")
    }


def _why_undone(shard: Shard, listings: Listings) -> Pending | None:
    """None if there is nothing to do for this input."""
    state = listings.state
    pending, entry = state.ledger.pending.get(shard.name), state.ledger.done.get(shard.name)
    if entry and not listings.input_changed(shard):
        is_outdated = shard.name in listings.outdated and not _is_away(shard, state.ledger)
        return Pending(shard.source, "outdated") if is_outdated else None
    if pending and pending.reason == LOST:
        return Pending(shard.source, "damaged" if shard.name in state.files else "missing")
    if entry and not (pending and pending.why == "failed"):
        return Pending(shard.source, "changed" if entry.input_size >= 0 else "unrecorded")
    return replace(pending, source=shard.source) if pending else Pending(shard.source, "new")


def _still_pending(
    listings: Listings, others: Mapping[str, str], exclude: Sequence[str]
) -> dict[str, Pending]:
    """What earlier runs left pending, of the shards that this run cannot work on."""
    state, kept = listings.state, {}
    for name, pending in state.ledger.pending.items():
        # Files without a receipt are known to be ours only while their shard is pending.
        has_files = name in state.files and name not in state.ledger.done
        if name not in others:
            if _is_away(listings.shards[name], state.ledger):
                kept[name] = pending
        elif is_excluded(others[name], exclude):
            if has_files:
                kept[name] = pending
        elif others[name] not in listings.gone:
            kept[name] = pending
        elif has_files or name in state.lost:
            kept[name] = pending.without_input(join(state.manifest.input_root, others[name]))
    return kept


def _absent_inputs(listings: Listings, exclude: Sequence[str]) -> dict[str, Pending]:
    state, absent = listings.state, {}
    for source in sorted(listings.missing):
        name = name_of(source)
        if not (
            name in state.ledger.done or name in listings.shards or is_excluded(source, exclude)
        ):
            url = join(state.manifest.input_root, source)
            detail = f"{url} does not exist; restore it, or pass --exclude"
            absent[name] = Pending(source, "failed", "missing_shard", detail)
    return absent


def _prunable(listings: Listings, gone: Mapping[str, str], prune: bool) -> dict[str, str]:
    """A derived output drops what its source's index has dropped, without being asked."""
    state = listings.state
    return {
        name: source
        for name, source in gone.items()
        if (prune or (state.manifest.is_derived and source not in listings.missing))
        and (name in state.files or state.record(name))
        and (not listings.searched or below(listings.searched, source))
    }


def _superseded(listings: Listings, gone: Set[str], waiting: Set[str]) -> set[str]:
    """An output that was away while its input was renamed must not double its samples."""
    done, gone = listings.state.ledger.done, gone & listings.state.returned
    if not gone or listings.state.manifest.is_derived:
        return set()
    current = {done[name].input_sha256 for name in listings.shards.keys() & done.keys() - waiting}
    current |= {match.receipt.input_sha256 for match in listings.matches.values()}
    current -= {"", None}
    return {name for name in gone & done.keys() if done[name].input_sha256 in current}


def _refuse_name_clashes(
    listings: Listings, unlisted: Mapping[str, str], exclude: Sequence[str]
) -> None:
    """An input may take a finished shard's name only if that shard's own input is given up."""
    for name, source in unlisted.items():
        is_taken = name in listings.shards and name in listings.state.ledger.done
        if is_taken and source not in listings.gone and not is_excluded(source, exclude):
            raise name_clash(source, listings.shards[name].source)


def _order_of_work(
    shards: Sequence[Shard], pending: Mapping[str, Pending], limit: int | None
) -> list[Shard]:
    """Large shards come first, so that workers end together. Earlier failures come last."""
    untried = [shard for shard in shards if pending[shard.name].why != "failed"]
    failed = [shard for shard in shards if pending[shard.name].why == "failed"]
    if limit is not None:
        untried, failed = spread(untried, limit), spread(failed, limit - len(untried))
    groups = (sorted(group, key=lambda shard: -shard.file.size) for group in (untried, failed))
    return [shard for group in groups for shard in group]


def _is_away(shard: Shard, ledger: Ledger) -> bool:
    """A finished shard is left alone while its input is a link to an unmounted disk."""
    return shard.file.version == BROKEN_LINK and shard.name in ledger.done

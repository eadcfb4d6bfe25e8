"""What a run will do, as a pure function of the listings. Nothing here reads or writes."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass, replace

from pipeline.execution.listings import Listings, unlisted_sources
from pipeline.job.execution import Execution
from pipeline.output.ledger import Ledger, Pending
from pipeline.output.state import OutputState
from pipeline.shards.naming import Shard, is_excluded, name_clash, name_of
from pipeline.shards.sampling import spread
from pipeline.storage import BROKEN_LINK, below, join


@dataclass(frozen=True)
class Plan:
    state: OutputState
    """The output before anything is removed. Its ledger has every unfinished shard as pending."""
    todo: Sequence[Shard]
    """In the order of work, within `--limit`."""
    why: Mapping[str, str]
    """For each shard to do: new, changed, missing, damaged or failed."""
    absent: Collection[str]
    """Asked for, not done, and without an input. They have failed already."""
    withdrawn: Set[str]
    """Shards whose old or uncommitted files are removed before the work begins."""
    pruned: Mapping[str, str]
    """The shards that `--prune` removes for good, with their sources."""

    @property
    def failed_before(self) -> set[str]:
        return {name for name, why in self.why.items() if why == "failed"}


def make_plan(listings: Listings, options: Execution) -> Plan:
    before = listings.state.ledger
    unlisted = unlisted_sources(before, listings.shards)
    _refuse_name_clashes(listings, unlisted, options.exclude)
    others = {name: source for name, source in unlisted.items() if name not in listings.shards}
    gone = {name: source for name, source in others.items() if source in listings.gone}

    waiting = {n: p for n, shard in listings.shards.items() if (p := _why_undone(shard, listings))}
    absent = _absent_inputs(listings, options.exclude)
    pending = {**_still_pending(listings, others, options.exclude), **absent, **waiting}
    ledger = Ledger(before.done, pending, input_gone=gone.keys() & before.done.keys())
    state = replace(listings.state, ledger=ledger)

    todo = _order_of_work([listings.shards[name] for name in waiting], waiting, options.limit)
    why = {shard.name: waiting[shard.name].why for shard in todo}
    redone = {name for name in why if _has_output(name, state)}
    pruned = _prunable(listings, gone) if options.prune else {}
    return Plan(state, todo, why, list(absent), redone | uncommitted(state, why), pruned)


def uncommitted(state: OutputState, todo: Collection[str]) -> set[str]:
    """Our shards that were uploaded and never got a receipt.

    One that has lost its receipt stays until it is redone, as its input may be gone.
    """
    pending = state.ledger.pending
    return {
        name
        for name in (state.files.keys() & pending.keys()) - state.ledger.done.keys()
        if name in todo or pending[name].why != "damaged"
    }


def _why_undone(shard: Shard, listings: Listings) -> Pending | None:
    """None if there is nothing to do for this input."""
    ledger = listings.state.ledger
    pending = ledger.pending.get(shard.name)
    if _is_away(shard, ledger):
        return None
    if shard.name in ledger.done and (pending is None or pending.why == "changed"):
        return Pending(shard.source, "changed") if listings.input_changed(shard) else None
    return replace(pending, source=shard.source) if pending else Pending(shard.source, "new")


def _still_pending(
    listings: Listings, others: Mapping[str, str], exclude: Sequence[str]
) -> dict[str, Pending]:
    """What earlier runs left pending, of the shards that this run cannot work on."""
    state = listings.state

    def stays(name: str) -> bool:
        if name not in others:
            return _is_away(listings.shards[name], state.ledger)
        given_up = others[name] in listings.gone or is_excluded(others[name], exclude)
        # Files without a receipt are known to be ours only while their shard is pending.
        return not given_up or (name in state.files and name not in state.ledger.done)

    return {name: pending for name, pending in state.ledger.pending.items() if stays(name)}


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


def _prunable(listings: Listings, gone: Mapping[str, str]) -> dict[str, str]:
    return {
        name: source
        for name, source in gone.items()
        if _has_output(name, listings.state)
        and (not listings.searched or below(listings.searched, source))
    }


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


def _has_output(name: str, state: OutputState) -> bool:
    return name in state.ledger.done or name in state.files

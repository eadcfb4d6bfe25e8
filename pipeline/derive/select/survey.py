"""What the driver of `select` reads of its source: a trial of the names, and the duplicates."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from pipeline.derive.select.rules import Rules
from pipeline.derive.select.selector import UNHASHED, damaged_table
from pipeline.errors import SampleError, ShardError, UsageError
from pipeline.filters.candidate import TABLE_NAMES, Candidate
from pipeline.filters.duplicates import Duplicates, Identity, identity_of
from pipeline.filters.removals import Removals
from pipeline.filters.selection import TRIAL_SAMPLES, TRIAL_SHARDS, Selection, check_names
from pipeline.filters.takedown import StoredShard
from pipeline.output.layout import Output
from pipeline.output.state import OutputState
from pipeline.shards.sampling import spread
from pipeline.wording import counted, some

log = logging.getLogger(__name__)


def check_rules(state: OutputState, names: Sequence[str], rules: Rules) -> None:
    """Refuses rules that ask for something which these shards do not have."""
    done = state.ledger.done
    unhashed = [
        name for name in names if not state.own_table(name) or UNHASHED in done[name].counts
    ]
    if unhashed and rules.paths & {"sha256", "phash"}:
        again = " on its source, and select it again" * state.manifest.is_derived
        raise UsageError(
            f"This needs the images' hashes, which are not in {counted(len(unhashed), 'shard')} of "
            f"{state.output}: {some(unhashed)}. Add them with `shardtok run --add-tables`{again}."
        )
    if "clip_score" in rules.selection.required and "clip" not in state.manifest.recipe:
        raise UsageError(
            f"--where names clip_score, but {state.output} was written without --clip."
        )
    check_names(rules.required, _trial(state, names, rules))


def find_duplicates(
    state: OutputState, names: Sequence[str], rules: Rules, to: Output
) -> Duplicates | None:
    if not rules.dedup:
        return None
    identities = _identities(state, names, replace(rules, removals=Removals.read(to)))
    return Duplicates.find(names, identities, to)


def _judged(
    state: OutputState, name: str, rules: Rules, with_fields: bool
) -> Iterator[tuple[Candidate, str]]:
    """Each of a source shard's samples, and its status but for `--dedup`."""
    shard = StoredShard.in_output(state, name)
    if shard.table is None and state.own_table(name):
        raise damaged_table(state.output, name)
    with shard.samples(with_fields) as samples:
        for sample in samples:
            if sample.status == "written":
                try:
                    yield rules.judge(name, sample)[:2]
                except SampleError:
                    yield Candidate.stored(name, sample), "skipped"


def _trial(state: OutputState, names: Sequence[str], rules: Rules) -> Iterator[Candidate]:
    joining = replace(rules, selection=Selection())
    for name in spread(names, TRIAL_SHARDS):
        try:
            yield from (s for s, _ in islice(_judged(state, name, joining, True), TRIAL_SAMPLES))
        except ShardError:
            continue  # Its worker fails it, and says why.


def _identities(
    state: OutputState, names: Sequence[str], rules: Rules
) -> Iterator[tuple[str, int, Identity]]:
    assert rules.dedup
    with_fields = bool(rules.paths - TABLE_NAMES or rules.join or rules.removals.needs_fields)
    what = "tars" if with_fields else "sample tables"
    log.info("Looking for duplicates in the %s of %s.", what, counted(len(names), "shard"))
    for name in names:
        try:
            for position, (sample, status) in enumerate(_judged(state, name, rules, with_fields)):
                if status == "written" and (identity := identity_of(sample, rules.dedup)):
                    yield name, position, identity
        except ShardError as error:
            raise UsageError(f"--dedup needs every shard, but {error.detail}.") from None

"""`shardtok select`: a new output of tokens from a finished one, with no encoder.

A shard of the result depends on more than its source shard: on the lists, the joined table, and
the duplicates in earlier shards. Its revision is a digest of those, and a new one redoes it.
"""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from os import PathLike
from typing import Any

from pipeline.derive.location import open_output
from pipeline.derive.result import DeriveResult
from pipeline.derive.source import SourceOutput
from pipeline.errors import SampleError, ShardError, UsageError
from pipeline.execution.attempt import Attempt
from pipeline.execution.driver import OnProgress, OnWait, execute
from pipeline.execution.task import Hooks, Task
from pipeline.filters.candidate import TABLE_NAMES, Candidate
from pipeline.filters.duplicates import Duplicates, Identity, dedup_paths, identity_of
from pipeline.filters.holdout import Holdout
from pipeline.filters.join import Join
from pipeline.filters.removals import Removals
from pipeline.filters.selection import (
    TRIAL_SAMPLES,
    TRIAL_SHARDS,
    Entries,
    Selection,
    check_names,
    unmatched_entries,
)
from pipeline.filters.takedown import StoredShard, finish_removal
from pipeline.filters.user_files import UserFile
from pipeline.job.select import SelectOptions
from pipeline.output.layout import Output
from pipeline.output.manifest import Manifest, find_manifest
from pipeline.output.records import digest
from pipeline.output.samples import StoredSample, Tally, stored_samples
from pipeline.output.spool import Spool
from pipeline.output.state import OutputState, read_state
from pipeline.output.summary import Summary
from pipeline.output.table import SampleRow, SampleTable, read_table
from pipeline.output.writer import OutputWriter
from pipeline.shards.naming import is_excluded
from pipeline.shards.sample import Sample
from pipeline.shards.sampling import spread
from pipeline.wording import counted, some

log = logging.getLogger(__name__)

_HASHES = {"sha256", "phash"}


def select(
    output: str | PathLike[str],
    *,
    to: str | PathLike[str],
    where: str | None = None,
    keep: str | PathLike[str] | None = None,
    omit: str | PathLike[str] | None = None,
    by: str | None = None,
    dedup: str | None = None,
    join: str | PathLike[str] | None = None,
    holdout: float | None = None,
    split: str | None = None,
    on_progress: OnProgress | None = None,
    on_wait: OnWait = lambda what: None,
    **execution: Any,
) -> DeriveResult:
    """Does what `shardtok select` does. `execution` has its other flags, such as `workers=8`.

    Shards that failed are in the result. A job that cannot start raises ShardtokError.
    """
    lists = {"where": where, "keep": keep, "omit": omit, "by": by}
    options = SelectOptions(
        to=to, dedup=dedup, join=join, holdout=holdout, split=split, **lists, **execution
    )
    source, _ = open_output(output, options.storage_options)
    summary = execute(select_task(source, options), on_progress, on_wait)
    return DeriveResult(summary, unmatched=summary.unmatched)


def select_task(output: Output, options: SelectOptions) -> Task:
    source = SourceOutput.open(output, "tokens", options)
    state = read_state(output, source.manifest)
    names = sorted(
        name
        for name in source.files.keys() & state.ledger.done.keys()
        if not is_excluded(name, options.exclude)
    )
    rules = _open_rules(options, source.to)
    tables = {name: state.ledger.done[name].table_sha256 for name in names if state.own_table(name)}
    if rules.paths & _HASHES and (lacking := [name for name in names if name not in tables]):
        raise UsageError(
            f"This needs the hashes in the sample tables, which {counted(len(lacking), 'shard')} "
            f"of {output} lack: {some(lacking)}. Add them with `shardtok run --add-tables`."
        )
    if "clip_score" in rules.selection.required and "clip" not in source.manifest.recipe:
        raise UsageError(f"--where names clip_score, but {output} was written without --clip.")
    check_names(rules.required, _trial(state, names, rules))
    duplicates = None
    if rules.dedup:
        identities = _identities(state, names, replace(rules, removals=Removals.read(source.to)))
        duplicates = Duplicates.find(names, identities, source.to)
    selector = Selector(output, source.to, source.manifest, rules, tables, duplicates)
    # The lists may grow with the corpus, so the recipe says only that there are some.
    resolved = rules.selection.recipe | dict.fromkeys(rules.selection.entries, True)
    task = source.task("tokens", resolved | {"by": options.by}, partial(_load, selector))
    own_keys = {*SelectOptions.model_fields, "holdout_by"}
    inherited = {k: v for k, v in source.manifest.recipe.items() if k not in own_keys}
    manifest = Manifest.new(
        "tokens",
        output.url,
        {**inherited, **task.manifest.recipe},
        format=2,
        codebook_size=source.manifest.codebook_size,
        models=source.manifest.models,
    )
    attachments = [each.attachment for each in (*rules.entries.values(), duplicates) if each]
    return replace(task, manifest=manifest, hooks=_Hooks(selector), attachments=attachments)


@dataclass(frozen=True)
class Rules:
    """All that decides a sample's fate and fields without a look at other samples."""

    selection: Selection
    join: Join | None
    dedup: str | None
    removals: Removals

    @property
    def entries(self) -> dict[str, Entries]:
        return {**self.selection.entries, **({"join": self.join} if self.join else {})}

    @property
    def paths(self) -> set[str]:
        joined = {self.join.by} if self.join else set()
        return self.selection.paths | joined | (dedup_paths(self.dedup) if self.dedup else set())

    @property
    def required(self) -> dict[str, str]:
        joined = {self.join.by: "--by"} if self.join else {}
        dedup = dict.fromkeys(dedup_paths(self.dedup) if self.dedup else (), "--dedup")
        return self.selection.required | joined | dedup

    def judge(self, shard: str, sample: StoredSample) -> tuple[Candidate, str, str | None]:
        """The sample after the join, its status, and the reason. It may raise SampleError."""
        candidate = Candidate.stored(shard, sample)
        if self.removals and Candidate.stored(shard, sample, with_dropped=True) in self.removals:
            return candidate, "removed", None
        if self.join and self.join.apply(candidate) and candidate in self.removals:
            return candidate, "removed", None
        reason = self.selection(candidate)
        return candidate, "filtered" if reason else "written", reason


def _open_rules(options: SelectOptions, to: Output) -> Rules:
    holdout = []
    if options.holdout and options.split:
        holdout.append(Holdout(options.holdout, options.split, options.by or "sha256"))
    join = None
    if options.join is not None:
        join = Join.open(UserFile.find("--join", options.join, to), options.by or "key", to)
    return Rules(Selection.open(options, to, holdout), join, options.dedup, Removals())


@dataclass(frozen=True)
class Selector:
    source: Output
    to: Output
    manifest: Manifest
    rules: Rules
    tables: Mapping[str, str | None]
    """The checksums of the source's tables, by shard."""
    duplicates: Duplicates | None

    def revision(self, shard: str) -> str:
        files = {option: each.attachment.digest for option, each in self.rules.entries.items()}
        return digest([files, self.tables.get(shard), self._copies_in(shard)])

    def convert(self, samples: Iterator[Sample], attempt: Attempt, spool: Spool) -> None:
        shard, stats = attempt.shard.name, attempt.stats
        table = read_table(self.source, shard, self.tables.get(shard))
        if table is None and shard in self.tables:
            raise _damaged_table(self.source, shard)
        copies = set(self._copies_in(shard))
        rows: list[Sequence[SampleRow]] = []
        matched: dict[str, set[int]] = {option: set() for option in self.rules.entries}
        with spool.create_tar() as tar:
            for position, sample in enumerate(_written(shard, samples, table, self.manifest)):
                sample = self._decide(shard, sample, position in copies, matched)
                if sample.status == "written":
                    tar.add(sample.key, sample.fields)
                    tally = Tally.of(sample, self.manifest)
                    counts = tally.counts
                    stats.count(written=1, reused=counts["images"], tokens=counts["tokens"])
                    stats.add_to_histograms(tally.histograms)
                else:
                    row = sample.rows[0]
                    facts = {"field": None, "detail": row.detail} if row.status == "skipped" else {}
                    stats.leave_out(row.key, row.status, row.reason, **facts)
                rows.append(sample.rows)
        spool.table = SampleTable(rows, matched).encode(shard)
        stats.revision = self.revision(shard)

    def _decide(
        self, shard: str, sample: StoredSample, is_copy: bool, matched: dict[str, set[int]]
    ) -> StoredSample:
        try:
            candidate, status, reason = self.rules.judge(shard, sample)
        except SampleError as error:
            return sample.left_out("skipped", error.reason, error.detail)
        for option, numbers in candidate.matched.items():
            matched[option].update(numbers)
        if status == "written" and is_copy:
            status, reason = "filtered", "duplicate"
        if status == "written":
            return StoredSample(sample.rows, candidate.fields)
        return sample.left_out(status, reason)

    def _copies_in(self, shard: str) -> list[int]:
        return self.duplicates.positions(shard) if self.duplicates else []


def _load(selector: Selector) -> Selector:
    """In a worker, and so under the lease, which keeps the removal lists as they are."""
    return replace(selector, rules=replace(selector.rules, removals=Removals.read(selector.to)))


@dataclass(frozen=True)
class _Hooks(Hooks):
    selector: Selector

    def before_planning(self, writer: OutputWriter) -> None:
        if manifest := find_manifest(writer.output):
            finish_removal(writer, manifest)

    def outdated(self, state: OutputState, shards: Collection[str]) -> Set[str]:
        done = state.ledger.done
        return {name for name in shards if done[name].revision != self.selector.revision(name)}

    def conclude(self, summary: Summary, state: OutputState) -> Summary:
        return replace(summary, unmatched=unmatched_entries(state, self.selector.rules.entries))


def _written(
    shard: str, samples: Iterable[Sample], table: SampleTable | None, manifest: Manifest
) -> Iterator[StoredSample]:
    return (s for s in stored_samples(shard, samples, table, manifest) if s.status == "written")


def _judged(
    state: OutputState, name: str, rules: Rules, with_fields: bool
) -> Iterator[tuple[Candidate, str]]:
    """On the driver: each of a source shard's samples, and its status but for `--dedup`."""
    shard = StoredShard.in_output(state, name)
    if shard.table is None and state.own_table(name):
        raise _damaged_table(state.output, name)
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


def _damaged_table(output: Output, shard: str) -> ShardError:
    return ShardError(
        "bad_table",
        f"the sample table of {output}/{shard} is damaged; `shardtok run --add-tables` mends it",
    )

"""`shardtok remove`: takes listed samples out of an output for good, with no need of its inputs."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from itertools import islice
from os import PathLike
from typing import Any

import numpy as np

from pipeline.derive.location import open_output
from pipeline.errors import ShardError, UsageError
from pipeline.filters.candidate import TABLE_NAMES, Candidate
from pipeline.filters.lists import list_entries
from pipeline.filters.removals import SAMPLE, Removals, names_of
from pipeline.filters.selection import TRIAL_SAMPLES, TRIAL_SHARDS, UNMATCHED_EXAMPLES, check_names
from pipeline.filters.takedown import (
    THREADS,
    StoredShard,
    begin_removal,
    finish_removal,
    unsearchable,
)
from pipeline.filters.user_files import UserFile
from pipeline.job.select import RemoveOptions
from pipeline.output.layout import Output
from pipeline.output.lease import hold_lease
from pipeline.output.manifest import read_manifest
from pipeline.output.state import OutputState, read_state
from pipeline.output.writer import OutputWriter
from pipeline.shards.sampling import spread
from pipeline.wording import counted, some

log = logging.getLogger(__name__)

OnProgress = Callable[[int, int, str], None]


@dataclass(frozen=True)
class Removal:
    """Its attributes are the keys of `shardtok remove --json`."""

    output: str
    dry_run: bool
    matched: int
    """Samples that were found."""
    unmatched: int
    """Entries that found no sample. They stay on the list, for samples that arrive later."""
    unmatched_examples: Sequence[str]
    already_listed: int
    """Entries that an earlier removal had too."""
    shards: Sequence[str]
    """Those that held a sample."""
    unchecked: Sequence[str]
    """Shards that are away or damaged. The next run or removal cleans them once they are back."""

    @property
    def exit_status(self) -> int:
        return 1 if self.unchecked else 0

    def as_json(self) -> dict[str, Any]:
        return asdict(self)


@dataclass
class _Found:
    places: set[int] = field(default_factory=set)
    """Of the list's entries."""
    samples: int = 0
    identities: list[str] = field(default_factory=list)
    has_field: bool = False


def remove(
    output: str | PathLike[str],
    *,
    list: str | PathLike[str],
    by: str | None = None,
    dry_run: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    on_progress: OnProgress = lambda done, total, verb: None,
) -> Removal:
    """Does what `shardtok remove` does. A bad option or list raises ShardtokError."""
    options = RemoveOptions(list=list, by=by, dry_run=dry_run)
    return _remove(open_output(output, storage_options)[0], options, on_progress)


def _remove(output: Output, options: RemoveOptions, on_progress: OnProgress) -> Removal:
    manifest = read_manifest(output)
    if manifest.kind != "tokens":
        raise UsageError(
            f"{output} was made from {manifest.input_root}. Remove the samples from the output "
            "that `shardtok run` wrote, and then make this one again: it drops them."
        )
    file = UserFile.find("--list", options.list, output)
    by = options.by or file.default_by
    if by in TABLE_NAMES - {"key", "sha256"}:
        raise UsageError(f"--by is {by}, but should be key, sha256, or a field such as json.url.")
    if not (listed := Removals.of(by, list_entries(file, by))):
        raise UsageError(f"{file} has no entries.")
    recipe = manifest.recipe
    if by == "key" and recipe.get("input_format") == "parquet" and "key_column" not in recipe:
        log.warning(
            "The keys of %s are row numbers, so they name other samples once an input's rows move. "
            "If that can happen, remove by sha256 or by a field.",
            output,
        )
    if options.dry_run:
        return _search(read_state(output, manifest), file, listed, on_progress)[0]
    with hold_lease(output) as lease:
        state, writer = read_state(output, manifest), OutputWriter(output, lease.check)
        removal, identities = _search(state, file, listed, on_progress)
        removals = Removals.read(output) | listed | identities
        begin_removal(state, writer, removals, [*removal.shards, *removal.unchecked])
        unchecked = finish_removal(writer, manifest, lambda n, of: on_progress(n, of, "rewritten"))
    return replace(removal, dry_run=False, unchecked=unchecked)


def _search(
    state: OutputState, file: UserFile, listed: Removals, on_progress: OnProgress
) -> tuple[Removal, Removals]:
    """Changes nothing. It also gives the list that names the found samples wherever they lie."""
    (by,) = listed.digests
    names = sorted(state.ledger.done)
    is_matched = np.zeros(len(listed), bool)
    holders, identities, matched, has_field = [], [], 0, False
    unread: list[str] = []
    untabled: list[str] = []

    def search(name: str) -> _Found | str:
        try:
            return _search_shard(StoredShard.in_output(state, name), listed)
        except ShardError as error:
            return error.reason

    pool = ThreadPoolExecutor(THREADS)
    try:
        for count, (name, found) in enumerate(zip(names, pool.map(search, names), strict=True), 1):
            if isinstance(found, str):
                (untabled if found == "no_table" else unread).append(name)
            else:
                has_field |= found.has_field
                holders += [name] if found.samples else []
                matched += found.samples
                identities += found.identities
                is_matched[list(found.places)] = True
            on_progress(count, len(names), "searched")
    finally:
        pool.shutdown(cancel_futures=True)
    if untabled:
        raise UsageError(
            f"--by sha256 needs the sample tables, which {counted(len(untabled), 'shard')} of "
            f"{state.output} lack: {some(untabled)}. Add them with `shardtok run --add-tables`, "
            "or remove by key or by a field."
        )
    entries = list_entries(file, by)
    unmatched = (e for e in entries if not is_matched[next(listed.places(by, [e]))])
    earlier = Removals.read(state.output).digests.get(by, listed.digests[by][:0])
    unchecked = sorted({*unread, *unsearchable(state)})
    if not (has_field or unchecked or len(earlier)):
        check_names({by: "--by"}, _trial(state))
    removal = Removal(
        output=str(state.output),
        dry_run=True,
        matched=matched,
        unmatched=int(np.count_nonzero(~is_matched)),
        unmatched_examples=list(dict.fromkeys(islice(unmatched, UNMATCHED_EXAMPLES))),
        already_listed=int(np.isin(listed.digests[by], earlier).sum()),
        shards=holders,
        unchecked=unchecked,
    )
    return removal, Removals.of(SAMPLE, identities)


def _search_shard(shard: StoredShard, listed: Removals) -> _Found:
    (by,) = listed.digests
    if by == "sha256" and shard.tar and not shard.has_hashes:
        raise ShardError("no_table", "it has no hashes")
    found = _Found()
    with shard.samples(listed.needs_fields) as samples:
        for sample in samples:
            candidate = shard.candidate(sample)
            names = candidate.names(by)
            found.has_field |= bool(names)
            if sample.status != "removed" and (places := {*listed.places(by, names)}):
                found.places |= places
                found.samples += 1
                found.identities += names_of(candidate, SAMPLE)
    return found


def _trial(state: OutputState) -> Iterator[Candidate]:
    for name in spread(sorted(state.ledger.done.keys() & state.files.keys()), TRIAL_SHARDS):
        try:
            shard = StoredShard.in_output(state, name)
            with shard.samples(with_fields=True) as samples:
                written = (sample for sample in samples if sample.fields)
                yield from map(shard.candidate, islice(written, TRIAL_SAMPLES))
        except ShardError:
            continue

"""All that planning reads: the listings of input and output. Nothing here writes."""

from __future__ import annotations

import logging
from collections.abc import Collection, Mapping, Set
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from pipeline.errors import StorageError, UsageError
from pipeline.execution import compatibility
from pipeline.execution.task import Task
from pipeline.output.ledger import Ledger
from pipeline.output.receipt import Receipt
from pipeline.output.state import OutputState, read_state
from pipeline.output.trash import TrashedShard
from pipeline.shards.naming import Shard, is_excluded, source_of
from pipeline.storage import (
    BROKEN_LINK,
    Storage,
    is_local,
    is_web,
    join,
    normalize,
    parent,
    protocol,
    redact,
)
from pipeline.threads import in_parallel
from pipeline.wording import some

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Match:
    """Finished work whose input had the checksum of `shard`'s."""

    shard: Shard
    receipt: Receipt
    trashed: TrashedShard | None
    """None if it is in the output, under the receipt's name."""


@dataclass(frozen=True)
class Listings:
    """A source is an input's path below the input root."""

    state: OutputState
    """The output, with the manifest that this run will store."""
    shards: Mapping[str, Shard]
    """The inputs that were found and not excluded, by name."""
    missing: Set[str] = frozenset()
    """Sources that a range or a list names, and that do not exist."""
    gone: Set[str] = frozenset()
    """Those, and the sources in the ledger that their folder no longer has."""
    searched: str | None = None
    """The folder that `--input` searched, if it lies below the input root."""
    rewritten: Set[str] = frozenset()
    """Finished shards whose input has kept its size, and was found to have another checksum."""
    matches: Mapping[str, Match] = field(default_factory=dict)
    stored: OutputState | None = None
    """The output as it lies. `state` has the names that its shards get under a wider root."""
    outdated: Set[str] = frozenset()
    """Finished shards that the task wants done again, whether or not their input has changed."""
    is_moved: bool = False
    """The corpus is said to lie elsewhere now. Checksums have yet to show that it is the same."""

    def input_changed(self, shard: Shard) -> bool:
        """For a finished shard. An input behind a broken link is away, and has not changed."""
        entry = self.state.ledger.done[shard.name]
        same_file = (entry.source, entry.input_size) == (shard.source, shard.file.size)
        return shard.name in self.rewritten or not (same_file or shard.file.version == BROKEN_LINK)

    def unsure_inputs(self) -> dict[str, Shard]:
        """Done, but their inputs have a new version of the old size. Only a checksum can tell."""
        done = self.state.ledger.done
        return {
            name: shard
            for name, shard in self.shards.items()
            if name in done
            and shard.file.version not in (done[name].input_version, BROKEN_LINK)
            and not self.input_changed(shard)
        }

    def spare_shards(self) -> list[str]:
        """Finished shards whose input is no longer where it was. It may have been renamed."""
        return [
            name
            for name, entry in self.state.ledger.done.items()
            if (
                self.input_changed(self.shards[name])
                if name in self.shards
                else entry.source in self.gone
            )
        ]

    def familiar_inputs(self) -> list[Shard]:
        """Not done, and of the size of a spare or a trashed shard's input."""
        state, done = self.state, self.state.ledger.done
        if state.manifest.is_derived:
            return []
        sizes = {done[name].input_size for name in self.spare_shards()}
        sizes |= {each.input_size for each in state.trash if each.is_whole}
        return [
            shard
            for name, shard in self.shards.items()
            if shard.file.size in sizes and (name not in done or self.input_changed(shard))
        ]


def refuse_early(task: Task) -> None:
    """Finds a mistaken job before it takes a lease, so that it leaves no trace."""
    stored = compatibility.stored_manifest(task)
    try:
        compatibility.shards_of(task, compatibility.next_manifest(task, stored).input_root)
    except UsageError:
        # The stored manifest binds only an output with a finished shard, which a listing shows.
        take_listings(task)


def take_listings(task: Task, returned: Set[str] = frozenset()) -> Listings:
    """Raises UsageError if the task may not write to its output.

    `returned` is from an earlier listing of this run, since when the ledger has been saved.
    """
    state = stored = _read_output(task)
    old_root, is_binding = stored.manifest.input_root, stored.holds_work
    if is_binding and not task.input_root:
        task = replace(task, input_root=_implied_root(task, stored))
    if is_binding and task.options.input_moved and _is_only_wider(task, stored):
        task = replace(task, options=task.options.model_copy(update={"input_moved": False}))
    manifest = compatibility.next_manifest(task, stored.manifest if is_binding else None)
    root = manifest.input_root
    shards = compatibility.shards_of(task, root)
    by_name = {shard.name: shard for shard in shards}
    is_moved = is_binding and root != old_root and (task.options.input_moved or not old_root)
    if root != old_root and not is_binding:
        # Names below another root mean nothing. Those with files stay until these are removed.
        state = state.with_pending(
            {n: p for n, p in state.ledger.pending.items() if n in state.files}
        )
    elif root != old_root and not is_moved:
        state = _widened(stored, root)
    compatibility.refuse_overwriting(state, shards)

    missing = {source for url in task.inputs.missing if (source := source_of(url, root))}
    unfound = set(unlisted_sources(state.ledger, by_name).values()) - missing
    if manifest.is_derived:
        gone = unfound - {source_of(file.url, root) for file in task.inputs.files}
    else:
        gone = removed_inputs(root, unfound, task.input_storage)
    listings = Listings(
        state=replace(state, manifest=manifest, returned={*state.returned, *returned}),
        shards=by_name,
        missing=missing,
        gone=missing | gone,
        searched=source_of(task.inputs.root, root),
        stored=stored,
        outdated=task.hooks.outdated(stored, by_name.keys() & stored.ledger.done.keys()),
        is_moved=is_moved,
    )
    if is_moved and not listings.familiar_inputs():
        compatibility.refuse_other_corpus(
            listings.state, by_name, compatibility.recognised_shards(state, shards)
        )
    return listings


def _widened(state: OutputState, root: str) -> OutputState:
    """With the names that the shards have below a root that holds the stored one."""
    unsound = (state.lost.keys() | state.files.keys()) - state.ledger.done.keys()
    if away := sorted(unsound & state.ledger.pending.keys()):
        raise UsageError(
            f"a wider --input-root renames every shard of {state.output}, but some are "
            f"missing or damaged: {some(away)}. Run once without --input-root first."
        )
    folder = f"{source_of(state.manifest.input_root, root)}/"
    old, foreign = state.ledger, state.foreign
    done = {folder + n: replace(e, source=folder + e.source) for n, e in old.done.items()}
    taken = (n for n in done if n.startswith(state.inner_outputs) or n in foreign)
    if name := min(taken, default=None):
        raise UsageError(
            f"a wider --input-root would rename a shard of {state.output} to {name}, where "
            "another output or someone else's file lies. Move that away first."
        )
    pending = {folder + n: replace(p, source=folder + p.source) for n, p in old.pending.items()}
    files = {folder + n if n in old.done else n: each for n, each in state.files.items()}
    tables = {n: table for n, table in state.tables.items() if not state.own_table(n)}
    state = replace(state, ledger=Ledger(done, pending), files=files, tables=tables)
    compatibility.refuse_foreign_tables(state, done)
    return state


def _read_output(task: Task) -> OutputState:
    if (stored := compatibility.stored_manifest(task)) is None:
        return OutputState(task.output, task.manifest)
    try:
        return read_state(task.output, stored)
    except StorageError as error:
        raise UsageError(f"bad output: {error}") from None


def _implied_root(task: Task, state: OutputState) -> str | None:
    """The root, where the job names none and the stored one is lost or no longer holds."""
    root, folder = state.manifest.input_root, task.inputs.root

    def recognised(root: str) -> set[str]:
        return compatibility.recognised_shards(state, compatibility.shards_of(task, root))

    if folder and not root:
        folders = [folder]
        while (above := parent(folders[-1])) != folders[-1] and not above.endswith("://"):
            folders.append(above)
        return max(folders, key=lambda each: len(recognised(each)))
    # The corpus has moved into a folder of its old root, and was not just added to.
    if task.options.input_moved and source_of(folder, root):
        sources = {state.ledger.done[name].source for name in recognised(folder)}
        if sources and removed_inputs(root, sources, task.input_storage) == sources:
            return folder
    return None


def _is_only_wider(task: Task, state: OutputState) -> bool:
    """Whether the new root holds the old one, and the corpus has not moved after all."""
    root, asked = state.manifest.input_root, task.input_root
    if not (root and asked and source_of(root, normalize(asked))):
        return False
    sources = {entry.source for entry in state.ledger.done.values()}
    return removed_inputs(root, sources, task.input_storage) != sources


def unlisted_sources(ledger: Ledger, shards: Mapping[str, Shard]) -> dict[str, str]:
    """By shard, the sources in the ledger that are not among this run's inputs."""
    known = {name: pending.source for name, pending in ledger.pending.items()}
    known |= {name: entry.source for name, entry in ledger.done.items()}
    return {
        name: source
        for name, source in known.items()
        if name not in shards or shards[name].source != source
    }


def removed_inputs(
    root: str, sources: Collection[str], storage: Storage, strict: bool = False
) -> set[str]:
    """The sources that a listing of their folder lacks.

    One whose folder cannot be listed does not count as removed. With `strict`, that raises.
    """
    if is_web(root):
        return set()

    def list_folder(folder: str) -> tuple[str, set[str] | None]:
        if is_local(folder) and _is_behind_broken_link(folder):
            return folder, None
        with nullcontext() if strict else suppress(StorageError):
            return folder, {redact(file.url) for file in storage.list(folder, deep=False).values()}
        return folder, None

    urls = {source: join(root, source) for source in sources}
    listings = dict(in_parallel(list_folder, set(map(parent, urls.values()))))
    return {
        source
        for source, url in urls.items()
        if (listing := listings[parent(url)]) is not None and url not in listing
    }


def _is_behind_broken_link(folder: str) -> bool:
    path = Path(folder)
    return any(each.is_symlink() and not each.exists() for each in (path, *path.parents))


def warn_of_surprises(task: Task, state: OutputState) -> None:
    """What the listings show that the user may not expect."""
    inputs, root = task.inputs, state.manifest.input_root
    if protocol(task.output.url) not in ("file", "s3"):
        log.warning("The guarantees are tested on disks and S3, and not on %s.", task.output)
    if inputs.unfinished:
        log.warning(
            "Left for the next run, as img2dataset is still writing them (no _stats.json): %s.",
            some([redact(url) for url in inputs.unfinished]),
        )
    if task.options.exclude:
        urls = [*(file.url for file in inputs.files), *inputs.missing, *inputs.unfinished]
        sources = [source_of(url, root) or "" for url in urls]
        for pattern in task.options.exclude:
            if not any(is_excluded(source, [pattern]) for source in sources):
                log.warning("--exclude %s matches no shard's name below %s.", pattern, root)
    excluded = [
        n for n, e in state.ledger.done.items() if is_excluded(e.source, task.options.exclude)
    ]
    if excluded and task.options.prune:
        log.warning(
            "The output of %s stays, since --exclude only keeps a run from working on a shard. "
            "To take it out, move its input away and pass --prune.",
            some(sorted(excluded)),
        )
    if state.inner_outputs:
        log.warning(
            "%s holds another output, in %s. It is left alone, but a glob would read both.",
            task.output,
            some(state.inner_outputs),
        )
    if foreign := state.foreign:
        log.warning(
            "%s holds files that shardtok did not write. They stay, outside the indexes: %s.",
            task.output,
            some(sorted(foreign)),
        )

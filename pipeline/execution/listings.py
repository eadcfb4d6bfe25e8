"""All that planning reads: the listings of input and output. Nothing here writes."""

from __future__ import annotations

import logging
from collections.abc import Collection, Mapping, Set
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from pipeline.errors import StorageError, UsageError
from pipeline.execution import compatibility
from pipeline.execution.task import Task
from pipeline.output.ledger import Ledger
from pipeline.output.state import OutputState, read_state
from pipeline.shards.naming import Shard, is_excluded, source_of
from pipeline.storage import BROKEN_LINK, Storage, is_local, is_web, join, parent, protocol, redact
from pipeline.threads import in_parallel
from pipeline.wording import some

log = logging.getLogger(__name__)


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


def refuse_early(task: Task) -> None:
    """Finds a mistaken job before it takes a lease, so that it leaves no trace."""
    stored = compatibility.stored_manifest(task)
    try:
        compatibility.shards_of(task, compatibility.next_manifest(task, stored).input_root)
    except UsageError:
        # The stored manifest binds only an output with a finished shard, which a listing shows.
        take_listings(task)


def take_listings(task: Task) -> Listings:
    """Raises UsageError if the task may not write to its output."""
    state = _read_output(task)
    if task.options.input_moved and not task.input_root and _moved_deeper(task, state):
        task = replace(task, input_root=task.inputs.root)
    manifest = compatibility.next_manifest(task, state.manifest if state.ledger.done else None)
    root, ledger = manifest.input_root, state.ledger
    shards = compatibility.shards_of(task, root)
    compatibility.refuse_overwriting(state, shards)
    if root != state.manifest.input_root:
        compatibility.refuse_other_corpus(state, shards, root)
        if not ledger.done:
            # Names below another root mean nothing. Those with files stay until these are removed.
            ledger = Ledger(pending={n: p for n, p in ledger.pending.items() if n in state.files})
    by_name = {shard.name: shard for shard in shards}
    missing = {source for url in task.inputs.missing if (source := source_of(url, root))}
    unfound = set(unlisted_sources(ledger, by_name).values()) - missing
    return Listings(
        state=replace(state, manifest=manifest, ledger=ledger),
        shards=by_name,
        missing=missing,
        gone=missing | removed_inputs(root, unfound, task.input_storage),
        searched=source_of(task.inputs.root, root),
    )


def _read_output(task: Task) -> OutputState:
    if (stored := compatibility.stored_manifest(task)) is None:
        return OutputState(task.output, task.manifest)
    try:
        return read_state(task.output, stored)
    except StorageError as error:
        raise UsageError(f"bad output: {error}") from None


def _moved_deeper(task: Task, state: OutputState) -> bool:
    """Whether the corpus moved into a folder of its old root, and was not just added to."""
    root = state.manifest.input_root
    if not source_of(task.inputs.root, root):
        return False
    shards = compatibility.shards_of(task, task.inputs.root)
    sources = compatibility.recognised_sources(state, shards)
    return bool(sources) and removed_inputs(root, sources, task.input_storage) == sources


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
    if foreign := state.foreign:
        log.warning(
            "%s holds files that shardtok did not write. They stay, outside the indexes: %s.",
            task.output,
            some(sorted(foreign)),
        )

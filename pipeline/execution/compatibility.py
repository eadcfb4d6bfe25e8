"""Whether a task may write to its output: the kind, the recipe and the input root must agree."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace

from pipeline.errors import StorageError, UsageError
from pipeline.execution.task import Task
from pipeline.job.recipe import check_recipe
from pipeline.output.kinds import KINDS
from pipeline.output.layout import INDEXES, MANIFEST
from pipeline.output.manifest import Manifest, find_manifest
from pipeline.output.state import OutputState
from pipeline.shards.naming import Shard, name_shards, source_of
from pipeline.shards.webdataset import SHARD_SUFFIX
from pipeline.storage import is_local, join, normalize, redact


def stored_manifest(task: Task) -> Manifest | None:
    """None for a new output. Refuses a place that is neither new nor of the task's kind."""
    output = task.output
    if is_local(output.url) and os.path.isfile(output.url):
        raise UsageError(f"the output {output} is a file. Choose a folder.")
    if source_of(join(task.inputs.root or "/", "shard"), str(output)):
        raise UsageError(
            f"the input {task.inputs.root} lies in the output {output}, which would overwrite it. "
            "Choose another folder for the output."
        )
    stored = find_manifest(output)
    if stored is None:
        _refuse_used_folder(task)
    elif stored.kind != task.manifest.kind:
        raise UsageError(
            f"{output} is an output of the kind {stored.kind}, from `shardtok "
            f"{KINDS[stored.kind].command}`. Choose another folder for the output."
        )
    return stored


def _refuse_used_folder(task: Task) -> None:
    """A folder without a manifest must hold nothing that a run could overwrite."""
    output, kind = task.output, KINDS[task.manifest.kind]
    try:
        paths = output.storage.list(output.url)
    except StorageError as error:
        raise UsageError(f"bad output: {error}") from None
    # Another first run may have begun meanwhile. The lease decides between the two.
    if MANIFEST in paths:
        return
    for path in paths:
        if SHARD_SUFFIX.search(path) or path in INDEXES or kind.shard_of(path):
            raise UsageError(
                f"{output} already holds {path}, and is not an output of shardtok. "
                "Choose an empty or a new folder."
            )


def next_manifest(task: Task, binding: Manifest | None) -> Manifest:
    """What this run will store. `binding` is the output's own, if it has a finished shard."""
    asked_root = redact(normalize(task.input_root)) if task.input_root else None
    root = asked_root or task.inputs.root
    if not root:
        raise UsageError(
            "the inputs lie in different stores, so they have no common root to be named from. "
            "Give each store an output of its own."
        )
    if binding is None:
        return replace(task.manifest, input_root=root)
    check_recipe(str(task.output), binding.recipe, task.manifest.recipe, type(task.options))
    inside = source_of(join(root, "shard"), binding.input_root)
    if task.options.input_moved and (asked_root or not inside):
        return binding.continued_by(task.manifest, root)
    if asked_root and inside != "shard":
        raise UsageError(
            f"{task.output} names its shards from {binding.input_root}, but --input-root is "
            f"{asked_root}. Leave it out, or add --input-moved if the corpus now lies there."
        )
    return binding.continued_by(task.manifest, binding.input_root)


def shards_of(task: Task, root: str) -> list[Shard]:
    shards = name_shards(task.inputs.files, root, task.options.exclude)
    inside_output = join(task.output.url)
    if own := next((s for s in shards if s.file.url.startswith(inside_output)), None):
        raise UsageError(
            f"the input {redact(own.file.url)} lies in the output, and is not read back. "
            "Choose another folder for the output."
        )
    return shards


def recognised_sources(state: OutputState, shards: Sequence[Shard]) -> set[str]:
    """The sources of the finished shards that these inputs match by name and size."""
    known = ((state.ledger.done.get(shard.name), shard.file.size) for shard in shards)
    return {entry.source for entry, size in known if entry and entry.input_size == size}


def refuse_other_corpus(state: OutputState, shards: Sequence[Shard], new_root: str) -> None:
    if state.ledger.done and not recognised_sources(state, shards):
        raise UsageError(
            f"--input-moved says that the corpus now lies at {new_root}, but none of the "
            f"shards that {state.output} has, such as {min(state.ledger.done)}, is there at its "
            "size. For another corpus choose another output; else name its folder as --input-root."
        )


def refuse_overwriting(state: OutputState, shards: Sequence[Shard]) -> None:
    """Files that no run recorded are someone else's. Without a ledger that cannot be known."""
    if not state.ledger.done and not state.ledger.pending:
        return
    foreign = state.foreign - state.receipts.keys()
    if name := next((shard.name for shard in shards if shard.name in foreign), None):
        raise UsageError(
            f"{state.output} holds {min(state.files[name])}, which this output's runs did not "
            f"write, and the input {name} would overwrite it. Move it away, or pass --exclude."
        )

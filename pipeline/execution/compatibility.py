"""Whether a task may write to its output: the kind, the recipe and the input root must agree."""

from __future__ import annotations

import os
import shlex
from collections.abc import Collection, Iterable, Sequence, Set
from dataclasses import replace
from itertools import islice

from pipeline.errors import ShardError, StorageError, UsageError
from pipeline.execution.task import Task
from pipeline.job.recipe import check_recipe
from pipeline.output.kinds import KINDS
from pipeline.output.layout import INDEXES, MANIFEST, table_path
from pipeline.output.ledger import LedgerEntry
from pipeline.output.manifest import Manifest, find_manifest
from pipeline.output.receipt import parse_receipt_path
from pipeline.output.state import OutputState, read_receipt
from pipeline.output.table import SampleTable
from pipeline.shards.discover import common_folder
from pipeline.shards.naming import Shard, name_shards, source_of
from pipeline.shards.webdataset import SHARD_SUFFIX
from pipeline.storage import is_local, join, normalize, redact

RECEIPTS_TRIED = 16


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
        return _manifest_by_receipts(task)
    if stored.kind != task.manifest.kind:
        raise UsageError(
            f"{output} is an output of the kind {stored.kind}, from `shardtok "
            f"{KINDS[stored.kind].command}`. Choose another folder for the output."
        )
    return stored


def _manifest_by_receipts(task: Task) -> Manifest | None:
    """For a folder without a manifest. It must hold nothing that a run could overwrite.

    A receipt's name is a digest of the recipe, so it shows whether this job wrote the folder.
    """
    output, kind = task.output, KINDS[task.manifest.kind]
    try:
        paths = output.storage.list(output.url)
    except StorageError as error:
        raise UsageError(f"bad output: {error}") from None
    # Another first run may have begun meanwhile. The lease decides between the two.
    if MANIFEST in paths:
        return None
    receipts = list(islice(filter(None, map(parse_receipt_path, paths)), RECEIPTS_TRIED))
    for shard, key in receipts:
        receipt = read_receipt(output, shard, key)
        if receipt and LedgerEntry.of(receipt, task.manifest.fingerprint).key == key:
            return replace(task.manifest, input_root="")
    if receipts:
        raise UsageError(
            f"{output} has lost its {MANIFEST}, and its receipts are those of another recipe. "
            "Run the command that wrote it, with the same options: that rebuilds the file."
        )
    for path in paths:
        if (
            SHARD_SUFFIX.search(path)
            or path in INDEXES
            or kind.shard_of(path)
            or kind.is_table(path)
        ):
            raise UsageError(
                f"{output} already holds {path}, and is not an output of shardtok. "
                "Choose an empty or a new folder."
            )
    return None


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
    old_root = binding.input_root
    inside = source_of(join(root, "shard"), old_root) if old_root else None
    is_wider = asked_root and source_of(old_root, asked_root) and inside != "shard"
    if not old_root or is_wider or (task.options.input_moved and (asked_root or not inside)):
        return binding.continued_by(task.manifest, root)
    if binding.is_derived and inside != "shard":
        raise UsageError(
            f"{task.output} was made from {old_root}, and not from {root}. Choose another --to, "
            "or pass --input-moved if the same output now lies there."
        )
    if asked_root and inside != "shard":
        raise UsageError(
            f"{task.output} names its shards from {old_root}, but --input-root is {asked_root}. "
            "Leave it out, name a folder that holds the old root, or add --input-moved if the "
            "corpus now lies there."
        )
    return binding.continued_by(task.manifest, old_root)


def shards_of(task: Task, root: str) -> list[Shard]:
    if stray := next((f for f in task.inputs.files if source_of(f.url, root) is None), None):
        wider = common_folder([root, task.inputs.root])
        has_parent = wider != "/" and "/" in wider.replace("://", "")
        add = f"To add it, pass --input-root {shlex.quote(wider)}, which keeps all finished work. "
        raise UsageError(
            f"{redact(stray.url)} lies outside the input root {root}, from which this output "
            f"names its shards. {add if has_parent else ''}If the same corpus has moved, pass "
            "--input-moved. For another corpus, choose another --output."
        )
    shards = name_shards(task.inputs.files, root, task.options.exclude)
    inside_output = join(task.output.url)
    if own := next((s for s in shards if s.file.url.startswith(inside_output)), None):
        raise UsageError(
            f"the input {redact(own.file.url)} lies in the output, and is not read back. "
            "Choose another folder for the output."
        )
    return shards


def recognised_shards(state: OutputState, shards: Iterable[Shard]) -> set[str]:
    """The finished shards that these inputs match by name, and by size where that is known."""
    done = state.ledger.done
    return {
        s.name for s in shards if s.name in done and done[s.name].input_size in (s.file.size, -1)
    }


def refuse_other_corpus(state: OutputState, inputs: Collection[str], found: Set[str]) -> None:
    """`found` has the finished shards whose input is among the `inputs` at the new root.

    They must outnumber those that another file of the same name would replace.
    """
    known = {name for name, entry in state.ledger.done.items() if entry.input_size >= 0}
    differing = sorted(name for name in known - found if name in inputs)
    if known and len(found) <= len(differing):
        share = f"only {len(found):,}" if found else "none"
        example = min(differing or known)
        raise UsageError(
            f"{state.manifest.input_root} does not hold the corpus of {state.output}: {share} of "
            f"the shards finished so far can be found there by checksum. {example}, "
            "for example, is absent or differs. For another corpus, choose another output. If it "
            "is the same corpus, name its folder as --input-root."
        )


def refuse_overwriting(state: OutputState, shards: Sequence[Shard]) -> None:
    """Files that no run recorded are someone else's. Without a ledger that cannot be known."""
    if name := next((s.name for s in shards if s.name.startswith(state.inner_outputs)), None):
        raise UsageError(
            f"the input {name} would be written into another output, which lies inside "
            f"{state.output}. Move that output away, or pass --exclude."
        )
    if not state.ledger.done and not state.ledger.pending:
        return
    foreign = state.foreign - state.receipts.keys()
    if name := next((shard.name for shard in shards if shard.name in foreign), None):
        raise _in_the_way(state, min(state.files[name]), name)


def refuse_foreign_tables(state: OutputState, shards: Iterable[str]) -> None:
    """For shards that are about to be written. A table that no receipt names is opened."""
    for name in shards:
        if name in state.tables and not state.own_table(name):
            try:
                SampleTable.decode(state.output.read(table_path(name)), name)
            except ShardError:
                raise _in_the_way(state, table_path(name), name) from None


def _in_the_way(state: OutputState, path: str, shard: str) -> UsageError:
    return UsageError(
        f"{state.output} holds {path}, which this output's runs did not write, and the input "
        f"{shard} would overwrite it. Move it away, or pass --exclude."
    )

"""Whether a task may write to its output: the kind, the recipe and the input root must agree."""

from __future__ import annotations

import os
from dataclasses import replace

from pipeline.errors import UsageError
from pipeline.execution.task import Task
from pipeline.output.layout import FORMAT, KINDS, Dataset
from pipeline.output.recipe import canonical, check_recipe
from pipeline.output.records import digest
from pipeline.shards.naming import Shard, name_shards, source_of
from pipeline.storage import is_local, join, normalize, redact


def stored_dataset(task: Task) -> Dataset | None:
    output = task.output
    if is_local(output.url) and os.path.isfile(output.url):
        raise UsageError(f"the output {output} is a file. Choose a folder.")
    if source_of(join(task.inputs.root or "/", "shard"), str(output)):
        raise UsageError(
            f"the input {task.inputs.root} lies in the output {output}, which would overwrite it. "
            "Choose another folder for the output."
        )
    stored = output.find_dataset()
    if stored is None:
        output.refuse_other_files(task.kind)
    elif stored.kind != task.kind:
        raise UsageError(
            f"{output} is an output of the kind {stored.kind}, from `shardtok "
            f"{KINDS[stored.kind].command}`. Choose another folder for the output."
        )
    return stored


def dataset_for(task: Task, binding: Dataset | None) -> Dataset:
    """`binding` is what the output says of itself, if it has a finished shard."""
    asked_root = redact(normalize(task.input_root)) if task.input_root else None
    root = asked_root or task.inputs.root
    if not root:
        raise UsageError(
            "the inputs lie in different stores, so they have no common root to be named from. "
            "Give each store an output of its own."
        )
    if binding is None:
        recipe = canonical(task.recipe)
        return Dataset(
            FORMAT, task.kind, root, recipe, digest(recipe), task.codebook_size, task.models
        )
    check_recipe(str(task.output), binding.recipe, task.recipe)
    inside = source_of(join(root, "shard"), binding.input_root)
    if task.options.input_moved and (asked_root or not inside):
        return replace(binding, input_root=root, models=task.models)
    if asked_root and inside != "shard":
        raise UsageError(
            f"{task.output} names its shards from {binding.input_root}, but --input-root is "
            f"{asked_root}. Leave it out, or add --input-moved if the corpus now lies there."
        )
    return replace(binding, models=task.models)


def shards_of(task: Task, root: str) -> list[Shard]:
    shards = name_shards(task.inputs.files, root, task.options.exclude)
    inside_output = join(task.output.url)
    if own := next((s for s in shards if s.file.url.startswith(inside_output)), None):
        raise UsageError(
            f"the input {redact(own.file.url)} lies in the output, and is not read back. "
            "Choose another folder for the output."
        )
    return shards

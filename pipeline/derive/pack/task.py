"""Checks a request to pack, and makes it a task for the executor."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from pipeline.derive.pack.layout import parse_layout
from pipeline.derive.pack.packer import Packer
from pipeline.derive.pack.vocabulary import read_text_tokenizer
from pipeline.derive.source import SourceOutput
from pipeline.errors import DataError, ShardError, StorageError, UsageError
from pipeline.execution.task import Task
from pipeline.job.derive import PackOptions
from pipeline.output.codec import find_view
from pipeline.output.layout import Output
from pipeline.output.packed import TEXT_MODEL
from pipeline.output.reader import ShardReader
from pipeline.shards.naming import is_excluded
from pipeline.shards.sample import InputFile, Sample
from pipeline.shards.sampling import spread
from pipeline.wording import counted

TRIAL_SHARDS = 8


def pack_task(output: Output, options: PackOptions) -> Task:
    parts = parse_layout(options.layout)
    source = SourceOutput.open(output, "tokens", options)
    views = source.manifest.recipe["views"]
    if (view := find_view(views, options.view, str(output))) is None:
        raise UsageError(f"{output} has several views. Pick one with --view: {', '.join(views)}.")
    tokenizer = read_text_tokenizer(options.text_tokenizer, source.manifest.codebook_size or 0)
    load = partial(Packer, options.length, parts, view, tokenizer)
    packer = load()
    _refuse_if_nothing_packs(packer, source)
    task = source.task("packed", {"view": view, **tokenizer.describe()}, load)
    digest = task.manifest.recipe["text_tokenizer"]
    text = {"name": tokenizer.name, "digest": digest, "vocab_size": str(packer.vocab_size)}
    return replace(task, manifest=replace(task.manifest, models={TEXT_MODEL: text}))


def _refuse_if_nothing_packs(packer: Packer, source: SourceOutput) -> None:
    """A mistyped layout would otherwise skip every sample, and be fixed in the recipe."""
    first, failures = None, 0
    for shard, sample in _trial_samples(source):
        try:
            packer.segment(shard, sample)
        except DataError as error:
            first, failures = first or f"{shard}, sample {sample.key}: {error.detail}", failures + 1
        except Exception:  # a damaged shard; its own attempt will say so
            return
        else:
            return
    if first:
        tried = counted(failures, "sample")
        raise UsageError(f"Nothing can be packed ({tried} tried). {first}.")


def _trial_samples(source: SourceOutput) -> Iterator[tuple[str, Sample]]:
    names = [name for name in source.files if not is_excluded(name, source.options.exclude)]
    for name in spread(names, TRIAL_SHARDS):
        with (
            suppress(ShardError, StorageError),
            InputFile.open(source.output.storage, source.files[name]) as file,
        ):
            yield from ((name, sample) for sample in ShardReader(file, source.checksums[name]))

"""Checks a request to pack, and makes it a task for the executor."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import date
from functools import partial

from pipeline.derive.pack.chat_template import TODAY
from pipeline.derive.pack.layout import parse_layout
from pipeline.derive.pack.packer import Packer
from pipeline.derive.pack.tokenizer import read_text_tokenizer
from pipeline.derive.source import SourceOutput
from pipeline.errors import DataError, ShardError, StorageError, UsageError
from pipeline.execution.task import Task
from pipeline.job.derive import PackOptions
from pipeline.output.codec import find_view
from pipeline.output.layout import Output
from pipeline.output.manifest import find_manifest
from pipeline.output.packed import TEXT_MODEL, codebook_size_of
from pipeline.output.reader import ShardReader
from pipeline.shards.naming import is_excluded
from pipeline.shards.sample import InputFile, Sample
from pipeline.shards.sampling import spread
from pipeline.wording import counted

TRIAL_SHARDS = 8
CHAT_DATE = "chat_date"


def pack_task(output: Output, options: PackOptions) -> Task:
    parse_layout(options.layout)  # before anything is downloaded
    source = SourceOutput.open(output, "tokens", options)
    codes = codebook_size_of(source.manifest, output, "`shardtok pack`")
    views = source.manifest.recipe["views"]
    if (view := find_view(views, options.view, str(output))) is None:
        raise UsageError(f"{output} has several views. Pick one with --view: {', '.join(views)}.")
    family = source.manifest.recipe.get("model_config", {}).get("family")
    tokenizer = read_text_tokenizer(options.text_tokenizer, codes, family, options.image_template)
    template = (tokenizer.chat_template or "") if options.chat else ""
    today = _chat_date(source.to) if TODAY in template else None

    load = partial(Packer, options, view, views, tokenizer, today)
    packer = load()
    packer.warn_of_near_misses()
    _refuse_if_nothing_packs(packer, source)

    resolved = {
        **tokenizer.describe(),
        "view": view,
        "layout": None if options.has_loss_mask else options.layout,
        "chat_template": hashlib.sha256(template.encode()).hexdigest() if template else None,
        CHAT_DATE: today and today.isoformat(),
    }
    task = source.task("packed", resolved, load)
    digest, size = task.manifest.recipe["text_tokenizer"], str(tokenizer.vocab_size)
    models = {TEXT_MODEL: {"name": tokenizer.name, "digest": digest, "vocab_size": size}}
    format = 2 if options.has_loss_mask else 1
    return replace(task, manifest=replace(task.manifest, format=format, models=models))


def _chat_date(to: Output) -> date:
    """The day of the first run, so that a later one writes the same bytes."""
    stored = find_manifest(to)
    day = stored.recipe.get(CHAT_DATE) if stored else None
    return date.fromisoformat(day) if day else date.today()


def _refuse_if_nothing_packs(packer: Packer, source: SourceOutput) -> None:
    """A mistyped layout would otherwise skip every sample, and be fixed in the recipe."""
    first, failures = None, 0
    for shard, sample in _trial_samples(source):
        try:
            packer.lay_out(shard, sample)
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

"""Checks a request to pack, and makes it a task for the executor."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from pipeline.errors import DataError, ShardError, StorageError, UsageError
from pipeline.execution.task import Task
from pipeline.job.execution import Execution
from pipeline.output.layout import Output
from pipeline.shards.naming import is_excluded
from pipeline.shards.read import Sample, read_samples
from pipeline.storage.folders import open_folder
from pipeline.training.fields import find_view
from pipeline.training.packing.layout import parse_layout
from pipeline.training.packing.vocabulary import TextTokenizer, parse_text_tokenizer
from pipeline.training.packing.worker import Packing, PackWorker
from pipeline.training.source import Source, open_source
from pipeline.wording import counted

DEFINITION, CONFIG = "tokenizer.json", "config.json"
TRIAL_SHARDS = 8


def pack_task(
    output: Output,
    to: Output,
    options: Execution,
    *,
    length: int,
    text_tokenizer: str,
    layout: str,
    view: str | None,
) -> Task:
    parts = parse_layout(layout)
    source = open_source(output, "tokens", to)
    views = source.dataset.recipe["views"]
    if (view := find_view(views, view, str(output))) is None:
        raise UsageError(f"{output} has several views. Pick one with --view: {', '.join(views)}.")
    text = read_text_tokenizer(text_tokenizer, source.dataset.codebook_size or 0)
    packing = Packing(length, parts, view, text, source.checksums)
    _try_out(PackWorker(packing), source, options)
    recipe = {"length": length, "layout": layout, "view": view, **text.describe()}
    return source.task("packed", to, recipe, packing.make_worker, options)


def read_text_tokenizer(model: str, codebook_size: int) -> TextTokenizer:
    folder = open_folder(model, [DEFINITION], usual_files=[CONFIG])
    if CONFIG not in folder.files:
        raise UsageError(
            f"{folder.name} has no {CONFIG}. Add one with image_token_offset and pad_token_id."
        )
    try:
        definition, config = folder.read(DEFINITION), folder.read(CONFIG)
    except StorageError as error:
        raise UsageError(f"bad --text-tokenizer: {error}") from None
    return parse_text_tokenizer(folder.name, definition, config, codebook_size)


def _try_out(worker: PackWorker, source: Source, options: Execution) -> None:
    """A mistyped layout would otherwise skip every sample, and fix itself in the recipe."""
    first, failures = None, 0
    for shard, sample in _trial_samples(source, options):
        try:
            worker.segment(shard, sample)
        except DataError as error:
            first, failures = first or f"{shard}, sample {sample.key}: {error.detail}", failures + 1
        except Exception:  # a damaged shard; its own attempt will say so
            return
        else:
            return
    if first:
        tried = counted(failures, "sample")
        raise UsageError(f"Nothing can be packed ({tried} tried). {first}.")


def _trial_samples(source: Source, options: Execution) -> Iterator[tuple[str, Sample]]:
    names = [name for name in source.files if not is_excluded(name, options.exclude)]
    for name in names[:: -(-len(names) // TRIAL_SHARDS) or 1]:
        file = source.files[name]
        with suppress(ShardError, StorageError), source.output.storage.open(file) as stream:
            for sample in read_samples(stream, max_member_bytes=file.size):
                yield name, sample

"""How a job finds its shards and reads their samples."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from pipeline.errors import ShardError, StorageError, UsageError
from pipeline.execution.attempt import Attempt
from pipeline.images.decode import is_image_field
from pipeline.job.options import Job
from pipeline.output.layout import Output
from pipeline.output.manifest import Manifest
from pipeline.output.receipt import RECEIPTS
from pipeline.shards.discover import Inputs, find_inputs, is_declared_empty
from pipeline.shards.formats import format_of, read_samples
from pipeline.shards.sample import InputFile, ReadOptions, Sample
from pipeline.storage import Entry, Storage, redact
from pipeline.wording import counted, some

log = logging.getLogger(__name__)

FIRST_SHARDS, FIRST_SAMPLES = 3, 200
"""A new output's `--images` and `--drop` are looked for in this many samples of each such shard."""
MERGED_IMAGES = 5
"""A sample with this many images and no field in common may be many samples with dotted names."""


def settle(job: Job, stored: Manifest | None) -> Job:
    """An output that began without HEIC and JPEG XL goes on copying such fields."""
    if job.heic_jxl is not None:
        return job
    return job.model_copy(update={"heic_jxl": stored is None or "heic_jxl" in stored.recipe})


def find_shards(
    job: Job, storage: Storage, output: Output, stored: Manifest | None
) -> tuple[Job, Inputs]:
    """Also gives the job with its input format decided."""
    if job.input_format == "auto":
        format, inputs = _find_in_any_format(job, storage, output, stored)
        job = job.model_copy(update={"input_format": format})
    else:
        inputs = find_inputs(job.input, storage, job.input_format)
    if job.input_format == "tar" and (job.key_column or job.caption_column):
        raise UsageError(
            "--key-column and --caption-column are for Parquet files, and the inputs are tars. "
            "Leave them out, or pass --input-format parquet to read the folder's Parquet files."
        )
    return job, inputs


def _find_in_any_format(
    job: Job, storage: Storage, output: Output, stored: Manifest | None
) -> tuple[str, Inputs]:
    """An output keeps its format from its first finished shard on."""
    inputs = find_inputs(job.input, storage)
    found = _formats_among(inputs)
    earlier = stored.recipe.get("input_format", "tar") if stored else "tar"
    if found.keys() <= {earlier}:
        return earlier, inputs
    if stored and _has_receipts(output):
        inputs = find_inputs(job.input, storage, earlier)
        if other := next((url for f, url in _formats_among(inputs).items() if f != earlier), None):
            raise UsageError(
                f"{output} was made from {earlier} files, and the input {other} is not one. "
                "Give each format an output of its own."
            )
        return earlier, inputs
    if len(found) > 1:
        raise UsageError(
            f"the inputs {' and '.join(found.values())} differ in format. Give each format an "
            "output of its own."
        )
    return next(iter(found)), inputs


def _formats_among(inputs: Inputs) -> dict[str, str]:
    """A file of each format that the suffixes show."""
    urls = (redact(file.url) for file in inputs.files)
    return {format: url for url in urls if (format := format_of(url))}


def _has_receipts(output: Output) -> bool:
    try:
        return bool(output.storage.list(output.path(RECEIPTS.rstrip("/"))))
    except StorageError as error:
        raise UsageError(f"bad output: {error}") from None


def read_options(job: Job) -> ReadOptions:
    return ReadOptions(
        max_member_bytes=round(job.max_member_mb * 1e6),
        allow_truncated=job.allow_truncated,
        format=None if job.input_format == "auto" else job.input_format,
        key_column=job.key_column,
        caption_column=job.caption_column,
        images={name.lower() for name in job.images},
        drop={name.lower() for name in job.drop},
        limit_names=True,
    )


def read_shard(job: Job, file: InputFile, attempt: Attempt) -> Iterator[Sample]:
    shard, stats = attempt.shard, attempt.stats

    def on_cut(detail: str) -> None:
        stats.count(cut_short=1)
        log.warning("%s: %s, which are kept.", shard.name, detail)

    options = replace(
        read_options(job),
        on_cut=on_cut,
        on_columns=lambda names, captions: stats.count(unclear_caption=int(bool(captions))),
    )
    may_warn = job.input_format != "parquet" and not job.images
    try:
        for sample in read_samples(file, options):
            if may_warn and (images := _merged_images(sample)):
                may_warn = False
                _warn_of_dotted_names(shard.name, sample.key, images)
            yield sample
    except ShardError as error:
        storage = Storage(job.storage_options.get("input"))
        if error.reason != "empty_shard" or not is_declared_empty(shard.file.url, storage):
            raise


def warn_of_unmatched_names(job: Job, files: Sequence[Entry], storage: Storage) -> None:
    """A mistyped name would be fixed in the recipe by the first finished shard."""
    options, seen, samples = read_options(job), set[str](), 0
    if not (wanted := {*options.images, *options.drop}):
        return
    options = replace(options, on_columns=lambda names, _: seen.update(map(str.lower, names)))
    for entry in files[:FIRST_SHARDS]:
        # The run itself reports a shard that cannot be read.
        with suppress(ShardError, StorageError), InputFile.open(storage, entry) as file:
            # With `drop`, a reader may pass over a dropped field without showing it.
            for sample in islice(read_samples(file, replace(options, drop=())), FIRST_SAMPLES):
                samples += 1
                seen.update(map(str.lower, (*sample.fields, *sample.unread)))
                if wanted <= seen:
                    return
    for flag, names in (("--images", options.images), ("--drop", options.drop)):
        if samples and (unmatched := sorted(set(names) - seen)):
            log.warning(
                "%s %s matches nothing in the first %s, which have %s. The option cannot change "
                "once a shard is finished, so stop now if it is mistyped.",
                flag,
                ",".join(unmatched),
                counted(samples, "sample"),
                some(sorted(seen), 12),
            )


def _merged_images(sample: Sample) -> list[str]:
    if len(sample.fields) < MERGED_IMAGES or not all("." in name for name in sample.fields):
        return []
    images = [name for name in sample.fields if is_image_field(name, codecs=True)]
    return images if len(images) >= MERGED_IMAGES else []


def _warn_of_dotted_names(shard: str, key: str, images: Sequence[str]) -> None:
    log.warning(
        "%s: %s form one sample, because a key ends at the first dot of a file's name. If they "
        "are separate samples, make the shards from the folder with `shardtok ingest`.",
        shard,
        some([f"{key}.{name}" for name in images], 2),
    )

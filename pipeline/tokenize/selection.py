"""The filters that a job asks for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice

from pipeline.errors import ShardError, StorageError, UsageError
from pipeline.filters import SampleFilter
from pipeline.filters.candidate import Candidate
from pipeline.filters.function import FunctionFilter
from pipeline.filters.selection import TRIAL_SAMPLES, TRIAL_SHARDS, Selection, check_names
from pipeline.filters.size import SizeFilter
from pipeline.job.options import Job
from pipeline.output.layout import Output
from pipeline.shards.formats import read_samples
from pipeline.shards.sample import InputFile
from pipeline.shards.sampling import spread
from pipeline.storage import Entry, Storage
from pipeline.tokenize.facts import DECODED_COLUMNS
from pipeline.tokenize.reading import read_options


def make_filters(job: Job) -> list[SampleFilter]:
    """Those that `select` does not have, in the order in which they are asked."""
    filters: list[SampleFilter] = []
    if job.min_side or job.max_aspect:
        filters.append(size_filter(job))
    if job.filter:
        filters.append(FunctionFilter(job.filter))
    return filters


def size_filter(job: Job) -> SizeFilter:
    return SizeFilter(job.min_side, job.max_aspect, job.bad_image == "drop")


def open_selection(job: Job, output: Output) -> Selection:
    selection = Selection.open(job, output, make_filters(job))
    if late := sorted(selection.paths & DECODED_COLUMNS):
        raise UsageError(
            f"`run` chooses samples before it decodes them, so it does not know their {late[0]}. "
            "Use `shardtok select` on the finished output, or --min-clip-score."
        )
    return selection


def check_selection(
    job: Job, selection: Selection, files: Sequence[Entry], storage: Storage
) -> None:
    """A mistyped name would filter every sample, and be fixed in the recipe."""

    def trial() -> Iterator[Candidate]:
        for entry in spread(files, TRIAL_SHARDS):
            # The run itself reports a shard that cannot be read.
            with suppress(ShardError, StorageError), InputFile.open(storage, entry) as file:
                for sample in islice(read_samples(file, read_options(job)), TRIAL_SAMPLES):
                    yield Candidate("", sample.key, sample.fields, lambda name: ())

    check_names(selection.required, trial())

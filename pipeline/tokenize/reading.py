"""How a job finds its shards and reads their samples."""

from __future__ import annotations

import logging
from collections.abc import Iterator

from pipeline.execution.attempt import Attempt
from pipeline.job.options import Job
from pipeline.output.manifest import Manifest
from pipeline.shards.discover import Inputs, find_inputs
from pipeline.shards.formats import read_samples
from pipeline.shards.sample import InputFile, ReadOptions, Sample
from pipeline.storage import Storage

log = logging.getLogger(__name__)


def settle(job: Job, stored: Manifest | None) -> Job:
    """The job with what its output has decided already."""
    return job


def find_shards(job: Job, storage: Storage) -> Inputs:
    return find_inputs(job.input, storage)


def read_shard(job: Job, file: InputFile, attempt: Attempt) -> Iterator[Sample]:
    def on_cut(detail: str) -> None:
        attempt.stats.count(cut_short=1)
        log.warning("%s: %s, which are kept.", attempt.shard.name, detail)

    options = ReadOptions(round(job.max_member_mb * 1e6), job.allow_truncated, on_cut)
    return read_samples(file, options)

"""The input formats: which files are shards, and which reader each one needs."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from pipeline.shards import webdataset
from pipeline.shards.sample import InputFile, ReadOptions, Sample


@dataclass(frozen=True)
class InputFormat:
    suffix: re.Pattern[str]
    read_samples: Callable[[InputFile, ReadOptions], Iterator[Sample]]
    """Yields the samples in order, and raises ShardError for a damaged file."""


def _read_parquet(file: InputFile, options: ReadOptions) -> Iterator[Sample]:
    from pipeline.shards.parquet import rows  # Work on tars should not wait for pyarrow's import.

    return rows.read_samples(file, options)


FORMATS = {
    "tar": InputFormat(webdataset.SHARD_SUFFIX, webdataset.read_samples),
    "parquet": InputFormat(re.compile(r"\.parquet$", re.IGNORECASE), _read_parquet),
}
"""In order of preference: of a folder with several formats, only the first is read."""


def format_of(path: str) -> str | None:
    return next((name for name, each in FORMATS.items() if each.suffix.search(path)), None)


def without_suffix(path: str) -> str:
    name = format_of(path)
    return FORMATS[name].suffix.sub("", path) if name else path


def read_samples(file: InputFile, options: ReadOptions) -> Iterator[Sample]:
    """A shard is sound only once this has ended without error. An unknown suffix means a tar."""
    return FORMATS[options.format or format_of(file.name) or "tar"].read_samples(file, options)

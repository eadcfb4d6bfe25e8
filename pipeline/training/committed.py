"""An output's committed shards, read so that one that has changed cannot go unnoticed."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import BinaryIO, cast

from pipeline.errors import NotFoundError, ReplacedError, ShardError, UsageError
from pipeline.output.index import IndexedShard, read_index
from pipeline.output.layout import INDEX, Dataset, Output
from pipeline.shards.read import Sample, read_samples
from pipeline.storage import redact
from pipeline.storage.hashing import HashingReader

_WRITTEN_BY = {"tokens": "`shardtok run`", "packed": "`shardtok pack`"}


def open_output(output: Output, *kinds: str) -> tuple[Dataset, list[IndexedShard]]:
    dataset = output.dataset()
    if dataset.kind not in kinds:
        raise UsageError(
            f"{output} is an output of the kind {dataset.kind}. "
            f"Pass one that {' or '.join(_WRITTEN_BY[kind] for kind in kinds)} wrote."
        )
    shards = sorted((s for s in read_index(output) if s.nsamples), key=lambda shard: shard.url)
    if not shards:
        raise UsageError(f"{output} has no finished shard with samples. See `shardtok status`.")
    for shard in shards:
        if {"", ".", ".."} & set(shard.url.split("/")):
            raise UsageError(
                f"{output}/{INDEX} names {shard.url!r}, which lies outside the output. "
                "`shardtok verify --repair` writes the index again."
            )
    return dataset, shards


def read_committed(
    output: Output, shard: IndexedShard, stop: int | None = None
) -> Iterator[Sample]:
    """The first `stop` samples. The last comes only once the whole file has passed its checksum."""
    url, stop = output.path(shard.url), stop or shard.nsamples
    entry = output.storage.stat(url)
    if entry and entry.size == shard.filesize:
        with (
            suppress(NotFoundError, ReplacedError, ShardError),
            output.storage.open(entry) as stream,
        ):
            hashing = HashingReader(stream)
            samples = read_samples(cast(BinaryIO, hashing), max_member_bytes=shard.filesize)
            yield from islice(samples, stop - 1)
            last = next(samples, None)
            if last is not None and hashing.finish() == shard.sha256:
                yield last
                return
    raise changed_shard(url, "redone or damaged" if entry else "removed")


def changed_shard(url: str, how: str) -> ShardError:
    return ShardError(
        "changed_shard",
        f"{redact(url)} was {how} since it was listed. "
        "Run `shardtok verify` on that output, then start again",
    )

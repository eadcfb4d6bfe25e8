"""Reads an output's committed shards, so that one that has changed cannot go unnoticed."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice
from typing import BinaryIO, cast

from pipeline.errors import NotFoundError, ReplacedError, ShardError, StorageError, UsageError
from pipeline.output.index import IndexedShard, read_index
from pipeline.output.layout import INDEX, Output
from pipeline.output.state import OutputState
from pipeline.shards.checksum import ChecksumStream
from pipeline.shards.sample import InputFile, ReadOptions, Sample
from pipeline.shards.webdataset import read_samples
from pipeline.storage import redact

CHANGED = "changed_shard"


class ShardReader:
    """Iterate for a committed tar's samples. Only `check` reads more than the caller asks for."""

    def __init__(self, file: InputFile, sha256: str) -> None:
        self._stream, self._sha256 = ChecksumStream(file.stream), sha256
        self._file = replace(file, stream=cast(BinaryIO, self._stream))

    def __iter__(self) -> Iterator[Sample]:
        return read_samples(self._file, ReadOptions(max_member_bytes=self._file.size))

    @property
    def bytes_read(self) -> int:
        return self._stream.tell()

    def check(self) -> None:
        """Reads the rest of the file, and raises unless it is the one that was committed."""
        if self._stream.sha256() != self._sha256:
            raise changed_shard(self._file.name, "redone or damaged")

    @contextmanager
    def checked(self) -> Iterator[Iterator[Sample]]:
        """Checks after the block, and after an error in it, since damage can fail any parser."""
        try:
            yield iter(self)
        except (StorageError, MemoryError):
            raise
        except Exception:
            self.check()
            raise
        self.check()


@contextmanager
def open_shard(state: OutputState, shard: str) -> Iterator[ShardReader]:
    """For tools, which go by receipts: the version that was listed."""
    with InputFile.open(state.output.storage, state.files[shard][shard]) as file:
        yield ShardReader(file, state.ledger.done[shard].output_sha256)


def indexed_shards(output: Output) -> list[IndexedShard]:
    """For training and for derived outputs, which go by the index, and need no listing."""
    shards = sorted((s for s in read_index(output) if s.nsamples), key=lambda shard: shard.url)
    if not shards:
        raise UsageError(f"{output} has no finished shard with samples. See `shardtok status`.")
    for shard in shards:
        if {"", ".", ".."} & set(shard.url.split("/")):
            raise UsageError(
                f"{output}/{INDEX} names {shard.url!r}, which lies outside the output. "
                "`shardtok verify --repair` writes the index again."
            )
    return shards


def read_indexed(output: Output, shard: IndexedShard, stop: int) -> Iterator[Sample]:
    """The first `stop` samples. The last comes only once the whole file has passed its checksum."""
    url = output.path(shard.url)
    entry = output.storage.stat(url)
    if entry and entry.size == shard.filesize:
        with (
            suppress(NotFoundError, ReplacedError, ShardError),
            InputFile.open(output.storage, entry) as file,
        ):
            with ShardReader(file, shard.sha256).checked() as samples:
                yield from islice(samples, stop - 1)
                last = next(samples, None)
            if last is not None:
                yield last
                return
    raise changed_shard(url, "redone or damaged" if entry else "removed")


def changed_shard(url: str, how: str) -> ShardError:
    return ShardError(
        CHANGED,
        f"{redact(url)} was {how} since it was listed in {INDEX}. "
        "Run `shardtok verify` on that output, then start again",
    )

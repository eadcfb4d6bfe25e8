"""An output as the input of a task: what `pack` and `export` have in common."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from pipeline.errors import ShardError, StorageError, UsageError
from pipeline.execution.attempt import Attempt
from pipeline.execution.task import Seat, Task, Worker
from pipeline.job.execution import Execution
from pipeline.output.layout import INDEX, Dataset, Output
from pipeline.output.ledger import Ledger
from pipeline.shards.discover import Inputs
from pipeline.shards.naming import source_of
from pipeline.shards.read import Sample, read_samples
from pipeline.storage import Entry, join
from pipeline.training.committed import open_output
from pipeline.wording import counted

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checksums:
    """Of the committed shards, by name. It travels to the workers."""

    by_shard: Mapping[str, str]

    @contextmanager
    def read(self, attempt: Attempt) -> Iterator[Iterator[Sample]]:
        """The shard's samples. The block fails if they were not the committed ones."""
        try:
            yield read_samples(attempt.stream, max_member_bytes=attempt.shard.file.size)
        except (StorageError, MemoryError):
            raise
        except Exception:
            self._check(attempt)  # damage can make any parser fail, and is then the cause to name
            raise
        self._check(attempt)

    def _check(self, attempt: Attempt) -> None:
        if attempt.input_sha256() != self.by_shard[attempt.shard.source]:
            raise ShardError(
                "changed_shard",
                f"the shard is damaged or was just redone, as it fails its checksum in {INDEX}; "
                "run `shardtok verify` on the output that is read, then rerun",
            )


@dataclass(frozen=True)
class Source:
    output: Output
    dataset: Dataset
    files: dict[str, Entry]
    """The committed shards that are there, by name."""
    checksums: Checksums

    def task(
        self,
        kind: str,
        to: Output,
        recipe: Mapping[str, Any],
        make_worker: Callable[[Seat], Worker],
        options: Execution,
    ) -> Task:
        gone = [self.output.path(name) for name in self.checksums.by_shard.keys() - self.files]
        return Task(
            kind=kind,
            output=to,
            inputs=Inputs(list(self.files.values()), self.output.url, sorted(gone)),
            input_storage=self.output.storage,
            recipe={"source_recipe": self.dataset.fingerprint, **recipe},
            make_worker=make_worker,
            options=options,
            codebook_size=self.dataset.codebook_size,
        )


def open_source(output: Output, kind: str, to: Output) -> Source:
    if source_of(join(to.url, INDEX), output.url) or source_of(join(output.url, INDEX), to.url):
        raise UsageError(
            f"--to {to} overlaps {output}, which is the output that is read. "
            "Choose a folder beside it."
        )
    dataset, shards = open_output(output, kind)
    listed = output.storage.list(output.url)
    if pending := Ledger.load(output).pending:
        unfinished = counted(len(pending), "unfinished shard")
        log.warning("%s has %s. Run this again once it is complete.", output, unfinished)
    files = {shard.url: listed[shard.url] for shard in shards if shard.url in listed}
    return Source(output, dataset, files, Checksums({s.url: s.sha256 for s in shards}))

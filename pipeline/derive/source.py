"""An output as the input of a task."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from pipeline.errors import UsageError
from pipeline.execution.attempt import Attempt
from pipeline.execution.task import Task
from pipeline.job.derive import DeriveOptions
from pipeline.job.recipe import recipe_of
from pipeline.output.index import read_index
from pipeline.output.layout import INDEX, Output
from pipeline.output.ledger import Ledger
from pipeline.output.manifest import Manifest, find_manifest, read_manifest
from pipeline.output.reader import ShardReader, indexed_shards
from pipeline.output.spool import Spool
from pipeline.resources import Resources
from pipeline.shards.discover import Inputs
from pipeline.shards.naming import source_of
from pipeline.shards.sample import InputFile, Sample
from pipeline.storage import Entry, join
from pipeline.wording import counted

log = logging.getLogger(__name__)


class Converter(Protocol):
    def convert(self, samples: Iterator[Sample], attempt: Attempt, spool: Spool) -> None:
        """Turns the samples of one committed shard into files. Two calls may run at once."""


@dataclass(frozen=True)
class SourceOutput:
    output: Output
    to: Output
    manifest: Manifest
    files: Mapping[str, Entry]
    """The committed shards that are there, by name."""
    checksums: Mapping[str, str]
    """Of all committed shards, by name."""
    options: DeriveOptions

    @classmethod
    def open(cls, output: Output, kind: str, options: DeriveOptions) -> SourceOutput:
        """The source's storage options hold for `--to` too, if that is the same kind of store."""
        to = output.beside(options.to)
        if source_of(join(to.url, INDEX), output.url) or source_of(join(output.url, INDEX), to.url):
            raise UsageError(
                f"--to {to} overlaps {output}, which is the output that is read. "
                "Choose a folder beside it."
            )
        manifest = read_manifest(output, kind)
        # A source that has become empty still has to empty what was made from it.
        is_emptied = not any(row.nsamples for row in read_index(output)) and find_manifest(to)
        checksums = {} if is_emptied else {row.url: row.sha256 for row in indexed_shards(output)}
        listed = output.storage.list(output.url)
        if pending := Ledger.load(output).pending:
            unfinished = counted(len(pending), "unfinished shard")
            log.warning("%s has %s. Run this again once it is complete.", output, unfinished)
        files = {name: listed[name] for name in checksums if name in listed}
        return cls(output, to, manifest, files, checksums, options)

    def task(self, kind: str, resolved: Mapping[str, Any], load: Callable[[], Converter]) -> Task:
        """`resolved` is as for `recipe_of`. `load` is pickled, and called once in each worker."""
        recipe = {"source_recipe": self.manifest.fingerprint, **recipe_of(self.options, resolved)}
        gone = [self.output.path(name) for name in self.checksums.keys() - self.files.keys()]
        return Task(
            output=self.to,
            manifest=Manifest.new(
                kind, self.output.url, recipe, codebook_size=self.manifest.codebook_size
            ),
            inputs=Inputs(list(self.files.values()), self.output.url, sorted(gone)),
            input_storage=self.output.storage,
            open_worker=partial(_open_worker, self.checksums, load),
            options=self.options,
        )


@dataclass(frozen=True)
class DeriveWorker:
    checksums: Mapping[str, str]
    converter: Converter

    def process(self, attempt: Attempt, file: InputFile, spool: Spool) -> None:
        with ShardReader(file, self.checksums[attempt.shard.source]).checked() as samples:
            self.converter.convert(samples, attempt, spool)


@contextmanager
def _open_worker(
    checksums: Mapping[str, str], load: Callable[[], Converter], _resources: Resources
) -> Iterator[DeriveWorker]:
    yield DeriveWorker(checksums, load())

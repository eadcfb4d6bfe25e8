"""Megatron-Energon's WebDataset: tars whose keys are unique, each with its samples' offsets."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from pipeline.derive.export.source import open_source
from pipeline.errors import UsageError
from pipeline.execution.attempt import Attempt
from pipeline.execution.task import Task
from pipeline.job.derive import ExportOptions
from pipeline.output.codec import grid_kind, pick_view
from pipeline.output.kinds import KINDS
from pipeline.output.layout import Output
from pipeline.output.manifest import Manifest
from pipeline.output.spool import Spool
from pipeline.shards.naming import is_excluded
from pipeline.shards.sample import Sample
from pipeline.wording import some


def energon_task(output: Output, options: ExportOptions) -> Task:
    source, view = open_source(output, options, "tokens", "packed")
    for pattern in options.val_shards:
        if not any(is_excluded(name, [pattern]) for name in source.checksums):
            raise UsageError(
                f"--val-shards {pattern} matches no shard of {output}. "
                f"Its shards are {some(list(source.checksums))}."
            )
    task = source.task("energon", {"view": view}, partial(EnergonExporter, source.manifest, view))
    return replace(task, manifest=replace(task.manifest, format=2))


@dataclass(frozen=True)
class EnergonExporter:
    source: Manifest
    view: str | None

    def convert(self, samples: Iterator[Sample], attempt: Attempt, spool: Spool) -> None:
        shard, offsets, taken = attempt.shard.name, [0], Counter[str]()
        kind = grid_kind(self.source.codebook_size)
        with spool.create_tar() as tar:
            for sample in samples:
                fields = pick_view(sample.fields, self.view, kind)
                tar.add(_unique_key(shard, sample.key, taken), fields)
                offsets.append(tar.size)
                attempt.stats.counts.update(self._count(replace(sample, fields=fields)))
                attempt.liveness.beat()
        with spool.create(f"{shard}.idx") as file:
            file.write(np.array(offsets, "<u8").tobytes())

    def _count(self, sample: Sample) -> Counter[str]:
        count, source = KINDS[self.source.kind].count, self.source
        assert count
        if self.view:  # it has lost its name
            source = replace(source, recipe={**source.recipe, "views": [""]})
        return count(sample, source)


def _unique_key(shard: str, key: str, taken: Counter[str]) -> str:
    """`SHARD/KEY`. Energon takes a name that starts with `__folder__/` for metadata."""
    name = key
    while taken[name]:
        taken[key] += 1
        name = f"{key}~{taken[key]}"
    taken[name] += 1
    return f"{'./' if shard.startswith('__') else ''}{shard}/{name}"

"""A Parquet file for each shard. The schema depends on the source's kind alone, not on samples."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.derive.export.source import open_source
from pipeline.errors import SampleError
from pipeline.execution.attempt import Attempt
from pipeline.execution.task import Task
from pipeline.job.derive import ExportOptions
from pipeline.output import codec
from pipeline.output.layout import Output
from pipeline.output.packed import codebook_size_of
from pipeline.output.spool import Spool
from pipeline.output.table import valid_text
from pipeline.shards.fields import read_text
from pipeline.shards.sample import Sample

ROW_GROUP_BYTES = 32 << 20
"""Of the tar's members. A reader holds a row group in memory."""

_IDS = pa.list_(pa.int32())
_NAMES = {"shard": pa.string(), "key": pa.string()}
_TEXTS = dict.fromkeys(("txt", "json"), pa.string())
_SOURCE = pa.struct({**_NAMES, **dict.fromkeys(("start", "length", "piece"), pa.int32())})
_GRID = pa.struct(
    {
        "name": pa.string(),
        "rows": pa.int32(),
        "columns": pa.int32(),
        "tokens": _IDS,
        "geometry": pa.string(),
    }
)
_FIELD = pa.struct({"name": pa.string(), "data": pa.binary()})

SAMPLES = {**_NAMES, "grids": pa.list_(_GRID), **_TEXTS, "other_fields": pa.list_(_FIELD)}
SEQUENCES = {
    **_NAMES,
    "input_ids": _IDS,
    "segments": _IDS,
    "parts": pa.list_(pa.uint8()),
    "sources": pa.list_(_SOURCE),
}


def parquet_task(output: Output, options: ExportOptions) -> Task:
    source, view = open_source(output, options, "tokens", "packed")
    codebook_size_of(source.manifest, output, "--format parquet")
    recipe, columns = source.manifest.recipe, SAMPLES
    if source.manifest.kind == "packed":
        has_mask = "chat" in recipe or "interleave" in recipe
        columns = SEQUENCES | ({codec.LOSS_MASK: pa.list_(pa.bool_())} if has_mask else {})
    load = partial(ParquetExporter, pa.schema(columns), view)
    task = source.task("parquet", {"view": view}, load)
    return replace(task, manifest=replace(task.manifest, format=2))


@dataclass(frozen=True)
class ParquetExporter:
    schema: pa.Schema
    view: str | None

    def convert(self, samples: Iterator[Sample], attempt: Attempt, spool: Spool) -> None:
        path = attempt.shard.name.removesuffix(".tar") + ".parquet"
        with (
            spool.create(path) as file,
            pq.ParquetWriter(file, self.schema, compression="zstd") as writer,
        ):
            for rows in self._row_groups(samples, attempt):
                writer.write_table(pa.Table.from_pylist(rows, self.schema))

    def _row_groups(
        self, samples: Iterator[Sample], attempt: Attempt
    ) -> Iterator[list[dict[str, Any]]]:
        make_row = _sequence_row if "input_ids" in self.schema.names else _sample_row
        shard, rows, size = valid_text(attempt.shard.name), [], 0
        for sample in samples:
            row, counts = make_row(codec.pick_view(sample.fields, self.view))
            rows.append({"shard": shard, "key": valid_text(sample.key), **row})
            attempt.stats.counts.update(counts)
            attempt.liveness.beat()
            if (size := size + sum(map(len, sample.fields.values()))) >= ROW_GROUP_BYTES:
                yield rows
                rows, size = [], 0
        if rows:
            yield rows


def _sequence_row(fields: dict[str, bytes]) -> tuple[dict[str, Any], Counter[str]]:
    sequence = codec.PackedSequence.decode(fields)
    row = {
        "input_ids": sequence.input_ids.astype("int32"),
        "segments": sequence.segments.astype("int32"),
        "parts": sequence.parts,
        codec.LOSS_MASK: sequence.loss_mask,
        "sources": [
            {**source, **{name: valid_text(source[name]) for name in _NAMES}}
            for source in sequence.sources
        ],
    }
    return row, sequence.counts


def _sample_row(fields: dict[str, bytes]) -> tuple[dict[str, Any], Counter[str]]:
    grids, rest = [], dict(fields)
    for name in codec.grid_names(fields):
        ids = codec.read_array(fields, name)
        if ids.ndim != 2 or ids.dtype.kind != "u":  # copied from the input, under such a name
            continue
        _, geometry = (rest.pop(field) for field in codec.grid_field_names(name))
        shape = dict(zip(("rows", "columns"), ids.shape, strict=True))
        tokens = ids.ravel().astype("int32")
        grids.append({"name": valid_text(name), **shape, "tokens": tokens, "geometry": geometry})
    row: dict[str, Any] = {"grids": grids}
    for name in _TEXTS.keys() & rest.keys():
        with suppress(SampleError):  # what is not Unicode stays bytes, among the other fields
            row[name] = read_text(rest[name], name)
            del rest[name]
    row["other_fields"] = [{"name": valid_text(name), "data": data} for name, data in rest.items()]
    return row, Counter(written=1, tokens=sum(len(grid["tokens"]) for grid in grids))

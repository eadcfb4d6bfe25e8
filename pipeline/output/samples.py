"""A finished shard's samples together with their rows of the sample table."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pipeline.errors import ShardError
from pipeline.output.codec import (
    CLIP_FIELDS,
    StoredGrid,
    grid_kind,
    grid_name,
    own_grids,
    read_geometry,
)
from pipeline.output.manifest import Manifest
from pipeline.output.table import SampleRow, SampleTable, best_score, valid_text
from pipeline.shards.fields import look_up
from pipeline.shards.sample import Sample

MOST_FIELD_SET_LENGTH = 1000


class StoredSample(NamedTuple):
    rows: Sequence[SampleRow]
    fields: dict[str, bytes]
    """Empty for a sample that was left out, and when only the table was read."""

    @property
    def key(self) -> str:
        return self.rows[0].key

    @property
    def status(self) -> str:
        return self.rows[0].status

    def left_out(self, status: str, reason: str | None, detail: str | None = None) -> StoredSample:
        """A removed sample keeps only its key."""
        if status == "removed":
            return StoredSample([SampleRow(self.key, status=status)], {})
        fate = {"status": status, "reason": reason, "detail": detail}
        return StoredSample([row._replace(**fate) for row in self.rows], {})  # type: ignore[arg-type]


class Tally(NamedTuple):
    """What one sample adds to the counts and the histograms of its shard's receipt."""

    key: str
    counts: dict[str, int]
    histograms: dict[str, list[str]]

    @classmethod
    def of(cls, sample: StoredSample, manifest: Manifest) -> Tally:
        if sample.status != "written":
            reason = f"{sample.status}:{sample.rows[0].reason}"
            return cls(sample.key, {sample.status: 1, reason: 1}, bins_of({}, (), sample.rows))
        shapes = [grid.ids.shape for grid in grids_of(sample.fields, manifest)]
        tokens = sum(row.tokens or 0 for row in sample.rows)
        counts = {"written": 1, "images": len(shapes), "tokens": tokens}
        return cls(sample.key, counts, bins_of(sample.fields, shapes, sample.rows))


def grids_of(fields: dict[str, bytes], manifest: Manifest) -> list[StoredGrid]:
    return own_grids(fields, manifest.recipe["views"], grid_kind(manifest.codebook_size))


def image_of(grid: StoredGrid, geometry: Mapping[str, Any]) -> tuple[str, str]:
    """The prefix of the fields that a grid's image gave, and the image's `field` in the table."""
    view_name, kind = grid.view.rpartition("=")[0], grid.name.rpartition(".")[2]
    prefix = grid.name.removesuffix(grid_name("", view_name, kind))
    return prefix, prefix + grid.source.rpartition(".")[2] if "page" in geometry else grid.source


def bins_of(
    fields: Collection[str], shapes: Iterable[Sequence[int]], rows: Sequence[SampleRow]
) -> dict[str, list[str]]:
    """By histogram, the bins in which a sample counts."""
    names, score = ",".join(sorted(map(str.lower, fields))), best_score(rows)
    if len(names) > MOST_FIELD_SET_LENGTH:
        names = f"{names[:100]}… ({len(fields):,} fields)"
    return {
        "fields": [names] if fields else [],
        "grids": ["{}x{}".format(*shape[-2:]) for shape in shapes],
        "clip_scores": [] if score is None else [f"{round(score, 2) + 0.0:.2f}"],
    }


def stored_samples(
    shard: str, samples: Iterable[Sample], table: SampleTable | None, manifest: Manifest
) -> Iterator[StoredSample]:
    """In the input's order. Without a table there are only the tar's, and these have no hashes."""
    samples = iter(samples)
    if table is None:
        yield from (StoredSample(_rows_of(each, manifest), each.fields) for each in samples)
        return
    for rows in table.samples:
        if rows[0].status != "written":
            yield StoredSample(rows, {})
        elif (sample := next(samples, None)) and valid_text(sample.key) == rows[0].key:
            if sample.key != rows[0].key:
                rows = [row._replace(key=sample.key) for row in rows]
            yield StoredSample(rows, sample.fields)
        else:
            raise _mismatch(shard)
    if next(samples, None):
        raise _mismatch(shard)


def _mismatch(shard: str) -> ShardError:
    return ShardError("bad_table", f"{shard} and its sample table have different samples")


def _rows_of(sample: Sample, manifest: Manifest) -> list[SampleRow]:
    rows: dict[str, SampleRow] = {}
    for grid in grids_of(sample.fields, manifest):
        geometry = read_geometry(sample.fields, grid.name)
        prefix, name = image_of(grid, geometry)
        width, height = geometry["original_size"]
        rows[name] = SampleRow(
            sample.key,
            name,
            width=width,
            height=height,
            tokens=grid.tokens + ((rows[name].tokens or 0) if name in rows else 0),
            clip_score=look_up(sample.fields, f"{prefix}{CLIP_FIELDS[0]}.score"),
            page=geometry.get("page"),
        )
    return list(rows.values()) or [SampleRow(sample.key)]

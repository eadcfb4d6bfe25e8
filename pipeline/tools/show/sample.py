"""One sample of an output of tokens: what became of it, and what is stored for it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.errors import UsageError
from pipeline.output.codec import StoredGrid, grid_field_names, grid_kind, own_grids
from pipeline.output.reader import open_shard
from pipeline.output.state import OutputState
from pipeline.output.table import SampleRow, valid_text
from pipeline.shards.sample import Sample
from pipeline.text import NotTextError, decode_text
from pipeline.tools.show.search import rows_of, shard_of_sample, split_key

_IMAGE_COLUMNS = "field", "sha256", "phash", "width", "height", "tokens", "clip_score"


@dataclass(frozen=True)
class ShownSample:
    shard: str
    key: str
    status: str
    rows: Sequence[SampleRow]
    """Empty for a written sample whose shard has no table."""
    fields: Mapping[str, bytes]
    """Empty unless it was written."""
    grids: Sequence[StoredGrid]

    @property
    def cause(self) -> SampleRow | None:
        """The row that says why the sample, or one of its images, was left out."""
        causes = (row for row in self.rows if row.reason)
        return max(causes, key=lambda row: bool(row.detail), default=None)

    def as_json(self) -> dict[str, Any]:
        of_grids = {name for grid in self.grids for name in grid_field_names(grid.name)}
        return {
            "shard": self.shard,
            "key": self.key,
            "status": self.status,
            "reason": self.cause and self.cause.reason,
            "detail": self.cause and self.cause.detail,
            "images": [
                {name: getattr(row, name) for name in _IMAGE_COLUMNS}
                for row in self.rows
                if row.field or row.clip_score is not None
            ],
            "grids": [_grid_as_json(grid) for grid in self.grids],
            "fields": {
                name: {"bytes": len(data), "text": _text_of(data)}
                for name, data in self.fields.items()
                if name not in of_grids
            },
        }


def find_sample(state: OutputState, key: str, shard: str | None) -> ShownSample:
    key, shard = split_key(state, key, shard)
    shard = shard or shard_of_sample(state, key)
    rows = rows_of(state, shard, key)
    if rows and all(row.status != "written" for row in rows):
        return ShownSample(shard, key, rows[0].status, rows, {}, [])
    if not (sample := _read_sample(state, shard, key)):
        raise UsageError(
            f"{shard} of {state.output} has no sample {key}. "
            "Check the key, or name another shard with --shard."
        )
    manifest = state.manifest
    grids = own_grids(sample.fields, manifest.recipe["views"], grid_kind(manifest.codebook_size))
    return ShownSample(shard, sample.key, "written", rows, sample.fields, grids)


def _read_sample(state: OutputState, shard: str, key: str) -> Sample | None:
    if shard not in state.files:
        return None
    with open_shard(state, shard) as reader, reader.checked() as samples:
        return next((each for each in samples if valid_text(each.key) == valid_text(key)), None)


def _grid_as_json(grid: StoredGrid) -> dict[str, Any]:
    """Latents are too many to print, so they have the range of their means."""
    facts = {"name": grid.name, "view": grid.view, "source": grid.source, "shape": grid.ids.shape}
    if grid.ids.ndim == 2:
        return {**facts, "ids": grid.ids.tolist()}
    return {**facts, "range": [float(grid.ids[0].min()), float(grid.ids[0].max())]}


def _text_of(data: bytes) -> str | None:
    try:
        text = decode_text(data)
    except NotTextError:
        return None
    return None if "\0" in text else text
